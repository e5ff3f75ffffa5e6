"""A new kind of step is an error wherever it is not handled yet."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pytest
from small_programs import linear_program

from octavo.engines import budget
from octavo.engines.cpu import executable
from octavo.engines.plan_cache import PlanCache
from octavo.engines.vulkan import kernels
from octavo.profiling import adapters
from octavo.profiling.work import WorkCounter
from octavo.program import steps
from octavo.program.analysis import gemm_sizes

PROGRAM = linear_program(3, 4)
(KNOWN,) = PROGRAM.steps


@dataclass(frozen=True)
class Sort:
    kind: ClassVar[str] = "sort"
    name: str
    store: steps.Store


NEW = Sort("sorter", KNOWN.store)
DISPATCHES = {
    "cpu": lambda: executable.generate(NEW, None, 0),
    "vulkan": lambda: kernels._rounds_and_stages(NEW, None),
    "budget": lambda: budget.Budget(replace(PROGRAM, steps=(NEW,))),
    "work": lambda: WorkCounter(PROGRAM, lambda size: 2).count(NEW, 0),
    "phase": lambda: adapters._phase(NEW),
    "sizes": lambda: gemm_sizes(NEW, {}),
    "listing": lambda: str(replace(PROGRAM, steps=(NEW,))),
    "with_stores": lambda: steps.with_stores(NEW, [KNOWN.store]),
}


def test_the_stores_of_a_new_step_are_not_taken_to_be_none():
    with pytest.raises(AssertionError, match="Sort"):
        steps.stores(NEW)


@pytest.mark.parametrize("name", DISPATCHES)
def test_each_dispatch_refuses_a_step_of_which_only_the_stores_are_known(name, monkeypatch):
    monkeypatch.setattr(steps, "stores", lambda step: (step.store,))
    with pytest.raises(AssertionError, match="Sort"):
        DISPATCHES[name]()


def test_a_full_plan_cache_starts_anew_and_says_so():
    cache, clearings = PlanCache(2), []
    for size in range(3):
        assert cache.add(((size,),), size, lambda: clearings.append(len(cache))) == size
    assert (cache, clearings) == ({((2,),): 2}, [0])
