"""Memory for the arena and for packed weights, straight from the operating system."""

import contextlib
import ctypes
import mmap

import numpy as np

from octavo.engines.cpu.kernel import LINE, round_up

_HUGE_PAGE = 2 << 20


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


def return_free_memory() -> None:
    """glibc keeps what is freed in the middle of its heap, unless it is asked."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
