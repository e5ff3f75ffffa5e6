"""The quantized tensor."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from octavo.errors import OctavoError
from octavo.tensor.arithmetic import dequantize_array
from octavo.tensor.arrays import from_numpy, is_torch
from octavo.tensor.dtypes import QDType
from octavo.tensor.placement import Data, to_device, to_host
from octavo.tensor.qparams import QParams, checked_axis


class BadIndex(OctavoError, IndexError):
    """Also an IndexError, as Python's containers raise."""


class QTensor:
    """Immutable integers with their scale and zero point, per tensor or per channel.

    Its methods give torch tensors if it was made from one, and NumPy arrays otherwise. Make one
    with `quantize_per_tensor`, `quantize_per_channel` or `from_integers`. On a Vulkan
    device its `data` stays there, and `integers` reads it.
    """

    __slots__ = ("__weakref__", "_host", "as_torch", "data", "device", "params")

    def __init__(self, data: Data, params: QParams, as_torch: bool, device: str) -> None:
        self.data, self.params, self.as_torch, self.device = data, params, as_torch, device
        self._host: np.ndarray | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return QTensor, (self.integers, self.params, self.as_torch, self.device)

    @property
    def integers(self) -> np.ndarray:
        if self._host is None:
            self._host = to_host(self.data)
            self._host.setflags(write=False)
        return self._host

    @property
    def dtype(self) -> QDType:
        return self.params.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def is_per_channel(self) -> bool:
        return self.params.axis is not None

    def numel(self) -> int:
        return self.data.size

    def int_repr(self) -> Any:
        """A copy of the integers, in the dtype's own storage type."""
        is_read = self._host is not None or isinstance(self.data, np.ndarray)
        return from_numpy(self.integers.copy() if is_read else self.data.read(), self.as_torch)

    def to(self, device: str) -> "QTensor":
        """The same tensor on another device."""
        if str(device) == self.device:
            return self
        data = to_device(to_host(self.data), str(device))
        return QTensor(data, self.params, self.as_torch, str(device))

    def dequantize(self) -> Any:
        """`scale * (q - zero_point)`, in float32."""
        return from_numpy(dequantize_array(self.data, self.params, self.device), self.as_torch)

    def q_scale(self) -> float:
        """The scale in use: the one given, rounded to float32."""
        return float(self._per_tensor("q_per_channel_scales").scale)

    def q_zero_point(self) -> int:
        return int(self._per_tensor("q_per_channel_zero_points").zero_point)

    def q_per_channel_scales(self) -> Any:
        self.q_per_channel_axis()
        return from_numpy(self.params.scale.copy(), self.as_torch)

    def q_per_channel_zero_points(self) -> Any:
        self.q_per_channel_axis()
        return from_numpy(self.params.zero_point.copy(), self.as_torch)

    def q_per_channel_axis(self) -> int:
        if self.params.axis is None:
            raise OctavoError("This tensor is quantized per tensor. Use q_scale and q_zero_point.")
        return self.params.axis

    def reshape(self, *shape: Any) -> "QTensor":
        """A per-channel tensor's channel axis must stay whole."""
        try:
            integers = self.data.reshape(*shape)
        except (TypeError, ValueError) as error:
            raise OctavoError(f"Reshaping {self.shape} failed: {error}.") from error
        if (axis := self.params.axis) is None:
            return self._with(integers)
        place = math.prod(self.shape[:axis]), self.shape[axis]
        for new_axis, size in enumerate(integers.shape):
            if (math.prod(integers.shape[:new_axis]), size) == place:
                return self._with(integers, axis=new_axis)
        if self.shape[axis] == 1:
            return self._with_channels(integers, np.array(0), None)
        raise OctavoError(
            f"The shape {integers.shape} would split or merge axis {axis} of {self.shape}, which "
            "holds the scales. Keep that axis whole, or dequantize first."
        )

    def permute(self, *axes: Any) -> "QTensor":
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = [checked_axis(axis, self.ndim) for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise OctavoError(f"{tuple(given)} must name each of the {self.ndim} axes once.")
        axis = None if self.params.axis is None else order.index(self.params.axis)
        return self._with(self.integers.transpose(order), axis=axis)

    def transpose(self, first: int, second: int) -> "QTensor":
        """Swap two axes, as PyTorch does."""
        order = list(range(self.ndim))
        first, second = checked_axis(first, self.ndim), checked_axis(second, self.ndim)
        order[first], order[second] = second, first
        return self.permute(order)

    @property
    def T(self) -> "QTensor":
        return self.permute(*reversed(range(self.ndim)))

    def __getitem__(self, key: Any) -> "QTensor":
        """Index as in NumPy. The scales follow, and a single channel is per tensor."""
        parts = key if isinstance(key, tuple) else (key,)
        key = tuple(_plain_index(part) for part in parts)
        try:
            integers = np.asarray(self.integers[key])
        except (IndexError, TypeError, ValueError) as error:
            raise BadIndex(f"Indexing a tensor of shape {self.shape} failed: {error}.") from error
        if (axis := self.params.axis) is None:
            return self._with(integers)
        numbers = np.arange(self.shape[axis])
        strides = [numbers.itemsize * (each == axis) for each in range(self.ndim)]
        channels = np.asarray(as_strided(numbers, self.shape, strides)[key])
        axes = _varying_axes(channels, is_view=_is_basic(key))
        if len(axes) > 1:
            raise OctavoError(
                "This index spreads the channels over several axes, so no axis could hold their "
                "scales. Dequantize first."
            )
        if not axes:
            return self._with_channels(integers, channels.flat[0] if channels.size else None, None)
        shape, step = [channels.shape[axes[0]]], [channels.strides[axes[0]]]
        return self._with_channels(integers, as_strided(channels, shape, step), axes[0])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        """NumPy would otherwise take it apart value by value, into an array of objects."""
        raise OctavoError("A QTensor is no array of numbers. Call its dequantize() or int_repr().")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a tensor with no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator["QTensor"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        def show(values: np.ndarray, threshold: int = 100) -> str:
            return np.array2string(values, precision=6, separator=", ", threshold=threshold)

        scale, zero_point = (show(values, threshold=8) for values in self.params[:2])
        params = f"scale={self.params.scale!s}, zero_point={zero_point}"
        if self.is_per_channel:
            params = f"axis={self.params.axis}, scales={scale}, zero_points={zero_point}"
        if self.device != "cpu":
            params += f", device={self.device!r}"
        values = show(dequantize_array(self.integers, self.params)).replace("\n", "\n" + " " * 8)
        return f"QTensor({values}, shape={self.shape}, dtype={self.dtype}, {params})"

    def _per_tensor(self, instead: str) -> QParams:
        if self.is_per_channel:
            raise OctavoError(f"This tensor is quantized per channel. Use {instead}.")
        return self.params

    def _with(self, integers: Data, **changes: Any) -> "QTensor":
        return QTensor(integers, self.params._replace(**changes), self.as_torch, self.device)

    def _with_channels(self, integers: Data, channels: Any, axis: int | None) -> "QTensor":
        """`channels` is None for an empty result that no channel is left in."""
        scale, zero_point = (
            np.ones((), values.dtype) if channels is None else np.asarray(values[channels])
            for values in self.params[:2]
        )
        return self._with(integers, scale=scale, zero_point=zero_point, axis=axis)


def _plain_index(part: Any) -> Any:
    part = part.numpy(force=True) if is_torch(part) else part
    return part.item() if getattr(part, "ndim", None) == 0 else part


def _is_basic(key: tuple[Any, ...]) -> bool:
    return all(part is None or part is ... or type(part) in (int, slice) for part in key)


def _varying_axes(channels: np.ndarray, is_view: bool) -> list[int]:
    """A view's strides tell, even for a slice of one channel or of none."""
    if is_view:
        return [axis for axis, stride in enumerate(channels.strides) if stride]
    return [axis for axis in range(channels.ndim) if np.diff(channels, axis=axis).any()]
