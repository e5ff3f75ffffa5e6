"""The kernel of a 3x3 convolution by Winograd's F(4x4, 3x3): a quarter of the products, and exact.

Each frequency is an int16 GEMM. Tasks are bands of patches by slabs of columns, as in `gemm.py`.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from octavo.engines.cpu import patches
from octavo.engines.cpu.builder import Value
from octavo.engines.cpu.kernel import LINE, Kernel, Phase, Split, Workshop, round_up
from octavo.engines.cpu.paired import TERM_BYTES, column_terms, note_word_terms
from octavo.engines.cpu.strips import CHUNK, Chunk, Matrix, Strip, for_chunks
from octavo.engines.cpu.tile_code import ROWS
from octavo.engines.cpu.tiles import Tile, six_rows, tile_rows
from octavo.engines.cpu.windows import filler, slab_columns
from octavo.program.dims import Dim, product
from octavo.program.steps import Product

# With few channels the transforms cost more than they save. With many, the weights, which grow
# eightfold, take longer to read than the direct kernel takes on the small maps that they meet.
_FEWEST_CHANNELS = 32
_BAND_BYTES = 232 << 10


def winograd_time(step: Product, shop: Workshop) -> float:
    """As a share of the direct kernel's."""
    weight, window = shop.constants[step.weight], step.window
    columns, channels = len(weight), weight.shape[-1]
    share = columns * channels / max(1, shop.isa.winograd_weights)
    suits = min(columns, channels) >= _FEWEST_CHANNELS and share <= 1
    if suits and (window.kernel, window.stride) == ((3, 3), (1, 1)):
        return 0.5 + 0.3 * share if patches.is_exact(step, weight) else math.inf
    return math.inf


def _pack(weight: np.ndarray, tile: Tile, slab: int) -> np.ndarray:
    """[N, 3, 3, C] to panels, as [slabs * 36 * panels, steps and seeds, columns]."""
    padding = [(0, -len(weight) % slab), (0, 0), (0, 0), (0, -weight.shape[-1] % CHUNK)]
    spectra = patches.transform_weights(np.pad(weight, padding))
    panels = tile.pack(spectra.reshape(-1, slab, *spectra.shape[1:]).swapaxes(1, 2))
    panels = np.ascontiguousarray(panels).reshape(-1, *panels.shape[-2:])
    return np.hstack([panels, -column_terms(panels, "int16")]) if tile.seeded else panels


def winograd_kernel(step: Product, shop: Workshop, index: int) -> Kernel:
    return _Winograd(step, shop, index).k


