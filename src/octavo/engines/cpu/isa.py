"""The instruction sets that the engine has kernels for, and which of them this CPU runs."""

import functools
import os
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import IS_X86
from octavo.errors import OctavoError


@dataclass(frozen=True)
class Isa:
    """A tile is six rows by `vectors` vectors of `lanes` 32-bit sums.

    `cpu` is LLVM's name for the target, or "" for the host. `short_sums` marks AVX2, whose byte
    kernels are exact only within the bounds of `short_sums.py`. `paired` marks CPUs that have
    pipes to spare for `paired.py`, and `permutes_bytes` those that can permute and compress bytes
    across a register. `bytes` takes each activation as `byte_offset` lower than it is. Winograd
    pays for up to `winograd_weights` pairs of channels, and `sparse.py` up to `sparse_density`.
    """

    name: str
    cpu: str
    features: tuple[str, ...]
    lanes: int
    vectors: int
    bytes: dots.Step
    words: dots.Step
    short_sums: bool = False
    paired: bool = False
    permutes_bytes: bool = False
    byte_offset: int = 0
    winograd_weights: int = 128 * 128
    sparse_density: float = 0

    @property
    def is_avx2(self) -> bool:
        """Whether its registers are AVX2's, with or without VNNI."""
        return "avx2" in self.features and self.lanes == 8


_V3 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_VNNI = dots.vnni_bytes, dots.vnni_words

_PORTABLE = Isa("portable", "", (), 8, 1, dots.portable_bytes, dots.portable_words)
_AVX2 = Isa("avx2", "x86-64-v3", _V3, 8, 2, dots.avx2_bytes, dots.avx2_words)
_AVX512 = Isa("avx512vnni", "x86-64-v4", (*_V4, "avx512vnni"), 16, 4, *_VNNI, sparse_density=0.2)
_SDOT = Isa("sdot", "generic", ("neon", "dotprod"), 4, 4, dots.sdot_bytes, dots.neon_words)

# From slowest to fastest.
ISAS = {
    isa.name: isa
    for isa in (
        _PORTABLE,
        replace(_AVX2, short_sums=True, winograd_weights=256 * 256, sparse_density=0.39),
        Isa("avxvnni", "x86-64-v3", (*_V3, "avxvnni"), 8, 2, *_VNNI, sparse_density=0.3),
        _AVX512,
        # Only AMD has SSE4a. Its cores have four vector pipes, two of which cannot multiply.
        replace(
            _AVX512,
            name="avx512paired",
            features=(*_AVX512.features, "avx512vbmi", "avx512vbmi2", "sse4a"),
            vectors=2,  # A step of pairs holds twice the weights in registers.
            paired=True,
            permutes_bytes=True,
            sparse_density=0.33,
        ),
        replace(_SDOT, byte_offset=128, winograd_weights=0),
    )
}


@functools.cache
def host_features() -> dict[str, bool]:
    if IS_X86:
        return dict(llvm.get_host_cpu_features())
    simd = np.show_config(mode="dicts")["SIMD Extensions"]  # LLVM does not look for `dotprod`.
    found = {*simd.get("baseline", ()), *simd.get("found", ())}
    return {"neon": True, "dotprod": True} if "ASIMDDP" in found else {}


def available_isas() -> list[str]:
    """The instruction sets that this CPU runs, fastest last."""
    return [name for name, isa in ISAS.items() if all(map(host_features().get, isa.features))]


def choose_isa() -> Isa:
    available = available_isas()
    name = os.environ.get("OCTAVO_ISA", "").strip().lower() or available[-1]
    if name not in available:  # LLVM would abort the process on an instruction that it lacks.
        cause = "this CPU cannot run it" if name in ISAS else "there is no such instruction set"
        raise OctavoError(
            f"OCTAVO_ISA is {name!r}, but {cause}. Unset it, or use one of {', '.join(available)}."
        )
    return ISAS[name]
