"""From steps to layers under the user's module names."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from octavo.profiling.advice import advise
from octavo.program.steps import Loop, Product, Step, expressions, reads, writes
from octavo.report.decisions import LayerReport, Report
from octavo.report.profile import LayerProfile, Machine, StepProfile, total_phases


def layer_names(steps: Sequence[Step]) -> list[str]:
    """Each step's module. A loop that only quantizes belongs to the first product that reads it."""
    names = [step.name for step in steps]
    first_reader: dict[str | None, Step] = {}
    for index, step in reversed(list(enumerate(steps))):
        if isinstance(step, Loop) and _only_quantizes(step):
            readers = (first_reader.get(view.buffer) for view in writes(step))
            names[index] = next((x.name for x in readers if isinstance(x, Product)), step.name)
        first_reader |= {view.buffer: step for view in reads(step)}
    return names


def _only_quantizes(loop: Loop) -> bool:
    """A loop that also sums, as a norm does, or looks values up, stays with its own module."""
    ops = {node.op for node in expressions(loop)}
    return "check_number" in ops and not ops & {"sum", "long_sum", "gather"}


def join_layers(
    steps: Sequence[StepProfile], report: Report, machine: Machine
) -> tuple[LayerProfile, ...]:
    groups, decisions = defaultdict(list), defaultdict(list)
    for step in steps:
        groups[step.layer].append(step)
    for row in report.layers:
        decisions[row.name].append(row)
    total = sum(step.seconds for step in steps)
    return tuple(_layer(own, decisions[name], machine, total) for name, own in groups.items())


def _layer(
    steps: Sequence[StepProfile], decisions: Sequence[LayerReport], machine: Machine, total: float
) -> LayerProfile:
    counted = [step for step in steps if step.m is not None] or steps
    main = max(counted, key=lambda step: step.limit_seconds)
    decision = max(decisions, key=lambda row: row.multiply_adds, default=None)
    reason = decision.reason if decision else ""
    seconds, operations = sum(x.seconds for x in steps), sum(x.operations for x in counted)
    twins = [step.float_seconds for step in steps if step.float_seconds is not None]
    return LayerProfile(
        name=main.layer,
        op=_joined(", ", (row.op for row in decisions)) or main.kind,
        precision=decision.precision if decision else main.precision,
        reason=reason,
        sqnr_db=min((row.sqnr_db for row in decisions if row.sqnr_db is not None), default=None),
        m=main.m,
        n=main.n,
        k=main.k,
        seconds=seconds,
        operations=operations,
        gops=operations / seconds / 1e9,
        bytes_moved=sum(step.bytes_moved for step in steps),
        kernel=main.kernel,
        kernel_note=_joined(" ", (step.kernel_note for step in steps)),
        saving=_joined(" ", (step.saving for step in steps)),
        slow_tile_share=max(step.slow_tile_share for step in steps),
        phases=total_phases(steps),
        packing_seconds=sum(step.packing_seconds for step in steps),
        float_seconds=sum(twins) if twins else None,
        bound=main.bound,
        limit_share=sum(step.limit_seconds for step in steps) / seconds,
        advice=_joined(" ", advise(steps, main, decisions, machine, seconds / total)),
    )


def _joined(separator: str, texts: Iterable[str]) -> str:
    return separator.join(dict.fromkeys(filter(None, texts)))