class _Winograd:
    def __init__(self, step: Product, shop: Workshop, index: int) -> None:
        self.step, self.weight = step, shop.constants[step.weight]
        is_paired = shop.isa.paired and patches.may_pair(self.weight)
        self.k = k = Kernel("winograd_paired" if is_paired else "winograd", shop, index)
        self.columns, self.channels = len(self.weight), self.weight.shape[-1]
        self.slab = round_up(2 * CHUNK, Tile.covering(k.isa, "words", self.columns).columns)
        self.tile = Tile.covering(k.isa, "words", self.columns, pitch=4 * self.slab)
        if is_paired:
            self.tile = replace(self.tile, kind="paired_words", seeded=True)
        self.depth = 2 * round_up(self.channels, CHUNK)
        most = min(max(_BAND_BYTES // (36 * self.depth), 3 * ROWS), 5 * ROWS)
        # Planes are an odd number of lines apart, so that the 36 of them spread over cache sets.
        self.spectrum = round_up(most * self.depth, LINE) | LINE
        self.plane = round_up(most * 4 * self.slab, LINE) | LINE
        self.spectra, self.products = k.scratch(36 * self.spectrum), k.scratch(36 * self.plane)
        self.halfway, self.pixels = k.scratch(24 * 4 * self.slab), k.scratch(16 * 4 * self.slab)
        self.addresses = k.scratch(36 * 8)
        self.terms = Matrix(k.scratch(36 * TERM_BYTES * (most // ROWS + 1)), 36 * TERM_BYTES)

        grid, slabs = patches.patch_grid(step, 4), -(-self.columns // self.slab)
        band, slab_index = k.unravel(k.task, [0, slabs])
        first = band * k.span
        count = k.minimum(k.span, k.size(product(grid)) - first)
        self.is_new_band = k.starts_group(slabs)
        with k.when(self.is_new_band), k.grid(k.sizes(grid), first, count) as (row, point):
            self.transform_patch(row, point)
        k.charge(Phase.PACK)
        self.multiply(slab_index, count)
        k.charge(Phase.GEMM)
        column, sums = slab_index * self.slab, Matrix(self.pixels, 4 * self.slab)
        columns = column, slab_columns(k, self.columns, self.slab, column)
        with k.grid(k.sizes(grid), first, count) as (row, point):
            self.transform_back(row)
            patches.finish_patch(k, step, point, 4, sums, columns, self.slab)
        k.charge(Phase.EPILOGUE)

        def schedule(size: Callable[[Dim], int], threads: int) -> Split:
            total = size(product(grid))
            bands = -(-total // most)
            if bands > 1 or slabs < threads:
                bands = round_up(bands, threads)
            span = min(most, max(-(-total // bands), ROWS))
            return Split(-(-total // span) * slabs, span)

        k.schedule = schedule

    def transform_patch(self, row: Value, point: list[Value]) -> None:
        k, step, view = self.k, self.step, self.step.input
        blank = filler(k, "uint8", step.zero_point, self.channels)
        top, left = (
            4 * place - pad for place, pad in zip(point[1:], step.window.padding, strict=True)
        )
        height, width = k.sizes(view.shape[1:3])
        with k.loop(0, 6) as y, k.loop(0, 6) as x:
            inside = (top + y).is_index_below(height) & (left + x).is_index_below(width)
            address = k.element(view, [point[0], top + y, left + x])
            k.store(self.addresses + 8 * (6 * y + x), k.select(inside, address, blank))

        def transform(chunk: Chunk) -> None:
            def pixel(y: int, x: Value) -> Value:
                return chunk.load(Strip(k.load(self.addresses + 8 * (6 * y + x), "ptr"), "uint8"))

            # Lanes past the last channel hold anything; their weights are 0.
            start = self.spectra + row * self.depth + 2 * chunk.first
            patches.transform_patch(k, pixel, step.zero_point, Matrix(start, self.spectrum))

        for_chunks(k, self.channels, transform)

    def multiply(self, slab_index: Value, count: Value) -> None:
        k, tile, column_bytes = self.k, self.tile, self.depth + 4 * self.tile.seeded
        size = self.slab * column_bytes
        weights = k.data(
            (self.step.weight, "winograd"), lambda: _pack(self.weight, tile, self.slab)
        )
        ahead = tile.prefetch(k, size, self.depth, self.slab, count)
        with k.loop(0, 36) as frequency, tile_rows(k, count) as (number, row, rows):
            panel = weights + (slab_index * 36 + frequency) * size
            left = Matrix(self.spectra + frequency * self.spectrum, self.depth)
            terms = self.terms.row(number) + frequency * TERM_BYTES
            if tile.kind == "paired_words":
                with k.when(self.is_new_band):
                    note_word_terms(k, six_rows(left, row, rows), self.depth, terms)
            tile.multiply(
                k,
                (rows, self.depth, self.slab),
                left.from_row(row),
                Matrix(panel, tile.columns * column_bytes),
                Matrix(self.products + frequency * self.plane + row * tile.pitch, tile.pitch),
                ahead(panel + 2 * size, number),
                terms,
            )

    def transform_back(self, row: Value) -> None:
        """Leave the patch's 4x4 sums in `pixels`."""
        k, lanes, pitch = self.k, self.k.isa.lanes, 4 * self.slab
        with k.loop(0, pitch, 4 * lanes) as offset:
            start = self.products + row * pitch + offset
            with k.loop(0, 6) as x:
                column = [
                    k.load(start + (6 * y + x) * self.plane, "int32", lanes) for y in range(6)
                ]
                for i, value in enumerate(patches.transform_sums(column, 4)):
                    k.store(self.halfway + (6 * i + x) * pitch + offset, value)
        with k.loop(0, 4) as y, k.loop(0, pitch, 4 * lanes) as offset:
            line = [
                k.load(self.halfway + (6 * y + x) * pitch + offset, "int32", lanes)
                for x in range(6)
            ]
            for i, value in enumerate(patches.transform_sums(line, 4)):
                k.store(self.pixels + (4 * y + i) * pitch + offset, patches.true_sum(value))
