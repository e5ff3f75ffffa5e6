"""Times one call of a model, step by step, and sets each step against the machine's limits."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from octavo.engines.cpu.engine import CpuEngine
from octavo.engines.cpu.timing import StepTime, StepTimer
from octavo.profiling import roofline
from octavo.profiling.adapters import HOW_ADAPTERS_ARE_TIMED, AdapterTimer, this_adapter
from octavo.profiling.float_twins import FloatTwins
from octavo.profiling.inputs import describe_inputs
from octavo.profiling.layers import join_layers, layer_names
from octavo.profiling.native_calls import NativeCall, Timeable, engines_of, record_calls
from octavo.profiling.stopwatch import Job, interleave
from octavo.profiling.work import Work, WorkCounter
from octavo.program.dims import evaluate
from octavo.program.steps import Product, Step
from octavo.report.decisions import Report
from octavo.report.profile import Machine, Profile, StepProfile

SECONDS = 1.0
_ROUNDS, _MOST_CALLS = 6, 100
_SHORTEST_STEP = 1e-9  # A coarse counter may not move at all.

_SKIPS = (
    "Some layers skip rows or keys that are masked or that no output reads. Their GOPS count "
    "these too, so on a padded input they can pass the limit."
)
_IN_PYTORCH = "Part of the model runs in PyTorch. That time is in the call's, but in no layer's."
_USUAL_GAP = 0.1
_GAP = (
    "The layers do not add up to the call. Either the machine was busy, or the model is so small "
    "that the microseconds spent in Python count."
)


class _Timed(NamedTuple):
    layer: str
    step: Step
    time: StepTime
    work: Work
    method: roofline.Method
    float_seconds: float | None
    engine: Timeable


def profile(model: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Time `model(*args, **kwargs)` layer by layer, inside the native call.

    `model` comes from `octavo.quantize`, `octavo.convert` or `octavo.load`. It is called many
    times, for a few seconds in all.
    """
    return profile_call(model, lambda: model(*args, **kwargs))


def profile_call(model: Any, call: Job, seconds: float = SECONDS, name: str = "") -> Profile:
    """`call` runs `model`. It is timed for about `seconds`, and as long again with timers."""
    engines = engines_of(model)
    calls = record_calls(engines, call)
    machine = _machine(engines)
    timers = {each: _timer(each) for each in dict.fromkeys(calls)}
    in_order = [timers[each] for each in calls]

    def call_with_timers() -> None:
        for timer in in_order:
            timer.run()

    jobs = {"plain": call, "timed": call_with_timers}
    plain = statistics.median(interleave(jobs, seconds, _ROUNDS, _MOST_CALLS)["plain"])

    twins = FloatTwins()
    measured = {each: _time_steps(each, timer.steps(), twins) for each, timer in timers.items()}
    timed = [step for each in calls for step in measured[each]]
    footprint = roofline.footprint([(x.engine, x.work) for x in timed])
    packed: set[tuple[int, int]] = set()
    steps = [_step_profile(x, machine, footprint, packed) for x in timed]

    program = model.program
    metadata = program.metadata if program else {}
    stored = Report.from_data(metadata["report"]) if "report" in metadata else Report()
    report = getattr(model, "report", stored)
    notes = [HOW_ADAPTERS_ARE_TIMED]
    if machine.threads:
        notes = _isa_notes(engines, machine) + [_SKIPS] * any(_may_skip(x.step) for x in timed)
        if program is None:
            notes.append(_IN_PYTORCH)
        elif abs(sum(step.seconds for step in steps) / plain - 1) > _USUAL_GAP:
            notes.append(_GAP)
    return Profile(
        model=name or str(metadata.get("source") or "Model"),
        inputs=describe_inputs(calls[0].engine.program.interface.inputs, calls[0].inputs),
        seconds=plain,
        layers=join_layers(steps, report, machine),
        steps=tuple(steps),
        machine=machine,
        report=report,
        notes=tuple(notes),
    )


def _machine(engines: Sequence[Timeable]) -> Machine:
    if not isinstance(engines[0], CpuEngine):
        return this_adapter(engines[0].adapter.device)
    return roofline.this_machine(max(x.threads for x in engines if isinstance(x, CpuEngine)))


def _timer(call: NativeCall) -> StepTimer | AdapterTimer:
    if isinstance(call.engine, CpuEngine):
        return StepTimer(call.engine, list(call.inputs))
    return AdapterTimer(call.engine, call.inputs)


def _time_steps(call: NativeCall, times: Sequence[StepTime], twins: FloatTwins) -> list[_Timed]:
    engine, steps = call.engine, call.engine.program.steps
    sizes = engine.sizes(call.shapes)
    size: Callable[..., int] = functools.cache(lambda dim: evaluate(dim, sizes))
    counter, results = WorkCounter(engine.program, size), []
    for layer, step, time in zip(layer_names(steps), steps, times, strict=True):
        work = counter.count(step, time.kernel.packed_bytes)
        in_float = time.seconds if work.m and work.precision == "float" else None
        if (
            isinstance(step, Product)
            and work.precision != "float"
            and isinstance(engine, CpuEngine)
        ):
            in_float = twins.seconds(step, engine, size)
        method = roofline.method_of(time.kernel.name, work)
        results.append(_Timed(layer, step, time, work, method, in_float, engine))
    return results


def _step_profile(
    timed: _Timed, machine: Machine, footprint: float, packed: set[tuple[int, int]]
) -> StepProfile:
    """Weights come from the level that holds the whole model, and activations from a nearer one."""
    layer, step, time, work, method, float_seconds, engine = timed
    weight_bytes = sum(size for _, size in work.constants)
    memory_seconds = weight_bytes / roofline.bandwidth(machine, footprint)
    memory_seconds += work.activation_bytes / roofline.bandwidth(machine, work.activation_bytes)
    is_repeat = (id(engine), id(step)) in packed
    packed.add((id(engine), id(step)))
    return StepProfile(
        layer=layer,
        kind=step.kind,
        kernel=time.kernel.name,
        kernel_note=time.kernel.note,
        saving=method.saving,
        precision=work.precision,
        m=work.m,
        n=work.n,
        k=work.k,
        operations=work.operations,
        bytes_moved=weight_bytes + work.activation_bytes,
        weight_bytes=weight_bytes,
        seconds=max(time.seconds, _SHORTEST_STEP),
        phases=time.phases,
        slow_tile_share=time.slow_tile_share,
        packing_seconds=0.0 if is_repeat else time.kernel.packing_seconds,
        float_seconds=float_seconds,
        compute_seconds=work.operations / method.economy / (1e9 * machine.peak_gops[method.peak]),
        memory_seconds=memory_seconds,
    )


def _may_skip(step: Step) -> bool:
    return any(getattr(step, name, None) is not None for name in ("mask", "live"))


def _isa_notes(engines: Sequence[Timeable], machine: Machine) -> list[str]:
    used = {engine.isa.name for engine in engines if isinstance(engine, CpuEngine)}
    return [
        f"The kernels use {name}, but this CPU runs {machine.isa}, which sets the limits. "
        "Unset OCTAVO_ISA before loading the model."
        for name in sorted(used - {machine.isa})
    ]
