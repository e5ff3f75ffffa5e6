"""How close a runtime stays to the float model, and how well it does the task."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks.cache import Cache
from benchmarks.machine import cpu_name
from benchmarks.runtimes.base import Runtime, to_arrays
from benchmarks.runtimes.torch_float import TorchFloat

FLOAT_PEER_SAMPLES = 8  # Enough to show that a float peer computes the same model.


@dataclass(frozen=True)
class Score:
    sqnr_db: float | None = None
    metric: float | None = None


def score(runtime: Runtime) -> Score:
    """Run the evaluation samples one at a time, so that none is padded."""
    task = runtime.workload.task
    expected = _float_outputs(runtime.cache)
    if isinstance(runtime, TorchFloat):
        return Score(metric=task.metric(expected) if task.data else None)
    if not runtime.is_int8:
        expected = expected[:FLOAT_PEER_SAMPLES]
    outputs = _outputs(runtime, len(expected))
    has_metric = task.data and runtime.is_int8
    return Score(sqnr_db(expected, outputs), task.metric(outputs) if has_metric else None)


def cached_score(runtime: Runtime) -> Score:
    def write(folder: Path) -> None:
        (folder / "score.json").write_text(json.dumps(asdict(score(runtime))))

    # The peers' kernels, and so their errors, differ from one CPU to the next.
    cpu = "".join(filter(str.isalnum, cpu_name()))
    folder = runtime.cache.entry(f"score-{runtime.name}-{cpu}", runtime.packages, write)
    return Score(**json.loads((folder / "score.json").read_text()))


def sqnr_db(expected: Iterable[np.ndarray], outputs: Iterable[np.ndarray]) -> float:
    signal = noise = 0.0
    for wanted, output in zip(expected, outputs, strict=True):
        signal += np.square(wanted).sum(dtype=np.float64)
        noise += np.square(wanted - output.reshape(wanted.shape)).sum(dtype=np.float64)
    return 10 * math.log10(signal / noise) if noise else math.inf


def _outputs(runtime: Runtime, limit: int | None = None) -> list[np.ndarray]:
    run = runtime.open()
    samples = to_arrays(runtime.workload.task.evaluation(limit=limit))
    return [run(sample).copy() for sample in samples]


def _float_outputs(cache: Cache) -> Sequence[np.ndarray]:
    def write(folder: Path) -> None:
        np.savez(folder / "outputs.npz", *_outputs(TorchFloat("torch-float", cache, threads=0)))

    with np.load(cache.entry("float-outputs", (), write) / "outputs.npz") as outputs:
        return list(outputs.values())
