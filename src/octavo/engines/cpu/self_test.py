"""Tries an instruction set's dot-product steps on this CPU before any model relies on them."""

import ctypes
import functools

import numpy as np

from octavo.engines.cpu.builder import Builder
from octavo.engines.cpu.compiler import function_address
from octavo.engines.cpu.isa import Isa


@functools.cache
def passes_self_test(isa: Isa) -> bool:
    """Whether both steps give NumPy's sums, on values that reach the limits of their dtypes."""
    k = Builder("self_test", "ptr")
    rows = [k.parameters[0] + 4 * isa.lanes * row for row in range(5)]
    a, w, start = (k.load(address, "int32", isa.lanes) for address in rows[:3])
    k.store(rows[3], isa.bytes(start, a, w))
    k.store(rows[4], isa.words(start, a, w))
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function_address(k.ir(), k.name, isa))

    data = np.zeros((5, isa.lanes), np.int32)
    weights = [-64, -64, 64, 64, 127, -128, 0, -128] if isa.short_sums else [-128, -128, 127, 127]
    data[0].view(np.uint8)[:] = np.resize([255, 255, 255, 254, 128, 1, 0], 4 * isa.lanes)
    data[1].view(np.int8)[:] = np.resize(weights, 4 * isa.lanes)
    data[2] = np.arange(isa.lanes) * 100_003
    run(data.ctypes.data)

    def expected(left: type, right: type, offset: int = 0) -> np.ndarray:
        products = (data[0].view(left).astype(np.int64) - offset) * data[1].view(right)
        return (data[2] + products.reshape(isa.lanes, -1).sum(1)).astype(np.int32)

    return np.array_equal(
        data[3:], [expected(np.uint8, np.int8, isa.byte_offset), expected(np.int16, np.int16)]
    )
