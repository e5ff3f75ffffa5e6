"""How tensors are nested in an argument or an output.

A `Structure` is the value with its tensors taken out. The tensors travel beside it as a flat list,
in the order of a walk from left to right.
"""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from octavo.errors import OctavoError

Structure: TypeAlias = "Slot | Constant | Group"

JSON_TYPES = (type(None), bool, int, float, str)
_GROUP_KINDS = ("tuple", "list", "dict", "record")


@dataclass(frozen=True)
class Slot:
    """The place of one tensor, or of a Python number that is computed as a tensor."""

    is_number: bool = False


@dataclass(frozen=True)
class Constant:
    """A Python value that was the same in every call."""

    value: Any

    def matches(self, given: Any) -> bool:
        if type(given) is type(self.value):
            return bool(given == self.value)
        if isinstance(self.value, str) and not isinstance(given, JSON_TYPES):
            return repr(given) == self.value  # A file holds an enum or a dtype as its repr.
        return _is_number(given) and _is_number(self.value) and bool(given == self.value)


@dataclass(frozen=True)
class Group:
    """A container. A record is an instance of a class, whose keys are its fields.

    `rebuild` makes the model's own class from a dict of the items. It is never saved.
    """

    kind: str
    keys: tuple[Any, ...]
    items: tuple[Structure, ...]
    rebuild: Callable[[dict[Any, Any]], Any] | None = field(default=None, compare=False)


def take_apart(structure: Structure, value: Any, name: str, tensors: list[Any]) -> None:
    """Append the tensors of `value` to `tensors`. All else must be as `structure` says."""
    if isinstance(structure, Slot):
        if isinstance(value, JSON_TYPES):
            raise OctavoError(f"{name} must be a tensor, as in calibration, but it is {value!r}.")
        tensors.append(value)
    elif isinstance(structure, Constant):
        if not structure.matches(value):
            given = "a tensor" if getattr(value, "ndim", 0) else reprlib.repr(value)
            raise OctavoError(
                f"{name} was always {structure.value!r} in calibration, so the quantized model "
                f"cannot take {given} for it. Quantize again with batches that show such a value."
            )
    else:
        children = _children(structure, value, name)
        for key, item, child in zip(structure.keys, structure.items, children, strict=True):
            take_apart(item, child, item_name(name, structure, key), tensors)


def put_together(structure: Structure, tensors: Iterator[Any], own_classes: bool) -> Any:
    """Fill `structure` from `tensors`. Without `own_classes`, a record becomes a dict."""
    if isinstance(structure, Slot):
        return next(tensors).item() if structure.is_number else next(tensors)
    if isinstance(structure, Constant):
        return structure.value
    values = [put_together(item, tensors, own_classes) for item in structure.items]
    if own_classes and structure.rebuild:
        return structure.rebuild(dict(zip(structure.keys, values, strict=True)))
    if structure.kind == "list":
        return values
    if structure.kind == "tuple":
        return tuple(values)
    return dict(zip(structure.keys, values, strict=True))


def slots(structure: Structure) -> list[Slot]:
    if isinstance(structure, Group):
        return [slot for item in structure.items for slot in slots(item)]
    return [structure] if isinstance(structure, Slot) else []


def slot_names(structure: Structure, name: str) -> Iterator[str]:
    if isinstance(structure, Slot):
        yield name
    elif isinstance(structure, Group):
        for key, item in zip(structure.keys, structure.items, strict=True):
            yield from slot_names(item, item_name(name, structure, key))


def item_name(name: str, group: Group, key: Any) -> str:
    if group.kind in ("tuple", "list") or not isinstance(key, str):
        return f"{name}[{key!r}]"
    return f"{name}.{key}"


def to_data(structure: Structure) -> Any:
    if isinstance(structure, Slot):
        return "number" if structure.is_number else "tensor"
    if isinstance(structure, Constant):
        return {"value": _plain(structure.value)}
    pairs = zip(structure.keys, structure.items, strict=True)
    return {structure.kind: [[_plain(key), to_data(item)] for key, item in pairs]}


def from_data(data: Any) -> Structure:
    """Raises ValueError or TypeError if `data` is not what `to_data` gives."""
    if data in ("tensor", "number"):
        return Slot(data == "number")
    ((kind, content),) = dict(data).items()
    if kind == "value" and isinstance(content, JSON_TYPES):
        return Constant(content)
    if kind in _GROUP_KINDS and all(isinstance(key, JSON_TYPES) for key, _ in content):
        keys = tuple(key for key, _ in content)
        return Group(kind, keys, tuple(from_data(item) for _, item in content))
    raise ValueError(f"unknown structure {reprlib.repr(data)}")


def _children(group: Group, value: Any, name: str) -> list[Any]:
    if isinstance(value, Mapping):
        if group.kind in ("dict", "record") and value.keys() == set(group.keys):
            return [value[key] for key in group.keys]
    elif group.kind == "record" and all(hasattr(value, str(key)) for key in group.keys):
        return [getattr(value, key) for key in group.keys]
    elif group.kind != "dict" and isinstance(value, tuple | list) and len(value) == len(group.keys):
        return list(value)
    wanted = {
        "dict": f"a mapping with the keys {list(group.keys)}",
        "record": f"an object with the fields {list(group.keys)}",
    }.get(group.kind, f"a {group.kind} of {len(group.keys)} items")
    raise OctavoError(f"{name} must be {wanted}, as it was in calibration.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _plain(value: Any) -> Any:
    return value if type(value) in JSON_TYPES else repr(value)
