"""What a figure was measured on."""

from functools import cache

from llvmlite import binding

from octavo.engines.cpu import host


def cpu_name() -> str:
    return f"{host.cpu_name().removesuffix(')')}, {'VNNI' if has_vnni() else 'no VNNI'})"


def has_vnni() -> bool:
    return bool(_features() & {"avx512vnni", "avxvnni"})


def int8_saturates() -> bool:
    """Whether the peers sum pairs of products in 16 bits, and so need 7-bit weights."""
    return "ssse3" in _features() and not has_vnni()


@cache
def _features() -> set[str]:
    return {name for name, present in binding.get_host_cpu_features().items() if present}
