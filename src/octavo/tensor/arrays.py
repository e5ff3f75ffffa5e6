"""Taking torch tensors and NumPy arrays alike, without importing torch."""

import sys
from typing import Any

import numpy as np

from octavo.errors import OctavoError


def is_torch(value: object) -> bool:
    # Whoever holds a torch tensor has imported torch.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Any, name: str) -> np.ndarray:
    """View a tensor, an array or a sequence of real numbers as an array."""
    try:
        array = _from_torch(value) if is_torch(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OctavoError(f"{name} must be a dense array of real numbers: {error}") from error
    if array.dtype.kind not in "fiu":
        raise OctavoError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def from_numpy(array: np.ndarray, as_torch: bool) -> Any:
    return sys.modules["torch"].from_numpy(array) if as_torch else array


def _from_torch(tensor: Any) -> np.ndarray:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # It has a gradient, another device, or bfloat16 values.
        is_bfloat16 = tensor.dtype is sys.modules["torch"].bfloat16
        return (tensor.float() if is_bfloat16 else tensor).numpy(force=True)
