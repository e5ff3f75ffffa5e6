"""Octavo with its default settings, run from its saved file."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import octavo
from benchmarks.cache import Cache
from benchmarks.runtimes.base import Runner, Runtime, Shapes
from benchmarks.workloads import Workload, main_output


class Octavo(Runtime):
    def __init__(self, name: str, cache: Cache, threads: int, saved: Path | None) -> None:
        super().__init__(name, cache, threads)
        self.saved = saved

    def open(self, shapes: Shapes | None = None) -> Runner:
        engine = self._engine
        return lambda arrays: main_output(engine(**arrays))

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
