"""What was done to each layer and why, as plain data."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from octavo.errors import OctavoError
from octavo.report import text

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True)
class LayerReport:
    """One call of a layer, with the ops fused into it. `name` is its module path.

    `multiply_adds` counts those of the mean calibration batch, or without `refine` the example.
    """

    name: str
    op: str
    precision: str
    reason: str = ""
    sqnr_db: float | None = None
    multiply_adds: int = 0


@dataclass(frozen=True)
class Report:
    """`sqnr_db` pools the held-out samples. `worst_sqnr_db` is that of the worst sample or part."""

    layers: tuple[LayerReport, ...] = ()
    sqnr_db: float | None = None
    notes: tuple[str, ...] = ()
    top_class_agreement: float | None = None
    worst_sqnr_db: float | None = None

    @property
    def int8_fraction(self) -> float:
        """The share of all multiply-adds, those of attention too, done as int8 or int7."""
        narrow = (layer for layer in self.layers if layer.precision in ("int8", "int7"))
        total = sum(layer.multiply_adds for layer in self.layers)
        return sum(layer.multiply_adds for layer in narrow) / total if total else 0.0

    def __str__(self) -> str:
        return text.summary(self)

    def __rich__(self) -> "RenderableType":
        return text.rich_summary(self)

    def details(self) -> str:
        """What `str` gives, with a table of all the layers and with every reason."""
        return text.details(self)

    def to_data(self) -> dict[str, Any]:
        """Strict JSON data, in which an SQNR that is not finite is a string."""
        return {
            "layers": [asdict(each) | {"sqnr_db": _stored(each.sqnr_db)} for each in self.layers],
            "sqnr_db": _stored(self.sqnr_db),
            "notes": list(self.notes),
            "top_class_agreement": _stored(self.top_class_agreement),
            "worst_sqnr_db": _stored(self.worst_sqnr_db),
        }

    @classmethod
    def from_data(cls, data: Any) -> "Report":
        try:
            layers = tuple(map(_layer_from, data["layers"]))
            notes, agreement = tuple(map(_text, data["notes"])), data.get("top_class_agreement")
            worst = _number(data.get("worst_sqnr_db"))
            return cls(layers, _number(data["sqnr_db"]), notes, _number(agreement), worst)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise OctavoError(
                f"The stored report is damaged ({type(error).__name__}: {error}). "
                "Quantize and save the model again."
            ) from error


def _layer_from(data: Any) -> LayerReport:
    name, op, precision, reason = (
        _text(data[key]) for key in ("name", "op", "precision", "reason")
    )
    count = int(data["multiply_adds"])
    if count < 0:
        raise ValueError("a negative count of multiply-adds")
    return LayerReport(name, op, precision, reason, _number(data["sqnr_db"]), count)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not text")
    return value


def _stored(number: float | None) -> float | str | None:
    if number is None:
        return None
    return float(number) if abs(number) < float("inf") else str(float(number))


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
