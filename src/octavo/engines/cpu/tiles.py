"""The GEMM driver's inner function, shared by Linear, convolution, Winograd and attention.

A *panel* holds the weights of one tile's columns, step by step: for each four bytes of a row of
activations, one 32-bit lane a column. The function multiplies up to six rows by some panels and
leaves 32-bit sums in memory.

A *block* is 32 bytes of a row, or eight steps. AVX2's fastest kernel adds a block in 16-bit lanes
before it widens; `short_sums.py` says when that is exact.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import Builder, Index, Value, Variable
from octavo.engines.cpu.compiler import Function
from octavo.engines.cpu.isa import Isa
from octavo.engines.cpu.kernel import LINE, Kernel, round_up

ROWS = 6
BLOCK = 32

Kind: TypeAlias = Literal["bytes", "short_sums", "words", "floats", "floats_by_bytes"]
_Cell: TypeAlias = tuple[int, int]  # A row, and a vector of columns.


class Matrix(NamedTuple):
    """Rows, or panels, that are `stride` bytes apart."""

    start: Value
    stride: Index

    def row(self, index: Index) -> Value:
        return self.start + index * self.stride

    def from_row(self, index: Index) -> "Matrix":
        return Matrix(self.row(index), self.stride)


class Prefetch(NamedTuple):
    """For each block, the tile asks for the lines at `start` and moves on by `advance`."""

    start: Value
    advance: Index


class _Arguments(NamedTuple):
    rows: Value
    depth: Value
    panels: Value
    left: Matrix
    weights: Matrix
    sums: Matrix
    ahead: Prefetch
    seeds: Value


@dataclass(frozen=True)
class Tile:
    """One variant of the function. `pitch` builds in the stride of the sums, unless it is 0."""

    isa: Isa
    kind: Kind
    vectors: int
    seeded: bool = False
    pitch: int = 0

    @classmethod
    def covering(cls, isa: Isa, kind: Kind, columns: int, pitch: int = 0) -> "Tile":
        """The widest tile that `columns` columns can fill."""
        return cls(isa, kind, min(isa.vectors, -(-columns // isa.lanes)), pitch=pitch)

    @property
    def columns(self) -> int:
        return self.isa.lanes * self.vectors

    @property
    def name(self) -> str:
        return f"tile_{self.kind}_{ROWS}x{self.columns}{'_seeded' * self.seeded}_{self.isa.name}"

    @property
    def lane_bytes(self) -> int:
        return 1 if self.kind == "floats_by_bytes" else 4

    def address(self, k: Kernel) -> Value:
        k.tiles.add(self)
        return k.argument(_compiled(self), "ptr")

    def multiply(
        self,
        k: Kernel,
        size: tuple[Index, Index, Index],
        left: Matrix,
        weights: Matrix,
        sums: Matrix,
        ahead: Prefetch | None = None,
        seeds: Value | None = None,
        function: Value | None = None,
    ) -> None:
        """Call the function, or `function` in its place, for (rows, depth in bytes, columns).

        Whole panels of sums are written. A seeded tile's sums start from `seeds`, one a column.
        For short sums each panel has a row of seeds for each block, and then one for the steps
        that are left over.
        """
        rows, depth, columns = size
        panels, unused = (columns + self.columns - 1) // self.columns, weights.start
        extras = *(ahead or (unused, 0)), unused if seeds is None else seeds
        callee = self.address(k) if function is None else function
        k.call(callee, [rows, depth, panels, *left, *weights, *sums, *extras])

    def prefetch(
        self,
        k: Kernel,
        start: Value,
        size: int,
        depth: int,
        columns: Index,
        tile: Value,
        tiles: Value,
    ) -> Prefetch:
        """The share of one of `tiles` calls in fetching `size` bytes, a little for each block."""
        blocks = (columns + self.columns - 1) // self.columns * max(1, depth // BLOCK)
        advance = k.minimum(size // (tiles * blocks) + 1, LINE * self.prefetched_lines)
        return Prefetch(start + tile * blocks * advance, advance)

    @property
    def prefetched_lines(self) -> int:
        """Lines asked for in each block: enough that four tiles fetch as much as one reads."""
        return -(-self.columns * self.lane_bytes * (BLOCK // 4) // (4 * LINE))

    def pack(self, weight: np.ndarray) -> np.ndarray:
        """[..., N, K] to [..., panels, steps, columns, lane], padded with zeros."""
        per_lane = self.lane_bytes // weight.itemsize
        *batch, n, k = weight.shape
        depth = round_up(k, per_lane)
        padding = [(0, 0)] * len(batch) + [(0, -n % self.columns), (0, depth - k)]
        weight = np.pad(weight, padding) if np.any(padding) else np.ascontiguousarray(weight)
        lanes = weight.view(f"int{8 * self.lane_bytes}")
        return lanes.reshape(*batch, -1, self.columns, depth // per_lane).swapaxes(-1, -2)


@contextmanager
def tile_rows(k: Kernel, count: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Cut `count` rows into tiles, as (number, first row, rows).

    A tile of one or two rows would wait on its loads, so the one before it gives up some.
    """
    number, first = k.variable(0), k.variable(0)
    with k.repeat_while(lambda: first.get() < count):
        left = count - first.get()
        rows = k.select((left > ROWS) & (left < ROWS + 3), 4, k.minimum(left, ROWS))
        yield number.get(), first.get(), rows
        number.set(number.get() + 1)
        first.set(first.get() + rows)


