"""Memory for the arena and for packed weights, straight from the operating system."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import deque

import numpy as np

from octavo.engines.cpu.kernel import LINE, round_up

_HUGE_PAGE = 2 << 20
_SMALLEST_RECYCLED = 32 << 20


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes that start on a page. Large blocks ask for huge pages, to spare the TLB."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else 0
    try:
        pages = mmap.mmap(-1, size + 2 * slack + 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    block = np.frombuffer(pages, np.uint8)
    if not slack:
        return block[:size]
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    start = -block.ctypes.data % slack
    return block[start : start + size]


class Shelf:
    """Keeps arrays side by side, in blocks of `block_size`. What is not filled takes no memory."""

    def __init__(self, block_size: int) -> None:
        self._block_size, self._free = block_size, np.empty(0, np.uint8)

    def put(self, array: np.ndarray) -> np.ndarray:
        size = round_up(array.nbytes, LINE)
        if size > len(self._free):
            self._free = allocate(max(size, self._block_size))
        copy = self._free[: array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...], self._free = array, self._free[size:]
        return copy


class Recycler:
    """Makes huge outputs in the memory of the last one that the caller has dropped.

    Fresh pages would each fault and be cleared first. For smaller ones malloc does as much.
    """

    def __init__(self) -> None:
        self._dropped: deque[np.ndarray] = deque(maxlen=1)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_RECYCLED:
            return np.empty(shape, dtype)
        try:
            block = self._dropped.pop()
        except IndexError:
            block = None
        if block is None or not size <= len(block) <= 2 * size:
            block = allocate(size)
        # Through a memoryview, so that every view of the output keeps `flat` itself alive.
        flat = np.frombuffer(block.data[:size], dtype)
        weakref.finalize(flat, self._dropped.append, block).atexit = False
        return flat.reshape(shape)


def return_free_memory() -> None:
    """glibc keeps what is freed in the middle of its heap, unless it is asked."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
