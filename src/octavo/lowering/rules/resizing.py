"""Upsampling, one axis after another, with PyTorch's formulas for the source positions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.indexing import new_positions, remap
from octavo.lowering.rules.layout import moves
from octavo.lowering.values import Lazy
from octavo.program.dims import Dim
from octavo.program.expr import Expr, const, fma, maximum, minimum, select
from octavo.program.functions import clamp, floor, polynomial
from octavo.program.scaled_sizes import scaled_down
from octavo.tensor.resizing import SMALL_IMAGE

_CUBIC = -0.75


def _axes(c: Context, x: Lazy, sizes: Any, factors: Any) -> list[tuple[int, Dim, float | None]]:
    """Each axis with its new size and, where that was given instead, its factor."""
    axes = range(2, x.rank)
    if sizes is None:
        try:
            sizes = list(map(scaled_down, x.shape[2:], factors))
        except ValueError as error:
            raise c.unsupported(str(error)) from error
    for size in *x.shape[2:], *sizes:
        c.require(size, ">=", 1)
    return list(zip(axes, sizes, factors or [None] * len(axes), strict=True))[::-1]


def _step(
    c: Context, at: Lazy, old: Dim, new: Dim, factor: float | None, dtype: str = "float32"
) -> Expr:
    if factor is not None:
        return const(1 / factor, dtype)
    return c.number(old, at.shape, dtype) / maximum(1.0, c.number(new, at.shape, dtype))


def _nearest(is_exact: bool, c: Context, x: Lazy, sizes: Any, factors: Any) -> Lazy:
    """PyTorch has a general kernel, and a packed one for channels-last tensors and small images.

    They round a position differently, and the packed one ignores the factor of an axis that ends
    up as long or twice as long.
    """
    axes = _axes(c, x, sizes, factors)
    excess: Dim = 0 if c.node.meta.get("channels_last") else 1
    if excess and x.rank == 4:
        excess = sum(size for _, size, _ in axes) - SMALL_IMAGE
    for axis, size, factor in axes:
        old, at = x.shape[axis], new_positions(x, axis, size)
        index, step = at.expr.to("float32"), _step(c, at, old, size, factor)
        is_unrounded = factor is not None and math.log2(factor).is_integer()
        if is_unrounded or not (is_exact or factor or x.dtype == "float64"):
            place = (index + 0.5 if is_exact else index) * step  # The kernels agree.
        else:
            if is_exact:
                packed = (index + 0.5) * step
            else:
                ratio = _step(c, at, old, size, None)
                packed = index * select(ratio.equals(1.0) | ratio.equals(0.5), ratio, step)
            dtype = "float64" if x.dtype == "float64" else "float32"
            index, step = at.expr.to(dtype), _step(c, at, old, size, factor, dtype)
            general = fma(index + 0.5, step, -0.5) + 0.5 if is_exact else index * step
            place = select(c.number(excess, at.shape) > 0.0, general.to("float32"), packed)
        last = c.number(old - 1, at.shape, "int64")
        x = remap(c, x, axis, Lazy(at.shape, minimum(place.to("int64"), last)))
    return x


@moves("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def nearest(c: Context, x: Lazy, sizes: Any, factors: Any) -> Lazy:
    return _nearest(False, c, x, sizes, factors)


@moves("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")
def nearest_exact(c: Context, x: Lazy, sizes: Any, factors: Any) -> Lazy:
    return _nearest(True, c, x, sizes, factors)


def _linear_weights(t: Expr) -> dict[int, Expr]:
    return {0: 1.0 - t, 1: t}


def _cubic_weights(t: Expr) -> dict[int, Expr]:
    near, far = (1, 0, -_CUBIC - 3, _CUBIC + 2), [_CUBIC * n for n in (-4, 8, -5, 1)]
    return {
        -1: polynomial(t + 1.0, far),
        0: polynomial(t, near),
        1: polynomial(1.0 - t, near),
        2: polynomial(2.0 - t, far),
    }


def _interpolate(
    weigh: Callable[[Expr], dict[int, Expr]],
    c: Context,
    x: Any,
    sizes: Sequence[Dim] | None,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Lazy:
    x = c.lazy(x)
    if not x.expr.is_float:
        raise c.unsupported(f"there is no step that interpolates {x.dtype} tensors")
    for axis, size, factor in _axes(c, x, sizes, factors):
        x = x if c.is_cheap(x) else c.settled(x)
        old, at = x.shape[axis], new_positions(x, axis, size)
        if align_corners:
            place = at.expr.to(x.dtype) * _step(c, at, old - 1, size - 1, None, x.dtype)
        else:
            step = _step(c, at, old, size, factor, x.dtype)
            if weigh is _linear_weights and factor is not None and 1 < factor < 2:
                # PyTorch copies an axis that the factor is too small to lengthen.
                step = select(c.number(size - old, at.shape).equals(0.0), 1.0, step)
            place = fma(at.expr.to(x.dtype) + 0.5, step, -0.5)
            place = maximum(0.0, place) if weigh is _linear_weights else place
        first, last = floor(place).to("int64"), c.number(old - 1, at.shape, "int64")
        taps = [
            remap(c, x, axis, Lazy(at.shape, clamp(first + offset, 0, last))).expr * weight
            for offset, weight in weigh(place - floor(place)).items()
        ]
        x = Lazy(at.shape, functools.reduce(operator.add, taps), order=x.memory_order())
    return x


lowers("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")(
    functools.partial(_interpolate, _linear_weights)
)
lowers("upsample_bicubic2d")(functools.partial(_interpolate, _cubic_weights))
