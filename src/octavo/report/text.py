"""The report as text. A long one folds layers that differ only in their numbers into one row."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from octavo.program.plain_text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from octavo.report.decisions import LayerReport, Report

_FOLD_ABOVE = 30
_NAMES_PER_REASON = 4
_HEADINGS = ("layer", "op", "count", "precision", "SQNR dB")
_COLOURS = {"int8": "green", "int7": "green", "int16": "cyan", "weight-int8": "cyan"}


class _Row(NamedTuple):
    name: str
    op: str
    layers: str
    precision: str
    sqnr_db: str
    reason: str


def plain_report(report: "Report") -> str:
    rows = _rows(report)
    table = [_HEADINGS, *(row[:-1] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    return "\n".join([*lines, "", *_remarks(report, rows)])


def rich_report(report: "Report") -> "RenderableType":
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    rows = _rows(report)
    columns = (Column(heading, overflow="fold") for heading in _HEADINGS)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row[:-1]), style=_COLOURS.get(row.precision))
    return Group(table, Text(), *map(Text, _remarks(report, rows)))


def common_name(names: Sequence[str]) -> str:
    """For names that differ only in their numbers: one name, with `*` where they differ."""
    pieces = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)


def _rows(report: "Report") -> list[_Row]:
    fold = len(report.layers) > _FOLD_ABOVE
    groups = defaultdict(list)
    for index, layer in enumerate(report.layers):
        kind = re.sub(r"\d+", "0", layer.name), layer.op, layer.precision, layer.reason
        groups[kind if fold else index].append(layer)
    return [_row(layers) for layers in groups.values()]


def _row(layers: list["LayerReport"]) -> _Row:
    name = common_name([layer.name for layer in layers])
    measured = [layer.sqnr_db for layer in layers if layer.sqnr_db is not None]
    worst = f"{min(measured):.1f}" if measured else ""
    first = layers[0]
    cells = name or "(model)", first.op, str(len(layers)), first.precision, worst, first.reason
    return _Row(*map(printable, cells))


def _remarks(report: "Report", rows: list[_Row]) -> list[str]:
    """Each reason once, then the notes, then the totals."""
    by_reason = defaultdict(list)
    for row in rows:
        if row.reason:
            by_reason[row.precision, row.reason].append(row)
    lines = [f"{_subject(group)}: {reason}" for (_, reason), group in by_reason.items()]
    counts = Counter(printable(layer.precision) for layer in report.layers)
    totals = [
        "Layers: " + (", ".join(f"{n} {precision}" for precision, n in counts.items()) or "none"),
        f"{report.int8_fraction:.1%} of multiply-adds in int8",
    ]
    if report.sqnr_db is not None:
        totals.append(f"Output SQNR {report.sqnr_db:.1f} dB")
    if report.worst_sqnr_db is not None:
        totals[-1] += f", and {report.worst_sqnr_db:.1f} dB in the worst sample or part"
    if report.top_class_agreement is not None:
        totals.append(f"The top class agrees with float on {report.top_class_agreement:.1%}")
    return [*lines, *map(printable, report.notes), ". ".join(totals) + "."]


def _subject(rows: list[_Row]) -> str:
    names = ", ".join(f"{row.name} ({row.op})" for row in rows[:_NAMES_PER_REASON])
    if others := sum(int(row.layers) for row in rows[_NAMES_PER_REASON:]):
        names += f" and {others} more"
    verb = "stay" if rows[0].precision == "float" else "run"
    ending = "s" if len(rows) == 1 and rows[0].layers == "1" else ""
    return f"{names} {verb}{ending} in {rows[0].precision}"
