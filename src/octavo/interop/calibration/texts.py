"""Texts from a plain file with one a line, from a table, or from JSON."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from octavo.errors import OctavoError
from octavo.interop.calibration.columns import find_columns
from octavo.interop.calibration.records import JSON_LINES_SUFFIXES, looks_like_json, read_records
from octavo.interop.calibration.tables import SEPARATORS, read_table, table_separator


def read_texts(path: Path, columns: Sequence[str]) -> list[tuple[str, ...]]:
    """One text a row, or a pair for two columns. Rows that lack a text are left out."""
    if len(columns) > 2:
        raise OctavoError("A sample is one text or a pair of texts. Give --column once or twice.")
    content, suffix = _decode(path), path.suffix.lower()
    rows: Iterable[Sequence[str]]
    if suffix in (".json", *JSON_LINES_SUFFIXES) or looks_like_json(content):
        rows = read_records(content, columns, path)
    elif suffix in (".csv", ".tsv", ".tab") or columns:
        rows = read_table(content, columns, path)
    else:
        rows = _lines_or_table(content, path)
    trimmed = (tuple(map(str.strip, row)) for row in rows)
    texts = [row for row in trimmed if all(row)] if content.strip() else []
    if not texts:
        raise OctavoError(f"{path} holds no text. Put some typical inputs in it, one a line.")
    return texts


def _lines_or_table(content: str, path: Path) -> list[list[str]]:
    if separator := table_separator(content):
        try:
            return list(read_table(content, (), path))
        except OctavoError as error:
            raise OctavoError(
                f"{error} It was read as a table because its lines are separated by "
                f"{SEPARATORS[separator]}. If each line is one text, save them as a JSON list."
            ) from error
    lines = content.strip().split("\n")
    has_header = len(lines) > 1 and find_columns(lines[:1], ()) is not None
    return [[line] for line in lines[has_header:]]


def _decode(path: Path) -> str:
    way_out = "Save it as UTF-8 text (from a spreadsheet, as CSV UTF-8)."
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OctavoError(f"{path} is not UTF-8 text. {way_out}") from error
    if "\0" in content:
        raise OctavoError(f"{path} holds NUL bytes, as binary and UTF-16 files do. {way_out}")
    return content
