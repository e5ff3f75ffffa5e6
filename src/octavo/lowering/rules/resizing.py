"""Upsampling, one axis after another, with PyTorch's formulas for the source positions."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.indexing import new_positions, remap
from octavo.lowering.rules.layout import moves
from octavo.lowering.values import Lazy
from octavo.program.dims import Dim
from octavo.program.expr import Expr, const, maximum, minimum, select
from octavo.program.functions import clamp, floor, polynomial

_CUBIC = -0.75


def _axes(x: Lazy, sizes: Any, factors: Any) -> Iterator[tuple[int, Dim, float | None]]:
    """Each axis with its new size and, where that was given instead, its factor."""
    for axis in reversed(range(2, x.rank)):
        if sizes is not None:
            yield axis, sizes[axis - 2], None
        elif isinstance(size := x.shape[axis], int):
            yield axis, int(size * factors[axis - 2]), factors[axis - 2]
        else:
            ratio = Fraction(factors[axis - 2]).limit_denominator(10**6)
            yield axis, size * ratio.numerator // ratio.denominator, factors[axis - 2]


def _step(c: Context, at: Lazy, old: Dim, new: Dim, factor: float | None) -> Expr:
    if factor is not None:
        return const(1 / factor)
    return c.number(old, at.shape) / maximum(1.0, c.number(new, at.shape))


@moves("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def nearest(c: Context, x: Lazy, sizes: Any, factors: Any) -> Lazy:
    for axis, size, factor in _axes(x, sizes, factors):
        at = new_positions(x, axis, size)
        place = at.expr.to("float32") * _step(c, at, x.shape[axis], size, factor)
        last = c.number(x.shape[axis] - 1, at.shape, "int64")
        x = remap(c, x, axis, Lazy(at.shape, minimum(place.to("int64"), last)))
    return x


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
    if x.dtype != "float32":
        raise c.unsupported(f"there is no step that interpolates {x.dtype} tensors")
    for axis, size, factor in _axes(x, sizes, factors):
        x = x if c.is_cheap(x) else c.settled(x)
        old, at = x.shape[axis], new_positions(x, axis, size)
        if align_corners:
            place = at.expr.to("float32") * _step(c, at, old - 1, size - 1, None)
        else:
            step = _step(c, at, old, size, factor)
            if weigh is _linear_weights and factor is not None and 1 < factor < 2:
                # PyTorch copies an axis that the factor is too small to lengthen.
                step = select(c.number(size - old, at.shape).equals(0.0), 1.0, step)
            place = (at.expr.to("float32") + 0.5) * step - 0.5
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
