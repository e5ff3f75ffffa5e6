"""What the operating system says about this CPU."""

import contextlib
import functools
import platform
import re
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm


class Caches(NamedTuple):
    """Sizes in bytes: of one core's L2, and of the last level. `known` is False for a guess."""

    private: int
    shared: int
    known: bool = True


def cpu_name() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1].strip()
    return f"{name} ({llvm.get_host_cpu_name()})"


@functools.cache
def caches() -> Caches:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kilobytes = int((folder / "size").read_text().strip().removesuffix("K"))
            sizes[int((folder / "level").read_text())] = kilobytes << 10
    if not sizes.get(2):
        return Caches(1 << 20, 32 << 20, known=False)
    return Caches(sizes[2], max(sizes.values()))
