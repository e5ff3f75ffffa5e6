"""3x3 convolution by Winograd's F(4x4, 3x3) in integers: a quarter of the products, and exact.

A *patch* of 6x6 inputs gives 4x4 outputs. Patch and weights are transformed to 36 *frequencies*,
each of which is an int16 GEMM over the channels. The weight transform is scaled to be whole, so
the result is 576 times the true sum, modulo 2^32. As 576 = 9 * 64 and 9 is odd, multiplying by
the inverse of 9 and shifting by 6 recovers any sum below 2^25.

Tasks are bands of patches by slabs of columns, as in `gemm.py`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from octavo.engines.cpu.builder import Value
from octavo.engines.cpu.kernel import LINE, Kernel, Phase, Split, Workshop, round_up
from octavo.engines.cpu.strips import CHUNK, Chunk, Strip, for_chunks
from octavo.engines.cpu.tiles import ROWS, Matrix, Tile, tile_rows
from octavo.engines.cpu.windows import filler, finish_row, slab_columns
from octavo.program.dims import Dim, ceil_divide, product
from octavo.program.steps import Product

# 24 times the usual G, but 6 times its last row: the output transform makes up the factor 4.
_WEIGHT_TRANSFORM = np.array(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]]
)
_INVERSE_OF_9 = pow(9, -1, 2**32)
_LARGEST_SUM = 2**25 - 1

# With few channels the transforms cost more than they save. With many, the weights, which grow
# eightfold, take longer to read than the direct kernel takes on the small maps that they meet.
_FEWEST_CHANNELS = 32
_BAND_BYTES = 232 << 10


def winograd_time(step: Product, shop: Workshop) -> float:
    """As a share of the direct kernel's."""
    if not _is_suited(step, shop):
        return math.inf
    weight = shop.constants[step.weight]
    return 0.5 + 0.3 * len(weight) * weight.shape[-1] / shop.isa.winograd_weights


def _is_suited(step: Product, shop: Workshop) -> bool:
    window, weight = step.window, shop.constants[step.weight]
    plain = window.stride == window.dilation == window.spread == (1, 1) and step.groups == 1
    if not (plain and window.kernel == (3, 3) and step.input.dtype == "uint8"):
        return False
    columns, channels = len(weight), weight.shape[-1]
    if min(columns, channels) < _FEWEST_CHANNELS or columns * channels > shop.isa.winograd_weights:
        return False
    rows = weight.reshape(columns, -1).astype(np.int32)
    up, down = rows.clip(min=0).sum(1, np.int64), -rows.clip(max=0).sum(1, np.int64)
    above, below = 255 - step.zero_point, step.zero_point
    return bool(
        np.maximum(above * up + below * down, below * up + above * down).max() <= _LARGEST_SUM
    )


def _transform_weights(weight: np.ndarray, tile: Tile, slab: int) -> np.ndarray:
    """[N, 3, 3, C] to panels, as [slabs, 36, panels, steps, columns]."""
    both_axes = np.kron(_WEIGHT_TRANSFORM, _WEIGHT_TRANSFORM).astype(np.float32)
    padding = [(0, -len(weight) % slab), (0, 0), (0, -weight.shape[-1] % CHUNK)]
    padded = np.pad(weight.reshape(len(weight), 9, -1), padding)
    spectra = (both_axes @ padded.astype(np.float32)).astype(np.int16)  # Small integers: exact.
    return tile.pack(spectra.reshape(-1, slab, 36, padded.shape[-1]).swapaxes(1, 2))


def _input_transform(d: Sequence[Value]) -> list[Value]:
    even_far, odd_far = d[4] - (d[2] << 2), d[3] - (d[1] << 2)
    even, odd = d[4] - d[2], (d[3] - d[1]) << 1
    first, last = even + ((d[0] - d[2]) << 2), d[5] - d[3] - (odd << 1)
    return [first, even_far + odd_far, even_far - odd_far, even + odd, even - odd, last]


def _output_transform(m: Sequence[Value]) -> list[Value]:
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        near_gap + (far_gap << 1),
        near_sum + (far_sum << 2),
        near_gap + (((far_gap << 1) + m[5]) << 2),
    ]


def winograd_kernel(step: Product, shop: Workshop, index: int) -> Kernel:
    return _Winograd(step, shop, index).k


