"""Run a newly captured assembly: check it against the float model, and weigh its parts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from octavo.api.assembly import Assembly
from octavo.api.multiply_adds import MultiplyAdds
from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call
from octavo.graph.capture.probes import close, tolerated_noise
from octavo.graph.capture.samples import output_tensors
from octavo.graph.capture.subject import copy_module, plain_inference, run_float
from octavo.report.decisions import LayerReport

_MOST_CALLS = 8
_LAYERS = (
    nn.Linear,
    nn.Bilinear,
    nn.modules.conv._ConvNd,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.MultiheadAttention,
)


def agrees_with_float(assembly: Assembly, calls: Sequence[Call]) -> bool:
    model = copy_module(assembly.layout.model, share_parameters=True)
    trial = assembly.map(lambda variant: variant)
    noise = tolerated_noise(parameter.dtype for parameter in model.parameters())
    for call in calls:
        expected = output_tensors(run_float(model, call))
        try:
            actual = output_tensors(run_float(trial, call))
        except OctavoError:
            return False
        if len(actual) != len(expected) or not all(
            close(a, b, noise) for a, b in zip(expected, actual, strict=True)
        ):
            return False
    return True


def weigh(assembly: Assembly, calls: Sequence[Call]) -> None:
    """Count the multiply-adds of each variant and of the code around them, on the same calls."""
    counter = MultiplyAdds()
    counts: Counter[nn.Module] = Counter()

    def count(variant: nn.Module, call: Call) -> Any:
        before = counter.total
        result = variant(*call.args, **call.kwargs)
        counts[variant] += counter.total - before
        return result

    trial = assembly.watched(count)
    with plain_inference(), counter:
        for call in calls[:_MOST_CALLS]:
            trial(*call.args, **call.kwargs)
        rest = counter.total - counts.total()
    assembly.layout = replace(
        assembly.layout,
        multiply_adds=tuple(counts[variant] for variant in assembly.variants()),
        eager_layers=tuple(_eager_layers(assembly, rest)),
    )


def _eager_layers(assembly: Assembly, multiply_adds: int) -> Iterator[LayerReport]:
    if assembly.is_whole:
        return
    model = assembly.layout.model
    covered = {x for path in assembly.paths for x in model.get_submodule(path).modules()}
    for path, module in model.named_modules():
        if isinstance(module, _LAYERS) and module not in covered:
            reason = "it runs in PyTorch: calibration never called it, or it cannot be captured"
            yield LayerReport(path, type(module).__name__, "float", reason)
    reason = "this is the Python code around the captured parts"
    yield LayerReport("", type(model).__name__, "float", reason, multiply_adds=multiply_adds)
