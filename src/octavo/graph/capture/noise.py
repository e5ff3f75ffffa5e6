"""Give one thread random numbers of its own. PyTorch's default generator serves all threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from octavo.graph.capture.scopes import LocalDispatchMode, Scope, replaced

_SEEDED = torch.Tag.nondeterministic_seeded
_NEVER_RANDOM = ("torch._tensor", "torch.autograd")


class _Own(threading.local):
    generator = torch.default_generator


_own = _Own()


@contextmanager
def repeatable_noise() -> Iterator[None]:
    """Each entry, nested or not, starts the same stream, and leaves the one around it alone."""
    watching = nullcontext() if _private.has_this_thread else _Watching()
    outer, _own.generator = _own.generator, torch.Generator().manual_seed(0)
    try:
        with _private, watching:
            yield
    finally:
        _own.generator = outer


@contextmanager
def unwatched() -> Iterator[None]:
    """For a trace, which records random ops and draws nothing."""
    is_watched = isinstance(torch.overrides._get_current_function_mode(), _Watching)
    with torch.overrides._pop_mode_temporarily() if is_watched else nullcontext():
        yield


class _OwnGenerator:
    """What `torch.manual_seed`, `fork_rng` and the like act on."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_own.generator, name)


_private = Scope(lambda: replaced(torch.random, "default_generator", _OwnGenerator()))


class _Watching(TorchFunctionMode):
    """Costs far less than `_Drawing` would for every op."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _may_draw(func):
            return func(*args, **kwargs or {})
        with _Drawing():
            return func(*args, **kwargs or {})


class _Drawing(LocalDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _SEEDED not in func.tags or types or not _is_on_the_cpu(args, kwargs):
            return func(*args, **kwargs)
        if func is torch.ops.aten.native_dropout.default:
            with self:
                return _dropout(*args, **kwargs)
        if (twin := _with_generator(func)) is None:
            with self:
                result = func.decompose(*args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result
        given = dict(zip(_parameters(func), args, strict=False)) | kwargs
        return twin(**given | {"generator": given.get("generator") or _own.generator})


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The op takes no generator."""
    share = 1.0 if train is False else 1 - p
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(share)
    return x * kept * (1 / share if share else 0.0), kept


@lru_cache(maxsize=4096)
def _may_draw(func: Any) -> bool:
    if isinstance(func, FunctionType):  # A mode does not see what this calls in turn.
        return not func.__module__.startswith(_NEVER_RANDOM)
    if isinstance(func, OpOverload):
        return _SEEDED in func.tags
    packet: Any = getattr(torch.ops.aten, getattr(func, "__name__", "_"), None)
    names = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(_SEEDED in getattr(packet, name).tags for name in names)


@cache
def _with_generator(op: OpOverload) -> OpOverload | None:
    """The op itself if it takes a generator, or the overload that differs only in that."""
    packet, wanted = op.overloadpacket, _parameters(op) | {"generator": "Optional[Generator]"}
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((x for x in (op, *overloads) if _parameters(x) == wanted), None)


def _parameters(op: OpOverload) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in op._schema.arguments}


def _is_on_the_cpu(args: Any, kwargs: dict[str, Any]) -> bool:
    devices = (x.device for x in args if isinstance(x, Tensor))
    return torch.device(kwargs.get("device") or next(devices, "cpu")).type == "cpu"
