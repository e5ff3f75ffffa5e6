"""Change for some threads what Python and PyTorch keep for the whole process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Depth(threading.local):
    value = 0


class Scope:
    """A block that threads enter, any number of times. `setup` lasts while any of them is in it."""

    def __init__(self, setup: Callable[[], AbstractContextManager[Any]]) -> None:
        self._setup, self._undo = setup, ExitStack()
        self._lock, self._threads, self._depth = threading.Lock(), 0, _Depth()

    @property
    def has_this_thread(self) -> bool:
        return self._depth.value > 0

    def __enter__(self) -> None:
        if not self._depth.value:
            with self._lock:
                if not self._threads:
                    self._undo.enter_context(self._setup())
                self._threads += 1
        self._depth.value += 1

    def __exit__(self, *exception: object) -> None:
        self._depth.value -= 1
        if not self._depth.value:
            with self._lock:
                self._threads -= 1
                if not self._threads:
                    self._undo.close()

    def either(self, inside: Callable[..., Any], outside: Callable[..., Any]) -> Any:
        """A function that is `inside` for the threads in the block, and `outside` for the rest."""

        @wraps(outside)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (inside if self.has_this_thread else outside)(*args, **kwargs)

        return call

    def override(
        self, owner: Any, name: str, inside: Callable[..., Any]
    ) -> AbstractContextManager[None]:
        """For `setup`: the threads in the block get `inside` for this function."""
        return replaced(owner, name, self.either(inside, getattr(owner, name)))


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """What another thread has put there in the meantime stays."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:
            setattr(owner, name, original)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class LocalDispatchMode(TorchDispatchMode):
    """The base class also saves and restores global flags, which two threads would leave set."""

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)
