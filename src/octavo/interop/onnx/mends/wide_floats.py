"""float64, whose numbers torch.onnx rounds to float32, and whose angles ONNX Runtime lacks."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo.graph.nodes import aten
from octavo.interop.onnx.mends.table import mends

_STEEPEST = 1e150


def as_dtype(x: Any, dtype: torch.dtype) -> Tensor:
    """A tensor, a number or a size, with all its digits."""
    if isinstance(x, Tensor):
        return x.to(dtype)
    return torch.tensor(x, dtype=dtype) if type(x) is float else torch.full((), x, dtype=dtype)


@mends(
    "sub.Tensor mul.Tensor div.Tensor add.Scalar sub.Scalar mul.Scalar div.Scalar fmod.Scalar "
    "eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar clamp.default"
)
def with_exact_numbers(op: Any, *args: Any, **options: Any) -> Tensor:
    if not any(getattr(x, "dtype", None) is torch.float64 for x in args):
        return op(*args, **options)
    exact = [as_dtype(float(x), torch.float64) if type(x) in (int, float) else x for x in args]
    if "alpha" in options:
        exact[1] = exact[1] * as_dtype(float(options.pop("alpha")), torch.float64)
    return op.overloadpacket(*exact, **options)


@mends("scalar_tensor.default full.default full_like.default")
def filled(op: Any, *args: Any, **options: Any) -> Tensor:
    result, value = op(*args, **options), args[-1]
    if result.dtype is not torch.float64 or type(value) is not float:
        return result
    return as_dtype(value, result.dtype).expand(result.shape)


@mends("tan.default")
def tangent(op: Any, x: Tensor) -> Tensor:
    return x.sin() / x.cos() if x.dtype is torch.float64 else op(x)


@mends("atan.default asin.default acos.default")
def inverse_angle(op: Any, x: Tensor) -> Tensor:
    if x.dtype is not torch.float64:
        return op(x)
    if op is aten.acos.default:
        return 2 * arctangent(((1 - x) / (1 + x)).sqrt())
    return arctangent(x / ((1 - x) * (1 + x)).sqrt() if op is aten.asin.default else x)


def arctangent(x: Tensor) -> Tensor:
    """In float64, the angle in float32 plus the tangent of what that misses."""
    if x.dtype is not torch.float64:
        return x.atan()
    x = x.clamp(*(as_dtype(math.copysign(_STEEPEST, sign), x.dtype) for sign in (-1, 1)))
    rough = x.float().atan().double()
    return rough + (x * rough.cos() - rough.sin()) / (rough.cos() + x * rough.sin())
