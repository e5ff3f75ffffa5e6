"""The report of a lowered model, with its accuracy measured on the engine."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.accuracy import policy
from octavo.accuracy.samples import digest
from octavo.accuracy.yardstick import Errors, Yardstick
from octavo.api.assembly import Assembly
from octavo.api.lowered import LoweredGraph
from octavo.api.quantized import obstacles
from octavo.graph.capture.samples import Sample, named_outputs
from octavo.graph.capture.subject import plain_inference
from octavo.report.decisions import Report

_OTHER_CALLS = "Calls that no graph takes run in float, with a warning. A saved model refuses them."
_MOST_ROWS_READ = 256
_JITTER = 0.01
_TOO_FEW = (
    "There are too few distinct samples to measure the accuracy, so no figure is given. "
    "Calibrate with more: 32 is a good number."
)


class Measurement(NamedTuple):
    """Each figure is that of the worst output. They may be told only if there `is_enough` data."""

    sqnr_db: float = math.inf
    worst_db: float = math.inf
    agreement: float | None = None
    is_enough: bool = False

    def lack_db(self, floor_db: float) -> float:
        return max(floor_db - self.sqnr_db, floor_db - policy.WORST_BELOW_DB - self.worst_db)


def measure(body: LoweredGraph | Assembly, samples: Sequence[Sample]) -> Measurement | None:
    """None if there is no float output. A model that keeps state starts from its first."""
    model = body.map(lambda variant: variant) if isinstance(body, Assembly) else body
    expected: dict[tuple[object, ...], list[Tensor]] = defaultdict(list)
    for sample in samples:
        for number, wanted in enumerate(sample.outputs):
            expected[_kind(sample, number)].append(wanted)
    found: dict[tuple[object, ...], tuple[Yardstick, Errors]] = {}
    for sample in samples:
        with plain_inference():
            result = model(*sample.call.args, **sample.call.kwargs)
        pairs = zip(sample.outputs, named_outputs(result), strict=False)
        for number, (wanted, (name, given)) in enumerate(pairs):
            if wanted.is_floating_point():
                if (kind := _kind(sample, number)) not in found:
                    yardstick = Yardstick(name, expected[kind], sample.axis(number))
                    found[kind] = yardstick, yardstick.no_errors()
                yardstick, errors = found[kind]
                yardstick.add(errors, wanted, given, sample.is_held_out)
    if not found:
        return None
    pooled = [errors.whole for _, errors in found.values()]
    agreements = (x.agreement for x in pooled if x.rows >= policy.FEWEST_VALUES)
    return Measurement(
        min(each.sqnr_db for each in pooled),
        min(min([x.worst_part_db(errors), *errors.samples_db]) for x, errors in found.values()),
        min((each for each in agreements if each is not None), default=None),
        _are_enough(samples) and any(each.values >= policy.FEWEST_VALUES for each in pooled),
    )


def final_report(body: LoweredGraph | Assembly, measured: Measurement | None) -> Report:
    report = body.report if isinstance(body, LoweredGraph) else _joined(body)
    report = replace(report, notes=(*obstacles(body), *report.notes))
    if measured is None:
        return report
    if not measured.is_enough:
        layers = tuple(replace(layer, sqnr_db=None) for layer in report.layers)
        return replace(report, layers=layers, notes=(*report.notes, _TOO_FEW))
    return replace(
        report,
        sqnr_db=measured.sqnr_db,
        worst_sqnr_db=min(measured.worst_db, measured.sqnr_db),
        top_class_agreement=measured.agreement,
    )


def _are_enough(samples: Sequence[Sample]) -> bool:
    """Whether those that the figures pool hold enough distinct samples."""
    held_out = [each for each in samples if each.is_held_out]
    fewest = policy.FEWEST_HELD_OUT if held_out else policy.FEWEST_SAMPLES
    marks: set[object] = set()
    for number, sample in enumerate(held_out or samples):
        axes = zip(sample.outputs, sample.axes or (), strict=False)
        if counts := [
            x.shape[axis] for x, axis in axes if axis is not None
        ]:  # `refine` chose them.
            marks.update((number, row) for row in range(counts[0]))
        elif tensors := sample.call.tensors():
            rows = torch.atleast_1d(max(tensors, key=Tensor.numel))
            marks.update(digest([row]) for row in rows[:_MOST_ROWS_READ])
    return len(marks) >= fewest and _vary(samples)


def _vary(samples: Sequence[Sample]) -> bool:
    """False for copies of one sample with a little jitter. The largest input is asked."""
    inputs = [max(x, key=Tensor.numel) for x in (each.call.tensors() for each in samples) if x]
    if len({x.shape[1:] for x in inputs}) != 1 or not inputs[0].is_floating_point():
        return True
    rows = torch.cat([torch.atleast_1d(x)[:_MOST_ROWS_READ] for x in inputs]).nan_to_num(0, 0, 0)
    rows = rows.reshape(len(rows), -1)
    typical = (rows[0] - rows[0].median()).abs().median()  # Of one sample, whatever its offset.
    return len(rows) < 2 or bool((rows - rows[0]).abs().max() >= _JITTER * typical)


def _kind(sample: Sample, number: int) -> tuple[object, ...]:
    """Outputs of one kind are pooled. Another variant of the model may give others."""
    output = sample.outputs[number]
    return number, len(sample.outputs), output.dtype, output.dim(), sample.axis(number)


def _joined(assembly: Assembly) -> Report:
    """Each variant counted its multiply-adds on its own calls, so they are weighed anew."""
    layers, notes = [], []
    counts = iter(assembly.layout.multiply_adds)
    for variant in assembly.variants():
        own = sum(layer.multiply_adds for layer in variant.report.layers)
        weight = next(counts, own) / max(own, 1)
        for layer in variant.report.layers:
            layers.append(replace(layer, multiply_adds=round(layer.multiply_adds * weight)))
        notes += variant.report.notes
    all_layers = (*layers, *assembly.layout.eager_layers)
    return Report(all_layers, notes=(*dict.fromkeys(notes), _OTHER_CALLS))
