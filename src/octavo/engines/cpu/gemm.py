"""The kernel of a Product: Linear and convolution, in integers or floats.

A task is one *band* of rows by one *slab* of columns. The tasks of a band are neighbours, so a
thread gathers and measures a band once, and then walks the slabs while the band stays in cache.
Each six rows are multiplied by the slab and go through the epilogue while their sums are in L1.
"""

import functools
import math
from collections.abc import Callable

from octavo.engines.cpu.bands import FEWEST_ROWS, Band, LiveBand, most_rows
from octavo.engines.cpu.builder import Value
from octavo.engines.cpu.kernel import LINE, Kernel, Phase, Split, Workshop, round_up
from octavo.engines.cpu.paired import Paired
from octavo.engines.cpu.strips import CHUNK, Matrix
from octavo.engines.cpu.thin import is_thin, multiply_thin
from octavo.engines.cpu.tile_code import ROWS
from octavo.engines.cpu.tiles import six_rows, tile_rows
from octavo.engines.cpu.weights import PackedWeights
from octavo.engines.cpu.windows import fetch_row, finish_row, slab_columns
from octavo.program.dims import Dim
from octavo.program.steps import Product

_WIDEST_SLAB = 256
_PITCH = 4 * _WIDEST_SLAB + LINE
_SLAB_BYTES = 24 << 10, 50 << 10
_FEW_ROWS = 2
_RETRY_EVERY = 8  # Tiles, once two in a row were examined in vain.
_PREPARING_SLABS, _READING_ROWS = 0.25, 4
_SMALLEST_SHARED_WORK = 100_000


def gemm_kernel(step: Product, shop: Workshop, index: int) -> Kernel:
    return _Gemm(step, shop, index).k


