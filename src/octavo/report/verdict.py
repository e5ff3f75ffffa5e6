"""The three lines that open a printed report: int8, accuracy and saving.

Files and pickles hold a report's notes as sentences, so those that bear on it are known by phrases.
"""

import re
from collections import Counter
from typing import TYPE_CHECKING

from octavo.program.plain_text import printable

if TYPE_CHECKING:
    from octavo.report.decisions import Report

_TOO_FEW = "There are too few distinct samples"
_IN_PYTORCH = re.compile(r"(.*?) (?:runs in PyTorch[:,]|chooses among \d+ graphs)")
_MOST_NAMED = 2


def verdict(report: "Report") -> list[str]:
    return [*map(printable, (_int8(report), _accuracy(report), _saving(report)))]


def is_accuracy_note(note: str) -> bool:
    """Whether the verdict's second line is this note."""
    return note.startswith(_TOO_FEW)


def _int8(report: "Report") -> str:
    counts = Counter(layer.precision for layer in report.layers)
    layers = ", ".join(f"{count} {precision}" for precision, count in counts.most_common())
    share = f"{report.int8_fraction:.1%} of the multiply-adds are in int8"
    if not any(layer.multiply_adds for layer in report.layers):
        share = "The model has no multiply-adds to do in int8"
    return f"{share}. Layers: {layers or 'none'}."


def _accuracy(report: "Report") -> str:
    if report.sqnr_db is None:
        return next(filter(is_accuracy_note, report.notes), "The accuracy was not measured.")
    line = f"The output's SQNR is {report.sqnr_db:.1f} dB"
    if report.worst_sqnr_db is not None:
        line += f", and {report.worst_sqnr_db:.1f} dB in the worst sample or part"
    if report.top_class_agreement is not None:
        line += f". The top class agrees with float on {report.top_class_agreement:.1%}"
    return line + "."


def _saving(report: "Report") -> str:
    matches = filter(None, map(_IN_PYTORCH.match, report.notes))
    if left := [*dict.fromkeys(re.sub("^The ", "the ", found[1]) for found in matches)]:
        named = ", ".join(left[:_MOST_NAMED])
        rest = f" and {len(left) - _MOST_NAMED} more" * (len(left) > _MOST_NAMED)
        return f"It cannot be saved as one file, as it needs PyTorch for {named}{rest}."
    if report.sqnr_db is not None or any(map(is_accuracy_note, report.notes)):
        return "It can be saved as one file, which runs without PyTorch."
    # This may be the report of a graph, of which only lowering can tell.
    return "Nothing found so far keeps it from being saved as one file."
