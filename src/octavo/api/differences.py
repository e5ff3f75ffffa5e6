"""The difference between a model's results and the float model's, output by output."""

from typing import Any

from octavo.accuracy.metrics import Difference, looks_like_logits
from octavo.errors import OctavoError
from octavo.graph.capture.samples import named_outputs
from octavo.report.comparison import OutputComparison


class OutputDifferences:
    def __init__(self) -> None:
        self._floats: dict[str, Difference] = {}
        self._matches: dict[str, tuple[int, int]] = {}

    def add(self, expected: Any, result: Any) -> None:
        wanted_outputs, given_outputs = dict(named_outputs(expected)), dict(named_outputs(result))
        if wanted_outputs.keys() != given_outputs.keys():
            raise _mismatch("the outputs", [*wanted_outputs], [*given_outputs])
        for name, wanted in wanted_outputs.items():
            if wanted.shape != (given := given_outputs[name]).shape:
                raise _mismatch(f"{name} of shape", tuple(wanted.shape), tuple(given.shape))
            if wanted.is_floating_point():
                first = Difference(looks_like_logits(name, wanted))
                self._floats.setdefault(name, first).add(wanted, given)
            else:
                equal, count = self._matches.get(name, (0, 0))
                self._matches[name] = equal + int((wanted == given).sum()), count + wanted.numel()

    def floats(self) -> list[OutputComparison]:
        return [OutputComparison(name, x.sqnr_db, x.agreement) for name, x in self._floats.items()]

    def others(self) -> list[OutputComparison]:
        return [
            OutputComparison(name, None, equal / count if count else None)
            for name, (equal, count) in self._matches.items()
        ]


def _mismatch(what: str, expected: object, actual: object) -> OctavoError:
    return OctavoError(
        f"The float model gives {what} {expected}, but the quantized one {actual}, so they cannot "
        "be compared. Give the model that was quantized. If a size depends on the values, compare "
        "the submodule that comes before that step."
    )
