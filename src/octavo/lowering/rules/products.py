"""Linear and convolution: in integers where both operands are dequantized, or else in float."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.attention import matmul
from octavo.lowering.rules.pointwise import add
from octavo.lowering.values import Dequantized, DequantizedRows, Lazy, Scaled, Term, Weight
from octavo.program.accumulators import INT32_MAX, input_reach, largest_sums
from octavo.program.dims import Dim, Shape, product
from octavo.program.expr import fma, total
from octavo.program.steps import Product, Store, Window
from octavo.program.views import View, dense


@dataclass(frozen=True)
class _Layer:
    """How a layer maps onto Product steps.

    `lay_out` turns its input into [batch, *spatial, channels], and `arrange` its weight into
    [N, *kernel, channels / groups]. The result has `shape`, with its channels along `axis`.
    """

    lay_out: Callable[[Lazy], View]
    arrange: Callable[[np.ndarray], np.ndarray]
    shape: Shape
    axis: int
    window: Window
    groups: int = 1

    def per_channel(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (len(self.shape) - 1 - self.axis))

    def sums(self, c: Context, source: View, weight: np.ndarray, zero_point: int = 0) -> Lazy:
        dtype = "float32" if source.dtype == "float32" else "int32"
        others = [axis for axis in range(len(self.shape)) if axis != self.axis]
        result = c.temporary(dtype, self.shape, [*others, self.axis])
        rows = product(self.shape[axis] for axis in others)
        store = Store(dense(result.buffer, dtype, (rows, len(weight))), total(dtype))
        name = str(c.constant(weight).buffer)
        step = Product(c.name, source, name, store, self.window, self.groups, zero_point)
        c.steps.append(replace(step, density=c.node.meta.get("density", 1.0)))
        c.totals.add(result.buffer)
        return Lazy.of(result)


@lowers("linear")
def linear(c: Context, x: Any, weight: Any, bias: Any = None) -> Lazy:
    if isinstance(weight, Lazy) or len(weight.shape) != 2 or 0 in weight.shape:
        result = matmul(c, x, c.permute(weight, range(len(weight.shape))[::-1]))
        return result if bias is None else add(c, result, bias)
    columns, depth = weight.shape

    def lay_out(rows: Lazy) -> View:
        rows = c.resize_axis(rows, -1, depth)
        return c.dense_along(c.reshape(Lazy.of(c.dense_along(rows, -1)), (product(lead), depth)), 1)

    lead = x.shape[:-1]
    layer = _Layer(lay_out, lambda w: w, (*lead, columns), len(lead), Window())
    return _product(c, layer, c.lazy(x), weight, bias)


@lowers("convolution")
def convolution(
    c: Context,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Lazy:
    settings = (*stride, *padding, *dilation, *output_padding, groups)
    if isinstance(weight, Lazy) or not all(isinstance(number, int) for number in settings):
        raise c.unsupported("its weight or its window depends on the input")
    first, second, *kernel = weight.shape
    channels, columns = (first, second * groups) if transposed else (second * groups, first)
    spatial, ones = range(2, len(weight.shape)), (1,) * len(kernel)
    reach = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
    output: list[Dim] = []
    for axis, size in enumerate(x.shape[2:]):
        if transposed:
            last = (
                (size - 1) * stride[axis] - 2 * padding[axis] + reach[axis] + output_padding[axis]
            )
        else:
            last = (size + 2 * padding[axis] - reach[axis] - 1) // stride[axis]
        c.require(last + 1, ">=", 1)
        output.append(last + 1)
    window = Window(
        tuple(kernel), tuple(stride), tuple(dilation), tuple(padding), ones, tuple(output)
    )
    if transposed:
        mirrored = tuple(span - pad for span, pad in zip(reach, padding, strict=True))
        window = replace(window, stride=ones, spread=tuple(stride), padding=mirrored)

    def lay_out(image: Lazy) -> View:
        return c.dense_along(c.resize_axis(image, 1, channels), 1).permute([0, *spatial, 1])

    def arrange(w: np.ndarray) -> np.ndarray:
        if transposed:
            w = np.flip(w, tuple(spatial)).reshape(groups, -1, second, *kernel)
            w = w.swapaxes(1, 2).reshape(columns, -1, *kernel)
        return np.moveaxis(w, 1, -1)

    layer = _Layer(lay_out, arrange, (x.shape[0], columns, *output), 1, window, groups)
    return _product(c, layer, c.lazy(x), weight, bias)


def _product(c: Context, layer: _Layer, x: Lazy, weight: Any, bias: Any) -> Lazy:
    if x.dtype != "float32":
        raise c.unsupported(f"there is no step for a product of {x.dtype} tensors")
    bias = bias.floats() if isinstance(bias, Weight) else bias
    if bias is not None and (isinstance(bias, Lazy) or bias.shape != (layer.shape[layer.axis],)):
        offsets = c.reshape(bias, (*bias.shape, *[1] * (len(layer.shape) - 1 - layer.axis)))
        return add(c, _product(c, layer, x, weight, None), offsets)
    bias = None if bias is None else layer.per_channel(bias)
    parts = _integer_weight(layer, weight) if isinstance(weight, Weight) else None
    if parts is not None:
        if (result := _in_integers(c, layer, x, parts, bias)) is not None:
            return result
        sums = _exact_sums(c, layer, layer.lay_out(x), parts, 0, slice(0, None))
        return _scale(c, sums, c.spread(layer.per_channel(parts.scales), layer.shape), bias)
    floats = weight.floats() if isinstance(weight, Weight) else weight
    sums = layer.sums(c, layer.lay_out(x), layer.arrange(floats))
    return sums if bias is None else sums.map(lambda s: s + c.spread(bias, layer.shape).expr)


def _integer_weight(layer: _Layer, weight: Weight) -> Weight | None:
    """The weight as int8 with a scale and a zero point for each output channel, if it is one."""
    if weight.integers.dtype not in (np.int8, np.uint8):
        return None
    scales, zero_points = (layer.arrange(np.broadcast_to(x, weight.shape)) for x in weight[1:])
    scales, zero_points = (x.reshape(len(x), -1) for x in (scales, zero_points))
    if any(x.strides[1] and (x != x[:, :1]).any() for x in (scales, zero_points)):
        return None
    integers, points = layer.arrange(weight.integers), zero_points[:, 0].astype(np.int32)
    if integers.dtype == np.uint8:
        integers, points = (integers ^ 128).view(np.int8), points - 128
    return Weight(integers, scales[:, 0], points)


def _in_integers(
    c: Context, layer: _Layer, x: Lazy, weight: Weight, bias: np.ndarray | None
) -> Lazy | None:
    if isinstance(x, Dequantized):
        storage, zero_point = x.source.storage, x.zero_point
    elif isinstance(x, DequantizedRows) and not layer.window.kernel:
        storage, zero_point = x.source.storage, x.source.shift
    else:
        return None
    if storage.dtype not in ("uint8", "int16"):
        return None
    reach = input_reach(storage.dtype, zero_point)
    if (pieces := _pieces(weight, reach, layer.groups)) is None:
        return None
    source = layer.lay_out(storage)
    partial_sums = [_exact_sums(c, layer, source, weight, zero_point, piece) for piece in pieces]
    floats = [sums.expr.to("float32") for sums in partial_sums]
    sums = Lazy(layer.shape, sum(floats[1:], floats[0]))
    scales = layer.per_channel(weight.scales)
    if isinstance(x, DequantizedRows):
        multiplier = c.combine(
            lambda row, column: row * column, x.scales, c.spread(scales, layer.shape)
        )
        return _scale(c, sums, multiplier, bias)

    multipliers = np.float32(x.scale) * scales
    result = _scale(c, sums, c.spread(multipliers, layer.shape), bias)
    if len(pieces) > 1:
        return result
    offsets = np.zeros_like(multipliers) if bias is None else bias
    with np.errstate(all="ignore"):
        steps = np.rint(offsets.astype(np.float64) / multipliers)
    fits = np.abs(steps) + layer.per_channel(_bound(weight, reach)) <= INT32_MAX
    whole = c.spread(np.where(fits, steps, 0).astype(np.int32), layer.shape)
    terms = [Term(partial_sums[0].map(lambda s: s + whole.expr), 0, multipliers)]
    if not fits.all():  # A bias too large for int32, beside tiny weights, is a term of its own.
        terms.append(Term(c.expand(1, layer.shape), 0, np.where(fits, np.float32(0), offsets)))
    return Scaled(layer.shape, result.expr, tuple(terms))


def _scale(c: Context, sums: Lazy, multiplier: Lazy, bias: np.ndarray | None) -> Lazy:
    if bias is None:
        return sums.map(lambda s: s * multiplier.expr)
    return sums.map(lambda s: fma(s, multiplier.expr, c.spread(bias, sums.shape).expr))


def _bound(weight: Weight, reach: int, channels: slice = slice(None)) -> np.ndarray:
    integers = weight.integers[..., channels]
    return (
        largest_sums(integers, reach)
        + np.abs(weight.zero_points.astype(int)) * integers[0].size * reach
    )


def _pieces(weight: Weight, reach: int, groups: int) -> list[slice] | None:
    """The fewest even ranges of input channels whose sums each fit int32."""
    channels = weight.shape[-1]
    fewest = -(-int(_bound(weight, reach).max()) // INT32_MAX)
    for count in range(max(1, fewest), 1 + (min(channels, 8 * fewest + 1) if groups == 1 else 1)):
        length = -(-channels // count)
        length += -length % 32 if length > 32 else 0  # Whole blocks are read in place.
        pieces = [slice(s, min(s + length, channels)) for s in range(0, channels, length)]
        if all(_bound(weight, reach, piece).max() <= INT32_MAX for piece in pieces):
            return pieces
    return None


def _exact_sums(
    c: Context, layer: _Layer, source: View, weight: Weight, zero_point: int, channels: slice
) -> Lazy:
    integers = weight.integers[..., channels]
    source = source.narrow(-1, channels.start, integers.shape[-1] * layer.groups)
    sums = layer.sums(c, source, integers, zero_point)
    if not weight.zero_points.any():
        return sums
    # The weights' zero points multiply each group's plain sum of inputs.
    shape, axis, per_group = layer.shape, layer.axis, len(integers) // layer.groups
    before, after = shape[:axis], shape[axis + 1 :]
    ones = np.ones((layer.groups, *integers.shape[1:]), np.int8)
    plain = replace(layer, shape=(*before, layer.groups, *after)).sums(c, source, ones, zero_point)
    plain = c.reshape(plain, (*before, layer.groups, 1, *after))
    plain = c.reshape(c.expand(plain, (*before, layer.groups, per_group, *after)), shape)
    points = c.spread(layer.per_channel(weight.zero_points), shape)
    return sums.map(lambda s: s - plain.expr * points.expr.to(s.dtype))
