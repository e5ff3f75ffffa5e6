"""Products and pooling of float64 tensors. The engines' own steps for them take only float32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from octavo.graph.capture.windows import for_each_axis
from octavo.lowering.context import RULES, Context
from octavo.lowering.rules import attention, layout, pooling, products
from octavo.lowering.rules.indexing import gather_axes
from octavo.lowering.rules.pointwise import add, arithmetic, scaled_by
from octavo.lowering.rules.reductions import largest, sum_over
from octavo.lowering.values import Lazy
from octavo.program.dims import Dim, product
from octavo.program.expr import Expr, load, select
from octavo.program.functions import INF, clamp
from octavo.program.views import positions, with_item

_FLOAT32_RULES = attention, pooling, products  # They must be registered first.


def _in_float64(names: str) -> Callable[[Callable[..., Lazy]], Callable[..., Lazy]]:
    """Register `rule(context, shape, *args)` for float64 operands, ahead of the usual rule.

    That one still checks the sizes and gives the result's shape, in steps that nothing reads.
    """

    def register(rule: Callable[..., Lazy]) -> Callable[..., Lazy]:
        for op in (getattr(torch.ops.aten, name) for name in names.split()):
            RULES[op] = _choosing(RULES[op], rule)
        return rule

    return register


def _choosing(usual: Callable[..., Lazy], rule: Callable[..., Lazy]) -> Callable[..., Lazy]:
    @functools.wraps(usual)
    def choose(c: Context, *args: Any, **kwargs: Any) -> Lazy:
        def narrowed(x: Any) -> Any:
            if not _is_float64(x):
                return x
            return x.map(lambda e: e.to("float32")) if isinstance(x, Lazy) else x.astype("float32")

        result = usual(c, *map(narrowed, args), **kwargs)
        return rule(c, result.shape, *args, **kwargs) if any(map(_is_float64, args)) else result

    return choose


def _is_float64(x: Any) -> bool:
    return getattr(x, "dtype", None) == "float64"


def _dots(c: Context, a: Lazy, b: Lazy) -> Lazy:
    return sum_over(c, arithmetic(c, Expr.__mul__, a, b), -1)


@_in_float64("matmul mm bmm")
def matmul(c: Context, shape: Any, a: Any, b: Any) -> Lazy:
    if len(b.shape) > 1:
        a = layout.unsqueeze(c, a, -2)
        b = layout.transpose(c, b, -1, -2)
        b = layout.unsqueeze(c, b, -3) if len(a.shape) > 2 else b
    return c.reshape(_dots(c, a, b), shape)


@_in_float64("linear")
def linear(c: Context, shape: Any, x: Any, weight: Any, bias: Any = None) -> Lazy:
    result = matmul(c, shape, x, c.permute(weight, range(len(weight.shape))[::-1]))
    return result if bias is None else add(c, result, bias)


@_in_float64("addmm")
def addmm(
    c: Context, shape: Any, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1
) -> Lazy:
    result = c.lazy(scaled_by(c, matmul(c, shape, a, b), alpha))
    return add(c, result, bias, beta) if beta else result


def _taps(c: Context, x: Lazy, axis: int, place: Lazy, outside: float) -> Lazy:
    """`x` read along `axis` at `place`, which has one more axis, or `outside` beyond its ends."""
    inside = clamp(place.expr, 0, c.number(x.shape[axis] - 1, place.shape, "int64"))
    kept = {other: other for other in range(x.rank) if other != axis}
    taps = gather_axes(c, x, place.shape, kept, {axis: inside})
    return taps.map(lambda e: select(inside.equals(place.expr), e, outside))


def _places(
    c: Context, x: Lazy, axis: int, count: Dim, taps: Dim, stride: Dim, padding: int, gap: int = 1
) -> Lazy:
    """Where each of `count` windows along `axis` reads, with its taps along a new last axis."""
    shape = (*with_item(x.shape, axis, count), taps)
    window, tap = (load(positions(shape, each)) for each in (axis, -1))
    return Lazy(shape, window * c.number(stride, shape, "int64") + tap * gap - padding)


@_in_float64("convolution")
def convolution(
    c: Context,
    shape: Any,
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
    if transposed:
        raise c.unsupported("there is no step for a transposed convolution in float64")
    x, (columns, depth, *kernel), spatial = c.lazy(x), weight.shape, shape[2:]
    for axis, window in enumerate(zip(spatial, kernel, stride, padding, dilation, strict=True), 2):
        x = _taps(c, x, axis, _places(c, x, axis, *window), 0)
    x = c.reshape(x, (shape[0], groups, depth, product(spatial), product(kernel)))
    terms = depth * product(kernel)
    rows = c.reshape(c.permute(x, [0, 1, 3, 2, 4]), (shape[0], groups, 1, product(spatial), terms))
    filters = c.reshape(weight, (groups, columns // groups, 1, terms))
    result = c.reshape(_dots(c, rows, filters), shape)
    return (
        result if bias is None else add(c, result, c.reshape(bias, (columns, *[1] * len(kernel))))
    )


def _max_pool(
    axes: int,
    c: Context,
    shape: Any,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Lazy:
    x, settings = c.lazy(x), (kernel, stride or kernel, padding, dilation)
    windows = zip(shape[-axes:], *(for_each_axis(each, axes) for each in settings), strict=True)
    for axis, window in enumerate(windows, x.rank - axes):
        x = largest(c, _taps(c, x, axis, _places(c, x, axis, *window), -INF), -1)
    return x


def _average_pool(
    axes: int,
    c: Context,
    shape: Any,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Lazy:
    x, settings = c.lazy(x), (kernel, stride or kernel, padding)
    windows = zip(shape[-axes:], *(for_each_axis(each, axes) for each in settings), strict=True)
    for axis, window in enumerate(windows, x.rank - axes):
        place, margin = _places(c, x, axis, *window), window[-1] * count_include_pad
        counts = (place.expr >= -margin) & (
            place.expr < c.number(x.shape[axis] + margin, place.shape, "int64")
        )
        x = sum_over(c, _taps(c, x, axis, place, 0), -1)
        if not divisor_override:
            divisor = sum_over(c, Lazy(place.shape, counts), -1)
            x = c.combine(lambda total, count: total / count.to("float64"), x, divisor)
    return x.map(lambda total: total / divisor_override) if divisor_override else x


@_in_float64("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d
""")
def adaptive_average_pool(c: Context, shape: Any, x: Any, sizes: Sequence[Dim]) -> Lazy:
    x = c.lazy(x)
    for axis, count in enumerate(sizes, x.rank - len(sizes)):
        taps = (*with_item(x.shape, axis, count), x.shape[axis] // count + 2)
        have, want = (c.number(size, taps, "int64") for size in (x.shape[axis], count))
        window = load(positions(taps, axis))
        start, stop = window * have // want, ((window + 1) * have + want - 1) // want
        place = start + load(positions(taps, -1))
        total = sum_over(c, _taps(c, x, axis, Lazy(taps, select(place < stop, place, -1)), 0), -1)
        lengths = c.reshape(c.narrow(Lazy(taps, stop - start), -1, 0, 1), total.shape)
        x = c.combine(lambda total, length: total / length.to("float64"), total, lengths)
    return x


for _axes in (1, 2, 3):
    _in_float64(f"max_pool{_axes}d")(functools.partial(_max_pool, _axes))
    _in_float64(f"avg_pool{_axes}d")(functools.partial(_average_pool, _axes))
