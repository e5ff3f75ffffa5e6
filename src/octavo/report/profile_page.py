"""A profile as one HTML page that needs no other file and no network."""

import base64
import hashlib
import html
import math
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from octavo.report import profile_text as words
from octavo.report.markup import serialize, tag
from octavo.report.profile_plots import error_by_depth, is_plottable, roofline
from octavo.report.tables import duration, figure, percent

if TYPE_CHECKING:
    from octavo.report.profile import LayerProfile, Profile

_COLUMNS = {
    "#": "The order of the call",
    "Layer": "The module, its op and its kernel",
    "Precision": "Point at one for its reason",
    "SQNR dB": "The layer's own error, on the float model's input",
    "M": "Rows",
    "N": "Outputs of a row",
    "K": "Products in an output",
    "Time µs": "",
    "Share": "Of the layers' total",
    "Phases": "",
    "Float µs": "The same products on Octavo's float kernels",
    "GOPS": "",
    "Moved kB": "Each byte that the layer reads or writes, once",
    "Limit": "The least time that this machine allows, over the layer's time",
    "Bound": "",
    "Load µs": "Packing the weights, once",
}


def as_page(profile: "Profile") -> str:
    style, script = _asset("style", "page.css"), _asset("script", "page.js")
    digest = base64.b64encode(hashlib.sha256(str(script.text).encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{profile.model}: Octavo profile"),
        style,
    )
    body = tag(
        "body",
        tag("h1", profile.model),
        tag("p", words.setting(profile), class_="quiet"),
        _figures(profile),
        _section("Where the time goes", _bar(profile.phases, 1), _phase_legend(profile.phases)),
        _remarks("What to try", "ol", words.advice(profile)),
        _plots(profile),
        _section("Layers", tag("div", _layer_table(profile), class_="scroll")),
        _remarks("Why these precisions", "ul", words.reasons(profile)),
        _untimed(profile),
        _notes(profile),
        script,
    )
    return f"<!doctype html>\n{serialize(tag('html', head, body, lang='en'))}\n"


def as_frame(profile: "Profile") -> str:
    """For a notebook. The frame keeps the page's styles and script apart from the notebook's."""
    return (
        '<iframe title="Octavo profile" sandbox="allow-scripts" '
        f'style="width: 100%; height: 720px; border: 0" srcdoc="{html.escape(as_page(profile))}">'
        "</iframe>"
    )


def _asset(name: str, file: str) -> Element:
    element = tag(name)
    element.text = resources.files("octavo.report").joinpath(file).read_text("utf-8")
    return element


def _section(title: str, *content: Element | None) -> Element:
    return tag("section", tag("h2", title), *content)


def _figures(profile: "Profile") -> Element:
    report, twinned = profile.report, [x for x in profile.layers if x.float_seconds]
    gain = sum(x.float_seconds or 0 for x in twinned) / (sum(x.seconds for x in twinned) or 1)
    gops = sum(x.operations for x in profile.layers if x.m) / profile.seconds / 1e9
    figures = {
        "a call": duration(profile.seconds).replace("us", "µs"),
        "GOPS in products": figure(gops or None),
        "of this machine's limit": percent(profile.limit_share),
        "products' speed over float": f"{gain:.1f}\N{MULTIPLICATION SIGN}" if gain else "",
        "of multiply-adds in int8": percent(report.int8_fraction if report.layers else None),
        "output SQNR": "" if report.sqnr_db is None else f"{report.sqnr_db:.1f} dB",
    }
    cards = (tag("div", tag("b", value), label) for label, value in figures.items() if value)
    return tag("div", *cards, class_="figures")


def _bar(phases: Mapping[str, float], width: float) -> Element:
    total = sum(phases.values())
    pieces = (
        tag(
            "i",
            class_=phase,
            style=f"flex: {100 * seconds / total:.2f}",
            title=f"{words.PHASES.get(phase, phase)}: {duration(seconds)}",
        )
        for phase, seconds in phases.items()
        if seconds
    )
    return tag("div", *pieces, class_="bar", style=f"width: {width:.1%}")


def _legend(entries: Iterable[tuple[str, str]]) -> Element:
    keys = (tag("span", tag("i", class_=style), label) for style, label in entries)
    return tag("div", *keys, class_="legend")


def _phase_legend(phases: Mapping[str, float]) -> Element:
    total = sum(phases.values()) or 1
    return _legend(
        (x, f"{label} {percent(phases[x] / total)}") for x, label in words.PHASES.items()
    )


def _remarks(title: str, kind: str, remarks: Iterable[tuple[str, str]]) -> Element | None:
    """Each text once, above the names of its layers."""
    items = [tag("li", text, tag("div", names, class_="quiet")) for names, text in remarks]
    return _section(title, tag(kind, *items, class_="remarks")) if items else None


def _plots(profile: "Profile") -> Element:
    keys = {x.precision: x.precision for x in profile.layers if x.operations}
    if any(layer.saving for layer in profile.layers):
        keys["effective"] = "effective GOPS (see the notes)"
    roof = _section("Roofline", roofline(profile), _legend(keys.items()))
    errors = error_by_depth(profile)
    if errors is None:
        absent = "No layer's error was measured. Use profile.with_errors(octavo.compare(...))."
        content = [tag("p", absent, class_="quiet")]
    else:
        plotted = (x for x in profile.report.layers if is_plottable(x.sqnr_db))
        measured = {x.precision: f"own error in {x.precision}" for x in plotted}
        if profile.accumulated_sqnr_db:
            measured["accumulated"] = "accumulated error"
        content = [errors, _legend(measured.items())]
    return tag("div", roof, _section("Error against depth", *content), class_="plots")


def _layer_table(profile: "Profile") -> Element:
    headings = (tag("th", tag("button", x), title=tip or None) for x, tip in _COLUMNS.items())
    longest = max((layer.seconds for layer in profile.layers), default=1)
    tips = {text: number for number, (_, text) in enumerate(words.advice(profile), 1)}
    rows = (
        _layer_row(number, layer, profile.layer_seconds, longest, tips.get(layer.advice))
        for number, layer in enumerate(profile.layers, 1)
    )
    return tag("table", tag("thead", tag("tr", *headings)), tag("tbody", *rows), id="layers")


def _layer_row(
    number: int, layer: "LayerProfile", total: float, longest: float, tip: int | None
) -> Element:
    """`tip` is the number of its advice in the list of what to try."""

    def cell(key: float | None, *content: Element | str) -> Element:
        order = None if key is None or math.isnan(key) else float(max(-1e30, min(key, 1e30)))
        return tag("td", *content, data_key=order)

    def scaled(value: float | None, scale: float = 1) -> Element:
        return cell(value, figure(value, scale))

    about = f"{layer.op} \N{MIDDLE DOT} {layer.kernel}"
    if layer.slow_tile_share >= 0.005:
        about += f" \N{MIDDLE DOT} {percent(layer.slow_tile_share)} of tiles in 32 bits"
    hint = tag("span", f"advice {tip}", class_="hint", title=layer.advice) if tip else None
    name = tag(
        "td",
        _breakable_name(layer.name),
        hint,
        tag("div", about, class_="quiet"),
        class_="words",
    )
    sizes = zip((layer.m, layer.n, layer.k), words.sizes(layer), strict=True)
    gauge = f"--share: {min(1, layer.limit_share):.0%}"
    return tag(
        "tr",
        cell(number, str(number)),
        name,
        tag("td", _chip(layer.precision), class_="words", title=layer.reason or None),
        cell(layer.sqnr_db, _decibels(layer.sqnr_db)),
        *(cell(size, text) for size, text in sizes),
        scaled(layer.seconds, 1e6),
        cell(layer.seconds, percent(layer.seconds / total)),
        cell(layer.seconds, _bar(layer.phases, layer.seconds / longest)),
        scaled(layer.float_seconds, 1e6),
        scaled(layer.gops),
        scaled(layer.bytes_moved, 1e-3),
        cell(
            layer.limit_share, tag("div", percent(layer.limit_share), class_="gauge", style=gauge)
        ),
        tag("td", layer.bound, class_="words"),
        scaled(layer.packing_seconds or None, 1e6),
        data_layer=layer.name,
    )


def _breakable_name(name: str) -> Element:
    """A long one wraps after a dot, and not inside a word."""
    *parents, last = words.shown_name(name).split(".")
    pieces = (piece for parent in parents for piece in (f"{parent}.", tag("wbr")))
    return tag("span", *pieces, last, class_="name")


def _chip(precision: str) -> Element:
    return tag("span", precision, class_=f"chip {precision}")


def _decibels(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def _untimed(profile: "Profile") -> Element | None:
    timed = {layer.name for layer in profile.layers}
    rows = [
        tag(
            "tr",
            tag("td", words.shown_name(x.name), class_="words name"),
            *(tag("td", cell, class_="words") for cell in (x.op, _chip(x.precision))),
            tag("td", _decibels(x.sqnr_db)),
            tag("td", x.reason, class_="words quiet"),
        )
        for x in profile.report.layers
        if x.name not in timed
    ]
    summary = tag("summary", f"Layers with no step of their own: {len(rows)}")
    table = tag("div", tag("table", tag("tbody", *rows)), class_="scroll")
    return tag("section", tag("details", summary, table)) if rows else None


def _notes(profile: "Profile") -> Element:
    notes = [words.totals(profile), words.limits(profile.machine), *words.savings(profile)]
    method = [words.HOW_PHASES_ARE_TIMED] if profile.machine.threads else []
    notes += [*profile.notes, *method, *profile.report.notes]
    return _section("Notes", tag("ul", *(tag("li", note) for note in notes)))
