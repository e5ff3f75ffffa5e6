"""Times each step of a Program inside the native call.

The kernels are generated again with reads of the CPU's tick counter between their phases, so the
engine's own kernels carry nothing. Phases that alternate, such as a tile and its epilogue, are
charged each time that one ends.
"""

from dataclasses import dataclass

import numpy as np

from octavo.engines.cpu.engine import CpuEngine
from octavo.engines.cpu.executable import Executable, KernelFacts
from octavo.engines.cpu.kernel import Phase
from octavo.engines.cpu.limits import tick_seconds
from octavo.engines.cpu.runtime import Job
from octavo.engines.cpu.workspace import Workspace

_WORK = (Phase.CHOOSE, Phase.PACK, Phase.GEMM, Phase.EPILOGUE, Phase.OTHER)


@dataclass(frozen=True)
class StepTime:
    """`phases` are means over the threads, and "wait" is the rest of the step's `seconds`."""

    kernel: KernelFacts
    seconds: float
    phases: dict[str, float]
    slow_tile_share: float


class StepTimer:
    def __init__(self, engine: CpuEngine, inputs: list[np.ndarray]) -> None:
        self._inputs = [*map(np.ascontiguousarray, inputs)]
        self._outputs = engine.run(inputs)
        self._executable = Executable(engine.program, engine.isa, timed=True)
        self._plan = engine.plan(tuple(x.shape for x in inputs), self._executable)
        self._workspace = Workspace(self._executable)
        self._runs: list[np.ndarray] = []

    def run(self) -> None:
        """Make one more timed call."""
        shape = self._plan.threads, len(self._executable.kernels), len(Phase)
        clocks = np.zeros(shape, np.int64)
        self._workspace.job[Job.CLOCKS] = clocks.ctypes.data
        tallies = [make(*layout) for make, *layout in self._plan.outputs[len(self._outputs) :]]
        self._workspace.run(self._plan, [*self._inputs, *self._outputs, *tallies])
        self._runs.append(clocks)

    def steps(self) -> list[StepTime]:
        """For each step, the call in which it took its median time."""
        runs, tick = np.stack(self._runs), tick_seconds()
        results = []
        for index, kernel in enumerate(self._executable.kernels):
            clocks = runs[np.argsort(runs[:, 0, index, Phase.STEP])[len(runs) // 2], :, index]
            seconds = float(clocks[0, Phase.STEP] * tick)
            phases = {phase.name.lower(): float(clocks[:, phase].mean() * tick) for phase in _WORK}
            phases["wait"] = max(0.0, seconds - sum(phases.values()))
            slow = clocks[:, Phase.SLOW_TILES].sum() / max(1, clocks[:, Phase.TILES].sum())
            results.append(StepTime(kernel, seconds, phases, float(slow)))
        return results
