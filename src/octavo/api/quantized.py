"""The module that `convert` and `quantize` return."""

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from octavo.api.assembly import Assembly
from octavo.api.fixed_attributes import SealedModule
from octavo.api.lowered import LoweredGraph, ProgramRunner
from octavo.api.stored_reference import with_reference
from octavo.errors import OctavoError
from octavo.graph.capture import CapturedGraph
from octavo.graph.capture.calls import with_signature
from octavo.graph.capture.errors import summary
from octavo.graph.capture.traits import adopt_attributes
from octavo.program.file import write_program
from octavo.program.program import Program
from octavo.report.decisions import Report

_OWN = ("report", "metadata", "_traits")
_HOOK_METHODS = ("register_forward_hook", "register_forward_pre_hook")


class QuantizedModel(SealedModule):
    """Is called like the float model, and gives the same structure and classes back.

    `report` says what was done to each layer. It has the float model's `config`, and those of its
    attributes that are plain data. They are for reading: the kernels were made from them.
    """

    device = torch.device("cpu")

    def __init__(self, body: LoweredGraph | Assembly, report: Report, meta: dict[str, Any]) -> None:
        super().__init__()
        self.body, self.report = body, report
        self.metadata: dict[str, Any] = {"report": report.to_data()}
        self.forward = with_signature(self._entry(meta), meta["forward"])
        adopt_attributes(self, meta)
        self.eval()
        self._seal(meta["traits"].names)

    def _entry(self, meta: dict[str, Any]) -> Callable[..., Any]:
        return self.body.forward

    def _seal(self, names: Iterable[str]) -> None:
        self._fix_attributes({"body", *names}, free=_OWN)
        vars(self)["_forward"] = self.forward
        self._refuse_inner_hooks()

    def _refuse_inner_hooks(self) -> None:
        for module in self.body.modules():
            vars(module).update(dict.fromkeys(_HOOK_METHODS, _refuse_hook))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_fixed" not in state:  # Pickled by version 0.3.0 or before.
            self._seal(())
        else:
            self._refuse_inner_hooks()

    def check_is_all(self) -> None:
        """Raise if its graphs are no longer all that it does, as they must be for a file."""
        self._fixed.check_contents()
        if self._forward_hooks or self._forward_pre_hooks or self.forward is not self._forward:
            raise OctavoError(
                "The quantized model has a hook or another forward, which a file cannot hold. "
                "Remove that, or set it on the float model and quantize again."
            )

    @property
    def programs(self) -> list[Program]:
        """All that runs natively."""
        return [x.engine.program for x in self.body.modules() if isinstance(x, ProgramRunner)]

    @property
    def program(self) -> Program | None:
        """The whole model as `save` writes it, or None if a step is left to PyTorch.

        What is added to its `metadata` is saved too.
        """
        if obstacles(self.body):
            return None
        (program,) = self.programs
        return replace(program, metadata=self.metadata)

    @property
    def reference(self) -> CapturedGraph:
        """The graph that it was lowered from, if there is only one."""
        (graph,) = self.body.variants() if isinstance(self.body, Assembly) else [self.body]
        return graph.reference

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `octavo.load` runs without PyTorch."""
        self.check_is_all()
        if (program := self.program) is None:
            raise OctavoError(
                "The model cannot be saved, because a saved model runs without PyTorch. "
                f"{' '.join(obstacles(self.body))} Move that out of the model and quantize again, "
                "or keep the module with torch.save."
            )
        write_program(with_reference(program, self.reference), path)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OctavoError(
            "A quantized model cannot be saved as a Hugging Face folder. Call save(path) for one "
            "file that octavo.load runs, or keep the whole object with torch.save."
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and the like come here. The kernels are fixed, so they change nothing."""
        try:
            device = fn(torch.empty(0)).device
        except (AssertionError, RuntimeError) as error:  # How PyTorch refuses a device it lacks.
            raise OctavoError(
                f"A quantized model runs on the CPU, and cannot be moved ({summary(error)}). For a "
                'GPU, save it and call octavo.load(path, device="vulkan").'
            ) from error
        if device != self.device:
            message = f"A quantized model runs on the CPU, so it was not moved to {device}."
            warnings.warn(message, stacklevel=3)
        return self

    def __repr__(self) -> str:
        share = self.report.int8_fraction
        return f"QuantizedModel({len(self.report.layers)} layers, {share:.0%} int8)"


def _refuse_hook(*args: Any, **kwargs: Any) -> NoReturn:
    raise OctavoError(
        "The layers of a quantized model are fused, so a hook on a module inside it would not see "
        "one. Set it on the quantized model itself, or on the float model before quantizing."
    )


def obstacles(body: LoweredGraph | Assembly) -> tuple[str, ...]:
    """One sentence for each thing that is left to PyTorch."""
    if isinstance(body, LoweredGraph):
        return body.obstacles
    inner = (sentence for variant in body.variants() for sentence in variant.obstacles)
    return tuple(dict.fromkeys((*body.layout.obstacles, *inner)))
