"""Emptying the caches, by reading more than they hold."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np

from octavo.engines.cpu.host import caches


@contextmanager
def cache_flusher() -> Iterator[Callable[[], object]]:
    """A function that reads on every core, since each has a cache of its own."""
    pinnable = hasattr(os, "sched_setaffinity")
    cores = sorted(os.sched_getaffinity(0)) if pinnable else range(os.cpu_count() or 1)
    private, shared, _ = caches()
    # At least a quarter of the last level a core, as a large CPU has one for every few cores.
    size = 2 * private + max(2 * shared // len(cores), min(shared // 4, 16 << 20))
    shares = np.ones((len(cores), size // 8), np.int64)

    def read(core: int, share: np.ndarray) -> None:
        with suppress(AttributeError, OSError):
            os.sched_setaffinity(0, {core})  # Of this thread alone.
        share.max()

    with ThreadPoolExecutor(len(cores)) as pool:
        yield lambda: list(pool.map(read, cores, shares))
