"""A profile as text, and the sentences that the page shares with it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from octavo.program.plain_text import printable
from octavo.report.tables import Table, counted, duration, figure, percent
from octavo.report.text import common_name

if TYPE_CHECKING:
    from octavo.report.profile import LayerProfile, Machine, Profile

PHASES = {
    "choose": "choosing parameters",
    "pack": "quantizing and packing",
    "gemm": "GEMM",
    "epilogue": "requantizing and epilogue",
    "other": "other work",
    "wait": "waiting",
}
HOW_PHASES_ARE_TIMED = (
    "Phases that share a kernel are told apart by reading the CPU's tick counter between them, in "
    "a timed copy of that kernel. Each is a mean over the threads; waiting is what then remains of "
    "the step. Depthwise and pooling kernels count their epilogue as part of their main phase."
)

_FOLD_ABOVE = 30
_NAMES_LISTED = 3


def parts(profile: "Profile") -> list[str | Table]:
    groups = _fold(profile.layers)
    lines = [f"{names}: {text}" for names, text in advice(profile)]
    remarks = [*savings(profile), *profile.notes]
    return [
        printable(f"{profile.model}: {setting(profile)}"),
        "",
        _time_table(groups, profile.layer_seconds),
        "",
        _phase_table(groups),
        "",
        *map(printable, lines),
        *[""] * bool(lines),
        *map(printable, remarks),
        limits(profile.machine),
        totals(profile),
    ]


def shown_name(name: str) -> str:
    return name or "(model)"


def setting(profile: "Profile") -> str:
    machine = profile.machine
    threads = f"{counted(machine.threads, 'thread')} of " if machine.threads else ""
    return f"{profile.inputs} on {threads}{machine.cpu}"


def limits(machine: "Machine") -> str:
    peaks = ", ".join(f"{name} {figure(gops)}" for name, gops in machine.peak_gops.items())
    rates = ", ".join(f"{x.name} {figure(x.gigabytes_per_second)}" for x in machine.levels)
    return f"Measured limits with {machine.isa}: {peaks} GOPS; {rates} GB/s."


def totals(profile: "Profile") -> str:
    packing = sum(layer.packing_seconds for layer in profile.layers)
    return (
        f"A call takes {duration(profile.seconds)}, at {percent(profile.limit_share)} of the "
        f"limit. The layers add up to {duration(profile.layer_seconds)} "
        f"({percent(profile.layer_seconds / profile.seconds)}). "
        f"Packing the weights takes {duration(packing)}, once at load."
    )


def advice(profile: "Profile") -> list[tuple[str, str]]:
    """Each piece of advice once, with its layers. The one that covers most time is first."""
    return _said_once(profile, lambda layer: layer.advice)


def reasons(profile: "Profile") -> list[tuple[str, str]]:
    """The same for the reasons of their precisions that no advice repeats."""
    return _said_once(
        profile, lambda x: "" if x.reason in x.advice else f"In {x.precision}: {x.reason}"
    )


def _said_once(profile: "Profile", say: Callable[["LayerProfile"], str]) -> list[tuple[str, str]]:
    groups = defaultdict(list)
    for layer in sorted(profile.layers, key=lambda layer: -layer.seconds):
        if text := say(layer):
            groups[text].append(layer)
    ranked = sorted(groups.items(), key=lambda item: -_seconds(item[1]))
    return [
        (f"{_names(layers)} ({percent(_seconds(layers) / profile.layer_seconds)})", text)
        for text, layers in ranked
    ]


def savings(profile: "Profile") -> list[str]:
    """Why some layers' GOPS are effective ones."""
    return [*dict.fromkeys(step.saving for step in profile.steps if step.saving)]


def sizes(layer: "LayerProfile") -> list[str]:
    return ["" if size is None else str(size) for size in (layer.m, layer.n, layer.k)]


def _seconds(layers: Iterable["LayerProfile"]) -> float:
    return sum(layer.seconds for layer in layers)


def _names(layers: Sequence["LayerProfile"]) -> str:
    names = ", ".join(shown_name(layer.name) for layer in layers[:_NAMES_LISTED])
    return names + f" and {len(layers) - _NAMES_LISTED} more" * (len(layers) > _NAMES_LISTED)


def _fold(layers: Sequence["LayerProfile"]) -> list[list["LayerProfile"]]:
    """In a long table, layers with the same work whose names differ only in numbers share a row."""
    groups = defaultdict(list)
    for index, x in enumerate(layers):
        work = x.op, x.precision, x.m, x.n, x.k, x.operations, x.kernel, x.kernel_note
        groups[(re.sub(r"\d+", "0", x.name), work) if len(layers) > _FOLD_ABOVE else index].append(
            x
        )
    return list(groups.values())


def _label(group: Sequence["LayerProfile"]) -> str:
    name = shown_name(common_name([layer.name for layer in group]))
    return name + f" (x{len(group)})" * (len(group) > 1)


def _time_table(groups: Sequence[Sequence["LayerProfile"]], total: float) -> Table:
    headings = "layer", "M", "N", "K", "us", "share", "float us", "GOPS", "kB", "limit", "bound"
    rows = []
    for group in groups:
        first, seconds, scale = group[0], _seconds(group), 1e6 / len(group)
        floats = sum(layer.float_seconds or 0 for layer in group) or None
        gops = sum(layer.gops * layer.seconds for layer in group) / seconds
        limit = sum(layer.limit_share * layer.seconds for layer in group) / seconds
        times = figure(seconds, scale), percent(seconds / total), figure(floats, scale)
        rates = figure(gops), figure(first.bytes_moved, 1e-3), percent(limit), first.bound
        rows.append([_label(group), *sizes(first), *times, *rates])
    return Table(headings, rows, ["layer"])


def _phase_table(groups: Sequence[Sequence["LayerProfile"]]) -> Table:
    headings = "layer", "precision", "kernel", *PHASES, "load us"
    rows = []
    for group in groups:
        first, seconds = group[0], _seconds(group)
        shares = [sum(layer.phases[phase] for layer in group) / seconds for phase in PHASES]
        packing = sum(layer.packing_seconds for layer in group) / len(group) or None
        phases = (f"{share:.0%}" if share >= 0.005 else "" for share in shares)
        rows.append([_label(group), first.precision, first.kernel, *phases, figure(packing, 1e6)])
    return Table(headings, rows, ["layer", "precision", "kernel"])
