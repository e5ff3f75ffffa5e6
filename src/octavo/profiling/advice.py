"""What a user can do about a layer's time.

The sentences hold no figure of the layer's own, so that the views can list each one once.
"""

from collections.abc import Iterator, Sequence

from octavo.report.decisions import LayerReport
from octavo.report.profile import Machine, StepProfile, total_phases

_NOTICEABLE = 0.01  # Of the whole call.
_SLOW_TILES, _WAITING, _CHOOSING = 0.25, 0.4, 0.25


def advise(
    steps: Sequence[StepProfile],
    main: StepProfile,
    decisions: Sequence[LayerReport],
    machine: Machine,
    share: float,
) -> Iterator[str]:
    """`main` is the step with the most work, and `share` the layer's part of the call."""
    for step in steps:
        if step.kind == "product" and step.operations and step.precision != "int8":
            yield _too_wide(step.precision, decisions, machine)
        yield step.kernel_note
    if main.slow_tile_share > _SLOW_TILES:
        yield (
            "Many tiles had activations too large for 16-bit sums, and took the slower 32-bit "
            "kernel. That depends on the data, so profile with typical inputs."
        )
    if share < _NOTICEABLE:
        return
    if main.m is not None and main.bound == "memory" and 2 * main.weight_bytes > main.bytes_moved:
        yield (
            "Memory-bound: it has too few rows to pay for reading its weights. "
            "A larger batch would cost little more."
        )
        return
    phases, seconds = total_phases(steps), sum(step.seconds for step in steps)
    if main.kind == "product" and phases["choose"] > _CHOOSING * seconds:
        yield (
            "Choosing each row's scale takes much of its time. A static activation observer in "
            "its QConfig skips that, at some cost in accuracy."
        )
    if machine.threads > 1 and phases["wait"] > _WAITING * seconds:
        yield (
            "Threads are idle for much of its time: it is too small to share, or the cores are "
            "busy. Use a larger batch, or run more calls at once on fewer threads each."
        )


def _too_wide(precision: str, decisions: Sequence[LayerReport], machine: Machine) -> str:
    peaks = machine.peak_gops
    ratio = peaks["int8"] / peaks.get(precision, peaks["float"])
    rows = [row for row in decisions if row.precision == precision and row.reason]
    reason = max(rows, key=lambda row: row.multiply_adds).reason if rows else ""
    cause = f": {reason}" if reason else "."
    return f"It runs in {precision}{cause} Here int8's peak is {ratio:.1f} times as high."
