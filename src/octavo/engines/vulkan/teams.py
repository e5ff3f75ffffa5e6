"""Threads that share one reduction: a row, or a large window."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

import numpy as np

from octavo.engines.vulkan.primitives import constant, primitive, type_of
from octavo.engines.vulkan.shader import Kernel
from octavo.program.dims import Dim, ceil_divide
from octavo.program.expr import LONG_SUMS

_RADIX = 8


class Team:
    """Starts `size` threads, a power of two, for each of `items`."""

    def __init__(self, k: Kernel, items: Dim, size: int) -> None:
        self.k, self.size = k, size
        k.threads = max(k.threads, size)
        k.groups = ceil_divide(items, k.threads // size)
        self.item = k.index(f"group * {k.threads // size} + (thread >> {size.bit_length() - 1}u)")
        self.member = k.index(f"thread & {size - 1}") if size > 1 else 0
        self.valid = k.below(self.item, items)

    @contextmanager
    def share(self, count: Dim) -> Iterator[Dim]:
        """A loop over this thread's part of `count` things. Its last may be past the end."""
        with self.k.loop(ceil_divide(count, self.size)) as turn:
            yield turn * self.size + self.member

    def join(self, value: str, dtype: str, combine: Callable[[str, str], str]) -> str:
        """Gives every member the combination of their values, formed in the same order."""
        k, stride = self.k, 1
        while stride < self.size:
            radix = min(_RADIX, self.size // stride)
            cells = k.share(f"cells_{type_of(dtype)}", type_of(dtype), k.threads)
            k.emit(f"{cells}[thread] = {value};")
            k.barrier()
            first = k.let(f"thread & {~((radix - 1) * stride)}")
            value = reduce(
                combine, [k.read(f"{cells}[{first} + {i * stride}]") for i in range(radix)]
            )
            k.barrier()
            stride *= radix
        return value


def team_size(k: Kernel, length: Dim, items: Dim) -> int:
    """A free length gets a team that suits short rows, unless the rows are few."""
    tuning = k.shop.tuning
    most = max(tuning.threads, 128)
    if not isinstance(length, int):
        return most if isinstance(items, int) else 32
    return min(most, 1 << (max(1, length // tuning.share).bit_length() - 1))


class Fold:
    """A thread's running `op`, one of "add", "mul" and "max", of the values that it adds."""

    def __init__(self, k: Kernel, op: str, dtype: str, start: float | None = None) -> None:
        self.k, self.op, self.dtype = k, op, dtype
        if start is None:
            start = {"add": 0, "mul": 1, "max": lowest(dtype)}[op]
        self.start = constant(k, start, dtype)
        self.variable = k.var(self.start)

    def combine(self, total: str, value: str) -> str:
        return primitive(self.k, self.op, self.dtype, [value, total])

    def add(self, value: str, valid: str = "true") -> None:
        value = value if valid == "true" else self.k.let(f"select({self.start}, {value}, {valid})")
        self.k.emit(f"{self.variable} = {self.combine(self.k.read(self.variable), value)};")

    def result(self, team: Team | None = None) -> str:
        own = self.k.read(self.variable)
        return team.join(own, self.dtype, self.combine) if team else own


class LongSum(Fold):
    """A sum of floats that carries each addition's rounding error, in place of float64."""

    def __init__(self, k: Kernel) -> None:
        super().__init__(k, "add", "float32")
        self.error = k.var(self.start)

    def add(self, value: str, valid: str = "true") -> None:
        k = self.k
        value = k.let(f"select({self.start}, {value}, {valid})")
        total, error = self._two_sum(k.read(self.variable), value)
        total, error = self._two_sum(total, self.combine(error, k.read(self.error)))
        k.emit(f"{self.variable} = {total}; {self.error} = {error};")

    def _two_sum(self, a: str, b: str) -> tuple[str, str]:
        def minus(x: str, y: str) -> str:
            return primitive(self.k, "sub", "float32", [x, y])

        total = self.combine(a, b)
        share = minus(total, a)
        error = self.combine(minus(a, minus(total, share)), minus(b, share))
        return total, self.k.let(f"select(0, {error}, float_abs({error}) < INFINITY)")


def adder(k: Kernel, op: str, dtype: str) -> Fold:
    """The running total of the sum or scan `op`."""
    return LongSum(k) if op in LONG_SUMS else Fold(k, "add", dtype)


def lowest(dtype: str) -> float:
    return -np.inf if dtype == "float32" else np.iinfo(dtype).min
