"""Which rung each unit of layers is to run on.

The survey foresees what each raise would gain, and `costs.py` what it would cost. The best bargain
is taken first.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import GraphModule

from octavo.accuracy import policy
from octavo.accuracy.costs import FLOAT, INT7, INT8, Rung
from octavo.accuracy.policy import Budget
from octavo.accuracy.units import Unit
from octavo.graph.layers import weighted_layers

LARGEST_STEP_DB = 20.0
_GOOD_PART = 0.5
_LEAST_SAVING = 0.001

Snapshot = tuple[dict[Unit, Rung], dict[Unit, str]]


class _Raise(NamedTuple):
    unit: Unit
    rung: Rung
    gain: float
    time: float


class Plan:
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

    def copy(self) -> Snapshot:
        return dict(self.rungs), dict(self.reasons)

    def restore(self, copy: Snapshot) -> None:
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
            goal = self.noise * _noise(max(enough - measured_db, -LARGEST_STEP_DB))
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
        before, most = dict(self.rungs), self.noise * _noise(-min(spare_db, LARGEST_STEP_DB))
        if spare_db > 0 and self.weights >= policy.LARGE_WEIGHTS:
            for unit, _, gain, time in sorted(offers, key=lambda x: x.gain / x.time):
                noise, price_db = self.noise, policy.CHEAP_DB_PER_PERCENT * 100 * -time
                if noise - gain <= min(most, noise * _noise(-price_db)):
                    self.rungs[unit] = INT7
                    self.reasons[unit] = "that is faster, and the output has accuracy to spare."
        return self.rungs != before

    def reduce_noise(self, step_db: float, cause: str, most: Budget, spares_speed: bool) -> bool:
        """Returns whether anything was raised.

        A forecast may be too gloomy, so a smaller budget is tried first if it goes a good part of
        the way. With `spares_speed`, no time is spent on noise that fixed layers would drown.
        """
        start, noise = self.copy(), self.noise
        goal = noise * _noise(step_db)
        if spares_speed:
            goal = max(goal, 1.25 * sum(min(unit.noises.values()) for unit in self.rungs))
        for budget in (*(x for x in (policy.MODERATE, policy.FOR_THE_TAIL) if x < most), most):
            self.restore(start)
            self._reach(goal, budget, cause)
            if self.noise <= max(goal, noise * _noise(step_db * _GOOD_PART)):
                break
        return self.rungs != start[0]

    def raise_all(self, cause: str) -> None:
        for unit, rung in self.rungs.items():
            if FLOAT in unit.noises and rung != FLOAT:
                self.rungs[unit], self.reasons[unit] = FLOAT, f"{cause}."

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


def _noise(decibels: float) -> float:
    return 10 ** (-decibels / 10)
