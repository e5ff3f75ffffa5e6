"""How far a measured graph is from good enough."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from octavo.accuracy import policy
from octavo.accuracy.metrics import decibels
from octavo.accuracy.outputs import Outputs
from octavo.accuracy.policy import Budget
from octavo.accuracy.yardstick import Errors

_FEWEST_FOR_A_TAIL = 8
_MOST_LUCK_DB = 1.0


class Verdict(NamedTuple):
    """`missing_db` is how far the outputs are from the guard's aim, which may cost `budget`.

    `is_above_floors` asks for no margin. `sqnr_db` is the pooled figure of the worst output.
    """

    sqnr_db: float
    missing_db: float
    budget: Budget
    is_above_floors: bool
    cause: str


class _Need(NamedTuple):
    """A figure is `lack_db` below what it should be, and the guard aims `margin_db` above that."""

    lack_db: float
    margin_db: float
    cause: str
    budget: Budget = policy.UNLIMITED

    @property
    def missing_db(self) -> float:
        return self.lack_db + self.margin_db if self.lack_db > -math.inf else -math.inf


def judge(
    outputs: Outputs, errors: dict[int, Errors] | None, goal: policy.Goal, is_large: bool
) -> Verdict:
    """Of the needs that are not met, the one that may cost most comes first."""
    whole = f"the output is to have at least {goal.floor_db:g} dB"
    if errors is None:
        return Verdict(-math.inf, math.inf, policy.UNLIMITED, False, whole)
    margin = (policy.MARGIN_DB if is_large else policy.SMALL_MARGIN_DB) + goal.extra_db
    margin += policy.UNMEASURED_MARGIN_DB * (outputs.held_out_samples < policy.FEWEST_HELD_OUT)
    pooled = [x.whole for index, x in errors.items() if outputs.judged[index].role == "output"]
    sqnr_db = min((each.sqnr_db for each in pooled), default=math.inf)
    held_out = _Need(goal.floor_db - sqnr_db, margin - policy.HELD_OUT_LEEWAY_DB, whole)
    needs = [held_out, *_others(outputs, errors, goal, margin, whole)]
    is_above = all(each.lack_db <= 0 for each in needs if each.budget == policy.UNLIMITED)
    divergence = max((each.divergence for each in pooled), default=0.0)
    if divergence and goal.min_sqnr_db is None:
        cause = "the probabilities of the classes are to stay near the float model's"
        excess_db = decibels(divergence, policy.MOST_DIVERGENCE)
        needs.append(_Need(excess_db, 0.0, cause, policy.MODERATE))
    unmet = [each for each in needs if each.missing_db > 0]
    need = max(unmet or needs, key=lambda x: (x.budget if unmet else (), x.missing_db))
    return Verdict(sqnr_db, need.missing_db, need.budget, is_above, need.cause)


def _others(
    outputs: Outputs, errors: dict[int, Errors], goal: policy.Goal, margin: float, whole: str
) -> Iterator[_Need]:
    least = goal.floor_db - policy.WORST_BELOW_DB
    for index, own in errors.items():
        _, role, floor_db = outputs.judged[index]
        if role == "scores":
            cause = "a rounding could flip a decision that the model makes from it"
            yield _Need(floor_db - own.whole.sqnr_db, 0.0, cause)
            continue
        cause = f"each part of the output is to have at least {least:g} dB"
        yield _Need(least - outputs.yardsticks[index].worst_part_db(own), margin, cause)
        if role == "output" and own.samples_db:
            yield _Need(goal.floor_db - own.pooled_db, margin, whole)
            cause = f"each sample is to have at least {least:g} dB"
            yield _Need(least - min(own.samples_db), margin, cause)
            if outputs.yardsticks[index].has_long_samples:
                yield _Need(least - _tail_db(own), 0.0, cause, policy.FOR_THE_TAIL)


def _tail_db(errors: Errors) -> float:
    """Where the worst of a few hundred such samples would lie.

    Their tail is about exponential, and the wider it is, the more a few samples understate it.
    Signals that vary more than the figures do are a sign that those have been lucky.
    """
    figures = [each for each in errors.samples_db if math.isfinite(each)]
    signals = [each for each in errors.signals_db if math.isfinite(each)]
    if len(figures) < _FEWEST_FOR_A_TAIL:
        return math.inf
    drop = _mean_drop(figures)
    drop = min(max(drop, _mean_drop(signals)), drop + _MOST_LUCK_DB)
    foreseen = statistics.median(figures) - policy.TAIL_DROPS * drop - policy.TAIL_SQUARES * drop**2
    return max(foreseen, min(figures) - policy.LONGEST_TAIL_DB)


def _mean_drop(figures: list[float]) -> float:
    """How far the lower half lies below the median, on average."""
    median = statistics.median(figures)
    return 2 * statistics.fmean(max(0.0, median - each) for each in figures)
