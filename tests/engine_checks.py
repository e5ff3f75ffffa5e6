"""Runs a Program on every engine and instruction set, on inputs that end at an unmapped page."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import other_machine

from octavo.engines.cpu import dots
from octavo.engines.cpu.engine import CpuEngine
from octavo.engines.cpu.isa import ISAS, available_isas
from octavo.engines.reference.engine import ReferenceEngine

# AVX-512's tiling and packing, with portable stand-ins for its two instructions.
WIDE_TILES = replace(
    ISAS["avx512vnni"],
    name="wide",
    cpu="",
    features=(),
    bytes=dots.portable_bytes,
    words=dots.portable_words,
)
ALL_ISAS = [ISAS[name] for name in available_isas()]
FASTEST = ALL_ISAS[-1:]
if "avx512vnni" not in available_isas():
    ALL_ISAS.append(WIDE_TILES)


def guarded(array):
    """A copy whose last byte is followed by a page that faults."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    assert protect(ctypes.c_void_p(block.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = block[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def bits(array):
    """The array's bytes, with every NaN made the same."""
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), np.float32("nan"), array).view(np.int32)
    return array


def run_everywhere(program, *calls, isas=ALL_ISAS):
    """The reference engine's outputs for each call, once the CPU engine has matched their bits."""
    reference = ReferenceEngine(program)
    expected = [reference.run(inputs) for inputs in calls]
    results = [other_machine.run_there(program, calls)] if other_machine.COMMAND else []
    for isa in isas:
        for threads in (1, 3) if isa in FASTEST else (2,):
            engine = CpuEngine(program, threads, isa)
            outputs = [engine.run([guarded(array) for array in inputs]) for inputs in calls]
            results.append((f"{isa.name} on {threads} threads", outputs))
    for where, actual in results:
        for wanted, given in zip(expected, actual, strict=True):
            for want, got in zip(wanted, given, strict=True):
                np.testing.assert_array_equal(bits(got), bits(want), where, strict=True)
    return expected
