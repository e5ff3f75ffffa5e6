"""The report as text: a summary of what a user can act on, and the details of every layer.

In a long report, layers that differ only in their numbers are folded into one row.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from octavo.program.plain_text import printable
from octavo.report.verdict import is_accuracy_note, verdict

if TYPE_CHECKING:
    from rich.console import RenderableType

    from octavo.report.decisions import LayerReport, Report

_FOLD_ABOVE = 30
_NAMES_PER_REASON = 3
_MOST_SHARES_TOLD = 2
_HEADINGS = ("layer", "op", "count", "precision", "SQNR dB")
_COLOURS = {"int8": "green", "int7": "green", "int16": "cyan", "weight-int8": "cyan"}
_MORE = "For every layer, use print(report.details()) or octavo inspect --details."

# Reasons for what is normal, and best left as it is. Any other reason is in the summary.
_ROUTINE = (
    "runs such ops in float.",
    "so integers would only add error.",
    "too small for int8 to save much space.",
    "takes a quarter of the space that way.",
    "the output has accuracy to spare.",
    "as its result is quantized next.",
    "the Python code around the captured parts",
)
_SHARE_OF_ERROR = re.compile(
    r"(?:with the other readers of its input )?it caused (?:under )?(\d{1,3})%"
)


class _Row(NamedTuple):
    name: str
    op: str
    layers: str
    precision: str
    sqnr_db: str
    reason: str


def summary(report: "Report") -> str:
    return "\n".join([*verdict(report), *_after_the_verdict(report)])


def rich_summary(report: "Report") -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    bold = (Text(line, style="bold") for line in verdict(report))
    return Group(*bold, *map(Text, _after_the_verdict(report)))


def details(report: "Report") -> str:
    rows = _rows(report.layers, report)
    table = [_HEADINGS, *(row[:-1] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    return "\n".join([*verdict(report), "", *lines, *_remarks(report, rows)])


def rich_details(report: "Report") -> "RenderableType":
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    rows = _rows(report.layers, report)
    columns = (Column(heading, overflow="fold") for heading in _HEADINGS)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row[:-1]), style=_COLOURS.get(row.precision))
    bold = (Text(line, style="bold") for line in verdict(report))
    return Group(*bold, Text(), table, *map(Text, _remarks(report, rows)))


def common_name(names: Sequence[str]) -> str:
    """For names that differ only in their numbers: one name, with `*` where they differ."""
    pieces = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)


def _after_the_verdict(report: "Report") -> list[str]:
    unusual = [x for x in report.layers if x.reason and not x.reason.endswith(_ROUTINE)]
    return [*_remarks(report, _rows(_with_raises_joined(unusual), report)), "", _MORE]


def _with_raises_joined(layers: Sequence["LayerReport"]) -> list["LayerReport"]:
    """Many raises for one cause get one reason, with the largest of their shares of the error."""

    def cause(layer: "LayerReport") -> tuple[str, str]:
        return layer.precision, _SHARE_OF_ERROR.sub("", layer.reason)

    shares: dict[tuple[str, str], set[str]] = defaultdict(set)
    for layer in layers:
        if found := _SHARE_OF_ERROR.search(layer.reason):
            shares[cause(layer)].add(found[1])

    def joined(layer: "LayerReport") -> "LayerReport":
        if len(seen := shares[cause(layer)]) <= _MOST_SHARES_TOLD:
            return layer
        reason = _SHARE_OF_ERROR.sub(f"each caused up to {max(map(int, seen))}%", layer.reason)
        return replace(layer, reason=reason.replace("its scales", "their scales"))

    return [*map(joined, layers)]


def _rows(layers: Iterable["LayerReport"], report: "Report") -> list[_Row]:
    fold = len(report.layers) > _FOLD_ABOVE
    groups = defaultdict(list)
    for index, layer in enumerate(layers):
        kind = re.sub(r"\d+", "0", layer.name), layer.op, layer.precision, layer.reason
        groups[kind if fold else index].append(layer)
    return [*map(_row, groups.values())]


def _row(layers: list["LayerReport"]) -> _Row:
    name = common_name([layer.name for layer in layers])
    measured = [layer.sqnr_db for layer in layers if layer.sqnr_db is not None]
    worst = f"{min(measured):.1f}" if measured else ""
    first = layers[0]
    cells = name or "(model)", first.op, str(len(layers)), first.precision, worst, first.reason
    return _Row(*map(printable, cells))


def _remarks(report: "Report", rows: list[_Row]) -> list[str]:
    """A paragraph with the notes and then each reason once, or nothing."""
    by_reason = defaultdict(list)
    for row in rows:
        if row.reason:
            by_reason[row.precision, row.reason].append(row)
    lines = [printable(note) for note in report.notes if not is_accuracy_note(note)]
    lines += [f"{_subject(group)}: {reason}" for (_, reason), group in by_reason.items()]
    return ["", *lines] if lines else []


def _subject(rows: list[_Row]) -> str:
    names = ", ".join(
        f"{row.layers} of " * (row.layers != "1") + f"{row.name} ({row.op})"
        for row in rows[:_NAMES_PER_REASON]
    )
    if others := sum(int(row.layers) for row in rows[_NAMES_PER_REASON:]):
        names += f" and {others} more"
    verb = "stay" if rows[0].precision == "float" else "run"
    ending = "s" if len(rows) == 1 and rows[0].layers == "1" else ""
    return f"{names} {verb}{ending} in {rows[0].precision}"
