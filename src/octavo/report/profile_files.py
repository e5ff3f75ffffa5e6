"""A profile as JSON, as CSV and as a Chrome trace."""

import csv
import io
import itertools
import json
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.errors import OctavoError
from octavo.program.plain_text import printable
from octavo.report.profile_text import shown_name
from octavo.writing import FileKind, check_path, starts_like

if TYPE_CHECKING:
    from octavo.report.profile import Profile

_VIEW_STARTS = (
    rb"<!doctype html>.*: Octavo profile</title>",
    rb'\{\s*"layer_seconds":',
    rb'"name","op","precision","reason",',
    rb'\{"traceEvents": \[[^}]*"args": \{"name": "layers"\}',
)
PROFILE_FILE = FileKind("a profile by Octavo", starts_like(b"|".join(_VIEW_STARTS)))
_VIEWS = {".trace.json": "trace", ".json": "json", ".csv": "csv", ".html": "html", ".htm": "html"}
_FORMULA_STARTS = ("=", "+", "-", "@")
_TRACKS = {"layers": 1, "kernels": 2, "phases, each in one piece": 3}


def view_for(path: str | os.PathLike[str]) -> str:
    check_path(path)
    name = "." + Path(path).name.lower()
    for ending, view in _VIEWS.items():
        if name.endswith(ending):
            return view
    raise OctavoError(
        f"The name {path} does not say which view to write. "
        "End it with .html, .csv, .json or .trace.json."
    )


def as_json(profile: "Profile") -> str:
    totals = {name: getattr(profile, name) for name in ("layer_seconds", "limit_share", "phases")}
    return json.dumps(_strict(totals | asdict(profile)), indent=1) + "\n"


def _strict(value: Any) -> Any:
    """JSON has no infinity, which an SQNR can be, so that becomes a string."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_strict, value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_csv(profile: "Profile") -> str:
    """One row a layer."""
    rows = [asdict(layer) for layer in profile.layers]
    for row in rows:
        row |= {f"{phase}_seconds": seconds for phase, seconds in row.pop("phases").items()}
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(rows[:1])  # Its keys are the header.
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if not isinstance(value := _strict(value), str):
        return value
    text = printable(value)
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text


def as_trace(profile: "Profile") -> str:
    """Each step at its median time, end to end. Phases that alternate are drawn once."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}}
        for name, track in _TRACKS.items()
    ]
    clocks = dict.fromkeys(_TRACKS.values(), 0.0)

    def add(track: int, name: str, seconds: float, details: dict[str, Any]) -> None:
        # Whole nanoseconds, or a viewer's own rounding makes neighbours overlap.
        start, stop = (round(1e9 * (clocks[track] + x)) for x in (0, seconds))
        span = {"ts": start / 1e3, "dur": (stop - start) / 1e3}
        events.append({"ph": "X", "pid": 1, "tid": track, "name": name, **span, "args": details})
        clocks[track] += seconds

    layer_track, kernel_track, phase_track = _TRACKS.values()
    layers = {layer.name: asdict(layer) for layer in profile.layers}
    for name, run in itertools.groupby(profile.steps, lambda step: step.layer):
        steps = list(run)
        add(layer_track, shown_name(name), sum(step.seconds for step in steps), layers[name])
        for step in steps:
            clocks[phase_track] = clocks[kernel_track]
            add(kernel_track, step.kernel, step.seconds, asdict(step))
            for phase, seconds in step.phases.items():
                if seconds := min(seconds, max(0, clocks[kernel_track] - clocks[phase_track])):
                    add(phase_track, phase, seconds, {})
    return json.dumps(_strict({"traceEvents": events, "displayTimeUnit": "ms"})) + "\n"
