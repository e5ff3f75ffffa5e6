"""An engine's plans, one for each set of input shapes that it has met."""

from collections.abc import Callable
from typing import TypeVar

from octavo.engines.engine import Shapes

Plan = TypeVar("Plan")


class PlanCache(dict[Shapes, Plan]):
    """Starts anew when it is full, so that a hit is a plain look-up and needs no lock."""

    def __init__(self, most: int) -> None:
        self._most = most

    def add(self, shapes: Shapes, plan: Plan, on_clear: Callable[[], None] = lambda: None) -> Plan:
        if len(self) >= self._most:
            self.clear()
            on_clear()
        self[shapes] = plan
        return plan
