"""Sums, extrema and scans over chosen axes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.pooling import mean_over
from octavo.lowering.values import Lazy
from octavo.program.dims import product
from octavo.program.expr import Expr, apply, const, load, maximum, select
from octavo.program.functions import INF, NAN, is_nan, row_peak, row_sum, sqrt
from octavo.program.powers import power
from octavo.program.views import positions

Axes = int | Sequence[int] | None


def _axes(x: Lazy, axes: Axes) -> list[int]:
    chosen = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted({axis % x.rank for axis in chosen}) if x.rank else []


def _as_rows(c: Context, x: Lazy, axes: Sequence[int]) -> tuple[Lazy, list[int]]:
    """`x` with `axes` merged into its last axis, and the order of axes that does so."""
    order = [axis for axis in range(x.rank) if axis not in axes] + list(axes)
    x = c.settled(x) if c.reads_totals(x) else x  # Leave that work to the product's epilogue.
    x = x if order == sorted(order) else c.permute(x, order)
    kept = x.rank - len(axes)
    return c.reshape(x, (*x.shape[:kept], product(x.shape[kept:]))), order


def along(c: Context, x: Any, axes: Axes, function: Callable[[Lazy], Expr]) -> Lazy:
    """Apply a function of whole rows that keeps their length, such as softmax."""
    x = c.lazy(x)
    rows, order = _as_rows(c, x, _axes(x, axes))
    result = c.reshape(Lazy(rows.shape, function(rows)), tuple(x.shape[axis] for axis in order))
    return (
        result
        if order == sorted(order)
        else c.permute(result, [order.index(a) for a in range(x.rank)])
    )


def reduce(
    c: Context,
    x: Any,
    axes: Axes,
    keep: bool,
    function: Callable[[Lazy], Sequence[Expr]],
    of_nothing: float | None = None,
) -> list[Lazy]:
    """Apply a function that gives some values for each row. An empty row gives `of_nothing`."""
    x = c.lazy(x)
    chosen = _axes(x, axes)
    rows, _ = _as_rows(c, x, chosen)
    values = function(rows)
    if rows.shape[-1] == 0 and of_nothing is not None:
        results = (Lazy(rows.shape[:-1], const(of_nothing, value.dtype)) for value in values)
        return [_with_axes(c, result, x, chosen, keep) for result in results]
    c.require_elements(rows.shape[-1:])
    views = [c.temporary(value.dtype, (*rows.shape[:-1], 1)) for value in values]
    c.write(*((view, Lazy(rows.shape, value)) for view, value in zip(views, values, strict=True)))
    return [_with_axes(c, Lazy.of(view), x, chosen, keep) for view in views]


def _with_axes(c: Context, result: Lazy, x: Lazy, axes: Sequence[int], keep: bool) -> Lazy:
    sizes = [
        (1 if axis in axes else size)
        for axis, size in enumerate(x.shape)
        if keep or axis not in axes
    ]
    return c.reshape(result, tuple(sizes))


def row_length(c: Context, rows: Lazy) -> Expr:
    return c.number(rows.shape[-1], rows.shape, rows.dtype)


def _summable(c: Context, x: Any, dtype: torch.dtype | None) -> Lazy:
    x = c.lazy(x).map(lambda e: e.to(c.dtype(dtype) if dtype else e.dtype))
    return x.map(lambda e: e if e.is_float else e.to("int64"))


def _in_dtype(c: Context, x: Lazy, dtype: torch.dtype | None) -> Lazy:
    return x.map(lambda e: e.to(c.dtype(dtype))) if dtype else x


@lowers("sum")
def sum_over(c: Context, x: Any, axes: Axes = None, keep: bool = False, dtype: Any = None) -> Lazy:
    (result,) = reduce(c, _summable(c, x, dtype), axes, keep, lambda r: [row_sum(r.expr)], 0)
    return _in_dtype(c, result, dtype)


@lowers("prod")
def multiply(c: Context, x: Any, axes: Axes = None, keep: bool = False, dtype: Any = None) -> Lazy:
    x = _summable(c, x, dtype)
    (result,) = reduce(c, x, axes, keep, lambda rows: [apply("product", rows.expr)], 1)
    return _in_dtype(c, result, dtype)


@lowers("cumsum")
def cumsum(c: Context, x: Any, axis: int, dtype: Any = None) -> Lazy:
    x = _summable(c, x, dtype)
    scan = "long_running_sum" if x.dtype == "float32" else "running_sum"
    return _in_dtype(c, along(c, x, axis, lambda rows: apply(scan, rows.expr)), dtype)


@lowers("mean")
def mean(c: Context, x: Any, axes: Axes = None, keep: bool = False, dtype: Any = None) -> Lazy:
    x = _in_dtype(c, c.lazy(x), dtype)
    chosen = _axes(x, axes)
    is_spatial = 3 <= x.rank <= 5 and chosen == [*range(2, x.rank)] and 0 not in x.shape
    if is_spatial and x.dtype == "float32" and x.memory_order()[-1] == 1:
        return _with_axes(c, mean_over(c, x, len(chosen)), x, chosen, keep)
    return reduce(c, x, axes, keep, lambda r: [row_sum(r.expr) / row_length(c, r)], NAN)[0]


@lowers("var")
def variance(
    c: Context, x: Any, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> Lazy:
    def spread(rows: Lazy) -> list[Expr]:
        count = row_length(c, rows)
        centred = rows.expr - row_sum(rows.expr) / count
        centred = centred - row_sum(centred) / count  # The mean was rounded beside its offset.
        freedom = maximum(0.0, count - (1 if correction is None else correction))
        return [row_sum(centred * centred) / freedom]

    return reduce(c, x, axes, keepdim, spread, NAN)[0]


@lowers("linalg_vector_norm")
def vector_norm(
    c: Context, x: Any, order: float = 2, axes: Axes = None, keep: bool = False, dtype: Any = None
) -> Lazy:
    def norm(rows: Lazy) -> list[Expr]:
        size = abs(rows.expr)
        if abs(order) == INF:
            return [_extreme(Lazy(rows.shape, size), order > 0)[0]]
        if order in (0, 1):
            return [row_sum(size if order else size.to("bool").to(size.dtype))]
        if order == 2:
            return [sqrt(row_sum(size * size))]
        total = row_sum(power(size, const(order, size.dtype)))
        return [power(total, const(1 / order, size.dtype))]

    return reduce(c, _in_dtype(c, c.lazy(x), dtype), axes, keep, norm, 0)[0]


@lowers("any")
def any_over(c: Context, x: Any, axes: Axes = None, keep: bool = False) -> Lazy:
    dtype = "uint8" if c.lazy(x).dtype == "uint8" else "bool"
    flags = c.lazy(x).map(lambda e: e.to("bool").to("int32"))
    if isinstance(axes, Sequence) and not axes:  # To the other reductions, that means all axes.
        return flags.map(lambda e: e.to(dtype))
    return reduce(c, flags, axes, keep, lambda rows: [row_peak(rows.expr).to(dtype)], 0)[0]


def _extreme(rows: Lazy, largest: bool) -> tuple[Expr, Expr]:
    """A row's largest or smallest element and its first position. NaN wins, as in PyTorch."""
    floating = rows.expr.is_float

    def mirrored(x: Expr) -> Expr:
        return x if largest else -x if floating else ~x

    x = mirrored(rows.expr if floating else rows.expr.to("int64"))
    peak = row_peak(x)
    hit = x.equals(peak)
    if floating:
        broken = row_peak(is_nan(x).to("int32")) > 0
        peak, hit = select(broken, NAN, peak), select(broken, is_nan(x), hit)
    place = -row_peak(select(hit, -load(positions(rows.shape, -1)), -(2**62)))
    return mirrored(peak).to(rows.dtype), place


def _register_extremes(name: str, largest: bool) -> Callable[..., Lazy]:
    @lowers(f"a{name}")
    def values(c: Context, x: Any, axes: Axes = None, keep: bool = False) -> Lazy:
        return reduce(c, x, axes, keep, lambda rows: _extreme(rows, largest)[:1])[0]

    @lowers(f"arg{name}")
    def places(c: Context, x: Any, axes: Axes = None, keep: bool = False) -> Lazy:
        return reduce(c, x, axes, keep, lambda rows: _extreme(rows, largest)[1:])[0]

    @lowers(getattr(torch.ops.aten, name).dim)
    def both(c: Context, x: Any, axis: int, keep: bool = False) -> list[Lazy]:
        return reduce(c, x, axis, keep, lambda rows: _extreme(rows, largest))

    lowers(getattr(torch.ops.aten, name).default)(values)
    return values


largest = _register_extremes("max", True)
_register_extremes("min", False)
