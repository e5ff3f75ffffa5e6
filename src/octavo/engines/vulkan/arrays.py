"""Arrays that stay on an adapter."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from octavo.engines.vulkan.device import Device


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Row-major elements in a buffer that nothing writes again. Its work may still be queued."""

    device: Device
    buffer: Any
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray, device: Device) -> "DeviceArray":
        with device.in_use():
            buffer = device.upload(array, encoder := device.encoder())
            device.submit(encoder)
        return cls(device, buffer, array.dtype, array.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, *shape: Any) -> "DeviceArray":
        """NumPy's rules and errors, by way of an array that takes no memory."""
        return replace(self, shape=np.broadcast_to(False, self.shape).reshape(*shape).shape)

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        with self.device.in_use():
            self.device.submit(self.device.encoder(), [(self.buffer, array)])
        return array
