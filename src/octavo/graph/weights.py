"""Choosing a weight's scales, within the bounds of the back end's accumulator.

The bounds apply to a weight with its output channels first.
"""

import numpy as np
import torch
from torch import Tensor

from octavo.config.backend import AccumulatorBounds
from octavo.graph import ops
from octavo.graph.choice import QuantizedWeight
from octavo.observers.base import Observer
from octavo.tensor.qparams import SMALLEST_SCALE, QParams

# Rounding moves each of 2 or 16 values by up to a half.
_PAIR_MARGIN = 1
_NORM_MARGIN = 2
_GROWTH = 1.01
_WEIGHTS_AT_ONCE = 2**20


def bounded_scales(weight: Tensor, bounds: AccumulatorBounds) -> Tensor:
    """For each output channel, the smallest scale at which rounding cannot break a bound."""
    return torch.cat([_bounded_scales(part, bounds) for part in _in_parts(weight)])


def _bounded_scales(weight: Tensor, bounds: AccumulatorBounds) -> Tensor:
    # Measured in units of the largest weight, so that squares neither overflow nor vanish.
    peaks = weight.flatten(1).abs().amax(1).clamp_min(SMALLEST_SCALE)
    pair, norm = _extents(weight / ops.along(peaks, 0, weight))
    return peaks * torch.maximum(
        pair / (bounds.pair_sum - _PAIR_MARGIN), norm / (bounds.weight_group_norm - _NORM_MARGIN)
    )


def within_bounds(integers: Tensor, bounds: AccumulatorBounds) -> Tensor:
    """For each output channel, whether its integers meet both bounds."""
    extents = (_extents(part.float()) for part in _in_parts(integers))
    pair, norm = map(torch.cat, zip(*extents, strict=True))
    return (pair <= bounds.pair_sum) & (norm <= bounds.weight_group_norm)


def quantize_weight(
    weight: Tensor,
    observer: Observer,
    bounds: AccumulatorBounds | None = None,
    least_scales: Tensor | None = None,
) -> QuantizedWeight:
    """Round to nearest at the observer's scales, raised to `least_scales` and to the bounds."""
    observer = observer.fresh()
    observer(weight)
    params = observer.qparams()
    if least_scales is not None and not observer.known_scale:
        params = _raised(params, least_scales)
    if bounds is None:
        return QuantizedWeight(quantize(weight, params), params)
    params = _raised(params, bounded_scales(_clipped(weight, params), bounds))
    while True:
        integers = quantize(weight, params)
        is_centred = not params.zero_point.any()
        centred = integers if is_centred else integers - _per_row(params.zero_point, weight)
        passed = within_bounds(centred, bounds)
        if passed.all():
            return QuantizedWeight(integers, params)
        params = _raised(params, torch.tensor(params.scale) * torch.where(passed, 1, _GROWTH))


def quantize(x: Tensor, params: QParams) -> Tensor:
    if params.axis is None:
        return ops.quantize_per_tensor(x, *ops.per_tensor_arguments(params))
    limits = params.quant_min, params.quant_max, ops.storage_dtype(params.dtype)
    return ops.quantize_per_channel(x, *_tensors(params), params.axis, *limits)


def dequantize(integers: Tensor, params: QParams) -> Tensor:
    if params.axis is None:
        return ops.dequantize_per_tensor(integers, *ops.per_tensor_arguments(params)[:2])
    return ops.dequantize_per_channel(integers, *_tensors(params), params.axis)


def _tensors(params: QParams) -> tuple[Tensor, Tensor]:
    return torch.tensor(params.scale), torch.tensor(params.zero_point)


def _in_parts(weight: Tensor) -> tuple[Tensor, ...]:
    """A few channels at a time, since measuring them takes several copies."""
    return weight.split(1 + _WEIGHTS_AT_ONCE // max(1, weight.shape[1:].numel()))


def _extents(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's largest pair sum and group norm, with K in the engine's order."""
    rows = weight.movedim(1, -1).flatten(1)
    first, second = ops.accumulator_groups(rows).unbind(-1)
    return (first + second).abs_().flatten(1).amax(1), ops.largest_group_norm(rows)


def _per_row(values: np.ndarray, weight: Tensor) -> Tensor:
    return ops.along(torch.tensor(values, dtype=torch.float32), 0, weight)


def _clipped(weight: Tensor, params: QParams) -> Tensor:
    limits = (params.quant_min, params.quant_max)
    low, high = (_per_row((limit - params.zero_point) * params.scale, weight) for limit in limits)
    return weight.clamp(low, high)


def _raised(params: QParams, least: Tensor) -> QParams:
    least = least.max() if params.axis is None else least
    return params._replace(scale=np.asarray(np.maximum(params.scale, least.float().numpy())))
