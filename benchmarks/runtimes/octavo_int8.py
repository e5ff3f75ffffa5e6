"""Octavo with its default settings, run from its saved file."""

import tempfile
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import octavo
from benchmarks.cache import Cache
from benchmarks.runtimes.base import Arrays, Runner, Runtime, Shapes
from benchmarks.workloads import Workload, main_output
from octavo.engines.cpu.limits import measure_limits
from octavo.profiling.work import WorkCounter
from octavo.program.dims import evaluate


class Octavo(Runtime):
    def __init__(self, name: str, cache: Cache, threads: int, saved: Path | None) -> None:
        super().__init__(name, cache, threads)
        self.saved = saved

    def open(self, shapes: Shapes | None = None) -> Runner:
        engine = self._engine
        return lambda arrays: main_output(engine(**arrays))

    def least_seconds(self, batches: list[Arrays]) -> float:
        """How long all the products would take at the int8 peak that is measured now."""
        engine, operations = self._engine, 0
        for batch in batches:
            sizes = engine.sizes([batch[x.name].shape for x in engine.program.interface.inputs])
            counter = WorkCounter(engine.program, partial(evaluate, sizes=sizes))
            works = (counter.count(step, 0) for step in engine.program.steps)
            operations += sum(work.operations for work in works if work.m)
        peaks, _ = measure_limits.__wrapped__(engine.isa, engine.threads)
        return operations / peaks["int8"] / 1e9

    @cached_property
    def _engine(self) -> Any:
        with tempfile.TemporaryDirectory() as scratch:
            path = saved_model(self.workload, self.saved or Path(scratch))
            return octavo.load(path, threads=self.threads)


def saved_model(workload: Workload, place: Path) -> Path:
    """The file `place`, or the model's file in the folder `place`. It is made if it is missing."""
    is_file = place.is_file() or place.suffix == ".safetensors"
    path = place if is_file else place / f"{workload.name}.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        octavo.quantize(workload.model, workload.task.calibration()).save(path)
    return path
