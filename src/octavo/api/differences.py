"""The difference between a model's results and the float model's, output by output."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from octavo.accuracy.metrics import Difference, looks_like_logits
from octavo.graph.capture.samples import named_outputs
from octavo.report.comparison import OutputComparison


class OutputDifferences:
    def __init__(self) -> None:
        self._floats: dict[str, Difference] = {}
        self._matches: dict[str, tuple[int, int]] = {}

    def add(self, expected: Sequence[Tensor], result: Any) -> None:
        """`expected` are the tensors of the float model's result, in order."""
        for wanted, (name, given) in zip(expected, named_outputs(result), strict=False):
            if wanted.is_floating_point():
                first = Difference(looks_like_logits(name, wanted))
                self._floats.setdefault(name, first).add(wanted, given)
            else:
                equal, count = self._matches.get(name, (0, 0))
                equal += int((wanted == given).sum()) if wanted.shape == given.shape else 0
                self._matches[name] = equal, count + wanted.numel()

    def floats(self) -> list[OutputComparison]:
        return [OutputComparison(name, x.sqnr_db, x.agreement) for name, x in self._floats.items()]

    def others(self) -> list[OutputComparison]:
        return [
            OutputComparison(name, None, equal / count if count else None)
            for name, (equal, count) in self._matches.items()
        ]
