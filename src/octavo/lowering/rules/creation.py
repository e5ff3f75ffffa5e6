"""Tensors made from nothing. They are expressions, and take no memory until they are stored."""

from typing import Any

import torch

from octavo.lowering.context import Context, lowers
from octavo.lowering.values import Lazy
from octavo.program.dims import Formula, ceil_divide, maximum
from octavo.program.views import View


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
    start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    floating = any(isinstance(x, float) for x in limits)
    start, stop, step = (
        int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, stop, step)
    )
    if not all(isinstance(x, int | Formula) for x in (start, stop)) or not isinstance(step, int):
        raise c.unsupported("a range of free length has a fractional start or step")
    count = maximum(0, ceil_divide((stop - start) * (1 if step > 0 else -1), abs(step)))
    numbers = Lazy.of(View(None, "int64", (count,), (step,), start))
    return numbers.map(
        lambda x: x.to(c.dtype(dtype) if dtype else "float32" if floating else "int64")
    )
