"""The report of a lowered model, with its SQNR measured on the engine."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from octavo.api.assembly import Assembly
from octavo.api.lowered import LoweredGraph
from octavo.api.quantized import obstacles
from octavo.graph.capture.samples import Sample, output_tensors
from octavo.graph.capture.subject import plain_inference
from octavo.report.decisions import Report

_OTHER_CALLS = "Calls that no graph takes run in float, with a warning. A saved model refuses them."


def final_report(body: LoweredGraph | Assembly, samples: Iterable[Sample]) -> Report:
    measured: nn.Module
    if isinstance(body, LoweredGraph):
        report, measured = body.report, body
    else:  # Measured on a copy, since the Python code may keep state.
        report, measured = _joined(body), body.map(lambda variant: variant)
    notes = (*obstacles(body), *report.notes)
    return replace(report, sqnr_db=worst_sqnr_db(measured, samples), notes=notes)


def worst_sqnr_db(model: nn.Module, samples: Iterable[Sample]) -> float | None:
    """The lowest SQNR of any float output, each taken over all samples. None if there is none."""
    energies: dict[int, torch.Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for call, outputs in samples:
        with plain_inference():
            actual = output_tensors(model(*call.args, **call.kwargs))
        for index, (expected, output) in enumerate(zip(outputs, actual, strict=False)):
            # A shape that depends on the data may change with a rounding.
            if expected.is_floating_point() and expected.shape == output.shape:
                finite = expected.isfinite()
                parts = (x.where(finite, 0) for x in (expected, expected - output))
                norms = [torch.linalg.vector_norm(x, dtype=torch.float64) for x in parts]
                energies[index] += torch.stack(norms).square()
    return min((_decibels(*pair.tolist()) for pair in energies.values()), default=None)


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and math.isfinite(noise) else -math.inf


def _joined(assembly: Assembly) -> Report:
    """Each variant counted its multiply-adds on its own example, so they are weighed anew."""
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
