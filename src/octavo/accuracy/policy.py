"""How accurate is accurate enough, and how much speed that may cost. It is one for all models."""

import math
from typing import NamedTuple


class Budget(NamedTuple):
    """What raises may spend in all: a share of the predicted time, and of the multiply-adds."""

    time: float
    multiply_adds: float


UNLIMITED = Budget(math.inf, math.inf)

FLOOR_DB = 25.0
WORST_BELOW_DB = 5.0
"""The floor of the worst sample and of the worst part lies this far below that of the whole."""


class Goal(NamedTuple):
    """`min_sqnr_db` is the user's floor. `extra_db` is aimed for beyond any floor."""

    min_sqnr_db: float | None = None
    extra_db: float = 0.0

    @property
    def floor_db(self) -> float:
        return FLOOR_DB if self.min_sqnr_db is None else self.min_sqnr_db


FEWEST_HELD_OUT, FEWEST_SAMPLES, FEWEST_VALUES = 2, 5, 8
"""A figure needs that many held-out samples, or else that many others, with that many values."""
UNMEASURED_MARGIN_DB = 3.0

LARGE_WEIGHTS = 10**6
MARGIN_DB, SMALL_MARGIN_DB = 0.75, 1.5
"""Added to a floor, since other samples give other figures, the more so for a small model."""
HELD_OUT_LEEWAY_DB = 0.5
"""The margin is asked of all checked samples. The few held-out ones may use this much of it."""
TAIL_DROPS, TAIL_SQUARES, LONGEST_TAIL_DB = 1.3, 2.0, 9.0
"""Samples yet unseen are taken to fall below the median by these multiples of the mean drop and of
its square, but no further than the third below the worst one seen. They fit six image models."""

STATIC_ENOUGH_DB, FUSED_ENOUGH_DB, BY_ROW_AIM_DB = 6.0, 1.0, 14.0
"""1x1 convolutions keep their static ranges if the noise of those is this far below the floor's.
The second is for inputs that the layer before writes as integers, which is much faster. Otherwise
they get scales by row until it is as far below as the third."""

ENOUGH_DB, SMALL_ENOUGH_DB = 34.0, 40.0
CHEAP_DB_PER_PERCENT = 0.25
CHEAP = Budget(time=0.06, multiply_adds=0.045)
"""Above the floor, a raise must buy that many dB for each percent of time, and fit in this."""

MOST_NARROWING_DB = 3.0
NARROWING_MARGIN_DB, LEAST_MARGIN_DB = 1.75, 1.25
"""Layers of a large model go down to int7 at that same price or less. Together they may cost this
much, less what the user's floor is above ours. They aim at the first margin above the guard's aim,
and must be measured to keep the second."""

MOST_DIVERGENCE = 0.01
"""In nats. A language model's perplexity grows by about this share."""
NOISE_PER_NAT = 10 ** (-FLOOR_DB / 10) / MOST_DIVERGENCE

MODERATE = Budget(time=0.3, multiply_adds=0.145)
"""The most that is spent on divergence. For a floor it is tried first."""
FOR_THE_TAIL = Budget(time=1.0, multiply_adds=0.24)
"""The most that is spent on samples that are only foreseen to fall below their floor."""

CLIPPING_BELOW_DB = 5.0
"""What one range clips of a sample may cause noise up to this far below the floor's."""


def clipping_allowance(sensitivity: float, values: float, floor_db: float = FLOOR_DB) -> float:
    """By how much in all a sample of so many values may be clipped.

    Clipped values err the same way, so their errors add up as amplitudes and not as energies.
    `sensitivity` is the noise that an error of 1 in each value would cause if they did not.
    """
    noise = 10 ** (-(floor_db + CLIPPING_BELOW_DB) / 10)
    return math.sqrt(noise * values / max(sensitivity, 1e-60))
