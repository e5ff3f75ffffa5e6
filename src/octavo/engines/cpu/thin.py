"""Multiplying rows that are so short that their epilogue takes about as long as their products.

The tile is written into the kernel, and its sums go from the registers into the epilogue. That
spares storing them, and the pipes that cannot multiply finish one tile while the next begins.
"""

from octavo.engines.cpu import dots
from octavo.engines.cpu.bands import Band
from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Phase
from octavo.engines.cpu.strips import CHUNK, Matrix, joined
from octavo.engines.cpu.tile_code import ROWS
from octavo.engines.cpu.weights import PackedWeights
from octavo.engines.cpu.windows import fetch_row, finish_row, may_finish_held
from octavo.program.steps import Product

# In bytes. A Linear's float epilogue gains less, and is worth seeing apart in a profile.
_LONGEST_WINDOW, _LONGEST_ROW = 256, 60
_UNROLL_BELOW = 7
_FETCHED_AHEAD = 2 * ROWS


def is_thin(step: Product, weights: PackedWeights) -> bool:
    is_plain = weights.tile.kind in ("bytes", "words") and not (weights.shortcut or step.live)
    is_measured = weights.tile.isa.is_avx2 or weights.tile.isa.lanes == CHUNK
    is_short = weights.depth <= (_LONGEST_WINDOW if step.window.kernel else _LONGEST_ROW)
    return is_plain and is_measured and is_short and may_finish_held(step)


def multiply_thin(
    band: Band, weights: PackedWeights, panels: Matrix, column: Value, width: Index
) -> None:
    """Finish `width` columns of the band from `column`."""
    k, tile, lanes = band.k, weights.tile, band.k.isa.lanes
    dot, step_bytes = k.isa.bytes if tile.kind == "bytes" else k.isa.words, 4 * tile.columns

    def finish_tile(top: Value, rows: int, panel: Index, columns: int) -> None:
        def vectors(index: Index) -> list[Value]:
            start = panels.row(panel) + index * step_bytes
            return [k.load(start + 4 * at, "int32", lanes) for at in range(0, columns, lanes)]

        zeros = [k.value(0, "int32", lanes)] * -(-columns // lanes)
        seeds = vectors(weights.depth // 4) if tile.seeded else zeros
        sums, left = [[*map(k.variable, seeds)] for _ in range(rows)], band.matrix.from_row(top)

        def add_step(index: Index) -> None:
            right = vectors(index)
            for row, totals in enumerate(sums):
                a = k.load(left.row(row) + 4 * index, "int32").spread(lanes)
                dots.add_to_each(dot, totals, [a] * len(right), right)

        k.repeat(weights.depth // 4, add_step, _UNROLL_BELOW)
        for row, totals in enumerate(sums):
            place = band.first + top + row, column + panel * tile.columns
            fetch_row(k, band.step, place[0] + _FETCHED_AHEAD, place[1], columns)
            finish_row(k, band.step, *place, columns, joined([x.get() for x in totals]))

    whole = band.count - band.count % ROWS
    for first, stop, rows in ((0, whole, ROWS), (whole, band.count, 1)):
        with k.loop(first, stop, rows) as top:
            with k.loop(0, width // tile.columns) as panel:
                finish_tile(top, rows, panel, tile.columns)
            if rest := weights.columns % tile.columns:
                with k.when(k.value(width % tile.columns).differs(0)):
                    finish_tile(top, rows, width // tile.columns, rest)
    k.charge(Phase.GEMM)
