"""Finding how much fainter or louder than calibration a sample may be.

The model is tried on a few samples that are scaled. So one that normalizes its input is not watched
in vain.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import GraphModule

from octavo.accuracy.gain_trials import GainTrials
from octavo.accuracy.metrics import comparable
from octavo.accuracy.outputs import Outputs
from octavo.accuracy.policy import WORST_BELOW_DB
from octavo.accuracy.running import Inputs
from octavo.accuracy.samples import Cutter, least_usual
from octavo.accuracy.signals import inner_signals, is_signal, upstream_of
from octavo.graph import ops
from octavo.graph.watches import LevelWatch, levels
from octavo.program.interface import Input, Interface

_FAINTER, _LOUDER = (2**-2, 2**-4, 2**-8, 2**-16), (4.0, 16.0, 256.0)
_BEYOND_CALIBRATION = 1.4  # In power. So much beyond its extremes, a level is still usual.
_ALWAYS_ALLOWED = 0.5  # Of the calibrated range's width, on either side of it.


def watch_levels(
    module: GraphModule,
    exact: GraphModule,
    reference: GraphModule,
    cutter: Cutter,
    batches: Sequence[Inputs],
    outputs: Outputs,
    floor_db: float,
) -> None:
    """Mark `module`, of which `exact` is the float form and `reference` the quantized one."""
    own = {node.name: node for node in module.graph.nodes}
    rounded = upstream_of(reference, ops.QUANTIZE)
    clipped = upstream_of(reference, {ops.quantize_per_tensor})
    inputs = list(reference.graph.find_nodes(op="placeholder"))
    seen = {node: [x[i] for x in batches if x[i].numel()] for i, node in enumerate(inputs)}
    signals = [node for node in inputs if node in rounded and is_signal(node, seen[node])]
    nodes = signals + inner_signals(reference, {x.name for x in exact.graph.nodes} & own.keys())
    trials = GainTrials(exact, reference, cutter, outputs, nodes, floor_db - WORST_BELOW_DB)
    faintest, loudest = dict.fromkeys(nodes, 0.0), dict.fromkeys(nodes, math.inf)
    for group in [*([node] for node in nodes), *[signals] * (len(signals) > 1)]:
        faint = trials.fast_until(group, _FAINTER)
        loud = None if clipped.keys() & group else trials.fast_until(group, _LOUDER)
        for node in group:
            faintest[node] = max(faintest[node], faint or 0.0)
            loudest[node] = min(loudest[node], loud or math.inf)
    specs = list(module.meta["interface"].inputs)
    for node in nodes:
        if faintest[node] or loudest[node] < math.inf:
            shown = [levels(node, x, cutter.batch_size) for x in seen.get(node, ())]
            own[node.name].meta["level"] = _watch(
                trials.tried_level(node, True) * faintest[node] ** 2,
                trials.tried_level(node, False) * loudest[node] ** 2,
                torch.cat(shown or trials.levels[node]),
            )
        if node in signals:
            may_be_loud, index = node in clipped or loudest[node] < math.inf, inputs.index(node)
            faint = trials.recomputed_until(node, _FAINTER) if faintest[node] else None
            loud = trials.recomputed_until(node, _LOUDER) if may_be_loud else None
            specs[index] = _limited(specs[index], seen[node], faint, loud)
    module.meta["recomputation"] = tuple(specs)


def with_typical_values(interface: Interface, pieces: Sequence[Inputs]) -> Interface:
    """Each float input with its mean and its deviation."""
    specs = list(interface.inputs)
    for index, spec in enumerate(specs):
        values = torch.cat([piece[index].flatten() for piece in pieces])
        if values.is_floating_point() and values.numel():
            deviation, mean = torch.std_mean(comparable(values, values)[0].double(), correction=0)
            specs[index] = replace(spec, mean=float(mean), deviation=float(deviation))
    return replace(interface, inputs=tuple(specs))


def _watch(lowest: Tensor, highest: Tensor, shown: Tensor) -> LevelWatch:
    """Those limits for each channel, widened to the usual ones among the levels `shown`."""
    shown = shown.nan_to_num(0.0, 0.0)
    least = least_usual(shown)
    faintest = shown.where((shown >= least) & (shown > 0), math.inf).amin(0)
    lowest = lowest.minimum(faintest / _BEYOND_CALIBRATION)
    highest = highest.nan_to_num(math.inf, math.inf).maximum(shown.amax(0) * _BEYOND_CALIBRATION)
    return LevelWatch(*(tuple(each.tolist()) for each in (lowest, highest, least == 0)))


def _limited(spec: Input, seen: list[Tensor], faint: float | None, loud: float | None) -> Input:
    ranges = [(float(x.min()), float(x.max())) for x in (comparable(x, x)[0] for x in seen)]
    low, high = min(0, *(x for x, _ in ranges)), max(0, *(x for _, x in ranges))
    if loud is not None:
        margin = _ALWAYS_ALLOWED * (high - low)
        lowest, highest = min(low - margin, loud * low), max(high + margin, loud * high)
        spec = replace(spec, lowest=lowest, highest=highest)
    if faint is not None:
        quietest = min((size for a, b in ranges if (size := max(-a, b))), default=0.0)
        spec = replace(spec, faintest=min(faint, 0.25) * quietest)
    return spec
