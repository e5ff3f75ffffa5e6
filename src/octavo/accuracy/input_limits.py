"""Finding how far each float input can leave its calibrated range before the answer goes wrong.

The model is tried on one sample, made louder and fainter. So a model that normalizes its input,
or scales its rows as it runs, gets no limit that it does not need.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.metrics import Difference
from octavo.accuracy.running import Inputs, run
from octavo.errors import OctavoError
from octavo.graph import ops
from octavo.graph.nodes import is_float
from octavo.program.interface import Input, Interface

_STILL_RIGHT_DB = 20.0
_ALWAYS_ALLOWED = 0.5  # Of the calibrated range's width, on either side of it.
_LOUDER = (4.0, 16.0, 256.0)
# A gain, and the share of the calibrated peak below which an input is refused if that gain fails.
_FAINTER = ((1 / 32, 1 / 24), (1 / 256, 1 / 96))
_MASK_VALUE = -1e30


def with_input_limits(
    exact: GraphModule, reference: GraphModule, batches: Sequence[Inputs], piece: Inputs
) -> Interface:
    """The interface of the observed graph `exact`, with the limits that `reference` needs."""
    interface, calibrated = exact.meta["interface"], exact.meta.get("extremes", {})
    specs = list(interface.inputs)
    for index, node in enumerate(reference.graph.find_nodes(op="placeholder")):
        specs[index] = spec = Input(specs[index].name, specs[index].dtype, specs[index].shape)
        if is_float(node) and piece[index].numel() and _meets_a_static_range(node):
            ranges = [_range(batch[index]) for batch in batches if batch[index].numel()]
            ranges += calibrated.get(index, ())
            specs[index] = _Trial(exact, reference, piece, index).limits(spec, ranges)
    return replace(interface, inputs=tuple(specs))


class _Trial:
    def __init__(self, exact: GraphModule, reference: GraphModule, piece: Inputs, index: int):
        self.exact, self.reference, self.piece, self.index = exact, reference, piece, index

    def limits(self, spec: Input, ranges: list[tuple[float, float]]) -> Input:
        low, high = min(0, *(x for x, _ in ranges)), max(0, *(x for _, x in ranges))
        if low < _MASK_VALUE:
            return spec
        peak, margin = max(-low, high), _ALWAYS_ALLOWED * (high - low)
        lowest, highest = low - margin, high + margin
        for gain in _LOUDER:
            if not self._is_right_at(gain * (peak or 1)):
                spec = replace(spec, lowest=lowest, highest=highest)
                break
            lowest, highest = min(lowest, gain * low), max(highest, gain * high)
        quietest = min((size for a, b in ranges if (size := max(-a, b))), default=0.0)
        for gain, share in _FAINTER if peak else ():
            if not self._is_right_at(gain * peak):
                return replace(spec, faintest=min(share * peak, quietest / 2))
        return spec

    def _is_right_at(self, peak: float) -> bool:
        inputs, x = list(self.piece), self.piece[self.index]
        if not x.any():
            x = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        inputs[self.index] = x * (peak / float(x.abs().max()))
        try:
            return min(self._sqnrs_db(inputs), default=math.inf) >= _STILL_RIGHT_DB
        except (OctavoError, IndexError, RuntimeError):
            return False

    def _sqnrs_db(self, inputs: Inputs) -> Iterator[float]:
        for expected, actual in zip(
            run(self.exact, inputs), run(self.reference, inputs), strict=True
        ):
            if expected.is_floating_point():
                difference = Difference()
                difference.add(expected, actual)
                yield difference.sqnr_db


def _range(x: Tensor) -> tuple[float, float]:
    return float(x.min()), float(x.max())


def _meets_a_static_range(node: Node) -> bool:
    reached = {node}
    for later in node.graph.nodes:
        if later.target is not torch.ops.aten.sym_size.int and reached & {*later.all_input_nodes}:
            reached.add(later)
    return any(each.target is ops.quantize_per_tensor for each in reached)
