"""Normalization layers and softmax, as expressions over rows."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.pointwise import convert
from octavo.lowering.rules.reductions import Axes, along, row_length
from octavo.lowering.values import Lazy
from octavo.program import functions
from octavo.program.dims import Dim, product
from octavo.program.expr import Expr, fma

_LARGEST_FOLDED_MEAN = 256  # In standard deviations.


def _normalize(c: Context, x: Any, axes: Axes, eps: float, centre: bool = True) -> Lazy:
    return along(c, x, axes, lambda r: functions.normalize(r.expr, row_length(c, r), eps, centre))


def _affine(c: Context, x: Lazy, weight: Any, bias: Any) -> Lazy:
    if weight is not None and bias is not None:
        return c.combine(fma, x, weight, bias)
    for operand, function in ((weight, operator.mul), (bias, operator.add)):
        x = x if operand is None else c.combine(function, x, operand)
    return x


def _along_channels(c: Context, x: Any, values: Any) -> Lazy | None:
    return None if values is None else c.reshape(values, (*values.shape, *[1] * (len(x.shape) - 2)))


def _by_channel(c: Context, x: Lazy, weight: Any, bias: Any) -> Lazy:
    return _affine(c, x, *(_along_channels(c, x, p) for p in (weight, bias)))


def _has_offset(mean: np.ndarray, variance: np.ndarray) -> bool:
    """Whether the mean must be subtracted before scaling, or rounding would drown what varies."""
    return bool((np.abs(mean) > _LARGEST_FOLDED_MEAN * np.sqrt(variance)).any())


def _with_last_sizes(c: Context, x: Any, sizes: Sequence[Dim]) -> tuple[Lazy, range]:
    axes = range(-len(sizes), 0)
    for axis in axes:
        x = c.resize_axis(x, axis, sizes[axis])
    return x, axes


@lowers("layer_norm")
def layer_norm(
    c: Context, x: Any, sizes: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Lazy:
    return _affine(c, _normalize(c, *_with_last_sizes(c, x, sizes), eps), weight, bias)


@lowers("rms_norm")
def rms_norm(c: Context, x: Any, sizes: Any, weight: Any = None, eps: float | None = None) -> Lazy:
    eps = float(np.finfo(c.lazy(x).dtype).eps) if eps is None else eps
    return _affine(
        c, _normalize(c, *_with_last_sizes(c, x, sizes), eps, centre=False), weight, None
    )


@lowers("group_norm")
def group_norm(
    c: Context,
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Lazy:
    grouped = c.reshape(x, (x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])))
    return _by_channel(c, c.reshape(_normalize(c, grouped, -1, eps), x.shape), weight, bias)


@lowers("batch_norm")
def batch_norm(
    c: Context, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Lazy:
    _, eps, *_ = rest
    if training:
        return batch_statistics_norm(c, x, weight, bias, training, *rest[:2])[0]
    is_fixed = all(p is None or isinstance(p, np.ndarray) for p in (weight, bias, mean, variance))
    if not is_fixed or _has_offset(mean, variance + eps):
        x = c.combine(
            lambda x, middle, spread: (x - middle) * (1.0 / functions.sqrt(spread + eps)),
            x,
            *(_along_channels(c, x, p) for p in (mean, variance)),
        )
        return _by_channel(c, x, weight, bias)
    gain = (1 if weight is None else weight) / np.sqrt(variance.astype(np.float64) + eps)
    return _by_channel(c, c.lazy(x), gain, (0 if bias is None else bias) - mean * gain)


@lowers(torch.ops.aten._native_batch_norm_legit.no_stats)
def batch_statistics_norm(
    c: Context, x: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> tuple[Lazy, None, None]:
    """What InstanceNorm becomes, with each sample's channels laid side by side."""
    axes = [axis for axis in range(len(x.shape)) if axis != 1]
    return _by_channel(c, _normalize(c, x, axes, eps), weight, bias), None, None


def _register_softmax(name: str, function: Callable[[Expr], Expr]) -> None:
    @lowers(name, f"_{name}")
    def rule(c: Context, x: Any, axis: int, dtype: Any = None) -> Lazy:
        """In place of a dtype, the second form takes a flag that is about half floats."""
        x = convert(c, x, dtype if isinstance(dtype, torch.dtype) else None)
        return along(c, x, axis, lambda rows: function(rows.expr))


_register_softmax("softmax", functions.softmax)
_register_softmax("log_softmax", functions.log_softmax)