class _Gemm:
    def __init__(self, step: Product, shop: Workshop, index: int) -> None:
        self.step, self.key = step, (step.weight, step.input.dtype, step.groups, step.zero_point)
        self.weights = weights = shop.once(
            self.key, lambda: PackedWeights(step, shop.constants[step.weight], shop.isa, _PITCH)
        )
        self.k = k = Kernel(f"gemm_{weights.fast_tile.kind}", shop, index)
        k.note = weights.note
        self.panel_bytes, self.slab = weights.panels[0].nbytes, _slab_width(weights)
        self.slabs = -(-weights.columns // self.slab)
        k.schedule = functools.partial(
            schedule_bands, step, weights.depth, most_rows(weights.depth), self.slabs
        )
        self.sums = Matrix(k.scratch(ROWS * _PITCH), _PITCH)
        # For each tile a line that says whether it may take the shortcut, and then its notes.
        stride = LINE + round_up(weights.shortcut.note_bytes, LINE) if weights.shortcut else 0
        self.verdicts = Matrix(k.scratch((most_rows(weights.depth) // ROWS + 1) * stride), stride)

        band_index, self.group, slab_index = k.unravel(k.task, [0, step.groups, self.slabs])
        kind = Band if step.live is None else LiveBand
        self.band = kind(k, step, weights.dtype, weights.depth, band_index, self.group)
        with k.when(k.starts_group(self.slabs)):
            self.band.gather()
            self.examine_band()
        k.charge(Phase.PACK)
        self.multiply(slab_index * self.slab)

    def examine_band(self) -> None:
        k, band, shortcut = self.k, self.band, self.weights.shortcut
        if shortcut:
            # A row or two wait for the weights, and do better without reading the seeds too.
            k.store(self.verdicts.start, k.value(False, "bool"))
            failures = k.variable(0)
            with k.when(band.count > _FEW_ROWS), tile_rows(k, band.count) as (number, row, rows):
                lines, verdict = six_rows(band.matrix, row, rows), self.verdicts.row(number)
                k.store(verdict, k.value(False, "bool"))
                with k.when((failures.get() < 2) | (number % _RETRY_EVERY).equals(0)):
                    k.store(verdict, passed := shortcut.examine(k, self.key, lines, verdict + LINE))
                    failures.set(k.select(passed, 0, failures.get() + 1))

    def multiply(self, column: Value) -> None:
        k, band, weights, tile = self.k, self.band, self.weights, self.weights.tile
        width = slab_columns(k, weights.columns, self.slab, column)
        panel = self.group * (len(weights.panels) // self.step.groups) + column // tile.columns
        start = k.data((*self.key, "panels"), lambda: weights.panels) + panel * self.panel_bytes
        first = self.group * weights.columns + column
        if is_thin(self.step, weights):
            multiply_thin(band, weights, Matrix(start, self.panel_bytes), first, width)
            return
        # The next slab is fetched bit by bit, over all the tiles of this one.
        size = self.slab // tile.columns * self.panel_bytes
        ahead = tile.prefetch(k, size, weights.depth, width, band.count)
        with tile_rows(k, band.count) as (number, row, rows):
            verdict, extent = self.verdicts.row(number), (rows, weights.depth, width)
            operands = band.matrix.from_row(row), Matrix(start, self.panel_bytes), self.sums
            function = self.choose_function(verdict)
            with k.loop(0, rows) as line:
                fetch_row(k, self.step, band.output_row(row + line), first, self.slab)
            tile.multiply(
                k, extent, *operands, ahead(start + size, number), verdict + LINE, function
            )
            if isinstance(weights.shortcut, Paired):
                with k.when(k.load(verdict, "bool")):
                    weights.shortcut.add_outliers(k, tile, extent, operands, verdict + LINE)
            k.charge(Phase.GEMM)
            with k.loop(0, rows) as line:
                place = band.output_row(row + line), first
                finish_row(k, self.step, *place, width, self.sums.row(line), self.slab)
            k.charge(Phase.EPILOGUE)

    def choose_function(self, verdict: Value) -> Value:
        k, weights = self.k, self.weights
        if not weights.shortcut:
            return weights.tile.address(k)
        passed = k.load(verdict, "bool")
        k.count(Phase.TILES, 1)
        k.count(Phase.SLOW_TILES, (~passed & (self.band.count > _FEW_ROWS)).to("int64"))
        return k.select(passed, weights.fast_tile.address(k), weights.tile.address(k))


def _slab_width(weights: PackedWeights) -> int:
    """As many columns as stay in L1. Failing that, 64, which fill a line of the output, or else
    as many as leave room in L2 for the band and the next slab."""
    panel, column_bytes = weights.tile.columns, weights.depth * weights.tile.lane_bytes // 4
    in_l1, in_l2 = (size // column_bytes for size in _SLAB_BYTES)
    wanted = min(in_l1 // 64 * 64, _WIDEST_SLAB) or min(64, in_l2)
    unit = math.lcm(panel, CHUNK)
    return min(max(unit, wanted // unit * unit), round_up(weights.columns, panel))


def schedule_bands(
    step: Product, depth: int, most: int, slabs: int, size: Callable[[Dim], int], threads: int
) -> Split:
    total, columns = map(size, step.store.view.shape)
    bands, tasks_per_band = -(-total // most), step.groups * slabs
    shared = threads > 1 and total * columns * depth >= _SMALLEST_SHARED_WORK

    def time(count: int) -> float:
        """Each band reads all the weights, and each thread that shares a band prepares it."""
        turns = -(-count * tasks_per_band // threads)
        return (turns + _PREPARING_SLABS) * (-(-total // count) + _READING_ROWS)

    if shared and total >= threads * FEWEST_ROWS:  # A thread then keeps its rows from step to step.
        bands = round_up(bands, threads)
    elif shared:
        bands = min(range(bands, max(bands, min(threads, total // ROWS)) + 1), key=time)
    span = -(-total // bands)
    return Split(-(-total // span) * tasks_per_band, span, shared)
