"""The quantize and dequantize ops of the reference graph: `torch.ops.octavo.*`.

Importing this module registers them. docs/arithmetic.md defines what they compute.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.errors import OctavoError
from octavo.tensor.dtypes import QDType
from octavo.tensor.qparams import QParams

_LIBRARY = torch.library.Library("octavo", "DEF")
_SMALLEST_PEAK = 2.0**-100


def storage_dtype(dtype: QDType) -> torch.dtype:
    return getattr(torch, dtype.value)


def per_tensor_arguments(params: QParams) -> tuple[float, int, int, int, torch.dtype]:
    """What `quantize_per_tensor` takes after the tensor. Dequantizing takes the first two."""
    limits = params.quant_min, params.quant_max, storage_dtype(params.dtype)
    return float(params.scale), int(params.zero_point), *limits


def accumulator_groups(rows: Tensor) -> Tensor:
    """View `[..., K]`, padded with zeros, as `[..., K / 32, 8, 2, 2]`.

    A pair is the last axis. A group, which one 16-bit lane sums, is 8 pairs along axis -3.
    """
    return F.pad(rows, (0, -rows.shape[-1] % 32)).unflatten(-1, (-1, 8, 2, 2))


def largest_group_norm(rows: Tensor) -> Tensor:
    """For each row, the largest Euclidean norm among its groups."""
    return accumulator_groups(rows).square().sum(-3).sum(-1).amax((-2, -1)).sqrt()


def peak_scales(rows: Tensor, quant_max: int) -> Tensor:
    """For each row, the scale at which its largest magnitude is `quant_max`."""
    return rows.abs().amax(-1, keepdim=True).clamp_min(_SMALLEST_PEAK) / quant_max


def _register(function: Callable[..., Any]) -> Any:
    name = function.__name__
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    return getattr(torch.ops.octavo, name).default


@_register
def quantize_per_tensor(
    x: Tensor, scale: float, zero_point: int, quant_min: int, quant_max: int, dtype: torch.dtype
) -> Tensor:
    scales = x.new_full((), scale, dtype=torch.float32)
    return _quantize(x, scales, zero_point, quant_min, quant_max, dtype)


@_register
def dequantize_per_tensor(q: Tensor, scale: float, zero_point: int) -> Tensor:
    return _centred(q, zero_point).mul_(scale)


@_register
def quantize_per_channel(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
) -> Tensor:
    scales, zero_points = along(scales.float(), axis, x), along(zero_points, axis, x)
    return _quantize(x, scales, zero_points, quant_min, quant_max, dtype)


@_register
def dequantize_per_channel(q: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    return _centred(q, along(zero_points, axis, q)).mul_(along(scales.float(), axis, q))


@_register
def quantize_per_row(
    x: Tensor, quant_max: int, group_norm: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scales = peak_scales(x, quant_max)
    if group_norm:
        # The norms are those of the scaled row: the unscaled ones can underflow.
        excess = largest_group_norm(x * scales.reciprocal()).unsqueeze(-1) / group_norm
        scales = scales * excess.clamp_min(1)
    return _quantize(x, scales, 0, -quant_max, quant_max, dtype), scales


@_register
def dequantize_per_row(q: Tensor, scales: Tensor) -> Tensor:
    return q.float().mul_(scales)


QUANTIZE = frozenset({quantize_per_tensor, quantize_per_channel, quantize_per_row})
DEQUANTIZE = frozenset({dequantize_per_tensor, dequantize_per_channel, dequantize_per_row})


def along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    """Shape one value per channel so that it broadcasts along `axis` of `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1 - axis % like.dim()))


def _quantize(
    x: Tensor, scales: Tensor, zero_points: Tensor | int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    steps = (x.float() * scales.reciprocal()).round_()
    if dtype is torch.int32:
        steps = steps.double()  # Float32 cannot hold the sum with a zero point, or the limits.
    steps = steps.add_(zero_points).clamp_(low, high)
    if type(steps) is Tensor and not steps.is_meta and steps.sum().isnan():
        raise OctavoError("A NaN reached a quantize step. Check the model's inputs.")
    return steps.to(dtype)


def _centred(q: Tensor, zero_points: Tensor | int) -> Tensor:
    exact = torch.float64 if q.dtype is torch.int32 else torch.float32
    return q.to(exact, copy=True).sub_(zero_points).float()
