"""The kernel of a Product: Linear and convolution, in integers or floats.

A task is one *band* of rows by one *slab* of columns. The tasks of a band are neighbours, so a
thread gathers and measures a band once, and then walks the slabs while the band stays in cache.
Each six rows are multiplied by the slab and go through the epilogue while their sums are in L1.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from octavo.engines.cpu.builder import Value
from octavo.engines.cpu.kernel import LINE, Kernel, Split, Workshop, round_up
from octavo.engines.cpu.patches import Patches
from octavo.engines.cpu.rows import CHUNK, Row
from octavo.engines.cpu.short_sums import largest_square_norm, measure_groups
from octavo.engines.cpu.tiles import ROWS, Kind, Matrix, Tile
from octavo.engines.cpu.windows import finish_row, output_rows
from octavo.program.dims import Dim
from octavo.program.steps import Product
from octavo.program.views import ITEM_SIZES

_WIDEST_SLAB = 256
_PITCH = 4 * _WIDEST_SLAB + LINE
_SLAB_BYTES = 24 << 10
_BAND_BYTES = 160 << 10
_FEWEST_ROWS, _MOST_ROWS = 8 * ROWS, 32 * ROWS  # Fewer rows do not pay for reading the weights.
_SMALLEST_SHARED_WORK = 200_000

_KINDS: dict[tuple[str, str], Kind] = {
    ("uint8", "int8"): "bytes",
    ("int16", "int8"): "words",
    ("float32", "int8"): "floats_by_bytes",
    ("float32", "float32"): "floats",
}


class _Weights:
    """A layer's weights as panels, with the tiles that may multiply them and their seeds."""

    def __init__(self, step: Product, shop: Workshop) -> None:
        weight = shop.constants[step.weight]
        self.columns = len(weight) // step.groups
        matrix = weight.reshape(step.groups, self.columns, -1)
        kind = _KINDS[step.input.dtype, weight.dtype.name]
        tile = Tile.covering(shop.isa, kind, self.columns, _PITCH)
        self.tile = replace(tile, seeded=step.zero_point != 0)
        self.panels = np.ascontiguousarray(
            tile.pack(matrix.astype(np.int16) if kind == "words" else matrix)
        )
        self.depth = 4 * self.panels.shape[-2]
        self.panel_bytes = self.panels[0, 0].nbytes
        self.seeds = np.zeros(self.panels[:, :, 0].shape, np.int32)
        if step.zero_point:
            sums = matrix.sum(axis=-1, dtype=np.int32)
            self.seeds.reshape(step.groups, -1)[:, : self.columns] = -step.zero_point * sums
        self.short_tile = None
        if kind == "bytes" and shop.isa.short_sums:
            groups = measure_groups(self.panels)
            if groups.pairs_fit:
                self.tile = replace(self.tile, kind="bounded_pairs")
                self.short_tile = replace(self.tile, kind="short_sums")
                self.short_limit = groups.activation_limit
                self.short_seeds = groups.sums * np.int16(-step.zero_point)


def gemm_kernel(step: Product, shop: Workshop, index: int) -> Kernel:
    key = (step.weight, step.input.dtype, step.groups, step.zero_point)
    weights = shop.once(key, lambda: _Weights(step, shop))
    tile, short_tile, depth, columns = (
        weights.tile,
        weights.short_tile,
        weights.depth,
        weights.columns,
    )
    k = Kernel(f"gemm_{(short_tile or tile).kind}", shop, index)

    unit = int(np.lcm(LINE, tile.columns))
    slab = _SLAB_BYTES * tile.columns // weights.panel_bytes // unit * unit
    slab = min(max(unit, slab), _WIDEST_SLAB // unit * unit, round_up(columns, tile.columns))
    slabs, panels_per_group = -(-columns // slab), weights.panels.shape[1]
    most_rows = min(max(_BAND_BYTES // depth // ROWS * ROWS, _FEWEST_ROWS), _MOST_ROWS)
    patches = Patches(k, step, depth, most_rows)
    sums, verdicts = k.scratch(ROWS * _PITCH), k.scratch(most_rows)

    band, group, slab_index = k.unravel(k.task, [0, step.groups, slabs])
    first = band * k.span
    count = k.minimum(k.span, k.size(output_rows(step)) - first)
    left = patches.start(first, group)
    with k.when(k.starts_group(slabs)):
        patches.gather(first, count, group)
        if short_tile:
            with k.loop(0, count, ROWS) as row:
                rows, start = k.minimum(ROWS, count - row), left + row * patches.stride
                norm = largest_square_norm(k, start, patches.stride, rows, depth, step.zero_point)
                k.store(verdicts + row, norm <= k.argument(weights.short_limit))

    column = slab_index * slab
    width = k.minimum(slab, columns - column) if columns % slab else slab
    panel_index = group * panels_per_group + column // tile.columns
    panel = k.data((*key, "panels"), lambda: weights.panels) + panel_index * weights.panel_bytes

    def seeds(name: str, table: np.ndarray) -> Value:
        if not tile.seeded:
            return panel
        return k.data((*key, name), lambda: table) + panel_index * table[0, 0].nbytes

    # The next slab is fetched bit by bit, over all the tiles of this one.
    slab_bytes = slab // tile.columns * weights.panel_bytes
    with k.loop(0, count, ROWS) as row:
        function, tile_seeds = tile.address(k), seeds("seeds", weights.seeds)
        if short_tile:
            short = k.load(verdicts + row, "bool")
            function = k.select(short, short_tile.address(k), function)
            tile_seeds = k.select(short, seeds("short seeds", weights.short_seeds), tile_seeds)
        rows, tiles = k.minimum(ROWS, count - row), (count + ROWS - 1) // ROWS
        ahead = tile.prefetch(k, panel + slab_bytes, slab_bytes, depth, width, row // ROWS, tiles)
        operands = (
            Matrix(left + row * patches.stride, patches.stride),
            Matrix(panel, weights.panel_bytes),
        )
        tile.multiply(
            k, (rows, depth, width), *operands, Matrix(sums, _PITCH), ahead, tile_seeds, function
        )
        with k.loop(0, rows) as line:
            span = Row(1, width, slab, whole=columns % CHUNK == slab % CHUNK == 0)
            place = group * columns + column
            finish_row(k, step, first + row + line, place, span, sums + line * _PITCH)

    rows_in_all, tasks_per_band = output_rows(step), step.groups * slabs
    work_per_row = step.groups * columns * depth * ITEM_SIZES[step.input.dtype]

    def schedule(size: Callable[[Dim], int], threads: int) -> Split:
        total = size(rows_in_all)
        bands = -(-total // most_rows)
        shared = threads > 1 and total * work_per_row >= _SMALLEST_SHARED_WORK
        if shared and total >= threads * (_FEWEST_ROWS if tasks_per_band >= threads else ROWS):
            bands = round_up(bands, threads)
        span = round_up(-(-total // bands), ROWS)
        return Split(-(-total // span) * tasks_per_band, span, shared)

    k.schedule = schedule
    return k
