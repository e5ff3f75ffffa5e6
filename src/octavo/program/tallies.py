"""Noticing the samples that leave a calibrated range. `docs/arithmetic.md` defines the sums."""

from dataclasses import dataclass
from typing import NamedTuple

from octavo.program.dims import Dim
from octavo.program.expr import Expr
from octavo.program.views import View

FULL = 2**30
"""What a slot holds once its sum has passed the allowance."""
MOST_ALLOWANCE, MOST_EXCESS = 2**29, 2**20


@dataclass(frozen=True)
class Tally:
    """Sums by how many steps a store's clamp moves its integers, in one slot for each sample.

    The element at offset `i` of the store's buffer adds to `slots[i // period % len(slots)]`.
    What lies beyond `floor..ceiling` does not count: the model's own activation would cut it off.
    """

    slots: View
    period: Dim
    allowance: Dim
    floor: int
    ceiling: int


class Clamp(NamedTuple):
    unclamped: Expr
    low: int
    high: int


def clamp_of(value: Expr) -> Clamp | None:
    """If `value` is `min(high, max(low, x))` of an int32 `x`, or a cast of that."""
    node = value.args[0] if value.op == "cast" else value
    if node.op == "min" and node.dtype == "int32" and node.args[1].op == "max":
        high, (low, x) = node.args[0], node.args[1].args
        if low.op == high.op == "const":
            return Clamp(x, int(low.number), int(high.number))
    return None
