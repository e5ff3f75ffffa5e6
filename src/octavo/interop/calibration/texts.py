"""Texts from a plain file with one a line, from a table, or from JSON Lines."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from octavo.errors import OctavoError
from octavo.interop.calibration.columns import find_columns, no_such_column
from octavo.interop.calibration.tables import read_table


def read_texts(path: Path, columns: Sequence[str]) -> list[tuple[str, ...]]:
    """One text a row, or a pair for two columns. Rows that lack a text are left out."""
    if len(columns) > 2:
        raise OctavoError("A sample is one text or a pair of texts. Give --column once or twice.")
    content, suffix = _decode(path), path.suffix.lower()
    rows: Iterator[Sequence[str]]
    if suffix in (".json", ".jsonl", ".ndjson"):
        rows = (_fields(record, columns, place) for place, record in _records(content, path))
    elif suffix in (".csv", ".tsv", ".tab") or columns:
        rows = read_table(content, columns, path)
    else:
        rows = ([line] for line in content.split("\n"))
    trimmed = (tuple(map(str.strip, row)) for row in rows)
    texts = [row for row in trimmed if all(row)] if content.strip() else []
    if not texts:
        raise OctavoError(f"{path} holds no text. Put some typical inputs in it, one a line.")
    return texts


def _decode(path: Path) -> str:
    way_out = "Save it as UTF-8 text (from a spreadsheet, as CSV UTF-8)."
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OctavoError(f"{path} is not UTF-8 text. {way_out}") from error
    if "\0" in content:
        raise OctavoError(f"{path} holds NUL bytes, as binary and UTF-16 files do. {way_out}")
    return content


def _records(content: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each JSON value of a file with one a line, or of one list, and the words that locate it."""
    if content.lstrip().startswith("["):
        for number, record in enumerate(_parse(content, path, 1), start=1):
            yield f"{path}, item {number},", record
        return
    name = str(path)
    for number, line in enumerate(content.split("\n"), start=1):
        if line.strip():
            yield f"{name}, line {number},", _parse(line, path, number)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise OctavoError(
            f"{path}, line {first_line + error.lineno - 1}, is not valid JSON ({error.msg}). "
            "Write one whole object a line."
        ) from error
    except (RecursionError, ValueError) as error:
        raise OctavoError(
            f"{path}, line {first_line}, is nested too deeply or holds too long a number. "
            "Write one plain object a line."
        ) from error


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
