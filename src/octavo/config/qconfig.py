"""What the user asks for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from octavo.errors import OctavoError
from octavo.observers.base import Observer
from octavo.observers.uncalibrated import DynamicObserver


@dataclass(frozen=True, kw_only=True)
class QConfig:
    """The observers for a layer. They are templates: each tensor gets a fresh copy.

    Without `activation` the layer is weight-only, and with a `DynamicObserver` it is dynamic.
    `output_activation` replaces `activation` on the output, where the back end quantizes that.
    """

    activation: Observer | None = None
    weight: Observer | None = None
    output_activation: Observer | None = None

    def __post_init__(self) -> None:
        for role in fields(self):
            observer = getattr(self, role.name)
            if observer is not None and not isinstance(observer, Observer):
                raise OctavoError(
                    f"QConfig's {role.name} is {observer!r}, but must be an Octavo observer, such "
                    "as MinMaxObserver(), or None. Convert torch.ao's with octavo.from_torch_ao."
                )
            if role.name != "activation" and isinstance(observer, DynamicObserver):
                raise OctavoError(f"QConfig's {role.name} cannot be dynamic: only inputs can.")

    @property
    def is_dynamic(self) -> bool:
        return isinstance(self.activation, DynamicObserver)

    @property
    def output(self) -> Observer | None:
        return self.output_activation or (None if self.is_dynamic else self.activation)


class Default(Enum):
    """Leaves the choice to the back end and to `refine`."""

    DEFAULT = "default"


DEFAULT = Default.DEFAULT
Request = QConfig | Default | None


@dataclass(frozen=True, kw_only=True)
class QConfigMapping:
    """QConfigs by rising priority. None keeps a layer in float.

    - `object_type`: an op, or a module class. Children inherit, and the nearest parent wins.
    - `module_name_regex`: matched from the start of a module path. The first match wins.
    - `module_name`: a dotted path. Children inherit, and the nearest parent wins.
    - `call_index`: `(path, n)` for call n of that layer, or `(path, op, n)` for call n of that
      op in the forward of the module at `path`. Both count from 0.

    An entry that matches nothing is an error. `allow_absent_types` lifts that for `object_type`,
    for a mapping that is meant for many models.
    """

    global_qconfig: Request = DEFAULT
    object_type: Mapping[Any, Request] = field(default_factory=dict)
    module_name_regex: Mapping[str, Request] = field(default_factory=dict)
    module_name: Mapping[str, Request] = field(default_factory=dict)
    call_index: Mapping[tuple[Any, ...], Request] = field(default_factory=dict)
    allow_absent_types: bool = False

    def __post_init__(self) -> None:
        _check_request(self.global_qconfig, "global_qconfig")
        for table in ("object_type", "module_name_regex", "module_name", "call_index"):
            entries = getattr(self, table)
            if not isinstance(entries, Mapping):
                raise OctavoError(f"QConfigMapping's {table} must be a dict, not {entries!r}.")
            object.__setattr__(self, table, dict(entries))
            for key, request in entries.items():
                _check_key(table, key)
                _check_request(request, f"{table}[{key!r}]")


def as_mapping(qconfig: QConfig | QConfigMapping | None) -> QConfigMapping:
    """What the `qconfig=` argument means."""
    if isinstance(qconfig, QConfigMapping):
        return qconfig
    if qconfig is None or isinstance(qconfig, QConfig):
        return QConfigMapping(global_qconfig=qconfig or DEFAULT)
    raise OctavoError(
        f"qconfig is a {type(qconfig).__module__}.{type(qconfig).__name__}, but must be Octavo's "
        "QConfig or QConfigMapping, or None. Convert torch.ao's with octavo.from_torch_ao."
    )


def _check_request(request: object, where: str) -> None:
    if not isinstance(request, Request):
        raise OctavoError(
            f"QConfigMapping's {where} is {request!r}, but must be a QConfig, or None for float."
        )


def _check_key(table: str, key: Any) -> None:
    match table, key:
        case "module_name_regex", str():
            try:
                re.compile(key)
            except re.error as error:
                raise OctavoError(f"{key!r} is not a regular expression: {error}.") from error
        case ("object_type", _) | ("module_name", str()):
            pass
        case "call_index", (str(), int()) | (str(), _, int()):
            pass
        case _:
            form = "(path, n) or (path, op, n)" if table == "call_index" else "a string"
            raise OctavoError(f"QConfigMapping's {table} has the key {key!r}, but needs {form}.")
