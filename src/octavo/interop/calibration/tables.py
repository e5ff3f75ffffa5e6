"""Columns of a CSV or TSV file.

The header is the fullest of the first rows that names the wanted columns. Looking for it under
each separator settles the separator too, and passes over any title above the table.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from octavo.errors import OctavoError
from octavo.interop.calibration.columns import find_columns, no_such_column

SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
HEADER_WITHIN_ROWS = 20


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell)


def table_separator(content: str) -> str | None:
    """The separator, if a file whose name does not say so is a table and not one text a line."""
    return next((x for x in SEPARATORS if _has_columns(content, x)), None)


def _has_columns(content: str, separator: str) -> bool:
    rows = _top_rows(content, separator)
    for place, row in enumerate(rows):
        if row.filled > 1 and find_columns(row.cells, ()):
            as_wide = [x for x in rows[place:] if len(x.cells) >= row.filled]
            return separator == "\t" or _are_most(as_wide, rows[place:])
    split = [row for row in rows if row.filled > 1]
    if separator != "\t" and split:  # As punctuation, it is before a space or within a number.
        lines, mark = content.split("\n", split[-1].line), re.escape(separator)
        between_cells = re.compile(rf"\D{mark}\S|{mark}[^\s\d]")
        split = [row for row in split if between_cells.search(lines[row.line - 1])]
    widths = [len(row.cells) for row in split]
    commonest = max(widths, key=widths.count, default=0)
    return _are_most([row for row in split if len(row.cells) == commonest], rows)


def _are_most(some: list[Row], rows: list[Row]) -> bool:
    return len(some) > max(1, len(rows) / 2)


def read_table(content: str, columns: Sequence[str], path: Path) -> Iterator[list[str]]:
    """The chosen cells of each row. Columns given by number mean a table with no header."""
    tops = {separator: _top_rows(content, separator) for separator in SEPARATORS}
    by_number = bool(columns) and all(column.isdecimal() for column in columns)
    headers = [
        (separator, row, indices)
        for separator, rows in tops.items()
        for row in (rows if columns else _unlike_the_row_above(rows))
        if not by_number and (indices := find_columns(row.cells, columns))
    ]
    if headers:
        separator, header, indices = max(headers, key=lambda found: found[1].filled)
        rows = _all_rows(content, separator, path)
        body = [row for row in rows if row.line > header.line and row.cells != header.cells]
        width = len(header.cells)
    else:
        separator = max(tops, key=lambda separator: _regularity(tops[separator]))
        fullest = max(tops[separator], key=lambda row: row.filled, default=Row(1, ()))
        width = len(fullest.cells)
        if not by_number or not all(1 <= int(column) <= width for column in columns):
            hint = f", or with --column NUMBER (1 to {width}) if there is no header row"
            raise no_such_column(path, fullest.cells, columns, hint)
        body, indices = _all_rows(content, separator, path), [int(x) - 1 for x in columns]
    for line, cells in body:
        if any(cells[width:]) or len(cells) == 1 < width:
            raise OctavoError(
                f"{path}, line {line}, does not have the table's {width} columns, separated by "
                f"{SEPARATORS[separator]}. Put quotes around text that holds the separator or a "
                "line break, and delete lines that are not part of the table."
            )
        yield [cells[index] if index < len(cells) else "" for index in indices]


def _unlike_the_row_above(rows: list[Row]) -> list[Row]:
    """Leaves out the table's body, where a cell that reads "text" is a value and not a name."""
    return rows[:1] + [row for above, row in pairwise(rows) if not 1 < row.filled <= above.filled]


def _regularity(rows: list[Row]) -> int:
    """How many rows have the commonest number of columns, or 0 if that number is 1."""
    widths = [len(row.cells) for row in rows]
    commonest = max(widths, key=widths.count, default=1)
    return widths.count(commonest) if commonest > 1 else 0


def _top_rows(content: str, separator: str) -> list[Row]:
    return list(islice(_rows(content, separator), HEADER_WITHIN_ROWS))


def _all_rows(content: str, separator: str, path: Path) -> list[Row]:
    if '"' not in content:
        return list(_rows(content, separator))
    # Spreadsheets quote the cells of a TSV file. In most data sets, a quote is only text.
    literal = list(_rows(content, separator, quoting=csv.QUOTE_NONE)) if separator == "\t" else []
    is_one_row_a_line = len({len(row.cells) for row in literal}) == 1 and len(literal[0].cells) > 1
    rows = []
    with suppress(csv.Error):
        for row in _rows(content, separator, strict=True):
            rows.append(row)
        return literal if is_one_row_a_line and len(literal) != len(rows) else rows
    if literal:
        return literal
    raise OctavoError(
        f"{path} has a stray or unclosed quote after line {rows[-1].line if rows else 0}. "
        'Put quotes around the whole cell, and write each quote inside it twice ("").'
    )


def _rows(content: str, separator: str, **dialect: Any) -> Iterator[Row]:
    """The rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    lines = map(re.Match.group, re.finditer(r"[^\n]*\n|[^\n]+", content))  # With no copy.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)
    for cells in reader:
        if any(trimmed := tuple(map(str.strip, cells))):
            yield Row(reader.line_num, trimmed)
