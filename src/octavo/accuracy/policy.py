"""How accurate is accurate enough, and how much speed that may cost. It is one for all models."""

from typing import NamedTuple


class Budget(NamedTuple):
    """What raises may spend in all: a share of the predicted time, and of the multiply-adds."""

    time: float
    multiply_adds: float


FLOOR_DB = 25.0
BELOW_FLOOR = f"The output stays below {FLOOR_DB:g} dB."
LARGE_WEIGHTS = 10**6
MARGIN_DB, SMALL_MARGIN_DB = 0.75, 1.5
"""Added to a floor, since other samples give other figures, the more so for a small model."""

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
"""The most that is spent on divergence, or on the floor of a large classifier that agrees."""
LEAST_AGREEMENT = 0.9
LEAST_CONFIDENCE = 0.3
"""Embeddings can look like logits, but their top class stands out less than this."""
CLASSIFIER_FLOOR_DB = 18.0
CLASSIFIER_MARGIN_DB = 0.25
