"""Where a tensor's elements are: on the host, or on a Vulkan adapter until they are read."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from octavo.engines.vulkan.adapters import choose_adapter, is_vulkan
from octavo.errors import OctavoError

Data: TypeAlias = Any
"""A NumPy array or a `DeviceArray`, whose engine is imported only where a tensor needs it."""

_ON_HOST = ("cpu", "reference")


def run(engine: Any, inputs: Sequence[Data]) -> Data:
    """The engine's one output, left where the engine computes."""
    (result,) = getattr(engine, "run_on_device", engine.run)(inputs)
    return result


def to_host(data: Data) -> np.ndarray:
    return data if isinstance(data, np.ndarray) else data.read()


def to_device(array: np.ndarray, device: str) -> Data:
    if device in _ON_HOST:
        return array
    if not is_vulkan(device):
        raise OctavoError(f'There is no device {device!r}. Use "cpu", "vulkan" or "reference".')
    from octavo.engines.vulkan.arrays import DeviceArray
    from octavo.engines.vulkan.device import open_device

    return DeviceArray.of(array, open_device(device))


def require_one_place(devices: dict[str, str]) -> None:
    """`devices` has each operand's, by name. None is moved off an adapter unasked."""
    (first, device), *others = devices.items()
    for name, other in others:
        if other != device and _place(other) != _place(device):
            raise OctavoError(
                f'{first} is on "{device}", but {name} is on "{other}". '
                f'Move one, as in {name}.to("{device}").'
            )


def _place(device: str) -> object:
    return choose_adapter(device) if is_vulkan(device) else None
