"""A Program's structure as JSON data, and back.

Records follow their dataclass's annotations, and decoding checks every value against them.
Formulas, views and expression nodes are shared, so each is listed once in a table and referred
to as `"#row"`. An expression's arguments are earlier rows.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from octavo.program import dims
from octavo.program.dims import Condition, Formula
from octavo.program.expr import Expr, nodes
from octavo.program.interface import Interface
from octavo.program.program import Buffer, Output, Program, Recomputation
from octavo.program.signature import Signature
from octavo.program.steps import Step
from octavo.program.views import View

_TABLES = {Formula: "formulas", View: "views", Expr: "expressions"}
_STEPS = {step.kind: step for step in typing.get_args(Step)}
_PARTS = {
    "interface": Interface,
    "temporaries": dict[str, Buffer],
    "steps": tuple[Step, ...],
    "outputs": tuple[Output, ...],
    "conditions": tuple[Condition, ...],
}
_OPTIONAL_PARTS = {"tallies": Output, "recomputation": Recomputation}


def encode(program: Program) -> dict[str, Any]:
    encoder = _Encoder()
    names = [*_PARTS, *(name for name in _OPTIONAL_PARTS if getattr(program, name))]
    parts = {name: encoder.encode(getattr(program, name)) for name in names}
    return {**parts, **encoder.tables, "metadata": program.metadata}


def decode(data: Any, constants: Mapping[str, np.ndarray]) -> Program:
    """Raises ValueError, TypeError or LookupError where `data` is not what `encode` writes."""
    tables: dict[type, list[Any]] = {Formula: [*map(dims.from_data, data["formulas"])]}
    for kind in (View, Expr):
        tables[kind] = []
        for row in data[_TABLES[kind]]:
            tables[kind].append(_record(kind, row, tables))
    kinds = _PARTS | {name: kind for name, kind in _OPTIONAL_PARTS.items() if name in data}
    parts = {name: _reader(kind)(data[name], tables) for name, kind in kinds.items()}
    return Program(constants=constants, metadata=_exactly(dict, data["metadata"]), **parts)


class _Encoder:
    def __init__(self) -> None:
        self.tables: dict[str, list[Any]] = {name: [] for name in _TABLES.values()}
        self.rows: dict[object, str] = {}

    def encode(self, value: Any) -> Any:
        if type(value) in _TABLES:
            shared = nodes([value], self.rows.__contains__) if type(value) is Expr else [value]
            for item in shared:
                if item not in self.rows:
                    row = dims.to_data(item) if type(item) is Formula else self.record(item)
                    table = self.tables[_TABLES[type(item)]]
                    self.rows[item] = f"#{len(table)}"
                    table.append(row)
            return self.rows[value]
        if isinstance(value, Signature):
            return value.to_data()
        if dataclasses.is_dataclass(value):
            return self.record(value)
        if isinstance(value, dict):
            return {name: self.encode(item) for name, item in value.items()}
        if isinstance(value, float):
            return {"float": value.hex()}  # JSON has no infinity or NaN.
        return [*map(self.encode, value)] if isinstance(value, tuple) else value

    def record(self, value: Any) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        data = {"kind": value.kind} if isinstance(value, Step) else {}
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            if type(item) is not type(field.default) or item != field.default:
                data[field.name] = self.encode(item)
        return data


_Reader = Callable[[Any, dict[type, list[Any]]], Any]


def _exactly(kind: type, data: Any) -> Any:
    if type(data) is not kind or (isinstance(data, int) and not -(2**63) <= data < 2**63):
        raise TypeError(f"{data!r:.40} is no {kind.__name__}")
    return data


def _number(data: Any) -> float:
    if isinstance(data, dict):
        return float.fromhex(data["float"])
    return data if isinstance(data, bool) else _exactly(int, data)


def _record(kind: type, data: Any, tables: dict[type, list[Any]]) -> Any:
    readers, items = _field_readers(kind), _exactly(dict, data).items()
    return kind(**{name: readers[name](item, tables) for name, item in items if name != "kind"})


@functools.cache
def _field_readers(kind: type) -> dict[str, _Reader]:
    hints = typing.get_type_hints(kind)
    return {field.name: _reader(hints[field.name]) for field in dataclasses.fields(kind)}


def _reader(kind: Any) -> _Reader:
    """A function that turns data into a value of the annotation `kind`."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind in _TABLES:
        return lambda data, tables: tables[kind][int(_exactly(str, data).removeprefix("#"))]
    if kind is Signature:
        return lambda data, _: Signature.from_data(data)
    if kind == Step:
        return lambda data, tables: _record(_STEPS[data["kind"]], data, tables)
    if dataclasses.is_dataclass(kind):
        return functools.partial(_record, typing.cast(type, kind))
    if origin is Literal:
        return lambda data, _: args[args.index(data)]
    if origin in (types.UnionType, typing.Union):  # A row, a name or a record, else an int or None.
        (plain,) = set(args) & {int, types.NoneType}
        read = _reader(*set(args) - {plain})
        return lambda data, tables: (
            read(data, tables) if isinstance(data, str | dict) else _exactly(plain, data)
        )
    if origin is tuple:
        read = _reader(args[0])
        return lambda data, tables: tuple([read(item, tables) for item in _exactly(list, data)])
    if origin is dict:
        read = _reader(args[1])
        return lambda data, tables: {k: read(v, tables) for k, v in _exactly(dict, data).items()}
    return lambda data, _: _number(data) if kind is float else _exactly(kind, data)
