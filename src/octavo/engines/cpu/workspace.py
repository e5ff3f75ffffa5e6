"""The memory that one call writes to: the arena, each thread's scratch, and task counters."""

import ctypes

import numpy as np

from octavo.engines.cpu.arena import allocate
from octavo.engines.cpu.executable import Executable, Plan
from octavo.engines.cpu.kernel import LINE
from octavo.engines.cpu.pool import run_job
from octavo.engines.cpu.runtime import Job


def _address(array: np.ndarray) -> int:
    """What `PyArray_DATA` reads, the field after the object's head. `.ctypes` is slow."""
    return ctypes.c_int64.from_address(id(array) + object.__basicsize__).value


class Workspace:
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
            self.places[place] = _address(array)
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
        np.ctypeslib.as_array(self.places)[:] = plan.places + base * self.executable.in_arena
        self.places[0] = ctypes.addressof(self.job) + 8 * Job.FAULT
        self.job[Job.TABLE] = plan.table.ctypes.data
        self.job[Job.STEPS] = steps
        self.job[Job.PLACES] = ctypes.addressof(self.places)
        self.job[Job.THREADS] = plan.threads
        self.job[Job.COUNTERS] = base + counters
        self.job[Job.SCRATCH] = base + scratch
        self.job[Job.SCRATCH_STRIDE] = plan.scratch_size
        self.plan = plan
