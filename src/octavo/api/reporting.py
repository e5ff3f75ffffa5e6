"""The report of a lowered model, with its SQNR measured on the engine."""

from collections.abc import Iterable
from dataclasses import replace

from torch import nn

from octavo.api.assembly import Assembly
from octavo.api.differences import OutputDifferences
from octavo.api.lowered import LoweredGraph
from octavo.api.quantized import obstacles
from octavo.graph.capture.samples import Sample
from octavo.graph.capture.subject import plain_inference
from octavo.report.comparison import OutputComparison
from octavo.report.decisions import Report

_OTHER_CALLS = "Calls that no graph takes run in float, with a warning. A saved model refuses them."


def final_report(body: LoweredGraph | Assembly, samples: Iterable[Sample]) -> Report:
    measured: nn.Module
    if isinstance(body, LoweredGraph):
        report, measured = body.report, body
    else:  # Measured on a copy, since the Python code may keep state.
        report, measured = _joined(body), body.map(lambda variant: variant)
    notes = (*obstacles(body), *report.notes)
    outputs = _differences(measured, samples)
    return replace(
        report,
        sqnr_db=min((x.sqnr_db for x in outputs if x.sqnr_db is not None), default=None),
        top_class_agreement=min(
            (x.agreement for x in outputs if x.agreement is not None), default=None
        ),
        notes=notes,
    )


def _differences(model: nn.Module, samples: Iterable[Sample]) -> list[OutputComparison]:
    differences = OutputDifferences()
    with plain_inference():
        for call, outputs in samples:
            differences.add(outputs, model(*call.args, **call.kwargs))
    return differences.floats()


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