@functools.cache
def _compiled(tile: Tile) -> Function:
    return Function(tile.name, tile.isa, functools.partial(tile_ir, tile), recipe=tile)


def tile_ir(tile: Tile) -> str:
    k = Builder(tile.name, *["int64"] * 3, *["ptr", "int64"] * 4, "ptr")
    p = k.parameters
    call = _Arguments(
        p[0],
        p[1],
        p[2],
        Matrix(*p[3:5]),
        Matrix(*p[5:7]),
        Matrix(*p[7:9]),
        Prefetch(*p[9:11]),
        p[11],
    )
    for rows in range(ROWS, 0, -1):
        with k.when(call.rows.equals(rows)):
            writer = _TileWriter(k, tile, call, rows)
            with k.loop(0, call.panels) as panel:
                (writer.short_sums if tile.kind == "short_sums" else writer.long_sums)(panel)
    return k.ir()


class _TileWriter:
    def __init__(self, k: Builder, tile: Tile, call: _Arguments, rows: int) -> None:
        self.k, self.tile, self.call, self.lanes = k, tile, call, tile.isa.lanes
        self.cells = [(row, vector) for row in range(rows) for vector in range(tile.vectors)]
        self.rows = [call.left.row(row) for row in range(rows)]
        self.ahead = k.variable(call.ahead.start)

    def long_sums(self, panel: Value) -> None:
        """The sums stay in registers, 32 bits wide."""
        starts = self.seeds(panel)
        sums = {cell: self.k.variable(starts[cell[1]]) for cell in self.cells}
        with self.k.loop(0, self.call.depth & -BLOCK, BLOCK) as offset:
            self.block(panel, offset, functools.partial(self.add_long, sums))
        self.finish(panel, sums)

    def short_sums(self, panel: Value) -> None:
        """The 16-bit sums of a block stay in registers, and the 32-bit sums in memory."""
        k, blocks = self.k, self.call.depth // BLOCK
        starts = self.seeds(panel * (blocks + 1) + blocks)
        for cell in self.cells:
            k.store(self.sum_address(panel, cell), starts[cell[1]])
        with k.loop(0, blocks) as block:
            seeds = self.seeds(panel * (blocks + 1) + block)
            shorts = {
                cell: seeds[cell[1]].bits_as("int16") for cell in self.cells if self.tile.seeded
            }

            def add(cell: _Cell, a: Value, w: Value) -> None:
                pairs = dots.avx2_pair_sums(a, w)
                shorts[cell] = dots.avx2_add(shorts[cell], pairs) if cell in shorts else pairs

            self.block(panel, block * BLOCK, add)
            for cell in self.cells:
                address = self.sum_address(panel, cell)
                k.store(address, dots.avx2_widen(shorts[cell]) + k.load(address, "int32", 8))
        with k.when((self.call.depth % BLOCK).differs(0)):
            so_far = {
                cell: k.load(self.sum_address(panel, cell), "int32", 8) for cell in self.cells
            }
            self.finish(panel, {cell: k.variable(value) for cell, value in so_far.items()})

    def seeds(self, row: Value) -> list[Value]:
        if self.tile.seeded:
            return self.vectors(self.call.seeds + row * (4 * self.tile.columns), "int32")
        dtype = "float32" if self.tile.kind.startswith("floats") else "int32"
        return [self.k.value(0, dtype, self.lanes)] * self.tile.vectors

    def add_long(self, sums: dict[_Cell, Variable], cell: _Cell, a: Value, w: Value) -> None:
        isa = self.tile.isa
        others = {
            "words": isa.words,
            "floats": dots.floats,
            "floats_by_bytes": dots.floats_by_bytes,
        }
        sums[cell].set(others.get(self.tile.kind, isa.bytes)(sums[cell].get(), a, w))

    def finish(self, panel: Value, sums: dict[_Cell, Variable]) -> None:
        """Add the steps after the last whole block, and store the sums."""
        with self.k.loop(self.call.depth & -BLOCK, self.call.depth, 4) as offset:
            self.step(panel, offset, 0, functools.partial(self.add_long, sums))
        for cell in self.cells:
            self.k.store(self.sum_address(panel, cell), sums[cell].get())

    def block(self, panel: Value, offset: Value, add: Callable[..., None]) -> None:
        for line in range(self.tile.prefetched_lines):
            self.k.prefetch(self.ahead.get() + line * LINE)
        self.ahead.set(self.ahead.get() + self.call.ahead.advance)
        for index in range(BLOCK // 4):
            self.step(panel, offset, index, add)

    def step(self, panel: Value, offset: Value, index: int, add: Callable[..., None]) -> None:
        k, width = self.k, self.tile.columns * self.tile.lane_bytes
        start = self.call.weights.row(panel) + offset * (width // 4)
        weights = self.vectors(start + index * width, f"int{8 * self.tile.lane_bytes}")
        for row, left in enumerate(self.rows):
            a = k.load(left + offset + 4 * index, "int32").spread(self.lanes)
            for vector, w in enumerate(weights):
                add((row, vector), a, w)

    def vectors(self, start: Value, dtype: str) -> list[Value]:
        size = self.lanes * np.dtype(dtype).itemsize
        return [self.k.load(start + v * size, dtype, self.lanes) for v in range(self.tile.vectors)]

    def sum_address(self, panel: Value, cell: _Cell) -> Value:
        row, vector = cell
        start = self.call.sums.start + panel * (4 * self.tile.columns)
        return start + (row * (self.tile.pitch or self.call.sums.stride) + 4 * vector * self.lanes)
