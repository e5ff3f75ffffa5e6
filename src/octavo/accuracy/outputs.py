"""The float values that the guard measures against, and how far a graph's are from them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.fx import GraphModule

from octavo.accuracy import policy
from octavo.accuracy.judged import Judged, decisions
from octavo.accuracy.metrics import Difference
from octavo.accuracy.running import Inputs, is_out_of_memory, run
from octavo.accuracy.samples import Cutter, Shares
from octavo.accuracy.yardstick import Errors, Yardstick
from octavo.errors import OctavoError

Truth = Callable[[Inputs], list[Tensor]]
"""The user's own model, from a graph's inputs to its outputs."""

_MOST_BYTES = 128 * 2**20
_SAME_DB = 90.0


class Check(NamedTuple):
    """A piece, with the float values of the judged tensors."""

    inputs: Inputs
    expected: list[Tensor]
    is_held_out: bool


class Outputs:
    """`module` must output the `judged` tensors. Without `truth` it stands for the model."""

    def __init__(
        self, cutter: Cutter, shares: Shares, judged: Sequence[Judged], truth: Truth | None = None
    ) -> None:
        self.module, self.judged = cutter.module, judged
        self.checks: list[Check] = []
        self.held_out_samples = size = 0
        for number, piece in enumerate((*shares.held_out, *shares.reviewed)):
            is_held_out = number < len(shares.held_out)
            is_needed = is_held_out and self.held_out_samples < policy.FEWEST_HELD_OUT
            if size > _MOST_BYTES and not is_needed:
                break
            self.checks.append(check := Check(piece, self._expected(piece, truth), is_held_out))
            self.held_out_samples += cutter.samples(piece) * is_held_out
            size += sum(x.nbytes for x in check.expected)
        names = self.module.meta["interface"].signature.output_names
        names = [*names, *["output"] * (len(judged) - len(names))]
        self.yardsticks = {
            index: Yardstick(
                names[index] if each.role == "output" else each.role,
                [check.expected[index] for check in self.checks],
                cutter.axis(each.node),
            )
            for index, each in enumerate(judged)
            if self.checks[0].expected[index].is_floating_point()
        }

    def errors(self, reference: GraphModule) -> dict[int, Errors] | None:
        """For each float tensor. None if the graph's roundings made it fail."""
        found = {index: each.no_errors() for index, each in self.yardsticks.items()}
        for inputs, expected, is_held_out in self.checks:
            try:
                actual = run(reference, inputs)
            except OctavoError:  # A NaN reached a quantize step.
                return None
            except (IndexError, RuntimeError) as error:  # Only a flipped decision can explain it.
                if is_out_of_memory(error) or not decisions(self.module):
                    raise
                return None
            for index, errors in found.items():
                self.yardsticks[index].add(errors, expected[index], actual[index], is_held_out)
        return found

    def probe(self, index: int, values: Tensor, random: Generator) -> Tensor | None:
        """A random direction `v` such that the mean of `(v . error)^2` is the error's noise.

        A tensor with another floor than the whole output's is weighed by the difference. For
        logits the noise includes the KL divergence, which is half of the error's variance under
        the float model's probabilities.
        """
        yardstick, (_, role, floor_db) = self.yardsticks.get(index), self.judged[index]
        if yardstick is None or not yardstick.power:
            return None
        weights = 10 ** (-policy.WORST_BELOW_DB / 10) / yardstick.least_signal(values)
        if role == "output":
            weights = weights.clamp_min(1 / yardstick.power)
        elif role == "scores":
            weights = weights.new_tensor(
                10 ** ((floor_db - policy.FLOOR_DB) / 10) / yardstick.power
            )
        if role != "output":
            weights = weights / sum(each.role == role for each in self.judged)
        direction = torch.randn(values.shape, generator=random).to(values.dtype)
        direction *= (weights / max(1, values.numel())).sqrt().to(values.dtype)
        if yardstick.is_logits:
            chances = values.softmax(-1)
            spread = torch.randn(values.shape, generator=random).mul_(chances.sqrt())
            spread -= chances.mul_(spread.sum(-1, keepdim=True))
            rows = max(1, math.prod(values.shape[:-1]))
            direction.add_(spread.nan_to_num_(), alpha=math.sqrt(policy.NOISE_PER_NAT / 2 / rows))
        return direction

    def _expected(self, piece: Inputs, truth: Truth | None) -> list[Tensor]:
        """The graph's values serve where only float32's rounding parts them from the model's."""
        expected = run(self.module, piece)
        for index, own in enumerate(truth(piece) if truth else ()):
            difference = Difference()
            if own.is_floating_point() and own.shape == expected[index].shape:
                difference.add(own, expected[index])
            if own.dtype != expected[index].dtype or difference.sqnr_db < _SAME_DB:
                expected[index] = own
        return expected
