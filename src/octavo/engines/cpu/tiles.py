"""The GEMM driver's inner function, shared by Linear, convolution, Winograd and attention.

A *panel* holds the weights of one tile's columns, step by step: for each four bytes of a row of
activations, one 32-bit lane a column. Rows of *seeds*, from which sums start, may follow its last
step. The function multiplies up to six rows by some panels and leaves 32-bit sums in memory.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.compiler import Function
from octavo.engines.cpu.isa import Isa
from octavo.engines.cpu.kernel import LINE, Kernel, round_up
from octavo.engines.cpu.strips import Matrix
from octavo.engines.cpu.tile_code import BLOCK, ROWS, STEPS, Prefetch, tile_ir

_TIME_PER_COLUMN = {1: 1.25, 2: 1.05, 3: 1.02, 4: 1.0}  # By a tile's vectors.

Kind: TypeAlias = Literal[
    "bytes",
    "short_sums",
    "paired",
    "words",
    "paired_words",
    "words_by_bytes",
    "floats",
    "floats_by_bytes",
]


@dataclass(frozen=True)
class Tile:
    """One variant of the function. `pitch` builds in the stride of the sums, and `depth` the
    length of the rows, unless they are 0.

    A `seeded` tile's panels have seeds. The first row is for plain sums, and the rest for the
    faster function.
    """

    isa: Isa
    kind: Kind
    vectors: int
    seeded: bool = False
    pitch: int = 0
    depth: int = 0

    @classmethod
    def covering(cls, isa: Isa, kind: Kind, columns: int, pitch: int = 0) -> "Tile":
        """The tile that takes least time over `columns` columns, with what it pads them to."""

        def time(vectors: int) -> float:
            return round_up(columns, vectors * isa.lanes) * _TIME_PER_COLUMN[vectors]

        return cls(isa, kind, min(range(isa.vectors, 0, -1), key=time), pitch=pitch)

    @property
    def columns(self) -> int:
        return self.isa.lanes * self.vectors

    @property
    def name(self) -> str:
        return f"tile_{self.kind}_{ROWS}x{self.columns}{'_seeded' * self.seeded}_{self.isa.name}"

    @property
    def lane_bytes(self) -> int:
        return {"floats_by_bytes": 1, "words_by_bytes": 2}.get(self.kind, 4)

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
        notes: Value | None = None,
        function: Value | None = None,
    ) -> None:
        """Call the function, or `function` in its place, for (rows, depth in bytes, columns).

        Whole panels of sums are written.
        """
        rows, depth, columns = size
        panels, unused = (columns + self.columns - 1) // self.columns, weights.start
        extras = *(ahead or (unused, 0)), unused if notes is None else notes
        callee = self.address(k) if function is None else function
        k.call(callee, [rows, depth, panels, *left, *weights, *sums, *extras])

    def prefetch(
        self, k: Kernel, size: int, depth: int, columns: Index, rows: Value
    ) -> Callable[[Value, Value], Prefetch]:
        """Shares out the fetching of `size` bytes among the tiles of `rows` rows, block by block.

        The result takes where the bytes start, and a tile's number.
        """
        blocks = (columns + self.columns - 1) // self.columns * max(1, depth // BLOCK)
        tiles = k.maximum(1, (rows + ROWS - 1) // ROWS)
        advance = k.minimum(size // (tiles * blocks) + 1, LINE * self.prefetched_lines)
        return lambda start, tile: Prefetch(start + tile * (blocks * advance), advance)

    @property
    def prefetched_lines(self) -> int:
        """Lines asked for in each block: enough that four tiles fetch as much as one reads."""
        return -(-self.columns * self.lane_bytes * STEPS // (4 * LINE))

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


def six_rows(matrix: Matrix, first: Value, rows: Value) -> list[Value]:
    """The addresses of a tile's rows. A short tile repeats its last."""
    return [matrix.row(first + matrix.start.k.minimum(line, rows - 1)) for line in range(ROWS)]


@functools.cache
def _compiled(tile: Tile) -> Function:
    return Function(tile.name, tile.isa, functools.partial(tile_ir, tile), recipe=tile)
