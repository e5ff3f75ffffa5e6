"""The outputs that accuracy is judged on, with their float values on the samples set aside."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Generator, Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.metrics import Difference, looks_like_logits
from octavo.accuracy.policy import NOISE_PER_NAT
from octavo.accuracy.running import Inputs, run
from octavo.graph.nodes import is_float, is_weighted

_MOST_BYTES = 128 * 2**20


@contextmanager
def scores_exposed(module: GraphModule) -> Iterator[None]:
    """Also output the floats from which an index or a decision is made, as they have an SQNR."""
    end = module.graph.output_node()
    outputs: Any = end.args[0]
    affected: set[Node] = set()
    scores: dict[Node, dict[Node, None]] = {}
    for node in module.graph.nodes:
        operands = [each for each in node.all_input_nodes if each in affected]
        if is_weighted(node) or (operands and node.target is not torch.ops.aten.sym_size.int):
            affected.add(node)
            behind = (score for each in operands for score in scores[each])
            scores[node] = dict.fromkeys([node] if is_float(node) else behind)
    end.args = ((*outputs, *(each for each in scores.get(end, ()) if each not in outputs)),)
    try:
        yield
    finally:
        end.args = (end.args[0][: len(outputs)],)
        module.recompile()


class Outputs:
    def __init__(self, module: GraphModule, pieces: Sequence[Inputs]) -> None:
        self.pieces: list[Inputs] = []
        self.expected: list[list[Tensor]] = []
        for piece in pieces:
            self.pieces.append(piece)
            self.expected.append(run(module, piece))
            if sum(x.nbytes for each in self.expected for x in each) > _MOST_BYTES:
                break
        first, names = self.expected[0], module.meta["interface"].signature.output_names
        names = [*names, *["output"] * (len(first) - len(names))]
        self.is_logits = {
            index: looks_like_logits(names[index], values)
            for index, values in enumerate(first)
            if values.is_floating_point()
        }
        self._mean_squares = {index: self._mean_square(index) for index in self.is_logits}

    def differences(self, reference: GraphModule) -> list[Difference]:
        """One for each float output."""
        found = {index: Difference(is_logits) for index, is_logits in self.is_logits.items()}
        for piece, expected in zip(self.pieces, self.expected, strict=True):
            actual = run(reference, piece)
            for index, difference in found.items():
                difference.add(expected[index], actual[index])
        return list(found.values())

    def probe(self, index: int, values: Tensor, random: Generator) -> Tensor:
        """A random direction `v` such that the mean of `(v . error)^2` is the error's noise.

        For logits that includes the KL divergence, which is half of the error's variance under
        the float model's probabilities.
        """
        scale = self._mean_squares[index] * values.numel()
        direction = torch.randn(values.shape, generator=random) * (scale**-0.5 if scale else 0)
        if self.is_logits[index]:
            chances = values.softmax(-1)
            spread = torch.randn(values.shape, generator=random).mul_(chances.sqrt())
            spread -= chances.mul_(spread.sum(-1, keepdim=True))
            rows = max(1, math.prod(values.shape[:-1]))
            direction.add_(spread.nan_to_num_(), alpha=math.sqrt(NOISE_PER_NAT / 2 / rows))
        return direction

    def _mean_square(self, index: int) -> float:
        own = Difference()
        for expected in self.expected:
            own.add(expected[index], expected[index])
        return own.signal / max(1, sum(each[index].numel() for each in self.expected))
