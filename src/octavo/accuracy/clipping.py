"""How much clipping each static range may cause in a sample before that is recomputed."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.policy import clipping_allowance
from octavo.accuracy.running import Inputs, run_as_far_as
from octavo.accuracy.samples import Cutter
from octavo.accuracy.survey import Survey
from octavo.graph.nodes import axis_of, observer_at
from octavo.graph.watches import ClippingWatch, by_sample
from octavo.observers.base import Observer

# The guard has passed the calibration samples with what they clip, so the like of them may pass.
_BEYOND_CALIBRATION = 1.2


def sensitivities(survey: Survey) -> dict[Observer, float]:
    """The noise that an error of 1 in each value causes. A range that was dictated has none."""
    return {
        observer: sum(float(site.seen.sensitivity.sum()) for site in sites)
        for observer, sites in survey.by_observer().items()
        if not observer.known_scale
    }


def watch_clipping(
    module: GraphModule,
    sensitivity: dict[Observer, float],
    cutter: Cutter,
    pieces: Sequence[Inputs],
    floor_db: float,
) -> None:
    observers = {x: observer_at(module, x) for x in module.graph.nodes}
    watched = {node: x for node, x in observers.items() if x is not None and x in sensitivity}
    seen: dict[Node, list[tuple[int, float]]] = {node: [] for node in watched}

    def measure(node: Node, _: Any, value: Any) -> Any:
        if node in watched and value.numel():
            rows = by_sample(value, axis_of(node.meta.get("dims", ()), cutter.batch_size))
            seen[node].append((rows.shape[1], _most_clipped(rows, watched[node])))
        return value

    for piece in pieces if watched else ():
        run_as_far_as(list(watched)[-1], module, piece, measure)
    for node, found in seen.items():
        if found:
            values = sum(count for count, _ in found) // len(found)
            foreseen = clipping_allowance(sensitivity[watched[node]], values, floor_db)
            shown = max(clipped * max(1.0, values / count) for count, clipped in found)
            node.meta["clipping"] = ClippingWatch(
                max(foreseen, _BEYOND_CALIBRATION * shown), values
            )


def _most_clipped(rows: Tensor, observer: Observer) -> float:
    params = observer.qparams()
    low, high = (
        (end - int(params.zero_point)) * float(params.scale)
        for end in (params.quant_min, params.quant_max)
    )
    if low <= rows.min() and rows.max() <= high:
        return 0.0
    return float((rows - rows.clamp(low, high)).abs_().nan_to_num_(0.0, 0.0).sum(1).max())
