"""Observers that follow the extremes of the data."""

from typing import Any, Self

import torch
from torch import Tensor

from octavo.errors import OctavoError
from octavo.observers.base import Observer, extremes
from octavo.tensor.qparams import single_number


class MinMaxObserver(Observer):
    """Covers every value seen."""


class MovingAverageObserver(Observer):
    """Covers a moving average of each batch's extremes, so that a rare outlier fades."""

    average: Tensor
    batches: Tensor

    def __init__(self, *, averaging_constant: float = 0.01, **settings: Any) -> None:
        super().__init__(**settings)
        averaging_constant = single_number(averaging_constant, "averaging_constant")
        if not 0 < averaging_constant <= 1:
            raise OctavoError(
                f"averaging_constant is {averaging_constant}, but must be above 0 and at most 1."
            )
        self.averaging_constant = averaging_constant
        self.register_buffer("average", torch.empty(0))
        self.register_buffer("batches", torch.tensor(0))

    def reset(self) -> None:
        super().reset()
        self.average, self.batches = torch.empty(0), torch.tensor(0)

    def update(self, rows: Tensor) -> None:
        self._move_towards(torch.stack(extremes(rows)), self.averaging_constant)
        self.batches = self.batches + 1

    def absorb(self, other: Self) -> None:
        """The two averages have no order, so each weighs as much as the batches it saw."""
        total = self.batches + other.batches
        self._move_towards(other.average, float(other.batches / total))
        self.batches = total

    def range(self) -> tuple[Tensor, Tensor]:
        self.require_data()
        return self.average[0], self.average[1]

    def _move_towards(self, target: Tensor, share: float) -> None:
        start = self.average if self.batches else target
        self.average = start + share * (target - start)
