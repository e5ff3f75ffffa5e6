"""The tensors that the guard judges: the outputs, their pieces, and the scores behind decisions.

A *decision* turns floats into an index, a bool or a whole number, as argmax, top-k and a threshold
do. One that a rounding flips can change a whole sample, and too seldom for a few to show it.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Generator, Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.metrics import Difference, comparable, decibels, energy
from octavo.accuracy.running import Inputs, is_out_of_memory, run
from octavo.graph.nodes import aten, is_layout, is_weighted, op_names, source

_TRIAL_DB = 20.0
_FLIPS_BELOW_FLOOR_DB = 3.0
_MOST_SCORES_DB = 80.0  # Float32 itself does little better.
_STEPS = {"floor", "ceil", "round", "trunc", "sign"}
_EXACT_TESTS = {"eq", "ne", "isnan", "isinf", "isfinite"}


class Judged(NamedTuple):
    """A piece is an operand of a concatenated output. Scores lead to an inner decision.

    Scores must reach `floor_db`. Those behind an integer output count as an output.
    """

    node: Node
    role: Literal["output", "piece", "scores"]
    floor_db: float = 0.0


def find_judged(module: GraphModule, pieces: Sequence[Inputs], floor_db: float) -> list[Judged]:
    """The graph's own outputs come first, in order."""
    outputs: Any = module.graph.output_node().args[0]
    scores = _scores_behind(module)
    hidden = dict.fromkeys(x for output in outputs for x in scores.get(output, ()))
    parts = dict.fromkeys(x for output in outputs for x in _pieces_of(output) if x in scores)
    return [
        *(Judged(node, "output") for node in outputs),
        *(Judged(node, "output") for node in hidden if node not in outputs),
        *(Judged(node, "piece") for node in parts if _is_real(node)),
        *_inner_scores(module, decisions(module), pieces, floor_db),
    ]


@contextmanager
def exposed(module: GraphModule, judged: Sequence[Judged]) -> Iterator[None]:
    """Make the graph output all of them."""
    end: Any = module.graph.output_node()
    count = len(end.args[0])
    end.args = (tuple(each.node for each in judged),)
    try:
        yield
    finally:
        end.args = (end.args[0][:count],)
        module.recompile()


def decisions(module: GraphModule) -> list[Node]:
    """Those whose operands depend on a layer with weights."""
    affected = _scores_behind(module)
    return [
        node
        for node in affected
        if any(x in affected and _is_real(x) for x in node.all_input_nodes)
        and (any(map(_is_discrete, (node, *_results(node)))) or _STEPS.intersection(op_names(node)))
    ]


def _scores_behind(module: GraphModule) -> dict[Node, dict[Node, None]]:
    """For each node that a layer's rounding can change, the nearest floats that it comes from."""
    scores: dict[Node, dict[Node, None]] = {}
    for node in module.graph.nodes:
        operands = [each for each in node.all_input_nodes if each in scores]
        if is_weighted(node) or (operands and node.target is not aten.sym_size.int):
            behind = (score for each in operands for score in scores[each])
            scores[node] = dict.fromkeys([node] if _is_real(node) else behind)
    return scores


def _pieces_of(node: Node, is_piece: bool = False) -> Iterator[Node]:
    inner = source(node)
    while is_layout(inner) and inner.target is not aten.cat.default and inner.all_input_nodes:
        inner = source(inner.all_input_nodes[0])
    if inner.target is aten.cat.default:
        for operand in inner.all_input_nodes:
            yield from _pieces_of(operand, is_piece=True)
    elif is_piece:
        yield source(node)


def _inner_scores(
    module: GraphModule, found: list[Node], pieces: Sequence[Inputs], floor_db: float
) -> list[Judged]:
    """Flip decisions often, with a large error in their scores, and see what that costs.

    The number of flips, and so their noise, is in proportion to the error and not to its square.
    """
    flipper = _Flipper([x for x in found if _EXACT_TESTS.isdisjoint(op_names(x))])
    harm: dict[int, Difference] = {}
    for piece in pieces if flipper.decisions else ():
        try:
            flipped = run(module, piece, flipper)
        except (IndexError, RuntimeError) as error:  # Sizes that decisions set no longer agree.
            if is_out_of_memory(error):
                raise
            continue
        for index, (wanted, given) in enumerate(zip(run(module, piece), flipped, strict=True)):
            if wanted.is_floating_point() and wanted.shape == given.shape:
                harm.setdefault(index, Difference()).add(wanted, given)
    reached = min((each.sqnr_db for each in harm.values()), default=math.inf)
    needed = _TRIAL_DB + 2 * (floor_db + _FLIPS_BELOW_FLOOR_DB - max(0.0, reached))
    return [
        Judged(node, "scores", min(needed + decibels(power, variance), _MOST_SCORES_DB))
        for node, (power, variance) in flipper.energies.items()
        if needed > _TRIAL_DB and variance
    ]


class _Flipper:
    """A visitor that makes each decision again, from scores with noise added."""

    def __init__(self, decisions: list[Node]) -> None:
        self.decisions, self.random = set(decisions), Generator().manual_seed(0)
        self.energies: dict[Node, tuple[float, float]] = {}
        """Of each operand: that of its values, and that of their deviations."""

    def __call__(self, node: Node, args: tuple[Any, ...], value: Any) -> Any:
        if node not in self.decisions or any(isinstance(x, Node) for x in node.kwargs.values()):
            return value
        flipped = node.target(*map(self._disturbed, node.args, args), **node.kwargs)  # type: ignore[operator]
        if isinstance(value, Tensor):
            return flipped
        return tuple(a if a.is_floating_point() else b for a, b in zip(value, flipped, strict=True))

    def _disturbed(self, node: Any, x: Any) -> Any:
        if not (isinstance(node, Node) and _is_real(node) and node.op == "call_function"):
            return x
        values = comparable(x, x)[0]
        total, spread = energy(values), energy(values - values.mean())
        before = self.energies.get(source(node), (0.0, 0.0))
        self.energies[source(node)] = before[0] + total, before[1] + spread
        size = math.sqrt(spread / max(1, x.numel())) * 10 ** (-_TRIAL_DB / 20)
        return x + size * torch.randn(x.shape, generator=self.random) * (values != 0)


def _results(node: Node) -> list[Node]:
    return [user for user in node.users if user.target is operator.getitem and user.users]


def _is_real(node: Node) -> bool:
    return getattr(node.meta.get("dtype"), "is_floating_point", False)


def _is_discrete(node: Node) -> bool:
    dtype = node.meta.get("dtype")
    return dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
