"""Winograd's convolution in integers: its transforms, and the frame of the kernels that use them.

A *patch* of 6x6 inputs gives 4x4 outputs of a 3x3 window, or 3x3 outputs of a 4x4 one. Patch and
weights are transformed to 36 *frequencies*, each of which is an int16 product over the channels.
The weight transform is scaled to be whole, so the result is 576 times the true sum, modulo 2^32.
As 576 = 9 * 64 and 9 is odd, multiplying by the inverse of 9 and shifting by 6 recovers any sum
below 2^25.
"""

from collections.abc import Callable, Sequence

import numpy as np

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel
from octavo.engines.cpu.strips import CHUNK, Matrix
from octavo.engines.cpu.windows import finish_row
from octavo.program.dims import Shape, ceil_divide
from octavo.program.steps import Product

_INVERSE_OF_9 = pow(9, -1, 2**32)
_LARGEST_SUM = 2**25 - 1
_LARGEST_INPUT = 68 * 255  # The most that gains of one sign add up to, times the widest step.


def is_exact(step: Product, weight: np.ndarray) -> bool:
    """Whether it is a plain 2-D convolution of bytes, whose sums can all be recovered."""
    plain = step.window.dilation == step.window.spread == (1, 1) and step.groups == 1
    if not (plain and step.input.dtype == "uint8"):
        return False
    rows = weight.reshape(len(weight), -1).astype(np.int32)
    up, down = rows.clip(min=0).sum(1, np.int64), -rows.clip(max=0).sum(1, np.int64)
    above, below = 255 - step.zero_point, step.zero_point
    return bool(
        np.maximum(above * up + below * down, below * up + above * down).max() <= _LARGEST_SUM
    )


def may_pair(weight: np.ndarray) -> bool:
    """Whether each transformed 3x3 weight plus any transformed input fits int16.

    No tap counts more than 16 times, but in frequencies that have so few taps that they fit.
    """
    return 16 * int(np.abs(weight, dtype=np.int16).sum((1, 2)).max()) + _LARGEST_INPUT < 2**15


def patch_grid(step: Product, outputs: int) -> Shape:
    return step.input.shape[0], *(ceil_divide(size, outputs) for size in step.window.output)


def transform_weights(weight: np.ndarray) -> np.ndarray:
    """[N, taps, taps, C] to [N, 36, C].

    This is 24 times the usual G, but 6 times its last row: `transform_sums` makes up the factor 4.
    """
    powers, ends = np.arange(weight.shape[1]), 6 * np.eye(weight.shape[1])
    inner = [gain * point**powers for gain, point in ((-4, 1), (-4, -1), (1, 2), (1, -2))]
    both_axes = np.kron(*[np.array([ends[0], *inner, ends[-1]], np.float32)] * 2)
    taps = weight.reshape(len(weight), -1, weight.shape[-1]).astype(np.float32)
    return (both_axes @ taps).astype(np.int16)  # Small integers: exact.


def transform_patch(
    k: Kernel, pixel: Callable[[int, Value], Value], zero_point: int, spectrum: Matrix
) -> None:
    """Store a chunk of channels for each frequency in turn. `pixel(y, x)` loads their bytes."""
    halfway = Matrix(k.scratch(36 * 2 * CHUNK), 2 * CHUNK)
    with k.loop(0, 6) as x:
        column = [pixel(y, x).to("int16") - zero_point for y in range(6)]
        for i, value in enumerate(_transform_inputs(column)):
            k.store(halfway.row(6 * i + x), value)
    with k.loop(0, 6) as y:
        line = [k.load(halfway.row(6 * y + x), "int16", CHUNK) for x in range(6)]
        for i, value in enumerate(_transform_inputs(line)):
            k.store(spectrum.row(6 * y + i), value)


def _transform_inputs(d: Sequence[Value]) -> list[Value]:
    even_far, odd_far = d[4] - (d[2] << 2), d[3] - (d[1] << 2)
    even, odd = d[4] - d[2], (d[3] - d[1]) << 1
    first, last = even + ((d[0] - d[2]) << 2), d[5] - d[3] - (odd << 1)
    return [first, even_far + odd_far, even_far - odd_far, even + odd, even - odd, last]


def transform_sums(m: Sequence[Value], outputs: int) -> list[Value]:
    """Along one axis. After both, the results are for `true_sum`."""
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    first = [m[0] + near_sum + far_sum, near_gap + (far_gap << 1)]
    if outputs == 3:
        return [*first, near_sum + ((far_sum + m[5]) << 2)]
    return [*first, near_sum + (far_sum << 2), near_gap + (((far_gap << 1) + m[5]) << 2)]


def true_sum(transformed: Value) -> Value:
    return transformed * _INVERSE_OF_9 >> 6


def finish_patch(
    k: Kernel,
    step: Product,
    point: Sequence[Value],
    outputs: int,
    sums: Matrix,
    columns: tuple[Index, Index],
    slab: int,
) -> None:
    """Run the epilogue on the pixels that are within the image. `columns` is (first, count)."""
    image, (top, left) = point[0], (outputs * place for place in point[1:])
    height, width = k.sizes(step.window.output)
    with (
        k.loop(0, k.minimum(outputs, height - top)) as y,
        k.loop(0, k.minimum(outputs, width - left)) as x,
    ):
        row = (image * height + top + y) * width + left + x
        finish_row(k, step, row, *columns, sums.row(outputs * y + x), slab)
