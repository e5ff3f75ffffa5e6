"""Runs a Program on the CPU: one native call for each inference."""

import ctypes
from typing import Any

import numpy as np

from octavo.engines.cpu.arena import allocate
from octavo.engines.cpu.executable import Executable, Plan
from octavo.engines.cpu.isa import Isa, choose_isa
from octavo.engines.cpu.kernel import LINE, NODES_PER_STEP
from octavo.engines.cpu.pool import choose_threads, run_job
from octavo.engines.cpu.runtime import Job
from octavo.engines.engine import Engine, Shapes
from octavo.engines.faults import failed_check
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
        self._executable = Executable(program, self.isa)
        self._plans: dict[Shapes, Plan] = {}
        self._idle: list[_Workspace] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuEngine, (self.program, self._asked_threads)  # Addresses do not travel.

    def _execute(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple([array.shape for array in inputs])
        plan = self._plans.get(shapes)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[shapes] = self._executable.plan(self._sizes(shapes), self.threads)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._executable)
        outputs = [np.empty(shape, dtype) for shape, dtype in plan.outputs]
        fault = workspace.run(plan, inputs + outputs)
        self._idle.append(workspace)
        if fault >= 0:
            raise failed_check(self.program, *divmod(fault, NODES_PER_STEP), inputs, plan.sizes)
        return outputs


class _Workspace:
    """The memory that one call writes to: the arena, each thread's scratch, and task counters."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.edges = executable.input_places + executable.output_places
        self.job = (ctypes.c_int64 * len(Job))()
        self.places = (ctypes.c_int64 * len(executable.in_arena))()
        self.memory = allocate(0)
        self.plan: Plan | None = None

    def run(self, plan: Plan, arrays: list[np.ndarray]) -> int:
        """Returns the code of the first check that failed, or -1."""
        if plan is not self.plan:
            self._adopt(plan)
        for place, array in zip(self.edges, arrays, strict=True):
            self.places[place] = array.ctypes.data
        run_job(ctypes.addressof(self.job), plan.threads)
        return int(self.job[Job.FAULT])

    def _adopt(self, plan: Plan) -> None:
        steps = len(self.executable.program.steps)
        scratch = plan.arena_size
        counters = scratch + plan.threads * plan.scratch_size
        size = counters + steps * (plan.threads + 1) * LINE
        if size > len(self.memory):
            self.memory = allocate(size + size // 4)
        base = self.memory.ctypes.data
        np.frombuffer(self.places, np.int64)[:] = plan.places + base * self.executable.in_arena
        self.places[0] = ctypes.addressof(self.job) + 8 * Job.FAULT
        self.job[Job.TABLE] = plan.table.ctypes.data
        self.job[Job.STEPS] = steps
        self.job[Job.PLACES] = ctypes.addressof(self.places)
        self.job[Job.THREADS] = plan.threads
        self.job[Job.COUNTERS] = base + counters
        self.job[Job.SCRATCH] = base + scratch
        self.job[Job.SCRATCH_STRIDE] = plan.scratch_size
        self.plan = plan
