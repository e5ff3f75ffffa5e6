"""What a figure was measured on."""

import platform
import re
from functools import cache
from pathlib import Path

from llvmlite import binding


def cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    name = found[1] if found else platform.processor() or platform.machine()
    return f"{name} ({binding.get_host_cpu_name()}, {'VNNI' if has_vnni() else 'no VNNI'})"


def has_vnni() -> bool:
    return bool(_features() & {"avx512vnni", "avxvnni"})


def int8_saturates() -> bool:
    """Whether the peers sum pairs of products in 16 bits, and so need 7-bit weights."""
    return "ssse3" in _features() and not has_vnni()


@cache
def _features() -> set[str]:
    return {name for name, present in binding.get_host_cpu_features().items() if present}
