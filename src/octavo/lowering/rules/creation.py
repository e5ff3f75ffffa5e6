"""Tensors made from nothing. They are expressions, and take no memory until they are stored."""

from typing import Any

import torch

from octavo.graph.capture.spacing import LINSPACE
from octavo.lowering.context import Context, lowers
from octavo.lowering.values import Lazy
from octavo.program.dims import Dim, Formula, ceil_divide, maximum
from octavo.program.expr import load, select
from octavo.program.pairs import rounded_once
from octavo.program.views import FLOATS, View, positions

_FINEST = 2**10


@lowers("full")
def full(c: Context, shape: Any, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Lazy:
    filled = c.expand(value, tuple(shape))
    return filled.map(lambda x: x.to(c.dtype(dtype))) if dtype else filled


@lowers("full_like")
def full_like(c: Context, x: Any, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Lazy:
    return full(c, x.shape, value, dtype or getattr(torch, c.lazy(x).dtype))


@lowers("scalar_tensor")
def scalar_tensor(c: Context, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Lazy:
    return full(c, (), value, dtype or torch.float32)


@lowers("empty empty_strided empty_permuted")
def empty(c: Context, shape: Any, *_: Any, dtype: torch.dtype | None = None, **__: Any) -> Lazy:
    return full(c, shape, 0, dtype or torch.float32)


@lowers("arange")
def arange(c: Context, *limits: Any, dtype: torch.dtype | None = None, **_: Any) -> Lazy:
    """Counts in the largest binary fraction that its start, stop and step are multiples of."""
    start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    fractions = [x for x in limits if isinstance(x, float)]
    unit = max((x.as_integer_ratio()[1] for x in fractions), default=1)
    name = c.dtype(dtype) if dtype else c.float_dtype if fractions else "int64"
    is_whole = all(isinstance(x, int | float | Formula) for x in (start, stop))
    if not (is_whole and isinstance(step, int | float)) or unit > (
        _FINEST if name in FLOATS else 1
    ):
        raise c.unsupported("a range of free length has a fractional start or step")
    start, stop, step = (
        int(x * unit) if isinstance(x, float) else x * unit for x in (start, stop, step)
    )
    count = maximum(0, ceil_divide((stop - start) * (1 if step > 0 else -1), abs(step)))
    numbers = Lazy.of(View(None, "int64", (count,), (step,), start)).map(lambda x: x.to(name))
    return numbers if unit == 1 else numbers.map(lambda x: x / unit)


@lowers(LINSPACE)
def linspace(c: Context, start: Any, end: Any, steps: Dim) -> Lazy:
    """As PyTorch's kernel does it: each half counts from its own end, with one rounding."""
    name, shape = c.lazy(start).dtype, (steps,)
    c.require(steps, ">=", 0)
    floats = name if name in FLOATS else "float64"
    first, last = (c.expand(x, shape).expr.to(floats) for x in (start, end))
    place, count = load(positions(shape, 0)), c.number(steps, shape, "int64")
    step = (last - first) / (count - 1).to(floats)
    is_early = place < count >> 1
    origin, distance = select(is_early, first, last), select(is_early, place, place - count + 1)
    value = rounded_once(step, distance.to(floats), origin)
    return Lazy(shape, select(count.equals(1), first, value).to(name))
