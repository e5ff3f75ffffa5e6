"""Split nested Python values into a Structure and a flat list of tensors."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from octavo.graph.capture.errors import NotCapturable
from octavo.program.structure import Constant, Group, Slot, Structure

_CONSTANTS = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)
_SYMBOLIC = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


def describe(value: Any, tensors: list[Tensor], *, objects: bool = False) -> Structure:
    """Append the tensors in `value` to `tensors`, and return what is left.

    With `objects`, an instance of any class is read by its attributes. That suits outputs, but not
    arguments: a model may keep state in those.
    """
    if isinstance(value, Tensor):
        tensors.append(value)
        return Slot()
    if type(value) in _SYMBOLIC:
        tensors.append(torch.scalar_tensor(value, dtype=_SYMBOLIC[type(value)]))
        return Slot(is_number=True)
    if isinstance(value, _CONSTANTS):
        return Constant(value)
    if not (container := _open(value, objects)):
        raise NotCapturable(f"it takes or returns a {type(value).__name__}, which is not data")
    kind, children, rebuild = container
    items = tuple(describe(child, tensors, objects=objects) for child in children.values())
    return Group(kind, tuple(children), items, rebuild)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value` with each tensor changed. NumPy arrays count as tensors."""
    if isinstance(value, Tensor | np.ndarray):
        return change(as_tensor(value))
    if isinstance(value, np.generic):
        return value.item()
    if not (container := _open(value, objects=False)):
        return value
    kind, children, rebuild = container
    changed = {key: map_tensors(change, child) for key, child in children.items()}
    if rebuild:
        return rebuild(changed)
    return changed if kind == "dict" else type(value)(changed.values())


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(keep, value)
    return found


def as_tensor(value: Any) -> Any:
    """An array as a tensor. Anything else is returned as it is."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    return value


def own_copy(tensor: Any) -> Any:
    """A dense copy on the CPU, which a model may write to and autograd may follow."""
    if not isinstance(tensor, Tensor):
        return tensor
    with torch.inference_mode(False):
        return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _open(value: Any, objects: bool) -> tuple[str, dict[Any, Any], Any] | None:
    """A container's kind, its children, and a function that makes its class from them."""
    cls: Any = type(value)
    if cls in (tuple, list):
        return cls.__name__, dict(enumerate(value)), None
    if cls is dict:
        return "dict", value, None
    if isinstance(value, Mapping):
        make = _from_keywords if dataclasses.is_dataclass(value) else _from_mapping
        return "dict", dict(value), partial(make, cls)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "record", dict(zip(value._fields, value, strict=True)), partial(_from_keywords, cls)
    if isinstance(value, tuple | list):
        return "tuple", dict(enumerate(value)), partial(_from_sequence, cls)
    if isinstance(value, type | nn.Module) or callable(value):
        return None
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return "record", fields, partial(_from_attributes, cls)
    if objects and hasattr(value, "__dict__"):
        return "record", vars(value), partial(_from_attributes, cls)
    return None


def _from_keywords(cls: type, items: dict[str, Any]) -> Any:
    return cls(**items)


def _from_sequence(cls: Any, items: dict[int, Any]) -> Any:
    return cls(list(items.values()))


def _from_mapping(cls: Any, items: dict[Any, Any]) -> Any:
    if not issubclass(cls, dict):
        return cls(items)
    mapping = cls()  # A defaultdict's first argument is not its items.
    mapping.update(items)
    return mapping


def _from_attributes(cls: Any, items: dict[str, Any]) -> Any:
    """Skips `__init__`: the values have already been through it."""
    instance = cls.__new__(cls)
    for name, value in items.items():
        object.__setattr__(instance, name, value)
    return instance
