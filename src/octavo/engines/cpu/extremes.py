"""The lowest and highest of a float array in one native pass. NumPy takes two, and longer."""

import ctypes
import math

import numpy as np

from octavo.engines.cpu.builder import Builder, Index
from octavo.engines.cpu.runtime import address, native

_LANES = 32


class _Record(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int64), ("low", ctypes.c_float), ("high", ctypes.c_float))


def extremes(values: np.ndarray) -> tuple[float, float]:
    """`values` is contiguous float32. NaN is passed over."""
    record = _Record(values.size)
    find_extremes()(address(values), ctypes.addressof(record))
    return record.low, record.high


@native
def find_extremes() -> Builder:
    k = Builder("find_extremes", "ptr", "ptr")
    values, record = k.parameters
    count = k.load(record, "int64")
    low, high = (k.variable(k.value(start, "float32", _LANES)) for start in (math.inf, -math.inf))

    def scan(first: Index, stop: Index, lanes: int) -> None:
        with k.loop(first, stop, lanes) as index:
            chunk = k.load(values + 4 * index, "float32", lanes)
            low.set(k.minimum(chunk, low.get()))
            high.set(k.maximum(chunk, high.get()))

    scan(0, count & -_LANES, _LANES)
    scan(count & -_LANES, count, 1)
    k.store(record + _Record.low.offset, low.get().fold(k.minimum))
    k.store(record + _Record.high.offset, high.get().fold(k.maximum))
    return k
