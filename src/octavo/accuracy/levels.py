"""Finding how much fainter or louder than calibration a sample may be.

The model is tried on a few samples whose inputs are scaled. So a model that normalizes its input
is not watched in vain. A sum over a free size is tried too, as its level follows the length.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.gain_trials import GainTrials
from octavo.accuracy.metrics import comparable
from octavo.accuracy.policy import WORST_BELOW_DB
from octavo.accuracy.running import Inputs
from octavo.accuracy.samples import Cutter
from octavo.graph import ops
from octavo.graph.nodes import aten, op_names
from octavo.graph.watches import LevelWatch, by_sample, levels
from octavo.program.interface import Input, Interface

_FAINTER, _LOUDER = (2**-2, 2**-4, 2**-8, 2**-16), (4.0, 16.0, 256.0)
_BEYOND_CALIBRATION = 1.4  # In power. So much beyond its extremes, a level is still usual.
_ALWAYS_ALLOWED = 0.5  # Of the calibrated range's width, on either side of it.
_SMALLEST_INTEGER_PEAK = 16  # Smaller integers are flags or counts, and not a signal.
_SUMS = {"sum", "cumsum", "matmul", "bmm", "mm", "linalg_vector_norm"}


def watch_levels(
    module: GraphModule,
    exact: GraphModule,
    reference: GraphModule,
    cutter: Cutter,
    batches: Sequence[Inputs],
    pieces: Sequence[Inputs],
    floor_db: float,
) -> None:
    """Mark `module`, of which `exact` is the float form and `reference` the quantized one."""
    own = {node.name: node for node in module.graph.nodes}
    inputs = list(reference.graph.find_nodes(op="placeholder"))
    feeds_any, feeds_static = (
        _upstream_of(reference, x) for x in (ops.QUANTIZE, {ops.quantize_per_tensor})
    )
    signals = {
        node: [batch[index] for batch in batches if batch[index].numel()]
        for index, node in enumerate(inputs)
        if node in feeds_any and _is_signal(node, [batch[index] for batch in batches])
    }
    names = {node.name for node in exact.graph.nodes} & own.keys()
    sums = [x for x in feeds_static if x.name in names and _sums_a_free_size(x, cutter.symbol)]
    trials = GainTrials(
        exact, reference, cutter, pieces, [*signals, *sums], floor_db - WORST_BELOW_DB
    )
    usual = trials.levels | {
        node: torch.cat([levels(by_sample(x, cutter.axis(node))) for x in seen])
        for node, seen in signals.items()
    }
    watches = dict.fromkeys(usual, LevelWatch())
    for group in [*([x] for x in watches), *([[*signals]] if len(signals) > 1 else [])]:
        faint = trials.fast_until(group, _FAINTER)
        loud = None if feeds_static.keys() & group else trials.fast_until(group, _LOUDER)
        for node in group:
            lowest = trials.tried_level(node, True) * faint**2 if faint else 0.0
            highest = trials.tried_level(node, False) * loud**2 if loud else math.inf
            watches[node] = _tightened(watches[node], LevelWatch(lowest, highest), usual[node])
    specs = list(module.meta["interface"].inputs)
    for node, watch in watches.items():
        if watch != LevelWatch():
            own[node.name].meta["level"] = watch
        if node in signals:
            may_be_loud = node in feeds_static or watch.highest < math.inf
            faint = trials.recomputed_until(node, _FAINTER) if watch.lowest else None
            loud = trials.recomputed_until(node, _LOUDER) if may_be_loud else None
            specs[inputs.index(node)] = _limited(
                specs[inputs.index(node)], signals[node], faint, loud
            )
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


def _tightened(watch: LevelWatch, wanted: LevelWatch, usual: Tensor) -> LevelWatch:
    """`watch` within `wanted`, as far as it then fires at no level that calibration showed."""
    if not len(usual := usual[usual > 0]):
        return watch
    lowest = min(wanted.lowest, float(usual.min()) / _BEYOND_CALIBRATION)
    highest = max(wanted.highest, float(usual.max()) * _BEYOND_CALIBRATION)
    return LevelWatch(max(watch.lowest, lowest), min(watch.highest, highest))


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


def _is_signal(node: Node, seen: list[Tensor]) -> bool:
    """Masks, ids and indices have no level."""
    seen = [x for x in seen if x.numel()]
    if not seen or seen[0].dtype == torch.bool or seen[0].is_complex():
        return False
    if seen[0].is_floating_point():
        return all(x.nan_to_num(0.0).min() > -1e30 for x in seen)
    peak = max(float(x.double().abs().max()) for x in seen)
    return peak >= _SMALLEST_INTEGER_PEAK and any(_as_floats(node))


def _as_floats(node: Node) -> Iterator[bool]:
    """For each use of these integers, whether it takes them for amounts."""
    for user in node.users:
        dtype = user.meta.get("dtype")
        is_first = user.all_input_nodes[0] is node or torch.Tag.pointwise in getattr(
            user.target, "tags", ()
        )
        if dtype is not None and is_first and dtype != torch.bool:
            yield from [True] if dtype.is_floating_point else _as_floats(user)


def _sums_a_free_size(node: Node, samples: str | None) -> bool:
    if _SUMS.isdisjoint(op_names(node)) or node.meta.get("dtype") is not torch.float32:
        return False
    before, after = node.all_input_nodes[0].meta.get("dims", ()), node.meta.get("dims", ())
    free = [size for size in before if not isinstance(size, int)]
    return len(free) > sum(size in free for size in after) or (
        "cumsum" in op_names(node) and len(free) > bool(samples)
    )


def _upstream_of(graph: GraphModule, targets: Any) -> dict[Node, None]:
    found: dict[Node, None] = {}
    for node in reversed(graph.graph.nodes):
        if node.target is not aten.sym_size.int and (node in found or node.target in targets):
            found.update(dict.fromkeys(node.all_input_nodes))
    return found
