"""How a quantized model differs from the float one, by output and by layer, as plain data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from octavo.program.plain_text import printable
from octavo.report.tables import Table, counted

if TYPE_CHECKING:
    from rich.console import RenderableType

LAYERS_SHOWN = 20


@dataclass(frozen=True)
class OutputComparison:
    """`agreement` is that of the top class for logits, and of the values for integers."""

    name: str
    sqnr_db: float | None
    agreement: float | None = None


@dataclass(frozen=True)
class LayerComparison:
    """One call of a layer. `name` is its module path.

    `sqnr_db` is its own error, on the float model's input, and `accumulated_sqnr_db` the error on
    the input that it really gets. `clipped` is the share of its input outside its static range.
    """

    name: str
    op: str
    precision: str
    sqnr_db: float | None
    accumulated_sqnr_db: float | None = None
    clipped: float | None = None


@dataclass(frozen=True)
class Comparison:
    """`layers` are in order of their own error, the worst first."""

    outputs: tuple[OutputComparison, ...]
    layers: tuple[LayerComparison, ...]
    notes: tuple[str, ...] = ()

    @property
    def sqnr_db(self) -> float | None:
        """That of the worst float output."""
        return min((x.sqnr_db for x in self.outputs if x.sqnr_db is not None), default=None)

    def __str__(self) -> str:
        return "\n".join(map(str, self.parts()))

    def __rich__(self) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        return Group(*(Text(x) if isinstance(x, str) else x for x in self.parts()))

    def parts(self, most_layers: int | None = LAYERS_SHOWN) -> Iterator[Table | str]:
        """The tables and lines that show it."""
        outputs = [(x.name, _decibels(x.sqnr_db), _share(x.agreement, 1)) for x in self.outputs]
        yield Table(("output", "SQNR dB", "agreement"), outputs, words=("output",))
        if shown := self.layers[:most_layers]:
            words = "layer", "op", "precision"
            yield ""
            yield Table((*words, "own dB", "accumulated dB", "clipped"), [*map(_row, shown)], words)
        if hidden := len(self.layers) - len(shown):
            yield f"... and {counted(hidden, 'more layer')} with less error."
        if self.notes:
            yield ""
            yield from map(printable, self.notes)


def _row(layer: LayerComparison) -> tuple[str, ...]:
    errors = map(_decibels, (layer.sqnr_db, layer.accumulated_sqnr_db))
    return layer.name or "(model)", layer.op, layer.precision, *errors, _share(layer.clipped, 3)


def _decibels(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def _share(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}%}"
