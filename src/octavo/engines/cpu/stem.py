"""The kernel of an image model's first layer: a few colours, a large window and a stride of 2.

Images are too loud for 16-bit sums. But taken as *cells* of 2x2 pixels, a 7x7 window of 3 colours
is a 4x4 window of 12 channels and stride 1, for which Winograd needs a third of the products.
Their sums are so short that they go from the registers straight into the output transform.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from octavo.engines.cpu import dots, patches
from octavo.engines.cpu.bands import Band
from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel, Phase, Split, Workshop, round_up
from octavo.engines.cpu.strips import CHUNK, Matrix
from octavo.program.dims import fixed, product
from octavo.program.steps import Product

_SIDE = 12  # Of a patch, in pixels.
_BAND, _VECTOR = 12, 32
_MOST_COLOURS, _MOST_COLUMNS = CHUNK // 4, 256
# A patch takes as long as so many terms of the direct kernel: for each colour, and to transform.
_PER_COLOUR, _TRANSFORMS = 180, 250


def stem_time(step: Product, shop: Workshop) -> float:
    """As a share of the direct kernel's, which with VNNI needs no longer than the transforms."""
    weight, window = shop.constants[step.weight], step.window
    is_large = window.kernel in [(size, size) for size in range(5, 9)] and window.stride == (2, 2)
    is_stem = is_large and weight.shape[-1] <= _MOST_COLOURS and len(weight) <= _MOST_COLUMNS
    if not (is_stem and shop.isa.short_sums and patches.is_exact(step, weight)):
        return math.inf
    return (_PER_COLOUR * weight.shape[-1] + _TRANSFORMS) / _outputs(step) ** 2 / weight[0].size


def stem_kernel(step: Product, shop: Workshop, index: int) -> Kernel:
    return _Stem(step, shop, index).k


def _outputs(step: Product) -> int:
    return 7 - math.ceil(fixed(step.window.kernel[0]) / 2)


def _pack(weight: np.ndarray) -> np.ndarray:
    """[N, taps, taps, C] to [chunks of columns, 36, pairs of channels, columns]."""
    odd, cells = (0, weight.shape[1] % 2), math.ceil(weight.shape[1] / 2)
    weight = np.pad(weight, [(0, -len(weight) % CHUNK), odd, odd, (0, 0)])
    by_cells = weight.reshape(len(weight), cells, 2, cells, -1).swapaxes(2, 3)
    spectra = patches.transform_weights(by_cells.reshape(len(weight), cells, cells, -1))
    return spectra.view(np.int32).reshape(len(weight) // CHUNK, CHUNK, -1).swapaxes(1, 2)


class _Stem:
    """A task is a band of patches. One chunk of columns at a time keeps its weights in L1."""

    def __init__(self, step: Product, shop: Workshop, index: int) -> None:
        self.k = k = Kernel("stem", shop, index)
        self.step, self.outputs, weight = step, _outputs(step), shop.constants[step.weight]
        self.colours, self.depth, pitch = (
            weight.shape[-1],
            8 * weight.shape[-1],
            round_up(len(weight), CHUNK),
        )
        grid, pixels = patches.patch_grid(step, self.outputs), self.outputs**2
        spectra = Matrix(k.scratch(_BAND * 36 * self.depth + _VECTOR), 36 * self.depth)
        sums = Matrix(k.scratch(_BAND * pixels * 4 * pitch), 4 * pitch)

        # A patch is gathered as the row of a convolution whose window it is.
        window = replace(
            step.window, kernel=(_SIDE,) * 2, stride=(2 * self.outputs,) * 2, output=grid[1:]
        )
        rows = replace(step.store, view=step.store.view.narrow(0, 0, product(grid)))
        room = _SIDE**2 * self.colours + 8  # Cells are loaded eight bytes at a time.
        band = Band(k, replace(step, window=window, store=rows), "uint8", room, k.task, k.value(0))
        band.gather()
        with k.loop(0, band.count) as row:
            cell = functools.partial(self.load_cell, band.matrix.row(row))
            patches.transform_patch(k, cell, step.zero_point, Matrix(spectra.row(row), self.depth))
        k.charge(Phase.PACK)
        weights = k.data((step.weight, "stem"), lambda: _pack(weight))
        with k.loop(0, pitch, CHUNK) as column, k.loop(0, band.count) as row:
            target = Matrix(sums.row(row * pixels) + 4 * column, sums.stride)
            self.multiply(spectra.row(row), weights + column * spectra.stride, target)
        k.charge(Phase.GEMM)
        with k.grid(k.sizes(grid), band.first, band.count) as (row, point):
            own = sums.from_row(row * pixels)
            patches.finish_patch(k, step, point, self.outputs, own, (0, len(weight)), len(weight))
        k.charge(Phase.EPILOGUE)
        k.schedule = lambda size, threads: Split(-(-size(product(grid)) // _BAND), _BAND)

    def load_cell(self, patch: Value, y: int, x: Value) -> Value:
        """The lanes after its channels hold anything, which the next frequency overwrites."""
        start, half = patch + (2 * y * _SIDE + 2 * x) * self.colours, 2 * self.colours
        upper, lower = (self.k.load(start + at * self.colours, "uint8", 8) for at in (0, _SIDE))
        return upper.shuffle([*range(half), *range(8, CHUNK), *range(half, 8)], lower)

    def multiply(self, spectrum: Value, weights: Value, sums: Matrix) -> None:
        k, outputs, halves = self.k, self.outputs, (0, _VECTOR)
        halfway = Matrix(k.scratch(6 * outputs * 4 * CHUNK), 4 * CHUNK)

        def products(frequency: Index) -> list[Value]:
            totals: list[Value] = []
            for pair in range(0, self.depth, 4):
                place = frequency * self.depth + pair
                a = k.load(spectrum + place, "int32").spread(8)
                parts = [k.load(weights + place * CHUNK + half, "int32", 8) for half in halves]
                parts = [dots.avx2_word_sums(a, w) for w in parts]
                totals = [*map(dots.avx2_add, totals, parts)] or parts
            return totals

        with k.loop(0, 6) as x:
            columns = zip(*[products(6 * y + x) for y in range(6)], strict=True)
            for half, column in zip(halves, columns, strict=True):
                for y, value in enumerate(patches.transform_sums(column, outputs)):
                    k.store(halfway.row(6 * y + x) + half, value)
        with k.loop(0, outputs) as top:
            for half in halves:
                line = [k.load(halfway.row(6 * top + x) + half, "int32", 8) for x in range(6)]
                for place, value in enumerate(patches.transform_sums(line, outputs)):
                    k.store(sums.row(outputs * top + place) + half, patches.true_sum(value))
