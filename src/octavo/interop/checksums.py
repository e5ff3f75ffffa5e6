"""Checksums of tensors' memory, of which any share can be verified in one native call.

A tensor's bytes are dealt into *groups* of four runs, one from each quarter of it. Each call takes
one group of every tensor in a scattered order, which finds a broad change at once. The share is
taken in the order of memory, which is fastest. Both orders reach all groups before they repeat.
"""

import ctypes
import functools
import math
import operator
import random
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np
from torch import Tensor

from octavo.engines.cpu.builder import Builder, Value
from octavo.engines.cpu.compiler import function_address
from octavo.engines.cpu.isa import choose_isa
from octavo.engines.cpu.runtime import address

_RUN, _RUNS = 128, 4
_SHARE_BITS = 24
_GOLDEN = (math.sqrt(5) - 1) / 2


class _Head(IntEnum):
    TENSORS, IS_RECORDING, DIFFERENCES = range(3)


class _Row(IntEnum):
    ADDRESS, BYTES, GROUPS, SUMS, STEP, SCATTERED, NEXT = range(7)


class Checksums:
    """Of dense CPU tensors, which must keep their memory for as long as `differ` is called."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        spans = [(x.data_ptr(), _bytes_spanned(x)) for x in tensors if x.numel()]
        self._sums = [np.empty(-(-size // (_RUN * _RUNS)), np.int64) for _, size in spans]
        self.groups = sum(map(len, self._sums))
        self._table = np.zeros(len(_Head) + len(_Row) * len(spans), np.int64)
        rows = self._table[len(_Head) :].reshape(-1, len(_Row))
        for row, span, sums in zip(rows, spans, self._sums, strict=True):
            row[: _Row.SCATTERED] = *span, len(sums), address(sums), _scattering_step(len(sums))
        self._fields, self._address, self._visit = self._table.data, address(self._table), _linked()
        self._table[[_Head.TENSORS, _Head.IS_RECORDING]] = len(spans), 1
        self.differ(1.0)
        self._table[_Head.IS_RECORDING] = 0

    def differ(self, share: float) -> bool:
        """Verify this share of each tensor and one group more. A difference is never forgotten."""
        self._visit(self._address, int(share * 2**_SHARE_BITS) if share < 1 else 2**_SHARE_BITS)
        return self._fields[_DIFFERENCES] != 0


_DIFFERENCES = _Head.DIFFERENCES.value


def _bytes_spanned(x: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize


def _scattering_step(count: int) -> int:
    step = round(count * _GOLDEN)
    while math.gcd(step, count) != 1:
        step += 1
    return step


@functools.cache
def _linked() -> Callable[[int, int], None]:
    """It keeps the GIL, which in a busy server takes far longer to get back than the call does."""
    prototype = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
    return prototype(function_address(_visit().ir(), "visit", choose_isa()))


def _visit() -> Builder:
    k = Builder("visit", "ptr", "int64")
    table, share = k.parameters
    tensors, is_recording, differences = (k.load(table + 8 * x, "int64") for x in _Head)
    found = k.variable(differences)
    with k.loop(0, tensors) as index:  # Cache misses overlap only if all are asked for first.
        row = _Cursor(table, index)
        k.prefetch(row.sum_of(row[_Row.SCATTERED]))
        for run in row.runs_of(row[_Row.SCATTERED]):
            k.prefetch(run)
            k.prefetch(run + _RUN // 2)
    with k.loop(0, tensors) as index:
        row = _Cursor(table, index)
        with k.loop(-1, row[_Row.GROUPS] * share >> _SHARE_BITS) as turn:
            group = row.advance(is_scattered=turn < 0)
            total = row.checksum(group)
            with k.when(is_recording.differs(0)):
                k.store(row.sum_of(group), total)
            found.set(found.get() | (total ^ k.load(row.sum_of(group), "int64")))
    k.store(table + 8 * _Head.DIFFERENCES, found.get())
    return k


class _Cursor:
    """Writes the code for one tensor's row of the table."""

    def __init__(self, table: Value, index: Value) -> None:
        self.k, self.row = table.k, table + 8 * len(_Head) + index * (8 * len(_Row))

    def __getitem__(self, field: _Row) -> Value:
        return self.k.load(self.row + 8 * field, "int64")

    def advance(self, is_scattered: Value) -> Value:
        """The next group in one of the two orders."""
        k, groups = self.k, self[_Row.GROUPS]
        place = self.row + k.select(is_scattered, 8 * _Row.SCATTERED, 8 * _Row.NEXT)
        group = k.load(place, "int64")
        following = group + k.select(is_scattered, self[_Row.STEP], 1)
        k.store(place, k.select(following < groups, following, following - groups))
        return group

    def sum_of(self, group: Value) -> Value:
        return self[_Row.SUMS].as_address() + group * 8

    def runs_of(self, group: Value) -> list[Value]:
        """The last may overlap those before them, so as to end with the tensor."""
        start, last = self[_Row.ADDRESS].as_address(), self[_Row.BYTES] - _RUN
        numbers = (self[_Row.GROUPS] * quarter + group for quarter in range(_RUNS))
        return [start + self.k.minimum(number * _RUN, last) for number in numbers]

    def checksum(self, group: Value) -> Value:
        """Products of words plus random keys. A plain sum would miss values that trade places."""
        k, keys, size = self.k, random.Random(0), self[_Row.BYTES]
        total, lanes = k.variable(0), _RUN // 4
        with k.when(size < _RUN), k.loop(0, size) as offset:
            byte = k.load(self[_Row.ADDRESS].as_address() + offset, "uint8").to("int64")
            total.set(total.get() * (keys.getrandbits(63) | 1) + byte)
        with k.when(size >= _RUN):
            sums = k.value(0, "int64", lanes // 2)
            for run in self.runs_of(group):
                key = k.vector([keys.getrandbits(32) for _ in range(lanes)], "int32")
                pairs = (k.load(run, "int32", lanes) + key).bits_as("int64")
                sums += (pairs & 0xFFFFFFFF) * (pairs >> 32 & 0xFFFFFFFF)
            total.set(sums.fold(operator.add))
        return total.get()
