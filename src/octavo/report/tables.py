"""Tables for a terminal or a string. A cell is always plain text, wherever it came from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from octavo.program.plain_text import printable

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderResult


@dataclass(frozen=True)
class Table:
    """The columns named in `words` are aligned left. The others hold numbers."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: Sequence[str] = ()

    def lines(self, width: float = math.inf) -> Iterator[str]:
        """Where the table is too wide, each row's name gets a line of its own."""
        rows = [[*map(printable, cells)] for cells in (self.headings, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = [str.ljust if heading in self.words else str.rjust for heading in self.headings]
        gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= width else " "
        is_stacked = sum(widths) + len(widths) - 1 > width and self.headings[0] in self.words
        for cells in rows:
            name, *others = (f(x, n) for f, x, n in zip(sides, cells, widths, strict=True))
            lead = name.rstrip() + "\n" if is_stacked else name
            yield gap.join([lead, *others]).rstrip()

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def __rich_console__(self, _: "Console", options: "ConsoleOptions") -> "RenderResult":
        from rich.text import Text

        for index, line in enumerate(self.lines(options.max_width)):
            yield Text(line, style="" if index else "bold")


def figure(value: float | None, scale: float = 1) -> str:
    """Three digits or more, with no exponent. Empty for None."""
    if value is None:
        return ""
    value *= scale
    return f"{value:.{sum(0 < abs(value) < limit for limit in (9.995, 99.95))}f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.{int(0 < share < 0.0995)}%}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{figure(seconds, scale)} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
