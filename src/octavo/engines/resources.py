"""The cores and the memory that this process may use, under its affinity and control groups."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """In bytes. Other processes may have taken some of it."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([installed, *(limit for (limit,) in limits)])


def _limits(controller: str, version_2: list[str], version_1: list[str]) -> Iterator[list[int]]:
    """The numbers in those files, for each group that sets a limit: ours, and all above it."""
    groups = {"": "/", controller: "/"}
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), group)
    for tree, names in (("", version_2), (controller, version_1)):
        own = PurePosixPath(groups[tree].lstrip("/"))
        for folder in (own, *own.parents):
            try:
                text = " ".join((_GROUPS / tree / folder / name).read_text() for name in names)
                numbers = [*map(int, text.split())]
            except (OSError, ValueError):  # No such group here, or a limit of "max".
                continue
            if numbers and min(numbers) > 0:
                yield numbers
