"""Modules that round as the converted model will, and let gradients through to values and scales.

Scales are learned as in Esser et al., "Learned Step Size Quantization" (2020), but as logarithms:
a step of any optimizer then changes a scale by a share of itself, and cannot make it negative.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from octavo.config.backend import AccumulatorBounds
from octavo.graph import ops
from octavo.graph.choice import QuantizedWeight
from octavo.graph.weights import bounded_scales, within_bounds
from octavo.observers.base import Observer
from octavo.tensor.qparams import QParams

# Adam moves each parameter by about its learning rate, which is too slow for a logarithm.
_PACE = 4.0


class FakeQuantizer(nn.Module):
    """Its scale is `start * exp(pace * log_gain)`, so weight decay pulls it back to `start`."""

    start: Tensor
    zero_point: Tensor
    log_gain: nn.Parameter | None

    def __init__(self, params: QParams, observer: Observer) -> None:
        super().__init__()
        self.params, self.eps = params, observer.eps
        self.register_buffer("start", torch.tensor(params.scale))
        self.register_buffer("zero_point", torch.tensor(params.zero_point).float())
        gain = None if observer.known_scale else nn.Parameter(torch.zeros_like(self.start))
        self.register_parameter("log_gain", gain)

    def start_at(self, params: QParams) -> None:
        self.start.copy_(torch.tensor(params.scale))
        self.zero_point.copy_(torch.tensor(params.zero_point))

    @property
    def scale(self) -> Tensor:
        if self.log_gain is None:
            return self.start
        # The gradient is divided by the pace, so that plain SGD does not feel it.
        logarithm = _as_if(_PACE * self.log_gain, self.log_gain / _PACE)
        return _as_if((scale := self.start * logarithm.exp()).clamp_min(self.eps), scale)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.scale
        return self.steps(x, scale) * scale

    def steps(self, x: Tensor, scale: Tensor) -> Tensor:
        """The integers less the zero point, as floats."""
        low, high = (self._spread(end - self.zero_point, x) for end in self.params[3:5])
        steps = (x.float() * self._spread(scale, x).reciprocal()).clamp(low, high)
        return _as_if(steps.round(), steps)

    def span(self, is_symmetric: bool) -> tuple[float, float]:
        """The range for which an observer chooses the present parameters."""
        low, high = self.params[3:5]
        centre = (low + high) / 2 if is_symmetric else float(self.zero_point)
        return (low - centre) * self.scale.item(), (high - centre) * self.scale.item()

    def _spread(self, values: Tensor, like: Tensor) -> Tensor:
        return values if self.params.axis is None else ops.along(values, self.params.axis, like)

    def extra_repr(self) -> str:
        return f"{self.params.dtype}, {self.params.quant_min}..{self.params.quant_max}"


class LayerQuantizer(FakeQuantizer):
    """Rounds a weight within its accumulator's bounds, and a static layer's bias to whole sums."""

    def __init__(
        self,
        params: QParams,
        observer: Observer,
        bounds: AccumulatorBounds | None,
        reader: FakeQuantizer | None,
    ) -> None:
        super().__init__(params, observer)
        self.bounds = bounds
        vars(self)["reader"] = reader  # The input's quantizer is a child of the graph already.

    def forward(self, weight: Tensor, bias: Tensor | None = None) -> Any:
        scale = self._bounded_scale(weight)
        if bias is not None and (reader := vars(self)["reader"]):
            step = (reader.scale * scale).repeat(len(bias) // scale.numel())
            bias = _as_if((bias / step).round() * step, bias)
        return self.steps(weight, scale) * self._spread(scale, weight), bias

    def stored(self, weight: Tensor) -> QuantizedWeight:
        scale = self._bounded_scale(weight)
        integers = self.steps(weight, scale) + self._spread(self.zero_point, weight)
        points = self.zero_point.numpy(force=True).astype(np.int32)
        params = self.params._replace(scale=scale.numpy(force=True).copy(), zero_point=points)
        return QuantizedWeight(integers.to("cpu", ops.storage_dtype(params.dtype)), params)

    def _bounded_scale(self, weight: Tensor) -> Tensor:
        scale = self.scale
        if self.bounds is None:
            return scale
        with torch.no_grad():
            fits = within_bounds(self.steps(weight, scale), self.bounds)
            least = bounded_scales(weight, self.bounds)
            if self.params.axis is None:
                fits, least = fits.all(), least.max()
        return _as_if(scale.where(fits, least.maximum(scale)), scale)


class RowQuantizer(nn.Module):
    """Each row's scale comes from the row, so there is nothing to learn."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.arguments = arguments

    def forward(self, x: Tensor) -> Tensor:
        rows = ops.quantize_per_row(x.detach().float(), *self.arguments)
        return _as_if(ops.dequantize_per_row(*rows), x)


def _as_if(value: Tensor, surrogate: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())
