"""The GEMM driver's inner function, shared by Linear, convolution, Winograd and attention.

A *panel* holds the weights of one tile's columns, step by step: for each four bytes of a row of
activations, one 32-bit lane a column. The function multiplies up to six rows by some panels and
leaves 32-bit sums in memory.

A *block* is 32 bytes of a row, or eight steps. AVX2's fastest kernel adds a block in 16-bit lanes
before it widens; `short_sums.py` says when that is exact.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import Builder, Index, Value
from octavo.engines.cpu.compiler import function_address
from octavo.engines.cpu.isa import Isa
from octavo.engines.cpu.kernel import LINE, Kernel, round_up

ROWS = 6
BLOCK = 32

Kind: TypeAlias = Literal[
    "bytes", "bounded_pairs", "short_sums", "words", "floats", "floats_by_bytes"
]


class Matrix(NamedTuple):
    """Rows, or panels, that are `stride` bytes apart."""

    start: Value
    stride: Index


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

        An integer depth is a multiple of the block. Whole panels of sums are written.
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
        depth = k if per_lane == 1 else round_up(k, BLOCK // weight.itemsize)
        padding = [(0, 0)] * len(batch) + [(0, -n % self.columns), (0, depth - k)]
        weight = np.pad(weight, padding) if np.any(padding) else np.ascontiguousarray(weight)
        lanes = weight.view(f"int{8 * self.lane_bytes}")
        return lanes.reshape(*batch, -1, self.columns, depth // per_lane).swapaxes(-1, -2)


@functools.cache
def _compiled(tile: Tile) -> int:
    return function_address(tile_ir(tile), tile.name, tile.isa)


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
        self.rows = [call.left.start + row * call.left.stride for row in range(rows)]
        self.ahead = k.variable(call.ahead.start)

    def long_sums(self, panel: Value) -> None:
        """The sums stay in registers, 32 bits wide."""
        k, tile, depth = self.k, self.tile, self.call.depth
        floating = tile.kind.startswith("floats")
        step = {
            "bytes": tile.isa.bytes,
            "words": tile.isa.words,
            "bounded_pairs": dots.avx2_bounded_pairs,
            "floats": dots.floats,
            "floats_by_bytes": dots.floats_by_bytes,
        }[tile.kind]
        starts = [k.value(0, "float32" if floating else "int32", self.lanes)] * tile.vectors
        if tile.seeded:
            starts = self.vectors(self.call.seeds + panel * (4 * tile.columns), "int32")
        sums = {cell: k.variable(starts[cell[1]]) for cell in self.cells}

        def add(cell: tuple[int, int], a: Value, w: Value) -> None:
            sums[cell].set(step(sums[cell].get(), a, w))

        whole = depth & -BLOCK if floating else depth
        with k.loop(0, whole, BLOCK) as offset:
            self.block(panel, offset, add)
        if floating:
            with k.loop(whole, depth, 4) as offset:
                self.step(panel, offset, 0, add)
        for cell in self.cells:
            k.store(self.sum_address(panel, cell), sums[cell].get())

    def short_sums(self, panel: Value) -> None:
        """The 16-bit sums of a block stay in registers, and the 32-bit sums in memory."""
        k, tile = self.k, self.tile
        for cell in self.cells:
            k.store(self.sum_address(panel, cell), k.value(0, "int32", self.lanes))
        with k.loop(0, self.call.depth, BLOCK) as offset:
            shorts = {}
            if tile.seeded:
                place = (panel * self.call.depth + offset) * (4 * tile.columns // BLOCK)
                seeds = self.vectors(self.call.seeds + place, "int32")
                shorts = {cell: seeds[cell[1]].bits_as("int16") for cell in self.cells}

            def add(cell: tuple[int, int], a: Value, w: Value) -> None:
                pairs = dots.avx2_pair_sums(a, w)
                shorts[cell] = dots.avx2_add(shorts[cell], pairs) if cell in shorts else pairs

            self.block(panel, offset, add)
            for cell in self.cells:
                address = self.sum_address(panel, cell)
                k.store(address, dots.avx2_widen(shorts[cell]) + k.load(address, "int32", 8))

    def block(self, panel: Value, offset: Value, add: Callable[..., None]) -> None:
        for line in range(self.tile.prefetched_lines):
            self.k.prefetch(self.ahead.get() + line * LINE)
        self.ahead.set(self.ahead.get() + self.call.ahead.advance)
        for index in range(BLOCK // 4):
            self.step(panel, offset, index, add)

    def step(self, panel: Value, offset: Value, index: int, add: Callable[..., None]) -> None:
        k, width = self.k, self.tile.columns * self.tile.lane_bytes
        start = self.call.weights.start + panel * self.call.weights.stride + offset * (width // 4)
        weights = self.vectors(start + index * width, f"int{8 * self.tile.lane_bytes}")
        for row, left in enumerate(self.rows):
            a = k.load(left + offset + 4 * index, "int32").spread(self.lanes)
            for vector, w in enumerate(weights):
                add((row, vector), a, w)

    def vectors(self, start: Value, dtype: str) -> list[Value]:
        size = self.lanes * np.dtype(dtype).itemsize
        return [self.k.load(start + v * size, dtype, self.lanes) for v in range(self.tile.vectors)]

    def sum_address(self, panel: Value, cell: tuple[int, int]) -> Value:
        row, vector = cell
        start = self.call.sums.start + panel * (4 * self.tile.columns)
        return start + (row * (self.tile.pitch or self.call.sums.stride) + 4 * vector * self.lanes)
