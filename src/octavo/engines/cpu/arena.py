"""Memory for the arena and for packed weights, straight from the operating system."""

import contextlib
import mmap

import numpy as np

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
