"""The model under capture, called with flat tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.copies import copy_module as copy_module
from octavo.graph.capture.copies import private_copy as private_copy
from octavo.graph.capture.errors import summary
from octavo.graph.capture.exported import ExportedModel
from octavo.graph.capture.hooks import check_hooks
from octavo.graph.capture.noise import repeatable_noise
from octavo.graph.capture.silence import without_warnings
from octavo.graph.capture.values import own_copy
from octavo.program.signature import Signature
from octavo.program.structure import Slot, put_together


def as_module(model: Any) -> nn.Module:
    """The plain module that `model` is or wraps."""
    if isinstance(model, ExportedProgram):
        return ExportedModel(model)
    if not isinstance(model, nn.Module):
        raise OctavoError(
            f"The model is a {type(model).__name__}, but it must be a torch.nn.Module or a "
            "torch.export.ExportedProgram. Wrap a function, or load a state dict, in a module."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise OctavoError(
            "The model is TorchScript, which torch.export cannot read. Give the nn.Module that it "
            "was made from, or an ExportedProgram."
        )
    if any(nn.parameter.is_lazy(x) or x.is_meta for x in model.parameters()):
        raise OctavoError(
            "The model has parameters without values, which are lazy or on the meta device. "
            "Load its weights first."
        )
    return model if (inner := unwrapped(model)) is model else as_module(inner)


def unwrapped(model: Any) -> Any:
    """The module within those of data parallelism and of torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = getattr(model, "_modules", {}).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


@contextmanager
def plain_inference() -> Iterator[None]:
    """Run without gradients or warnings, and with the same random numbers at each entry.

    Other threads notice none of that. The mode that watches for draws also keeps PyTorch's
    attention layers off their fused path.
    """
    with torch.inference_mode(False), torch.no_grad(), repeatable_noise(), without_warnings():
        yield


def without_cache(model: nn.Module, call: Call, result: Any) -> Call:
    """If a Hugging Face model returned a key-value cache unasked, the call that turns it off."""
    values = result.values() if isinstance(result, Mapping) else result
    has_cache = isinstance(result, Mapping | tuple) and any(
        type(value).__module__.startswith("transformers.") and "Cache" in type(value).__name__
        for value in values
    )
    forward = Forward.of(model)
    if has_cache and forward.takes("use_cache") and "use_cache" not in forward.by_name(call):
        return Call(call.args, call.kwargs | {"use_cache": False})
    return call


def run_float(model: nn.Module, call: Call) -> Any:
    """Run a copy of `call`. A failure is the batch's fault, and the error names its inputs."""
    own = call.copy()
    try:
        with plain_inference():
            return model(*own.args, **own.kwargs)
    except Exception as error:
        raise refusal(model, call, error) from error


def refusal(model: nn.Module, call: Call, error: Exception) -> OctavoError:
    arguments = Forward.of(model).by_name(call).items()
    inputs = "; ".join(f"{name} is {describe_value(value)}" for name, value in arguments)
    return OctavoError(
        f"The model fails on this input ({summary(error)}). Here {inputs}. "
        "Give inputs that the float model accepts."
    )


def describe_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value)}"
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    text = f"{value.dtype} of shape {tuple(value.shape)}"
    if value.dtype in (torch.int32, torch.int64) and value.numel():
        text += f" with values from {int(value.min())} to {int(value.max())}"
    return text


class Subject:
    """Takes flat tensors, with the Python arguments of one example held fixed."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        with plain_inference():
            check_hooks(model, call)
        self.model = model
        forward = Forward.of(model)
        self.example: list[Tensor] = []
        parameters = forward.parameters(call, self.example)
        self.signature = Signature(parameters, forward.positions_for(call), Slot())
        self._given = tuple(forward.by_name(call))
        self._by_position = self.signature.positions[: len(call.args)]

    def call_with(self, tensors: Sequence[Tensor]) -> Call:
        remaining = iter(tensors)
        values = {
            p.name: put_together(p.structure, remaining, own_classes=True)
            for p in self.signature.parameters
            if p.name in self._given
        }
        return Call(tuple(values.pop(name) for name in self._by_position), values)

    def run(self, tensors: Sequence[Tensor]) -> Any:
        """The model's own result, from copies of `tensors`."""
        call = self.call_with([own_copy(tensor) for tensor in tensors])
        with plain_inference():
            return self.model(*call.args, **call.kwargs)

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        try:
            self.run(tensors)
        except Exception:
            return False
        return True
