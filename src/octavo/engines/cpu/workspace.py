"""The memory that one call writes to: the arena, each thread's scratch, and task counters."""

import ctypes

import numpy as np

from octavo.engines.cpu.arena import allocate
from octavo.engines.cpu.executable import Executable, Plan
from octavo.engines.cpu.pool import run_job
from octavo.engines.cpu.runtime import Job, address

_FIRST, _STOP, _FAULT = map(int, (Job.FIRST, Job.STOP, Job.FAULT))  # An enum is slow to look up.


class Workspace:
    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.edges = executable.input_places + executable.output_places
        self.job = (ctypes.c_int64 * len(Job))()
        self.places = (ctypes.c_int64 * len(executable.in_arena))()
        self.memory = np.empty(0, np.uint8)
        self.plan: Plan | None = None

    def run(self, plan: Plan, arrays: list[np.ndarray]) -> int:
        """Returns the code of the first check that failed, or -1."""
        if plan is not self.plan:
            self._adopt(plan)
        for part in plan.unwritten:  # Or a crafted model could read what an earlier call left.
            self.memory[part] = 0
        job, places = self.job, self.places
        for index, place in enumerate(self.edges):
            places[place] = address(arrays[index])
        for job[_FIRST], job[_STOP] in plan.stretches:
            run_job(ctypes.addressof(job), plan.threads)
            if job[_FAULT] >= 0:
                break
        return job[_FAULT]

    def _adopt(self, plan: Plan) -> None:
        steps = len(self.executable.program.steps)
        scratch = plan.arena_size
        counters = scratch + plan.threads * plan.scratch_size
        if plan.memory_size > len(self.memory):
            self.memory = allocate(plan.memory_size * 5 // 4)
        base = address(self.memory)
        np.asarray(self.places)[:] = plan.places + base * self.executable.in_arena
        self.places[0] = ctypes.addressof(self.job) + 8 * Job.FAULT
        self.job[Job.TABLE] = address(plan.table)
        self.job[Job.STEPS] = steps
        self.job[Job.PLACES] = ctypes.addressof(self.places)
        self.job[Job.THREADS] = plan.threads
        self.job[Job.COUNTERS] = base + counters
        self.job[Job.SCRATCH] = base + scratch
        self.job[Job.SCRATCH_STRIDE] = plan.scratch_size
        self.plan = plan
