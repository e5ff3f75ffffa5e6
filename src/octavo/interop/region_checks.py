"""Choose the calls of a region to compare with PyTorch, and compare them.

No call can be trusted to be typical, since a warm-up is often made up. So the first calls are all
checked, and later each that is of a new kind, and now and then any other.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.accuracy.metrics import Difference

_FIRST_CALLS, _PERIOD = 16, 512
_RUNS, _RUN = 8, 512
_FEWEST_VALUES, _FEWEST_MISSES = 32, 4
_MOST_FLIPS = 0.05


class Sketch(NamedTuple):
    """Three powers of a sample of a tensor. Quantization's error depends on their ratios."""

    mean: float
    peak: float
    of_steps: float

    @classmethod
    def of(cls, x: Tensor) -> "Sketch":
        values = _sample(x)
        if not (count := len(values)):
            return cls(0.0, 0.0, 0.0)
        peak = max(values.item(values.argmax()), -values.item(values.argmin()))
        if not peak < 1e100:
            return cls(math.inf, math.inf, math.inf)
        first, last, total = values.item(0), values.item(-1), float(values.dot(values))
        steps = 2 * (total - float(values[1:].dot(values[:-1]))) - first * first - last * last
        return cls(total / count, peak * peak, steps / count)

    def kind(self) -> tuple[int, ...]:
        """Its loudness, crest factor and roughness, each to a factor of two."""
        if not 0 < self.mean < math.inf:
            return (int(self.mean > 0),)
        powers = self.mean, self.peak / self.mean, max(self.of_steps / self.mean, 1e-12)
        return tuple([math.frexp(power)[1] // 2 for power in powers])


def _sample(x: Tensor) -> np.ndarray:
    """All values, or some runs of them from the first to the last."""
    if x.dtype is torch.bfloat16 or x.is_complex():  # NumPy lacks the one, and would warn.
        x = x.real.float()
    values = x.numpy(force=True).ravel("K")
    if len(values) > _RUNS * _RUN:
        strides = (len(values) - _RUN) // (_RUNS - 1) * values.itemsize, values.itemsize
        values = np.ndarray((_RUNS, _RUN), values.dtype, values, 0, strides)
    return values.astype(np.float64).ravel()


class Miss(NamedTuple):
    reason: str
    is_conclusive: bool


class Checks:
    """What one quantized form of a region has been seen to get right."""

    def __init__(self, min_sqnr_db: float) -> None:
        self.min_sqnr_db = min_sqnr_db
        self._kinds: set[Any] = set()
        self._last: list[Sketch] = []
        self._calls = self._misses = self._unchecked = 0

    def due(self, inputs: Sequence[Tensor], outputs: Sequence[Any]) -> list[Sketch] | None:
        """The sketches of a call that needs a check. A repeat of the last one is no new call."""
        sketches = [Sketch.of(x) for x in (*inputs, *outputs) if isinstance(x, Tensor)]
        self._unchecked += 1
        if sketches != self._last:
            self._calls += 1
            if self._calls <= _FIRST_CALLS or not self._kinds.issuperset(_kinds(sketches)):
                return sketches
            self._last = sketches
        return sketches if self._unchecked >= _PERIOD else None

    def judge(self, sketches: list[Sketch], expected: Any, actual: Any) -> Miss | None:
        """A few values can miss by being near zero, which proves nothing until most calls do."""
        self._unchecked = 0
        pairs = ((a, b) for a, b in zip(expected, actual, strict=True) if isinstance(a, Tensor))
        missed = [(a.numel(), reason) for a, b in pairs if (reason := self._shortfall(a, b))]
        if not missed:
            self._kinds.update(_kinds(sketches))
            self._last = sketches
            return None
        self._kinds.difference_update(_kinds(sketches))
        self._misses, self._last = self._misses + 1, []
        values, reason = max(missed)
        is_usual = self._misses >= max(_FEWEST_MISSES, self._calls / 2)
        return Miss(reason, values >= _FEWEST_VALUES or is_usual)

    def _shortfall(self, expected: Tensor, actual: Tensor) -> str:
        if expected.shape != actual.shape:
            return "rounding changes the shape of an output"
        if expected.is_complex():
            expected, actual = torch.view_as_real(expected), torch.view_as_real(actual)
        if not expected.is_floating_point():
            flips = int((expected != actual).sum()) / max(1, expected.numel())
            return f"rounding changes {flips:.0%} of its decisions" if flips > _MOST_FLIPS else ""
        difference = Difference()
        difference.add(expected, actual)
        if difference.sqnr_db >= self.min_sqnr_db:
            return ""
        return f"it reaches {difference.sqnr_db:.1f} dB, and min_sqnr_db is {self.min_sqnr_db:g}"


def _kinds(sketches: list[Sketch]) -> list[Any]:
    """Each beside that of the first input. All together would seldom repeat."""
    kinds = [sketch.kind() for sketch in sketches]
    return [(kinds[0], place, kind) for place, kind in enumerate(kinds)]
