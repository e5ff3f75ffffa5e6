"""The page's two plots, as SVG: the roofline, and error against depth."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard
from xml.etree.ElementTree import Element

from octavo.report.markup import tag
from octavo.report.profile_text import shown_name
from octavo.report.tables import duration, figure, percent

if TYPE_CHECKING:
    from octavo.report.profile import Profile

_WIDTH, _HEIGHT = 620, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, _WIDTH - 14, 12, _HEIGHT - 44
_LABEL_WIDTH, _LABEL_HEIGHT = 62, 13


@dataclass(frozen=True)
class _Axis:
    """Maps values from `low` to `high` onto the pixels from `start` to `stop`."""

    title: str
    low: float
    high: float
    start: float
    stop: float
    is_log: bool = False

    def __call__(self, value: float) -> float:
        low, high, value = (math.log(x) if self.is_log else x for x in (self.low, self.high, value))
        return self.start + (value - low) / (high - low) * (self.stop - self.start)

    def ticks(self) -> list[float]:
        if self.is_log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            firsts = (1, 3) if len(powers) < 7 else (1,)
            values = [first * 10.0**power for power in powers for first in firsts]
        else:
            unit = 10 ** max(0, math.floor(math.log10((self.high - self.low) / 8)))
            step = next(x * unit for x in (1, 2, 5, 10) if self.high - self.low <= 8 * x * unit)
            values = [*range(math.ceil(self.low / step) * step, math.floor(self.high) + 1, step)]
        return [value for value in values if self.low <= value <= self.high]


def roofline(profile: "Profile") -> Element:
    """A dot for each layer that computes anything, under the peaks and the bandwidths."""
    peaks, levels = profile.machine.peak_gops, profile.machine.levels
    layers = sorted((x for x in profile.layers if x.operations), key=lambda x: -x.seconds)
    intensities = [layer.operations / max(1, layer.bytes_moved) for layer in layers]
    top, rates = max(peaks.values()), [level.gigabytes_per_second for level in levels]
    across = [*intensities, min(peaks.values()) / max(rates) / 3, 4 * top / min(rates)]
    right = _RIGHT - _LABEL_WIDTH
    x = _Axis("operations per byte moved", min(across) / 1.5, 1.5 * max(across), _LEFT, right, True)
    up = [*(layer.gops for layer in layers), top, x.low * min(rates)]
    y = _Axis("GOPS", min(up) / 1.5, 1.7 * max(up), _BOTTOM, _TOP, True)

    marks, labels, labelled = [], [], -math.inf
    for name, gops in sorted(peaks.items(), key=lambda item: -item[1]):
        marks.append(_line(x(gops / max(rates)), y(gops), right, y(gops), f"roof {name}"))
        labelled = max(y(gops) + 4, labelled + _LABEL_HEIGHT)
        label = f"{name} {figure(gops)}"
        labels.append(_text(label, right + 6, labelled, "start", class_=f"label {name}"))
    for index, (level, rate) in enumerate(zip(levels, rates, strict=True)):
        (x1, y1), (x2, y2) = (x(x.low), y(x.low * rate)), (x(top / rate), y(top))
        along = 0.62 - 0.27 * index  # Staggered, since the lines may lie close together.
        place = x1 + along * (x2 - x1), y1 + along * (y2 - y1)
        angle = math.degrees(math.atan2(y2 - y1, x2 - x1))
        turn = f"rotate({angle:.1f} {place[0]:.1f} {place[1]:.1f})"
        label = f"{level.name} {figure(rate)} GB/s"
        marks.append(_line(x1, y1, x2, y2, "roof bandwidth"))
        labels.append(_text(label, *place, "start", dy=-4, transform=turn, class_="label"))
    for layer, intensity in zip(layers, intensities, strict=True):
        tip = (
            f"{shown_name(layer.name)}: {duration(layer.seconds)}, {figure(layer.gops)} GOPS, "
            f"{percent(layer.limit_share)} of its {layer.bound} limit"
        )
        radius = 2.5 + 7 * math.sqrt(layer.seconds / layers[0].seconds)
        style = layer.precision + " effective" * bool(layer.saving)
        marks.append(_dot(x(intensity), y(layer.gops), radius, style, layer.name, tip))
    return _plot("Roofline", x, y, marks + labels)


def error_by_depth(profile: "Profile") -> Element | None:
    """Each layer's own SQNR as a dot, and the accumulated SQNR as a line. None without either."""
    report, so_far = profile.report, profile.accumulated_sqnr_db
    layers = [layer for layer in report.layers if layer.sqnr_db is not None]
    own = _series(layer.sqnr_db for layer in layers)
    accumulated = _series(so_far.get(layer.name) for layer in layers)
    if not own and not accumulated:
        return None
    output = _series([report.sqnr_db])
    values = [*own.values(), *accumulated.values(), *output.values()]
    x = _Axis("depth, in measured layers", 0, len(layers) + 1, _LEFT, _RIGHT)
    y = _Axis("SQNR in dB (lower is worse)", min(values) - 4, max(values) + 4, _BOTTOM, _TOP)
    marks = []
    for style, series in (("path", own), ("path accumulated", accumulated)):
        points = " ".join(f"{x(depth):.1f},{y(value):.1f}" for depth, value in series.items())
        marks.append(tag("polyline", points=points, class_=style))
    for value in output.values():
        marks.append(_line(_LEFT, y(value), _RIGHT, y(value), "roof bandwidth"))
        label = f"output {value:.1f} dB"
        marks.append(_text(label, _LEFT + 4, y(value) - 5, "start", class_="label"))
    for depth, value in own.items():
        layer = layers[depth - 1]
        tip = f"{shown_name(layer.name)}: {value:.1f} dB in {layer.precision}"
        tip += f", {accumulated[depth]:.1f} dB accumulated" if depth in accumulated else ""
        marks.append(_dot(x(depth), y(value), 4.0, layer.precision, layer.name, tip))
    return _plot("Error against depth", x, y, marks)


def _series(errors: Iterable[float | None]) -> dict[int, float]:
    return {depth: value for depth, value in enumerate(errors, 1) if is_plottable(value)}


def is_plottable(decibels: float | None) -> TypeGuard[float]:
    return decibels is not None and abs(decibels) < 1000


def _plot(title: str, x: _Axis, y: _Axis, marks: Sequence[Element]) -> Element:
    middle = (_TOP + _BOTTOM) / 2
    frame: Iterable[Element] = (
        *(_line(x(value), _TOP, x(value), _BOTTOM, "grid") for value in x.ticks()),
        *(_line(x.start, y(value), x.stop, y(value), "grid") for value in y.ticks()),
        *(_text(f"{value:g}", x(value), _BOTTOM + 16, "middle") for value in x.ticks()),
        *(_text(f"{value:g}", _LEFT - 6, y(value) + 4, "end") for value in y.ticks()),
        _text(x.title, (x.start + x.stop) / 2, _HEIGHT - 6, "middle"),
        _text(y.title, 12, middle, "middle", transform=f"rotate(-90 12 {middle})"),
    )
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return tag("svg", *frame, *marks, viewBox=box, role="img", aria_label=title)


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> Element:
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_=style)


def _text(text: str, x: float, y: float, anchor: str, **others: object) -> Element:
    return tag("text", text, x=x, y=y, text_anchor=anchor, **others)


def _dot(x: float, y: float, radius: float, style: str, layer: str, tip: str) -> Element:
    title = tag("title", tip)
    return tag("circle", title, cx=x, cy=y, r=radius, class_=f"dot {style}", data_layer=layer)
