"""Runs a Program on every engine and instruction set, and between unmapped pages."""

from dataclasses import replace

import numpy as np
import other_machine
from fences import run_fenced

from octavo.engines.cpu import dots
from octavo.engines.cpu.engine import CpuEngine
from octavo.engines.cpu.isa import ISAS, available_isas
from octavo.engines.reference.engine import ReferenceEngine

# AVX-512's kernels, with portable stand-ins for its two dot products.
WIDE_TILES = replace(
    ISAS["avx512paired"],
    name="wide",
    cpu="",
    features=(),
    bytes=dots.portable_bytes,
    words=dots.portable_words,
)
ALL_ISAS = [ISAS[name] for name in available_isas()]
FASTEST = ALL_ISAS[-1:]
if "avx512paired" not in available_isas():
    ALL_ISAS.append(WIDE_TILES)


def bits(array):
    """The array's bytes, with every NaN made the same."""
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), np.float32("nan"), array).view(f"i{array.itemsize}")
    return array


def run_everywhere(program, *calls, isas=ALL_ISAS):
    """The reference engine's outputs for each call, once the CPU engine has matched their bits."""
    reference = ReferenceEngine(program)
    expected = [reference.run(inputs) for inputs in calls]
    results = [other_machine.run_there(program, calls)] if other_machine.COMMAND else []
    unmended = [reference._execute(inputs) for inputs in calls] if program.tallies else expected
    results = [(where, expected, actual) for where, actual in results]
    for isa in isas:
        for threads in (1, 3) if isa in FASTEST else (2,):
            engine = CpuEngine(program, threads, isa)
            where = f"{isa.name} on {threads} threads"
            results.append((where, expected, [engine.run(inputs) for inputs in calls]))
            for side in ("after", "before") if threads == 1 else ("after",):
                outputs = [run_fenced(engine, inputs, side) for inputs in calls]
                results.append((f"{where}, with a fence {side} each buffer", unmended, outputs))
    for where, right, actual in results:
        for wanted, given in zip(right, actual, strict=True):
            for want, got in zip(wanted, given, strict=True):
                np.testing.assert_array_equal(bits(got), bits(want), where, strict=True)
    return expected
