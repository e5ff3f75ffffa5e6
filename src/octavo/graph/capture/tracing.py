"""Keep a trace to the thread that makes it.

torch.export is written for one thread. As it runs it patches `nn.Module` and some builtins, tells
all code that it is being compiled, turns oneDNN off, and logs and prints its own failures. So
traces take turns, and each of those is put where only the tracing thread meets it.
"""

import builtins
import inspect
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import _symbolic_trace, traceback

from octavo.graph.capture.noise import repeatable_noise, unwatched
from octavo.graph.capture.scopes import Scope, do_nothing, replaced
from octavo.graph.capture.silence import without_warnings

_turn = threading.RLock()


@contextmanager
def quiet() -> Iterator[None]:
    """The block in which to call torch.export. Dynamo shares its state, and so waits too."""
    with without_warnings(), repeatable_noise(), unwatched():
        with _turn:  # Threads that import Dynamo at once can each find it half loaded.
            dynamo = import_module("torch._dynamo.convert_frame")
        with getattr(dynamo, "compile_lock", _turn), _tracing:
            yield


def is_tracing() -> bool:
    return _tracing.has_this_thread


@contextmanager
def _confined() -> Iterator[None]:
    """The parts use private names. One that this PyTorch lacks leaves export's own way in place."""
    with ExitStack() as stack:
        for part in _PARTS:
            with suppress(AttributeError, ImportError):
                stack.enter_context(part())
        yield


_tracing = Scope(_confined)


def _export() -> Any:
    return import_module("torch.export._trace")


def _own_patches() -> AbstractContextManager[None]:
    patch_method = _symbolic_trace._Patcher.patch_method

    def for_this_thread(
        patcher: Any, cls: type, name: str, new: Callable[..., Any], *rest: Any, **options: Any
    ) -> None:
        patch_method(patcher, cls, name, _tracing.either(new, getattr(cls, name)), *rest, **options)

    return _tracing.override(_symbolic_trace._Patcher, "patch_method", for_this_thread)


@contextmanager
def _own_tracing_flag() -> Iterator[None]:
    """Where fx keeps it in a global variable."""
    tracer = _symbolic_trace.Tracer
    with (
        _tracing.override(_symbolic_trace, "is_fx_tracing", lambda: True),
        _tracing.override(tracer, "trace", _with_own_globals(tracer.trace)),
    ):
        yield


def _own_builtins() -> AbstractContextManager[None]:
    symbolic = partial(_symbolic_builtins, _export()._override_builtin_ops)
    return _tracing.override(_export(), "_override_builtin_ops", symbolic)


@contextmanager
def _own_backends() -> Iterator[None]:
    with (
        _tracing.override(torch._C, "_get_mkldnn_enabled", lambda: False),
        _tracing.override(torch._C, "_select_conv_backend", _select_conv_backend()),
        _tracing.override(_export(), "_ignore_backend_decomps", nullcontext),
    ):
        yield


def _own_meta() -> AbstractContextManager[None]:
    """An fx Interpreter in another thread would write its node's meta over that of the trace."""
    set_meta = _tracing.either(traceback.set_current_meta, lambda *_, **__: nullcontext())
    return replaced(traceback, "set_current_meta", set_meta)


def _with_own_globals(function: Any, **changed: Any) -> Callable[..., Any]:
    """An undecorated copy of `function`, whose writes to global variables nobody else sees."""
    function = inspect.unwrap(function)
    variables = function.__globals__ | changed
    return FunctionType(
        function.__code__, variables, None, function.__defaults__, function.__closure__
    )


@contextmanager
def _compiling() -> Iterator[None]:
    with (
        _tracing.override(torch.compiler, "is_compiling", lambda: True),
        _tracing.override(torch.compiler, "is_exporting", lambda: True),
    ):
        yield


@contextmanager
def _symbolic_builtins(override: Any) -> Iterator[None]:
    """Export's `max`, `min` and `pow`, which take free sizes and treat tensors differently."""
    own_builtins, own_math = SimpleNamespace(max=max, min=min), SimpleNamespace(pow=math.pow)
    apart = _with_own_globals(override, builtins=own_builtins, math=own_math)
    with (
        contextmanager(apart)(),
        _tracing.override(builtins, "max", own_builtins.max),
        _tracing.override(builtins, "min", own_builtins.min),
        _tracing.override(math, "pow", own_math.pow),
    ):
        yield


def _without_recompiling() -> AbstractContextManager[None]:
    """Dynamo guards on builtins such as `len`, so a trace would use up other threads' recompiles.

    A frame that fails its guards now runs in PyTorch instead, this once.
    """
    from torch._dynamo.convert_frame import CatchErrorsWrapper
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    convert = CatchErrorsWrapper.__call__
    eagerly = FrameExecStrategy(FrameAction.SKIP, FrameAction.RUN_ONLY)

    def call(self: Any, frame: Any, cache_entry: Any, *args: Any, **kwargs: Any) -> Any:
        is_fullgraph = getattr(
            getattr(self, "_torchdynamo_orig_backend", None), "_one_graph", False
        )
        if cache_entry is None or is_fullgraph or is_tracing():
            return convert(self, frame, cache_entry, *args, **kwargs)
        return ConvertFrameReturn(eagerly, apply_to_code=False)

    return replaced(CatchErrorsWrapper, "__call__", call)


def _select_conv_backend() -> Callable[..., Any]:
    """With oneDNN on, choosing a kernel tests the sizes. On the meta device it only checks them."""
    on_meta = import_module("torch._subclasses.fake_tensor").in_kernel_invocation_manager
    select = torch._C._select_conv_backend
    slow = torch._C._ConvBackend.Slow2d  # type: ignore[attr-defined]

    def plain(x: Any, *args: Any, **kwargs: Any) -> Any:
        with on_meta(x.fake_mode):
            select(x, *args, **kwargs)
        return slow

    return plain


_PARTS: tuple[Callable[[], AbstractContextManager[Any]], ...] = (
    _own_patches,
    _own_tracing_flag,
    _own_builtins,
    _own_backends,
    _own_meta,
    _without_recompiling,
    lambda: _tracing.override(_export(), "_compiling_state_context", _compiling),
    lambda: _tracing.override(torch.autograd, "detect_anomaly", lambda **_: nullcontext()),
    lambda: _tracing.override(logging.Logger, "handle", do_nothing),
    lambda: patch.object(_export(), "print", _tracing.either(do_nothing, print), create=True),
)
