"""Trying a quantized graph on samples that are made fainter or louder at some of its nodes."""

import math
import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.outputs import Outputs
from octavo.accuracy.running import Inputs, Visitor, is_out_of_memory, run, run_as_far_as
from octavo.accuracy.samples import Allowance, Cutter
from octavo.accuracy.yardstick import Yardstick
from octavo.errors import OctavoError
from octavo.graph.watches import levels, with_float_activations

_TRIED = Allowance(samples=1, multiply_adds=5e8, pieces=16)
_MARGIN_DB = 3.0
_HALVINGS = 3


class _Figures(NamedTuple):
    """Of the worst judged tensor: its typical sample, and that or its worst part."""

    sample_db: float
    part_db: float


class GainTrials:
    """Runs the faintest samples fainter still, and the loudest louder.

    `exact` is the float graph and `reference` the quantized one. Both give the judged tensors.
    """

    def __init__(
        self,
        exact: GraphModule,
        reference: GraphModule,
        cutter: Cutter,
        outputs: Outputs,
        nodes: list[Node],
        least_db: float,
    ) -> None:
        self.exact, self.reference, self.least_db = exact, reference, least_db
        self.cutter, self.outputs = cutter, outputs
        self.samples = cutter.cut([check.inputs for check in outputs.checks], 1)
        self.count = len(cutter.within(_TRIED, self.samples))
        self._expected: dict[tuple[object, ...], list[list[Tensor]]] = {}
        self.levels: dict[Node, list[Tensor]] = {node: [] for node in nodes}
        """For each of `samples`, as `levels` gives them."""

        def note(node: Node, _: Any, value: Any) -> Any:
            if node in self.levels:
                self.levels[node].append(levels(node, value, cutter.batch_size))
            return value

        last = [x for x in reference.graph.nodes if x in self.levels or x.op == "placeholder"]
        for sample in self.samples if nodes else ():
            run_as_far_as(last[-1], reference, sample, note)

    def tried_level(self, node: Node, is_faint: bool) -> Tensor:
        """For each channel of that node, the typical level of the samples that are tried."""
        tried = torch.cat([self.levels[node][number] for number in self._chosen(node, is_faint)])
        return tried.where(tried > 0, math.nan).nanmedian(0).values.nan_to_num(0.0)

    def fast_until(self, nodes: list[Node], gains: Sequence[float]) -> float | None:
        """The gain at which the answers stop being right, or None if they never do.

        It is taken to lose a dB for each dB of gain, from the nearer of the trials around it.
        """
        is_faint, aim_db = gains[0] < 1, self.least_db + _MARGIN_DB
        passed, passed_db, sign = 1.0, None, 1 if is_faint else -1
        for gain in gains:
            reached_db = self._try(self.reference, nodes, gain, is_faint).part_db
            if reached_db < aim_db:
                usual_db = self._try(self.reference, nodes, 1.0, is_faint).part_db
                aim_db = min(aim_db, usual_db - _MARGIN_DB / 2)  # Only what the gain costs counts.
                passed_db = usual_db if passed_db is None else passed_db
            if reached_db < aim_db and passed_db is not None:
                shifts_db = [
                    sign * 20 * math.log10(x / passed) + aim_db - max(x_db, -1000)
                    for x, x_db in ((passed, passed_db), (gain, reached_db))
                ]
                return passed * 10 ** (sign * min(0.0, max(shifts_db)) / 20)
            passed, passed_db = gain, reached_db
        return None

    def recomputed_until(self, node: Node, gains: Sequence[float]) -> float | None:
        """The last gain at which recomputed answers are right, or None if they all are."""

        def is_right(gain: float) -> bool:
            return self._try(self._recomputing, [node], gain, gain < 1).sample_db >= self.least_db

        for passed, failed in zip((1.0, *gains), gains, strict=False):
            if not is_right(failed):
                for _ in range(_HALVINGS):
                    middle = math.sqrt(passed * failed)
                    passed, failed = (middle, failed) if is_right(middle) else (passed, middle)
                return passed
        return None

    @cached_property
    def _recomputing(self) -> GraphModule:
        return with_float_activations(self.reference)

    def _chosen(self, node: Node, is_faint: bool) -> list[int]:
        own = torch.stack([each.nan_to_num(0.0).mean() for each in self.levels[node]]).nan_to_num()
        order = own.where(own > 0, math.inf).argsort() if is_faint else own.argsort(descending=True)
        return order[: self.count].tolist()

    def _try(self, graph: GraphModule, nodes: list[Node], gain: float, is_faint: bool) -> _Figures:
        names, chosen = frozenset(node.name for node in nodes), self._chosen(nodes[0], is_faint)
        pieces = self.cutter.joined([self.samples[number] for number in chosen], self.count)
        key, scale = (names, gain, is_faint), _scaling(names, gain)
        if key not in self._expected:
            self._expected[key] = _run_all(self.exact, pieces, scale)
        if not (expected := self._expected[key]):  # The float model does not take them either.
            return _Figures(math.inf, math.inf)
        if not (actual := _run_all(graph, pieces, scale)):
            return _Figures(-math.inf, -math.inf)
        samples_db, parts_db = [math.inf], [math.inf]
        for index, usual in self.outputs.yardsticks.items():
            wanted = [each[index] for each in expected]
            yardstick = Yardstick(usual.name, wanted, usual.sample_axis)
            errors = yardstick.no_errors()
            for own, given in zip(wanted, actual, strict=True):
                yardstick.add(errors, own, given[index], is_held_out=False)
            if yardstick.power and errors.samples_db:
                samples_db.append(statistics.median_low(errors.samples_db))
                parts_db.append(yardstick.worst_part_db(errors))
        return _Figures(min(samples_db), min(samples_db + parts_db))


def _run_all(graph: GraphModule, pieces: list[Inputs], visit: Visitor) -> list[list[Tensor]]:
    """Nothing if the graph fails on such values, as by a NaN or an index out of range."""
    try:
        return [run(graph, piece, visit) for piece in pieces]
    except (OctavoError, IndexError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return []


def _scaling(names: frozenset[str], gain: float) -> Visitor:
    def scale(node: Node, _: Any, x: Any) -> Any:
        if node.name not in names:
            return x
        if x.is_floating_point():
            return x * gain
        limits = torch.iinfo(x.dtype)
        return (x.double() * gain).round().clamp(limits.min, limits.max).to(x.dtype)

    return scale
