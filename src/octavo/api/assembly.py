"""A model that no single graph covers: its own Python code, with graphs in place of some parts."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.inputs import flat_inputs
from octavo.graph.capture.non_finite import Unmasked
from octavo.graph.capture.subject import copy_module, refusal
from octavo.program.structure import Constant, take_apart
from octavo.report.decisions import LayerReport

WHOLE = ""  # The path of a part that is the whole model.


@dataclass(frozen=True)
class Layout:
    """What stays the same from stage to stage.

    `model` is a private float copy that is never run, so each stage starts from its state.
    `steady` are the Python arguments that did not vary in calibration. `obstacles` say why a single
    graph would not do. `multiply_adds` has those of each variant, and `eager_layers` all others.
    """

    model: nn.Module
    steady: Mapping[str, Constant]
    obstacles: tuple[str, ...]
    multiply_adds: tuple[int, ...] = ()
    eager_layers: tuple[LayerReport, ...] = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self


class Part(nn.Module):
    """Runs the first variant that takes a call, and the float module if none does.

    A variant is a graph at any stage. It is called like the module, and has an `interface`.
    """

    def __init__(self, path: str, variants: Sequence[nn.Module], otherwise: Callable[..., Any]):
        super().__init__()
        self.path, self.variants = path, nn.ModuleList(variants)
        vars(self)["otherwise"] = otherwise

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for variant in self.variants:
            if (misfit := why_not(variant, Call(args, kwargs))) is None:
                return variant(*args, **kwargs)
        result = vars(self)["otherwise"](*args, **kwargs)
        warnings.warn(
            f"{self.path or 'The model'} ran in float, because calibration showed no such call: "
            f"{misfit}",
            stacklevel=2,
        )
        return result


class Assembly(nn.Module):
    """Is called like the model. `variants` maps a module's path to the graphs that replace it."""

    def __init__(
        self, layout: Layout, variants: Mapping[str, Sequence[nn.Module]], meta: dict[str, Any]
    ) -> None:
        super().__init__()
        self.layout, self.meta = layout, meta
        self.paths, self.parts = tuple(variants), nn.ModuleList()
        self._arguments = Forward(meta["forward"])
        shell = copy_module(layout.model, share_parameters=True)
        vars(self)["_entry"] = shell
        for path, graphs in variants.items():
            if path == WHOLE:
                vars(self)["_entry"] = part = Part(path, graphs, shell)
            else:
                module = shell.get_submodule(path)
                part = Part(path, graphs, own_forward(module))
                # The module keeps its class, attributes and hooks, all of which its parent may use.
                vars(module)["forward"] = part
            self.parts.append(part)
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call, samples = Call(args, kwargs), self.meta.get("samples")
        for name, value in self._arguments.by_name(call).items():
            if name in self.layout.steady:
                take_apart(self.layout.steady[name], value, name, [])
        own = call.copy()
        try:
            with torch.no_grad():
                result = vars(self)["_entry"](*own.args, **own.kwargs)
        except Unmasked as error:  # A part knows only its own inputs.
            batch = samples.seen if samples and samples.is_open else None
            raise Unmasked.of(self._arguments.by_name(call), error.layer, batch) from error
        except Exception as error:
            if isinstance(error, OctavoError) and self.is_whole:
                raise
            raise refusal(self.layout.model, call, error) from error
        if samples:
            samples.add(call, result)
        return result

    @property
    def is_whole(self) -> bool:
        """Whether each variant is a graph of the whole model."""
        return self.paths == (WHOLE,)

    def takes(self, call: Call) -> bool:
        """Whether `call` is like those that the assembly was made for."""
        if self.is_whole:
            return any(why_not(variant, call) is None for variant in self.variants())
        given = self._arguments.by_name(call)
        return all(
            x.matches(given[name]) for name, x in self.layout.steady.items() if name in given
        )

    def variants(self) -> Iterator[Any]:
        for part in self.parts:
            yield from part.get_submodule("variants").children()

    def map(self, change: Callable[[Any], nn.Module]) -> "Assembly":
        """A new assembly, in the float model's first state, with each variant changed."""
        parts: Any = self.parts
        variants = {part.path: [change(variant) for variant in part.variants] for part in parts}
        return Assembly(self.layout, variants, copy.deepcopy(self.meta))

    def watched(self, run: Callable[[Any, Call], Any]) -> "Assembly":
        """A new assembly in which `run(variant, call)` makes each call of a variant."""
        return self.map(partial(_Watched, run))


class _Watched(nn.Module):
    def __init__(self, run: Callable[[Any, Call], Any], variant: Any) -> None:
        super().__init__()
        self.run, self.interface = partial(run, variant), variant.interface

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(Call(args, kwargs))


def why_not(variant: Any, call: Call) -> OctavoError | None:
    """Why `variant` cannot take `call`, or None if it can."""
    try:
        flat_inputs(variant.interface, call.args, call.kwargs)
    except OctavoError as error:
        return error
    return None


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """`module.forward`, in a form that outlasts its replacement even through pickling."""
    return vars(module).get("forward") or partial(type(module).forward, module)
