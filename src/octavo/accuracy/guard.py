"""The guard: measure the outputs, and raise the layers that hurt most until they are good enough.

The plan foresees which raises will do. Only a measurement ends the search. Accuracy that is then
to spare is spent on int7.
"""

import math
from collections.abc import Sequence

from torch.fx import GraphModule

from octavo.accuracy import policy
from octavo.accuracy.metrics import decibels
from octavo.accuracy.outputs import Outputs
from octavo.accuracy.plan import LARGEST_STEP_DB, Plan, Snapshot
from octavo.accuracy.units import Unit
from octavo.accuracy.verdict import Verdict, judge
from octavo.graph.choice import groups
from octavo.graph.insert_quant_dequant import insert_quant_dequant

# Each round aims this far beyond what is missing, and so each failure leads to a bolder step.
_OVERSHOOTS_DB = (0.3, 0.5, 1, 2, 4, 8, 16, 32, math.inf)
_MOST_STEPS_BACK, _WASTED_DB, _WASTED_TIME = 3, 0.25, 0.005
_WORTH_KEEPING_DB = 3.0
_NARROWING_SHARES = (1, 0.4)  # Of what is to spare, as the forecast may be too hopeful.


def guard(
    module: GraphModule, units: Sequence[Unit], saved: float, outputs: Outputs, goal: policy.Goal
) -> None:
    """Raise layers of `module` in place. The noise that rotating has `saved` may go to int7."""
    _Guard(module, units, outputs, goal).run(saved)


class _Guard:
    def __init__(
        self, module: GraphModule, units: Sequence[Unit], outputs: Outputs, goal: policy.Goal
    ) -> None:
        self.module, self.outputs, self.goal = module, outputs, goal
        self.plan = Plan(module, units)
        quantized = (each for each in groups(module.graph) if each.precision != "float")
        # The user's QConfig may cause an error that no raise can make up for.
        self.may_give_up = goal.min_sqnr_db is None and any(x.choice.fixed for x in quantized)

    def run(self, saved: float) -> None:
        plan, self.module.meta["is_held_back"] = self.plan, False
        won_db = 10 * math.log10(1 + saved / plan.noise) if plan.noise else 0.0
        plan.take_cheap_raises()
        verdict = self.measure()
        if plan.take_cheap_raises(verdict.sqnr_db):
            verdict = self.measure()
        cheap, first = plan.copy(), verdict
        for overshoot in _OVERSHOOTS_DB:
            short, before = plan.copy(), verdict
            step_db = min(verdict.missing_db, LARGEST_STEP_DB) + overshoot
            if verdict.missing_db <= 0 or not self.reduce_noise(step_db, verdict):
                break
            if (verdict := self.measure()).missing_db <= 0:
                verdict = self.step_back(short, before, verdict)
        if verdict.is_above_floors and (verdict.missing_db <= 0 or self.goal.extra_db < math.inf):
            self.narrow(self.spare_db(verdict, won_db))
            return
        fallback = (
            plan.copy() if verdict.missing_db < first.missing_db - _WORTH_KEEPING_DB else cheap
        )
        if not self.leave_all_in_float(verdict):
            plan.restore(fallback)
            plan.apply()
            self.module.meta["is_held_back"] = True

    def measure(self) -> Verdict:
        self.plan.apply()
        errors = self.outputs.errors(insert_quant_dequant(self.module))
        return judge(self.outputs, errors, self.goal, self.plan.weights >= policy.LARGE_WEIGHTS)

    def reduce_noise(self, step_db: float, verdict: Verdict) -> bool:
        return self.plan.reduce_noise(step_db, verdict.cause, verdict.budget, self.may_give_up)

    def step_back(self, short: Snapshot, before: Verdict, after: Verdict) -> Verdict:
        """A step from the plan that was `short` may have gone much too far. Try smaller ones."""
        plan = self.plan
        for _ in range(_MOST_STEPS_BACK):
            if after.missing_db > -_WASTED_DB or not math.isfinite(before.missing_db):
                break
            enough, time, noise = plan.copy(), plan.spent.time, plan.noise
            plan.restore(short)
            # Between the two, the measured figure is taken to follow the foreseen one evenly.
            gained_db = min(before.missing_db - after.missing_db, 2 * LARGEST_STEP_DB)
            share = min(1.0, (before.missing_db + _WASTED_DB / 2) / gained_db)
            step_db = share * min(decibels(plan.noise, noise), LARGEST_STEP_DB)
            is_new = self.reduce_noise(step_db, before)
            if not is_new or plan.spent.time > time - _WASTED_TIME:
                plan.restore(enough)
                break
            if (verdict := self.measure()).missing_db <= 0:
                after = verdict
            else:
                short, before = plan.copy(), verdict
                plan.restore(enough)
        plan.apply()
        return after

    def narrow(self, spare_db: float) -> None:
        safe = self.plan.copy()
        for share in _NARROWING_SHARES:
            if not self.plan.narrow(share * spare_db):
                return
            if self.measure().missing_db <= -policy.LEAST_MARGIN_DB:
                return
            self.plan.restore(safe)
            self.plan.apply()

    def spare_db(self, verdict: Verdict, won_db: float) -> float:
        """Samples can flatter a model, so however good it looks, only so much is spent."""
        most = policy.MOST_NARROWING_DB + policy.FLOOR_DB - self.goal.floor_db
        return min(-verdict.missing_db - policy.NARROWING_MARGIN_DB, most + won_db * (most > 0))

    def leave_all_in_float(self, verdict: Verdict) -> bool:
        """The last resort, for all that no QConfig decided. It is undone where it is in vain."""
        self.plan.raise_all(verdict.cause)
        self.plan.apply()
        heads = [x.head for x in groups(self.module.graph) if x.precision != "float"]
        choices = {head: head.meta["choice"] for head in heads if not head.meta["choice"].fixed}
        for head, choice in choices.items():
            head.meta["choice"] = choice.in_float(f"{verdict.cause}.")
        if not self.may_give_up or self.measure().is_above_floors:
            return True
        for head, choice in choices.items():
            head.meta["choice"] = choice
        return False
