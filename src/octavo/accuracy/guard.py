"""The guard: measure the outputs, and raise the layers that hurt most until they are good enough.

The survey foresees what each raise would gain, and `costs.py` what it would cost. The best bargain
is taken first. Only a measurement on samples set aside from fitting ends the search. Accuracy that
is then to spare is spent on int7.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import GraphModule

from octavo.accuracy import policy
from octavo.accuracy.costs import FLOAT, INT7, INT8, Rung
from octavo.accuracy.metrics import Difference
from octavo.accuracy.outputs import Outputs
from octavo.accuracy.policy import Budget
from octavo.accuracy.units import Unit
from octavo.errors import OctavoError
from octavo.graph.choice import groups
from octavo.graph.insert_quant_dequant import insert_quant_dequant
from octavo.graph.layers import weighted_layers

_UNLIMITED = Budget(math.inf, math.inf)
# Each round aims this far beyond what is missing, and so each failure leads to a bolder step.
_OVERSHOOTS_DB = (0.3, 0.5, 1, 2, 4, 8, 16, 32, math.inf)
_LARGEST_STEP_DB = 20.0
_WORTH_KEEPING_DB = 3.0
_LEAST_SAVING = 0.001
_NARROWING_SHARES = (1, 0.4)  # Of what is to spare, as the forecast may be too hopeful.


class _Raise(NamedTuple):
    unit: Unit
    rung: Rung
    gain: float
    time: float


class _Verdict(NamedTuple):
    """`missing_db` is how far the outputs are from good enough, and `is_firm` if at any cost."""

    sqnr_db: float
    missing_db: float
    is_firm: bool
    cause: str


def guard(
    module: GraphModule,
    units: Sequence[Unit],
    saved: float,
    outputs: Outputs,
    min_sqnr_db: float | None,
) -> GraphModule:
    """Raise layers of `module` in place, and return its reference graph.

    The noise that rotating has `saved` may be spent again on int7.
    """
    plan = _Plan(module, units)
    won_db = 10 * math.log10(1 + saved / plan.noise) if plan.noise else 0.0
    plan.take_cheap_raises()
    reference, verdict = _judge(module, plan, outputs, min_sqnr_db)
    if plan.take_cheap_raises(verdict.sqnr_db):
        del reference
        reference, verdict = _judge(module, plan, outputs, min_sqnr_db)
    cheap, first = plan.copy(), verdict
    for overshoot in _OVERSHOOTS_DB:
        step_db = min(verdict.missing_db, _LARGEST_STEP_DB) + overshoot
        if verdict.missing_db <= 0 or not plan.reduce_noise(step_db, verdict, min_sqnr_db is None):
            break
        del reference
        reference, verdict = _judge(module, plan, outputs, min_sqnr_db)
    safe = plan.copy()
    for share in _NARROWING_SHARES:
        if not plan.narrow(share * _spare_db(verdict, won_db, min_sqnr_db)):
            break
        del reference
        reference, narrowed = _judge(module, plan, outputs, min_sqnr_db)
        if narrowed.missing_db <= -policy.LEAST_MARGIN_DB:
            return reference
        plan.restore(safe)
        plan.apply()
        reference = insert_quant_dequant(module)
    if min_sqnr_db is not None and verdict.sqnr_db < min_sqnr_db:
        for group in groups(module.graph):
            if group.precision != "float" and not group.choice.fixed:
                group.head.meta["choice"] = group.choice.in_float(f"{verdict.cause}.")
        return insert_quant_dequant(module)
    if min_sqnr_db is None and verdict.sqnr_db < policy.FLOOR_DB:
        if verdict.is_firm and not verdict.sqnr_db > first.sqnr_db + _WORTH_KEEPING_DB:
            plan.restore(cheap)
            reference, verdict = _judge(module, plan, outputs, min_sqnr_db)
        module.meta["notes"] = (*module.meta.get("notes", ()), _below_floor(verdict))
    return reference


class _Plan:
    def __init__(self, module: GraphModule, units: Sequence[Unit]) -> None:
        self.rungs = {unit: next(iter(unit.noises)) for unit in units}
        self.reasons = dict.fromkeys(units, "")
        self._first, self._applied = dict(self.rungs), dict(self.rungs)
        self._time = sum(unit.time(rung) for unit, rung in self.rungs.items()) or 1.0
        layers = weighted_layers(module)
        self._multiply_adds = sum(layer.choice.multiply_adds for layer in layers) or 1
        self.weights = sum(layer.weight.numel() for layer in layers)
        self._prices = {(x, rung): self._price(x, rung) for x in units for rung in x.noises}

    @property
    def noise(self) -> float:
        return sum(unit.noises[rung] for unit, rung in self.rungs.items())

    @property
    def spent(self) -> Budget:
        prices = [self._prices[each] for each in self.rungs.items()]
        return Budget(sum(x.time for x in prices), sum(x.multiply_adds for x in prices))

    def copy(self) -> tuple[dict[Unit, Rung], dict[Unit, str]]:
        return dict(self.rungs), dict(self.reasons)

    def restore(self, copy: tuple[dict[Unit, Rung], dict[Unit, str]]) -> None:
        self.rungs, self.reasons = dict(copy[0]), dict(copy[1])

    def apply(self) -> None:
        for unit, rung in self.rungs.items():
            if rung != self._applied[unit]:
                unit.move_to(rung, self.reasons[unit])
        self._applied = dict(self.rungs)

    def take_cheap_raises(self, measured_db: float | None = None) -> bool:
        """Says whether it took any. A measurement may show more noise than was foreseen."""
        is_large, before = self.weights >= policy.LARGE_WEIGHTS, dict(self.rungs)
        enough = policy.ENOUGH_DB if is_large else policy.SMALL_ENOUGH_DB
        goal = _noise(enough)
        if measured_db is not None:
            goal = self.noise * _noise(max(enough - measured_db, -_LARGEST_STEP_DB))
        while (noise := self.noise) > goal:
            bargains = [
                each
                for each in self._raises(policy.CHEAP)
                if each.gain > noise * (1 - _noise(policy.CHEAP_DB_PER_PERCENT * 100 * each.time))
            ]
            if not bargains:
                break
            self._take(max(bargains, key=lambda x: x.gain / x.time), "the raise costs little time")
        return self.rungs != before

    def narrow(self, spare_db: float) -> bool:
        """Move the layers that lose least for the time they save to int7. Says whether any did."""
        offers = [
            _Raise(unit, INT7, unit.noises[rung] - unit.noises[INT7], self._prices[unit, INT7].time)
            for unit, rung in self.rungs.items()
            if INT7 in unit.noises and rung == self._first[unit]
        ]
        offers = [each for each in offers if each.time < -_LEAST_SAVING]
        before, most = dict(self.rungs), self.noise * _noise(-min(spare_db, _LARGEST_STEP_DB))
        if spare_db > 0 and self.weights >= policy.LARGE_WEIGHTS:
            for unit, _, gain, time in sorted(offers, key=lambda x: x.gain / x.time):
                noise, price_db = self.noise, policy.CHEAP_DB_PER_PERCENT * 100 * -time
                if noise - gain <= min(most, noise * _noise(-price_db)):
                    self.rungs[unit] = INT7
                    self.reasons[unit] = "that is faster, and the output has accuracy to spare."
        return self.rungs != before

    def reduce_noise(self, step_db: float, verdict: _Verdict, spares_speed: bool) -> bool:
        """Returns whether anything was raised.

        A moderate budget is tried first. With `spares_speed`, no time is spent on noise that the
        layers left alone would drown.
        """
        before, goal = dict(self.rungs), self.noise * _noise(step_db)
        if spares_speed:
            goal = max(goal, 1.25 * sum(min(unit.noises.values()) for unit in self.rungs))
        start = self.copy()
        self._reach(goal, policy.MODERATE, verdict.cause)
        if verdict.is_firm and self.noise > goal:
            self.restore(start)
            self._reach(goal, _UNLIMITED, verdict.cause)
        return self.rungs != before

    def _reach(self, goal: float, budget: Budget, cause: str) -> None:
        while (needed := self.noise - goal) > 0 and (raises := [*self._raises(budget)]):
            self._take(max(raises, key=lambda x: min(x.gain, needed) / x.time), cause)

    def _raises(self, budget: Budget) -> Iterator[_Raise]:
        """Those that gain something and fit in the budget. Times are shares of the whole."""
        time, work = self.spent
        for unit, present in self.rungs.items():
            own = self._prices[unit, present]
            for rung, noise in unit.noises.items():
                gain = unit.noises[present] - noise
                if gain > 0 and rung != INT7:
                    then = self._prices[unit, rung]
                    more_time, more_work = (a - b for a, b in zip(then, own, strict=True))
                    if time + more_time <= budget.time and work + more_work <= budget.multiply_adds:
                        yield _Raise(unit, rung, gain, max(more_time, 1e-9))

    def _price(self, unit: Unit, rung: Rung) -> Budget:
        first = self._first[unit]
        leaves_int8 = first.precision == "int8" and rung.precision not in ("int7", "int8")
        work = sum(layer.choice.multiply_adds for layer in unit.layers) * leaves_int8
        time = (unit.time(rung) - unit.time(first)) / self._time
        if rung == FLOAT != first:  # A larger file counts like a slower model.
            time += 3 * sum(layer.weight.numel() for layer in unit.layers) / self.weights
        return Budget(time, work / self._multiply_adds)

    def _take(self, chosen: _Raise, cause: str) -> None:
        unit = chosen.unit
        share = unit.noises[self.rungs[unit]] / self.noise
        part = f"{share:.0%}" if share >= 0.01 else "under 1%"
        who = "it" if len(unit.layers) == 1 else "with the other readers of its input it"
        how = "its scales are finer than the fastest kernel allows, as " * (chosen.rung == INT8)
        self.rungs[unit] = chosen.rung
        self.reasons[unit] = f"{how}{who} caused {part} of the output's error, and {cause}."


def _judge(
    module: GraphModule, plan: _Plan, outputs: Outputs, min_sqnr_db: float | None
) -> tuple[GraphModule, _Verdict]:
    plan.apply()
    reference = insert_quant_dequant(module)
    try:
        differences = outputs.differences(reference)
    except (OctavoError, IndexError, RuntimeError):  # Errors made a NaN, or a wrong index.
        differences = [Difference(noise=math.inf)]
    sqnr_db = min((each.sqnr_db for each in differences), default=math.inf)
    floor = policy.FLOOR_DB if min_sqnr_db is None else min_sqnr_db
    is_large = plan.weights >= policy.LARGE_WEIGHTS
    aim = floor + (policy.MARGIN_DB if is_large else policy.SMALL_MARGIN_DB)
    missing = aim - sqnr_db if sqnr_db < math.inf else 0.0
    cause = f"the output is to have at least {floor:g} dB"
    if min_sqnr_db is not None:
        return reference, _Verdict(sqnr_db, missing, True, cause)
    short = [each for each in differences if each.sqnr_db < aim]
    is_moderate = all(map(operator.le, plan.spent, policy.MODERATE))
    if short and not (is_large and is_moderate and all(map(_still_agrees, short))):
        return reference, _Verdict(sqnr_db, missing, True, cause)
    missing += floor + policy.CLASSIFIER_MARGIN_DB - aim
    divergence = max((each.divergence for each in differences), default=0.0)
    excess_db = 10 * math.log10(divergence / policy.MOST_DIVERGENCE) if divergence else -math.inf
    if excess_db > missing:
        cause = "the probabilities of the classes are to stay near the float model's"
    return reference, _Verdict(sqnr_db, max(missing, excess_db), False, cause)


def _spare_db(verdict: _Verdict, won_db: float, min_sqnr_db: float | None) -> float:
    """Calibration samples can flatter a model, so however good it looks, only so much is spent."""
    leniency = 0.0 if min_sqnr_db is None else policy.FLOOR_DB - min_sqnr_db
    most = policy.MOST_NARROWING_DB + leniency
    return min(-verdict.missing_db - policy.NARROWING_MARGIN_DB, most + won_db * (most > 0))


def _still_agrees(difference: Difference) -> bool:
    agrees = (difference.agreement or 0) >= policy.LEAST_AGREEMENT
    is_classifier = difference.confidence >= policy.LEAST_CONFIDENCE
    return agrees and is_classifier and difference.sqnr_db >= policy.CLASSIFIER_FLOOR_DB


def _below_floor(verdict: _Verdict) -> str:
    if verdict.is_firm:
        why = (
            "Raising more layers does not help: the error comes from what the qconfig or the back "
            "end fixed, or the model is random."
        )
    else:
        why = "Its top class agrees with float, and more would cost much of the speed."
    return f"{policy.BELOW_FLOOR} {why} Set min_sqnr_db to insist."


def _noise(decibels: float) -> float:
    return 10 ** (-decibels / 10)
