"""Generates the function of a `Tile`.

A *block* is 32 bytes of a row, or eight steps. Two faster functions are exact for some operands
only, and read *notes* in place of the rows: see `short_sums.py` and `paired.py`. For bytes, those
start with the six rows again, block by block, so that one pointer walks them.
"""

import itertools
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import Builder, Index, Value, Variable
from octavo.engines.cpu.kernel import LINE
from octavo.engines.cpu.strips import Matrix

if TYPE_CHECKING:
    from octavo.engines.cpu.tiles import Tile

ROWS = 6
BLOCK = 32
STEPS = BLOCK // 4
PAIRED_STEPS = ((0, 1), (2, 3), (4, 5))  # With two plain steps, they keep all four pipes busy.

_Sums: TypeAlias = list[list[Variable]]  # By row, and by vector of columns.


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
    notes: Value


def tile_ir(tile: "Tile") -> str:
    k = Builder(tile.name, *["int64"] * 3, *["ptr", "int64"] * 4, "ptr")
    p = k.parameters
    call = _Arguments(
        p[0],
        k.value(tile.depth or p[1]),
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
                special = {"short_sums": writer.short_sums, "paired": writer.paired_sums}
                special.get(tile.kind.removesuffix("_words"), writer.long_sums)(
                    call.weights.row(panel), call.sums.start + panel * (4 * tile.columns)
                )
    return k.ir()


class _TileWriter:
    def __init__(self, k: Builder, tile: "Tile", call: _Arguments, rows: int) -> None:
        self.k, self.tile, self.call, self.lanes = k, tile, call, tile.isa.lanes
        self.rows = [call.left.row(row) for row in range(rows)]
        self.ahead, self.blocks_end = k.variable(call.ahead.start), call.depth & -BLOCK
        others = {
            "words": tile.isa.words,
            "paired_words": tile.isa.words,
            "words_by_bytes": tile.isa.words,
            "floats": dots.floats,
            "floats_by_bytes": dots.floats_by_bytes,
        }
        self.long_step = others.get(tile.kind, tile.isa.bytes)
        if tile.kind == "short_sums":  # What the first run adds to, laid out as the sums are.
            with k.at_entry():
                self.zeros = k.emit(f"alloca i8, i64 {rows * tile.pitch}, align {LINE}", "ptr")
            self.store(self.zeros, self.variables([k.value(0, "int32", self.lanes)] * tile.vectors))

    def long_sums(self, weights: Value, target: Value) -> None:
        """The sums stay in registers, 32 bits wide."""
        sums = self.variables(self.seeds(weights, 0))
        with self.k.loop(0, self.blocks_end, BLOCK) as offset:
            self.block(self.long_step, sums, self.rows, weights, offset)
        self.finish(sums, weights, target)

    def paired_sums(self, weights: Value, target: Value) -> None:
        """The notes go on with each row's own term, and the last row of seeds has each column's.

        Words are read in place, so their notes have only the terms.
        """
        k, is_noted = self.k, self.tile.kind == "paired"
        starts, dtype = self.seeds(weights, int(is_noted)), "int8" if is_noted else "int16"
        terms = self.call.notes + self.blocks_end * (ROWS * is_noted)
        own = [k.load(terms + 4 * row, "int32") for row in range(len(self.rows))]
        sums = [[k.variable(start - term) for start in starts] for term in own]
        plain = range(2 * len(PAIRED_STEPS), STEPS)
        with k.loop(0, self.blocks_end, BLOCK) as offset:
            self.prefetch()
            panel = weights + offset * self.tile.columns
            if is_noted:
                rows = self.noted_rows(self.call.notes + offset * ROWS)
            else:
                rows = [row + offset for row in self.rows]
            for pair, between in itertools.zip_longest(PAIRED_STEPS, plain):
                first, second = (self.weights_at(panel, 0, index) for index in pair)
                for row, totals in zip(rows, sums, strict=True):
                    a0, a1 = (self.activations_at(row, 0, index) for index in pair)
                    for total, w0, w1 in zip(totals, first, second, strict=True):
                        factors = dots.part_sums(a0, w1, dtype), dots.part_sums(a1, w0, dtype)
                        total.set(self.long_step(total.get(), *factors))
                if between is not None:
                    self.step(self.long_step, sums, rows, panel, 0, between)
        self.finish(sums, weights, target)

    def short_sums(self, weights: Value, target: Value) -> None:
        """The 16-bit sums of a run of blocks stay in registers, and the 32-bit sums in memory.

        The notes go on to list where each run ends, or 0 for a block that is too loud. The second
        row of seeds is for the steps after the last block, and the others are running totals of
        the blocks' 16-bit seeds.
        """
        k, width = self.k, 4 * self.tile.columns
        end = self.call.notes + self.blocks_end * ROWS
        left, right, source, note = map(k.variable, (self.call.notes, weights, self.zeros, end))
        seeds = k.variable(self.seeds_at(weights, 2))

        def rows() -> list[Value]:
            return self.noted_rows(left.get())

        def advance() -> None:
            left.set(left.get() + ROWS * BLOCK)
            right.set(right.get() + width * STEPS)
            seeds.set(seeds.get() + width)

        def add_run(stop: Value) -> None:
            before, vectors = seeds.get(), self.weights_at(right.get(), 0, 0)
            lefts = (self.activations_at(row, 0, 0) for row in rows())
            shorts = [[k.variable(dots.avx2_pair_sums(a, w)) for w in vectors] for a in lefts]
            self.block(dots.avx2_shorts, shorts, rows(), right.get(), 0, first=1)
            advance()
            with k.repeat_while(lambda: left.get().differs(stop)):
                self.block(dots.avx2_shorts, shorts, rows(), right.get(), 0)
                advance()
            totals = zip(self.seed_vectors(before), self.seed_vectors(seeds.get()), strict=True)
            starts = [after.bits_as("int16") - first.bits_as("int16") for first, after in totals]
            for row, parts in enumerate(shorts):
                for vector, (part, seed) in enumerate(zip(parts, starts, strict=True)):
                    wide = dots.avx2_widen(part.get() + seed) + self.load(source.get(), row, vector)
                    k.store(self.place(target, row, vector), wide)

        with k.repeat_until(lambda: left.get().equals(end)):
            stop = k.load(note.get(), "int64")
            is_loud = k.value(False, "bool") if self.tile.seeded else stop.equals(0)
            with k.when(~is_loud):
                add_run(stop.as_address())
            with k.when(is_loud):
                sums = self.resumed(source.get(), self.seeds(weights, 0))
                with k.loop(0, BLOCK, 4) as offset:
                    self.step(self.long_step, sums, rows(), right.get(), offset, 0)
                self.store(target, sums)
                advance()
            note.set(note.get() + 8)
            source.set(target)
        with k.when((self.call.depth % BLOCK).differs(0)):
            self.finish(self.resumed(target, self.seeds(weights, 1)), weights, target)

    def noted_rows(self, block: Value) -> list[Value]:
        return [block + row * BLOCK for row in range(len(self.rows))]

    def resumed(self, start: Value, seeds: list[Value]) -> _Sums:
        return [
            [self.k.variable(self.load(start, row, v) + seed) for v, seed in enumerate(seeds)]
            for row in range(len(self.rows))
        ]

    def variables(self, starts: list[Value]) -> _Sums:
        return [[self.k.variable(start) for start in starts] for _ in self.rows]

    def seeds(self, weights: Value, row: int) -> list[Value]:
        return self.seed_vectors(self.seeds_at(weights, row))

    def seeds_at(self, weights: Value, row: int) -> Value:
        columns = self.tile.columns
        return weights + self.call.depth // 4 * (columns * self.tile.lane_bytes) + 4 * row * columns

    def seed_vectors(self, start: Value) -> list[Value]:
        if self.tile.seeded:
            return self.vectors(start, "int32")
        dtype = "float32" if self.tile.kind.startswith("floats") else "int32"
        return [self.k.value(0, dtype, self.lanes)] * self.tile.vectors

    def finish(self, sums: _Sums, weights: Value, target: Value) -> None:
        """Add the steps after the last whole block, and store the sums."""
        if self.tile.depth:
            for index in range(self.tile.depth % BLOCK // 4):
                self.step(self.long_step, sums, self.rows, weights, self.blocks_end, index)
        else:
            with self.k.loop(self.blocks_end, self.call.depth, 4) as offset:
                self.step(self.long_step, sums, self.rows, weights, offset, 0)
        self.store(target, sums)

    def prefetch(self) -> None:
        for line in range(self.tile.prefetched_lines):
            self.k.prefetch(self.ahead.get() + line * LINE)
        self.ahead.set(self.ahead.get() + self.call.ahead.advance)

    def block(
        self,
        step: dots.Step,
        sums: _Sums,
        rows: list[Value],
        weights: Value,
        offset: Index,
        first: int = 0,
    ) -> None:
        self.prefetch()
        for index in range(first, STEPS):
            self.step(step, sums, rows, weights, offset, index)

    def step(
        self,
        step: dots.Step,
        sums: _Sums,
        rows: list[Value],
        weights: Value,
        offset: Index,
        index: int,
    ) -> None:
        vectors = self.weights_at(weights, offset, index)
        for row, totals in zip(rows, sums, strict=True):
            a = self.activations_at(row, offset, index)
            dots.add_to_each(step, totals, [a] * len(vectors), vectors)

    def activations_at(self, row: Value, offset: Index, index: int) -> Value:
        return self.k.load(row + offset + 4 * index, "int32").spread(self.lanes)

    def weights_at(self, weights: Value, offset: Index, index: int) -> list[Value]:
        width = self.tile.columns * self.tile.lane_bytes
        start = weights + offset * (width // 4) + index * width
        vectors = self.vectors(start, f"int{8 * self.tile.lane_bytes}")
        if self.tile.kind == "words_by_bytes":
            return [w.bits_as("int8").to("int16").bits_as("int32") for w in vectors]
        return vectors

    def vectors(self, start: Value, dtype: str) -> list[Value]:
        size = self.lanes * np.dtype(dtype).itemsize
        return [self.k.load(start + v * size, dtype, self.lanes) for v in range(self.tile.vectors)]

    def place(self, start: Value, row: int, vector: int) -> Value:
        return start + (row * (self.tile.pitch or self.call.sums.stride) + 4 * vector * self.lanes)

    def load(self, start: Value, row: int, vector: int) -> Value:
        return self.k.load(self.place(start, row, vector), "int32", self.lanes)

    def store(self, start: Value, sums: _Sums) -> None:
        for row, totals in enumerate(sums):
            for vector, total in enumerate(totals):
                self.k.store(self.place(start, row, vector), total.get())
