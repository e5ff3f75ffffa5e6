"""Trying a quantized graph on samples that are made fainter or louder at some of its nodes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.metrics import Difference
from octavo.accuracy.running import Inputs, Visitor, is_out_of_memory, run, run_as_far_as
from octavo.accuracy.samples import ONE_LOOK, Cutter
from octavo.errors import OctavoError
from octavo.graph.watches import by_sample, levels, with_float_activations

_MARGIN_DB = 3.0


class GainTrials:
    """Runs the faintest samples fainter still, and the loudest louder."""

    def __init__(
        self,
        exact: GraphModule,
        reference: GraphModule,
        cutter: Cutter,
        pieces: Sequence[Inputs],
        nodes: list[Node],
        least_db: float,
    ) -> None:
        self.exact, self.reference, self.least_db = exact, reference, least_db
        self.samples = cutter.cut(pieces, 1)
        self.count = len(cutter.within(ONE_LOOK, self.samples))
        self._recomputing: GraphModule | None = None
        self._expected: dict[tuple[object, ...], list[Tensor]] = {}
        found: dict[Node, list[Tensor]] = {node: [] for node in nodes}

        def note(node: Node, _: Any, value: Any) -> Any:
            if node in found:
                found[node].append(levels(by_sample(value, None)).nan_to_num(0.0))
            return value

        last = [node for node in reference.graph.nodes if node in found or node.op == "placeholder"]
        for sample in self.samples if nodes else ():
            run_as_far_as(last[-1], reference, sample, note)
        self.levels = {node: torch.cat(each) for node, each in found.items()}

    def tried_level(self, node: Node, is_faint: bool) -> float:
        """The mean level at that node of the samples that are tried."""
        return float(self.levels[node][self._chosen(node, is_faint)].mean())

    def fast_until(self, nodes: list[Node], gains: Sequence[float]) -> float | None:
        """The gain at which the answers stop being right, or None if they never do.

        It is taken to lose a dB for each dB of gain, from the nearer of the trials around it.
        """
        aim_db, sign = self.least_db + _MARGIN_DB, 1 if gains[0] < 1 else -1
        passed, passed_db = 1.0, None
        for gain in gains:
            reached_db = self._sqnr_db(self.reference, nodes, gain)
            if reached_db < aim_db:
                if passed_db is None:
                    passed_db = self._sqnr_db(self.reference, nodes, 1.0, sign)
                shifts_db = [
                    sign * 20 * math.log10(x / passed) + aim_db - max(x_db, -1000)
                    for x, x_db in ((passed, passed_db), (gain, reached_db))
                ]
                return passed * 10 ** (sign * min(0.0, max(shifts_db)) / 20)
            passed, passed_db = gain, reached_db
        return None

    def recomputed_until(self, node: Node, gains: Sequence[float]) -> float | None:
        """The last gain at which recomputed answers are right, or None if they all are."""
        self._recomputing = self._recomputing or with_float_activations(self.reference)
        for passed, gain in zip((1.0, *gains), gains, strict=False):
            if self._sqnr_db(self._recomputing, [node], gain) < self.least_db:
                return passed
        return None

    def _chosen(self, node: Node, is_faint: bool) -> list[int]:
        own = self.levels[node]
        order = own.where(own > 0, math.inf).argsort() if is_faint else own.argsort(descending=True)
        return order[: self.count].tolist()

    def _sqnr_db(self, graph: GraphModule, nodes: list[Node], gain: float, sign: int = 0) -> float:
        names = frozenset(node.name for node in nodes)
        differences: dict[int, Difference] = {}
        for number in self._chosen(nodes[0], sign > 0 or gain < 1):
            sample, scale = self.samples[number], _scaling(names, gain)
            try:
                if (key := (names, gain, number)) not in self._expected:
                    self._expected[key] = run(self.exact, sample, scale)
                actual = run(graph, sample, scale)
            except (OctavoError, IndexError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                if key in self._expected:  # Or else the float model does not take it either.
                    return -math.inf
                continue
            for index, (wanted, given) in enumerate(zip(self._expected[key], actual, strict=True)):
                if wanted.is_floating_point() and wanted.shape == given.shape and wanted.any():
                    differences.setdefault(index, Difference()).add(wanted, given)
        return min((each.sqnr_db for each in differences.values()), default=math.inf)


def _scaling(names: frozenset[str], gain: float) -> Visitor:
    def scale(node: Node, _: Any, x: Any) -> Any:
        if node.name not in names:
            return x
        if x.is_floating_point():
            return x * gain
        limits = torch.iinfo(x.dtype)
        return (x.double() * gain).round().clamp(limits.min, limits.max).to(x.dtype)

    return scale
