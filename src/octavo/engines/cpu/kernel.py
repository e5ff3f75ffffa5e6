"""The frame of a step's kernel: its arguments, its scratch memory and its split into tasks.

Whatever the Program fixes is built into the code. Sizes that depend on the input, and every
address, are read from a table, so that a new size compiles nothing and equal layers share code.
"""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from octavo.engines.cpu.builder import Builder, Index, Value
from octavo.engines.cpu.compiler import Function
from octavo.engines.cpu.isa import Isa
from octavo.program.dims import Dim, Shape, ceil_divide
from octavo.program.views import ITEM_SIZES, View

LINE = 64
NODES_PER_STEP = 1 << 20  # A failed check is reported as `step * NODES_PER_STEP + node`.
FAULT_BUFFER = ("fault",)

T = TypeVar("T")


class Phase(IntEnum):
    """The int64 fields of the line in which a timed kernel counts its thread's ticks.

    `STEP` is the whole step, waiting included. `SLOW_TILES` of `TILES` could not use short sums.
    """

    CHOOSE, PACK, GEMM, EPILOGUE, OTHER, STEP, SLOW_TILES, TILES = range(8)


class Split(NamedTuple):
    """A step runs as `tasks` tasks. `span` is their size, in the kernel's own unit.

    A step with too little work to be `shared` runs on the calling thread.
    """

    tasks: int
    span: int
    shared: bool = True


Schedule: TypeAlias = Callable[[Callable[[Dim], int], int], Split]


class Place(NamedTuple):
    """An argument that says where a buffer's address is."""

    buffer: Hashable


class Check(NamedTuple):
    """An argument that is the code of a node's check."""

    node: int


Argument: TypeAlias = Dim | Function | Place | Check


class Workshop:
    """What the kernels of one program share while they are generated."""

    def __init__(self, isa: Isa, constants: Mapping[str, np.ndarray], timed: bool = False) -> None:
        self.isa, self._constants, self.timed = isa, constants, timed
        self.packed: dict[Hashable, np.ndarray] = {}
        self.packing_seconds = 0.0
        self.was_consulted = False  # Whether a kernel may depend on the constants' values.
        self._memos: dict[Hashable, object] = {}

    @property
    def constants(self) -> Mapping[str, np.ndarray]:
        self.was_consulted = True
        return self._constants

    def find(self, buffer: str) -> np.ndarray | None:
        """That constant, if it is one. A kernel that finds none suits any buffer in its place."""
        return self.constants[buffer] if buffer in self._constants else None

    def forget(self) -> None:
        self.packed, self._memos, self.was_consulted = {}, {}, False

    def close(self) -> None:
        """Kernels hold cycles, which would keep the constants until Python's next collection."""
        self._constants = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._memos:
            started = time.perf_counter()
            self._memos[key] = make()
            self.packing_seconds += time.perf_counter() - started
        return self._memos[key]  # type: ignore[return-value]


class Kernel(Builder):
    """`void kernel(arguments, places, task, previous, scratch, clock)` runs one task of a step.

    `previous` is the task of this step that the same thread ran last, or -1. What that task left
    in the thread's scratch memory is still there. `note` says why a slower kernel was chosen.
    """

    schedule: Schedule

    def __init__(self, name: str, shop: Workshop, step_index: int) -> None:
        super().__init__(name, "ptr", "ptr", "int64", "int64", "ptr", "ptr")
        self.shop, self.isa, self.step_index = shop, shop.isa, step_index
        self._table, self._places, self.task, self.previous, self._scratch, self._clock = (
            self.parameters
        )
        self.note = ""
        self.tiles: set[Any] = set()  # The `Tile`s that it calls.
        self.packed_bytes = 0
        self._last_tick = self.variable(self.ticks()) if shop.timed else None
        self.arguments: list[Argument] = []
        self.scratch_size: Dim = 0
        self._loaded: dict[Hashable, Value] = {}
        self.span = self.argument(0)  # Filled in from the Split.

    def argument(self, number: Argument, dtype: str = "int64") -> Value:
        self.arguments.append(number)
        with self.at_entry():
            return self.load(self._table + 8 * (len(self.arguments) - 1), dtype)

    def size(self, dim: Dim) -> Index:
        if isinstance(dim, int):
            return dim
        if dim not in self._loaded:
            self._loaded[dim] = self.argument(dim)
        return self._loaded[dim]

    def late_size(self, dim: Dim) -> Value:
        """Read from the table just here, even if it is fixed: for code that seldom runs."""
        self.arguments.append(dim)
        return self.load(self._table + 8 * (len(self.arguments) - 1), "int64")

    def sizes(self, dims: Shape) -> list[Index]:
        return [self.size(dim) for dim in dims]

    def address(self, buffer: Hashable) -> Value:
        if buffer not in self._loaded:
            place = self.argument(Place(buffer))
            with self.at_entry():
                self._loaded[buffer] = self.load(self._places + place, "ptr")
        return self._loaded[buffer]

    def data(self, key: tuple[Hashable, ...], make: Callable[[], np.ndarray]) -> Value:
        """The address of an array made at load, such as packed weights. `key` identifies it."""
        self.shop.packed[key] = self.shop.once(key, make)
        if key not in self._loaded:
            self.packed_bytes += self.shop.packed[key].nbytes
        return self.address(key)

    def element(self, view: View, point: Sequence[Index] = ()) -> Value:
        """The address of `view[point]`, or for a range its value. Axes left out are at 0."""
        index = self.size(view.offset)
        for place, stride in zip(point, view.strides, strict=False):
            if stride != 0:
                index = index + place * self.size(stride)
        if view.buffer is None:
            return self.value(index)
        return self.address(view.buffer) + index * ITEM_SIZES[view.dtype]

    def scratch(self, size: Dim) -> Value:
        """`size` bytes of this thread's own memory, aligned to a cache line."""
        start = self.size(self.scratch_size)
        self.scratch_size += ceil_divide(size, LINE) * LINE
        with self.at_entry():
            return self._scratch + start

    def starts_group(self, tasks_per_group: Index) -> Value:
        """Whether this thread's previous task was outside this task's group of neighbours."""
        return (self.previous // tasks_per_group).differs(self.task // tasks_per_group) | (
            self.previous < 0
        )

    def charge(self, phase: Phase) -> None:
        """When timing, count the time since the last charge as `phase`. Otherwise, no code."""
        if self._last_tick is not None:
            now = self.ticks()
            self.count(phase, now - self._last_tick.get())
            self._last_tick.set(now)

    def count(self, phase: Phase, amount: Index) -> None:
        if self.shop.timed:
            self.store(
                self._clock + 8 * phase, self.load(self._clock + 8 * phase, "int64") + amount
            )

    def report(self, failed: Value, node_index: int) -> None:
        """Record a failed check. The earliest one wins, however the threads are timed."""
        with self.when(failed.any()):
            code = self.argument(Check(node_index))
            self.emit(f"atomicrmw umin {self.address(FAULT_BUFFER)}, {code} monotonic", "int64")


def split_evenly(units: int, cost: int, threads: int) -> Split:
    """Share `units` of about `cost` cycles each, in tasks long enough to be worth handing over."""
    tasks = max(1, min(units, 4 * threads if threads > 1 else 1, units * cost // 4000))
    span = -(-units // tasks)
    return Split(-(-units // span), span)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
