"""Read a batch as a call of the model's `forward`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from octavo.errors import OctavoError
from octavo.graph.capture.values import describe, map_tensors, own_copy, tensors_in
from octavo.program.signature import Parameter
from octavo.program.structure import Constant

_PLAIN = (type(None), bool, int, float, str)
_Kind = inspect.Parameter
_POSITIONAL = (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def map(self, change: Callable[[Tensor], Any]) -> "Call":
        return Call(*map_tensors(change, (self.args, self.kwargs)))

    def copy(self) -> "Call":
        return self.map(own_copy)


class Forward:
    """The parameters of a model's `forward`."""

    def __init__(self, signature: inspect.Signature) -> None:
        self.signature = signature
        parameters = signature.parameters.values()
        self.named = {p.name: p for p in parameters if p.kind not in _VARIADIC}
        self.positions = tuple(p.name for p in parameters if p.kind in _POSITIONAL)
        self.rest = next((p.name for p in parameters if p.kind is _Kind.VAR_POSITIONAL), None)

    @classmethod
    def of(cls, model: nn.Module) -> "Forward":
        try:
            return cls(inspect.signature(model.forward))
        except ValueError:  # A compiled method has no signature.
            return cls(inspect.signature(lambda *args, **kwargs: None))

    def plain_signature(self) -> inspect.Signature:
        """Without annotations, and with None for an unusual default, so that it can be pickled."""

        def plain(p: inspect.Parameter) -> inspect.Parameter:
            is_plain = p.default is _Kind.empty or isinstance(p.default, _PLAIN)
            return _Kind(p.name, p.kind, default=p.default if is_plain else None)

        return inspect.Signature([plain(p) for p in self.signature.parameters.values()])

    def takes(self, name: str) -> bool:
        kinds = {p.kind for p in self.signature.parameters.values()}
        return name in self.named or _Kind.VAR_KEYWORD in kinds

    def read(self, batch: Any) -> Call:
        """The call that `batch` stands for. It shares the batch's tensors."""
        call = self._split(batch)
        try:
            self.signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise OctavoError(
                f"A batch does not fit forward({', '.join(self.signature.parameters)}): {error}. "
                "Give a tensor, a tuple of positional arguments or a dict of keyword arguments."
            ) from error
        return call

    def by_name(self, call: Call) -> dict[str, Any]:
        """The arguments of `call`, in the order of the parameters."""
        given = dict(zip(self.positions_for(call), call.args, strict=False)) | call.kwargs
        order = [*self.positions_for(call), *self.named, *sorted(call.kwargs)]
        return {name: given[name] for name in order if name in given}

    def positions_for(self, call: Call) -> tuple[str, ...]:
        extra = range(len(call.args) - len(self.positions))
        return (*self.positions, *(f"{self.rest}[{index}]" for index in extra))

    def parameters(self, call: Call, tensors: list[Tensor]) -> tuple[Parameter, ...]:
        """What `call` fixes of each parameter. Its tensors are appended to `tensors`."""
        defaults = {
            name: Constant(p.default)
            for name, p in self.named.items()
            if isinstance(p.default, _PLAIN)
        }
        found = []
        for name, value in self.by_name(call).items():
            default = defaults.pop(name, None)
            is_default = default is not None and default.matches(value)
            found.append(Parameter(name, describe(value, tensors), optional=is_default))
        return (*found, *(Parameter(name, x, optional=True) for name, x in defaults.items()))

    def _split(self, batch: Any) -> Call:
        if isinstance(batch, Call):
            return batch
        required = [name for name in self.positions if self.named[name].default is _Kind.empty]
        if isinstance(batch, Mapping):
            is_one_argument = len(required) == 1 and not batch.keys() & self.named.keys()
            return Call((batch,), {}) if is_one_argument else Call((), dict(batch))
        if not isinstance(batch, tuple | list):
            if not tensors_in(batch):
                raise OctavoError(
                    f"A batch is a {type(batch).__name__}, which holds no tensor. Give a tensor, "
                    "a tuple of positional arguments or a dict of keyword arguments."
                )
            return Call((batch,), {})
        if self.rest:
            return Call(tuple(batch), {})
        # What is left over are a DataLoader's labels.
        if batch and isinstance(batch[0], Mapping) and batch[0].keys() & self.named.keys():
            return Call((), dict(batch[0]))
        return Call(tuple(batch[: max(len(required), 1)]), {})


def with_signature(method: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    """`method`, as `inspect.signature` should see it. The result can be copied and pickled."""
    wrapper: Any = partial(method)
    wrapper.__signature__ = signature
    return wrapper
