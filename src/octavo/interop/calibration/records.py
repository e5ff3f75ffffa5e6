"""Fields of the records in a JSON or JSON Lines file."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from octavo.errors import OctavoError
from octavo.interop.calibration.columns import find_columns, no_such_column

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_NEXT_VALUE = re.compile(r"\S")


def looks_like_json(content: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*"\s*[,\]]\s*\n', content))


def read_records(content: str, columns: Sequence[str], path: Path) -> Iterator[list[str]]:
    values, name = list(_values(content, path)), str(path)
    if len(values) == 1 and (items := _items(values[0][1], columns, path)) is not None:
        return (_fields(x, columns, f"{name}, item {n},") for n, x in enumerate(items, start=1))
    return (_fields(value, columns, f"{name}, line {line},") for line, value in values)


def _values(content: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value, however it is indented, with the line on which it starts."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _NEXT_VALUE.search(content, end):
        line += content.count("\n", start, start := found.start())
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            # A record that is cut short shows only on the next line.
            place = line if path.suffix.lower() in JSON_LINES_SUFFIXES else error.lineno
            raise OctavoError(
                f"{path}, line {place}, is not valid JSON ({error.msg}). "
                "Write one list of records, or one whole record a line."
            ) from error
        except (RecursionError, ValueError) as error:
            raise OctavoError(
                f"{path}, line {line}, is nested too deeply or holds too long a number. "
                "Write one plain object a line."
            ) from error
        yield line, value


def _items(document: Any, columns: Sequence[str], path: Path) -> list[Any] | None:
    """The records within a file's only value, or None if that is a record itself."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or path.suffix.lower() in JSON_LINES_SUFFIXES:
        return None
    names, values = [*document], [*document.values()]
    if indices := find_columns(names, columns):
        return _from_columns({names[index]: values[index] for index in indices}, path)
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) == 1 and (len(values) == 1 or _are_objects(lists[0])):
        return lists[0]
    return values if _are_objects(values) and all(map(str.isdecimal, names)) else None


def _from_columns(columns: dict[str, Any], path: Path) -> list[Any] | None:
    """A column is a list, or as pandas writes it, an object with a key for each row."""
    if _are_objects([*columns.values()]):
        keys = next(iter(columns.values()))
        return [{name: column.get(key) for name, column in columns.items()} for key in keys]
    if not all(isinstance(column, list) for column in columns.values()):
        return None
    if len(set(map(len, columns.values()))) > 1:
        listing = " and ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise OctavoError(f"In {path}, {listing} items. Give each text its partner.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _are_objects(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, dict) for value in values)


def _fields(record: Any, columns: Sequence[str], place: str) -> list[str]:
    if isinstance(record, dict):
        indices = find_columns([*record], columns)
        if indices is None:
            raise no_such_column(place, [*record], columns)
        values = [[*record.values()][index] for index in indices]
    elif len(columns) < 2:
        values = [record]
    else:
        raise no_such_column(place, [], columns)
    for value in values:
        if not isinstance(value, str | None):
            raise OctavoError(
                f"{place} holds {json.dumps(value)[:40]} where a text should be. "
                "Choose a field of strings with --column."
            )
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return [(value or "").encode(errors="replace").decode() for value in values]
