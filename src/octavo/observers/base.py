"""The base class of all observers."""

import copy
import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from octavo.errors import OctavoError
from octavo.tensor.arrays import to_numpy
from octavo.tensor.dtypes import QDType, as_qdtype, quint8
from octavo.tensor.qparams import (
    DEFAULT_EPS,
    QParams,
    as_integer,
    checked_axis,
    checked_range,
    checked_scale,
    per_channel_qparams,
    per_tensor_qparams,
    range_qparams,
    symmetric_zero_point,
)

_NOT_SETTINGS = {"training", "enabled", "label", "pinned"}
_FROM_TORCH_AO = {
    "qscheme": "symmetric=True or False, and axis=0 for a scale per channel",
    "reduce_range": "quant_min and quant_max",
    "ch_axis": "axis",
    "is_dynamic": "DynamicObserver",
}


def extremes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's minimum and maximum, by the fastest call for the shape."""
    if len(rows) > 1:
        return rows.amin(1), rows.amax(1)
    low, high = rows.aminmax()
    return low[None], high[None]


class Observer(nn.Module):
    """Passes tensors through unchanged, and chooses parameters from what it saw.

    `axis` asks for one scale per index of that axis, and `eps` is the smallest scale. The base
    class keeps each channel's extremes in `low` and `high`. A subclass overrides `range` or
    `calculate_qparams`, and for more state also `reset`, `update` and (for `merge`) `absorb`.
    """

    low: Tensor
    high: Tensor

    def __init__(
        self,
        *,
        dtype: QDType = quint8,
        symmetric: bool = False,
        axis: int | None = None,
        quant_min: int | None = None,
        quant_max: int | None = None,
        eps: float = DEFAULT_EPS,
        **unknown: Any,
    ) -> None:
        super().__init__()
        for name in unknown:
            usual = "dtype, symmetric, axis, quant_min, quant_max or eps"
            instead = _FROM_TORCH_AO.get(name, usual)
            raise OctavoError(f"{type(self).__name__} has no setting {name}. Use {instead}.")
        self.dtype = as_qdtype(dtype)
        self.symmetric = bool(symmetric)
        self.axis = None if axis is None else as_integer(axis, "axis")
        self.quant_min, self.quant_max = checked_range(self.dtype, quant_min, quant_max)
        self.eps = checked_scale(eps, "eps")
        self.enabled = True
        self.label = "the observed tensor"
        self.pinned: tuple[Tensor, Tensor] | None = None
        self.register_buffer("low", torch.empty(0))
        self.register_buffer("high", torch.empty(0))

    def reset(self) -> None:
        """Forget all data, and a pinned range."""
        self.low, self.high, self.pinned = torch.empty(0), torch.empty(0), None

    def update(self, rows: Tensor) -> None:
        """Record finite float32 values, one row a channel. `low` and `high` already hold them."""

    def absorb(self, other: Self) -> None:
        """Add the state of `other`. `low` and `high` already hold its extremes."""
        if type(self).update is not Observer.update:
            raise OctavoError(f"{type(self).__name__} cannot be merged: it defines no `absorb`.")

    def range(self) -> tuple[Tensor, Tensor]:
        """The lowest and highest value to represent, for each channel."""
        self.require_data()
        return self.low, self.high

    def forward(self, x: Any) -> Any:
        if self.enabled:
            self.observe(x)
        return x

    def observe(self, x: Any) -> None:
        """Record a tensor or an array. Infinities count as 0, since they saturate at any scale."""
        if not isinstance(x, Tensor):
            x = torch.from_numpy(to_numpy(x, self.label).astype("float32"))
        x = x.detach().to("cpu", torch.float32)
        if x.numel() == 0:
            return
        rows = self._rows(x)
        low, high = extremes(rows)
        if not math.isfinite(high.max().item() - low.min().item()):
            if low.isnan().any():
                raise OctavoError(
                    f"There is a NaN in {self.label}. Remove the calibration data that causes it."
                )
            rows = rows.nan_to_num(posinf=0.0, neginf=0.0)
            low, high = extremes(rows)
        self._widen(low, high)
        self.update(rows)

    def merge(self, other: Self) -> Self:
        """Take in what another observer with the same settings saw, and return this one."""
        if type(other) is not type(self) or other.fresh().settings() != self.fresh().settings():
            raise OctavoError(f"Cannot merge {other!r} into {self!r}: their settings must agree.")
        if other.calibrated:
            before = self.low, self.high
            self._widen(other.low, other.high)
            try:
                self.absorb(other)
            except OctavoError:
                self.low, self.high = before
                raise
        return self

    def pin(self, low: float | Tensor, high: float | Tensor) -> None:
        """Use this range whatever the data says, until `reset`."""
        self.pinned = torch.as_tensor(low).reshape(-1), torch.as_tensor(high).reshape(-1)

    @property
    def calibrated(self) -> bool:
        return self.low.numel() > 0

    @property
    def known_scale(self) -> float | None:
        """The scale, if no data can change it."""
        return None

    @property
    def known_zero_point(self) -> int | None:
        """The zero point, if no data can change it."""
        if not self.symmetric:
            return None
        return symmetric_zero_point(self.dtype, self.quant_min, self.quant_max)

    def qparams(self) -> QParams:
        """What conversion uses. A subclass's own parameters must keep to its settings."""
        if self.pinned or type(self).calculate_qparams is Observer.calculate_qparams:
            return self._usual_qparams()
        scale, zero_point = self.calculate_qparams()
        limits = self.dtype, self.quant_min, self.quant_max
        if self.axis is None:
            params = per_tensor_qparams(scale, zero_point, *limits)
        else:
            channels = len(self.low) or np.size(to_numpy(scale, "scales"))
            params = per_channel_qparams(scale, zero_point, 0, (channels,), *limits)
        if self.symmetric and (params.zero_point != self.known_zero_point).any():
            raise OctavoError(
                f"{type(self).__name__} is symmetric, so its calculate_qparams must give the zero "
                f"point {self.known_zero_point}. Return that, or set symmetric=False."
            )
        return params._replace(scale=np.asarray(params.scale.clip(self.eps)), axis=self.axis)

    def _usual_qparams(self) -> QParams:
        if self.pinned is None:
            self.require_data()
        low, high = self.pinned or self.range()
        shape = () if self.axis is None else (-1,)
        return range_qparams(
            torch.as_tensor(low).numpy(force=True).reshape(shape),
            torch.as_tensor(high).numpy(force=True).reshape(shape),
            self.dtype,
            symmetric=self.symmetric,
            quant_min=self.quant_min,
            quant_max=self.quant_max,
            eps=self.eps,
            axis=self.axis,
        )

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scales and zero points as 1-D tensors, as PyTorch's observers give them."""
        params = self._usual_qparams()
        return torch.tensor(params.scale).reshape(-1), torch.tensor(params.zero_point).reshape(-1)

    def require_data(self) -> None:
        if not self.calibrated:
            raise OctavoError(
                f"No data has reached {self.label}, so it has no scale. "
                "Run calibration batches through it first."
            )

    def fresh(self) -> Self:
        """An observer with these settings that has seen nothing."""
        twin = copy.deepcopy(self)
        twin.reset()
        twin.enabled = True
        return twin

    def settings(self) -> dict[str, Any]:
        """The public attributes that are plain values."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, int | float | str | QDType)
            and not name.startswith("_")
            and name not in _NOT_SETTINGS
        }

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings().items())

    def _rows(self, x: Tensor) -> Tensor:
        if self.axis is None:
            # In memory order, so that a permuted tensor is not copied.
            return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).reshape(1, -1)
        axis = checked_axis(self.axis, x.dim())
        return x.movedim(axis, 0).reshape(x.shape[axis], -1)

    def _widen(self, low: Tensor, high: Tensor) -> None:
        if self.calibrated:
            if len(low) != len(self.low):
                raise OctavoError(
                    f"Axis {self.axis} of {self.label} had {len(self.low)} channels and now has "
                    f"{len(low)}. Observe an axis of fixed size."
                )
            low, high = torch.minimum(self.low, low), torch.maximum(self.high, high)
        self.low, self.high = low.clone(), high.clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # The buffers take their shapes from the data, so they must take them from a saved state.
        for name, _ in list(self.named_buffers(recurse=False)):
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name]))
        super()._load_from_state_dict(state_dict, prefix, *rest)
