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
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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
        with dynamo.compile_lock, _tracing:
            yield


def is_tracing() -> bool:
    return _tracing.has_this_thread


@contextmanager
def _confined() -> Iterator[None]:
    export = import_module("torch.export._trace")
    patch_method, select_backend = _symbolic_trace._Patcher.patch_method, _select_conv_backend()

    def patch_for_this_thread(
        patcher: Any, cls: type, name: str, new: Callable[..., Any], deduplicate: bool = True
    ) -> None:
        patch_method(patcher, cls, name, _tracing.either(new, getattr(cls, name)), deduplicate)

    overrides: list[tuple[Any, str, Callable[..., Any]]] = [
        (_symbolic_trace._Patcher, "patch_method", patch_for_this_thread),
        (_symbolic_trace.Tracer, "trace", _with_own_globals(_symbolic_trace.Tracer.trace)),
        (_symbolic_trace, "is_fx_tracing", lambda: True),
        (export, "_compiling_state_context", _compiling),
        (
            export,
            "_override_builtin_ops",
            partial(_symbolic_builtins, export._override_builtin_ops),
        ),
        (export, "_ignore_backend_decomps", nullcontext),
        (torch._C, "_get_mkldnn_enabled", lambda: False),
        (torch._C, "_select_conv_backend", select_backend),
        (torch.autograd, "detect_anomaly", lambda **_: nullcontext()),
        (logging.Logger, "handle", do_nothing),
    ]
    # An fx Interpreter in another thread would write its node's meta over that of the trace.
    set_meta = _tracing.either(traceback.set_current_meta, lambda *_, **__: nullcontext())
    silent_print = _tracing.either(do_nothing, print)
    with ExitStack() as stack:
        for override in overrides:
            stack.enter_context(_tracing.override(*override))
        stack.enter_context(replaced(traceback, "set_current_meta", set_meta))
        stack.enter_context(_without_recompiling())
        stack.enter_context(patch.object(export, "print", silent_print, create=True))
        yield


_tracing = Scope(_confined)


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
        is_fullgraph = getattr(self._torchdynamo_orig_backend, "_one_graph", False)
        if cache_entry is None or is_fullgraph or is_tracing():
            return convert(self, frame, cache_entry, *args, **kwargs)
        return ConvertFrameReturn(eagerly, apply_to_code=False)

    return replaced(CatchErrorsWrapper, "__call__", call)


def _select_conv_backend() -> Callable[..., Any]:
    """With oneDNN on, choosing a kernel tests the sizes. On the meta device it only checks them."""
    fake_tensor = import_module("torch._subclasses.fake_tensor")
    select = torch._C._select_conv_backend

    def plain(x: Any, *args: Any, **kwargs: Any) -> Any:
        with fake_tensor.in_kernel_invocation_manager(x.fake_mode):
            select(x, *args, **kwargs)
        return torch._C._ConvBackend.Slow2d  # type: ignore[attr-defined]

    return plain