class _Winograd:
    def __init__(self, step: Product, shop: Workshop, index: int) -> None:
        self.k = k = Kernel("winograd", shop, index)
        self.step, self.weight = step, shop.constants[step.weight]
        self.columns, self.channels = len(self.weight), self.weight.shape[-1]
        self.slab = round_up(2 * CHUNK, Tile.covering(k.isa, "words", self.columns).columns)
        self.tile = Tile.covering(k.isa, "words", self.columns, pitch=4 * self.slab)
        self.depth = 2 * round_up(self.channels, CHUNK)
        most = min(max(_BAND_BYTES // (36 * self.depth), 3 * ROWS), 5 * ROWS)
        # Planes are an odd number of lines apart, so that the 36 of them spread over cache sets.
        self.spectrum = round_up(most * self.depth, LINE) | LINE
        self.plane = round_up(most * 4 * self.slab, LINE) | LINE
        self.spectra, self.products = k.scratch(36 * self.spectrum), k.scratch(36 * self.plane)
        self.halfway, self.pixels = k.scratch(36 * 4 * self.slab), k.scratch(16 * 4 * self.slab)
        self.addresses = k.scratch(36 * 8)

        grid = (step.input.shape[0], *(ceil_divide(size, 4) for size in step.window.output))
        patches, slabs = product(grid), -(-self.columns // self.slab)
        band, slab_index = k.unravel(k.task, [0, slabs])
        first = band * k.span
        count = k.minimum(k.span, k.size(patches) - first)
        with k.when(k.starts_group(slabs)), k.grid(k.sizes(grid), first, count) as (row, point):
            self.transform_patch(row, point)
        k.charge(Phase.PACK)
        self.multiply(slab_index, count)
        k.charge(Phase.GEMM)
        with k.grid(k.sizes(grid), first, count) as (row, point):
            self.transform_back(row)
            self.finish_patch(point, slab_index * self.slab)
        k.charge(Phase.EPILOGUE)

        def schedule(size: Callable[[Dim], int], threads: int) -> Split:
            total = size(patches)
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
            # Lanes past the last channel hold anything; their weights are 0.
            with k.loop(0, 6) as x:
                pixels = (k.load(self.addresses + 8 * (6 * y + x), "ptr") for y in range(6))
                column = [
                    chunk.load(Strip(p, "uint8")).to("int16") - step.zero_point for p in pixels
                ]
                for i, value in enumerate(_input_transform(column)):
                    k.store(self.halfway + 2 * CHUNK * (6 * i + x), value)
            start = self.spectra + row * self.depth + 2 * chunk.first
            with k.loop(0, 6) as y:
                line = [
                    k.load(self.halfway + 2 * CHUNK * (6 * y + x), "int16", CHUNK) for x in range(6)
                ]
                for i, value in enumerate(_input_transform(line)):
                    k.store(start + (6 * y + i) * self.spectrum, value)

        for_chunks(k, self.channels, transform)

    def multiply(self, slab_index: Value, count: Value) -> None:
        k, tile, size = self.k, self.tile, self.slab * self.depth
        weights = k.data(
            (self.step.weight, "winograd"), lambda: _transform_weights(self.weight, tile, self.slab)
        )
        ahead = tile.prefetch(k, size, self.depth, self.slab, count)
        with k.loop(0, 36) as frequency, tile_rows(k, count) as (number, row, rows):
            panel = weights + (slab_index * 36 + frequency) * size
            tile.multiply(
                k,
                (rows, self.depth, self.slab),
                Matrix(self.spectra + frequency * self.spectrum + row * self.depth, self.depth),
                Matrix(panel, tile.columns * self.depth),
                Matrix(self.products + frequency * self.plane + row * tile.pitch, tile.pitch),
                ahead(panel + 2 * size, number),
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
                for i, value in enumerate(_output_transform(column)):
                    k.store(self.halfway + (6 * i + x) * pitch + offset, value)
        with k.loop(0, 4) as y, k.loop(0, pitch, 4 * lanes) as offset:
            line = [
                k.load(self.halfway + (6 * y + x) * pitch + offset, "int32", lanes)
                for x in range(6)
            ]
            for i, value in enumerate(_output_transform(line)):
                k.store(self.pixels + (4 * y + i) * pitch + offset, value * _INVERSE_OF_9 >> 6)

    def finish_patch(self, point: list[Value], column: Value) -> None:
        k, (image, top, left) = self.k, point
        height, width = k.sizes(self.step.window.output)
        count = slab_columns(k, self.columns, self.slab, column)
        with (
            k.loop(0, k.minimum(4, height - 4 * top)) as y,
            k.loop(0, k.minimum(4, width - 4 * left)) as x,
        ):
            row = (image * height + 4 * top + y) * width + 4 * left + x
            finish_row(
                k,
                self.step,
                row,
                column,
                count,
                self.pixels + (4 * y + x) * (4 * self.slab),
                self.slab,
            )
