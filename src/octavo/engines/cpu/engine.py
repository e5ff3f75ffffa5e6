"""Runs a Program on the CPU: one native call for each inference."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.engines.cpu.executable import Executable, Plan
from octavo.engines.cpu.isa import Isa, choose_isa
from octavo.engines.cpu.kernel import NODES_PER_STEP
from octavo.engines.cpu.pool import choose_threads
from octavo.engines.cpu.self_test import passes_self_test
from octavo.engines.cpu.workspace import Workspace
from octavo.engines.engine import Engine, Shapes
from octavo.engines.faults import failed_check
from octavo.engines.plan_cache import PlanCache
from octavo.errors import OctavoError
from octavo.program.program import Program

_MOST_PLANS = 1024


class CpuEngine(Engine):
    """Any number of threads may call one engine; each call in progress has its own workspace."""

    def __init__(
        self, program: Program, threads: int | None = None, isa: Isa | None = None
    ) -> None:
        super().__init__(program)
        self._asked_threads = threads
        self.threads, self.isa = choose_threads(threads), isa or choose_isa()
        if not passes_self_test(self.isa):
            raise OctavoError(
                f"This CPU's {self.isa.name} instructions gave wrong sums in a self-test. "
                "Set OCTAVO_ISA=portable."
            )
        try:
            self._executable = Executable(program, self.isa)
        except MemoryError as error:
            raise OctavoError(
                "The model's weights need more memory than is free. Free some, and load it again."
            ) from error
        self._plans: PlanCache[Plan] = PlanCache(_MOST_PLANS)
        self._idle: list[Workspace] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuEngine, (self.program, self._asked_threads)  # Addresses do not travel.

    def __copy__(self) -> "CpuEngine":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _plans=PlanCache(_MOST_PLANS), _idle=[])
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "CpuEngine":
        """Code and weights never change, so they are shared."""
        twin = copy.copy(self)
        twin.program = replace(self.program, metadata=copy.deepcopy(self.program.metadata, memo))
        return twin

    def plan(self, shapes: Shapes, executable: Executable | None = None) -> Plan:
        executable = executable or self._executable
        return executable.plan(self.sizes(shapes), self.threads, self.budget)

    def _alike(self, program: Program) -> "CpuEngine":
        return CpuEngine(program, self.threads, self.isa)

    def _execute(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple([array.shape for array in inputs])
        plan = self._plans.get(shapes) or self._plans.add(shapes, self.plan(shapes))
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._executable)
        outputs = [allocate(shape, dtype) for allocate, shape, dtype in plan.outputs]
        fault = workspace.run(plan, inputs + outputs)
        self._idle.append(workspace)
        if fault >= 0:
            raise failed_check(self.program, *divmod(fault, NODES_PER_STEP), inputs, plan.sizes)
        return outputs
