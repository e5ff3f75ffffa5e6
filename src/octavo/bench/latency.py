"""The latency and throughput of a saved model."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from octavo.bench.results import Latency
from octavo.engines.loading import load
from octavo.profiling.stopwatch import time_calls

_MOST_CALLS = 1_000_000
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


def measure_latency(
    file: Path, inputs: Sequence[np.ndarray], threads: int, seconds: float
) -> Latency:
    """Calls follow one another with no pause, after a tenth of the time as a warm-up."""
    started = time.perf_counter()
    engine = load(file, threads=threads)
    loaded = time.perf_counter()
    engine.run(inputs)
    first_call = time.perf_counter() - loaded
    time_calls(lambda: engine.run(inputs), seconds / 10, _MOST_CALLS)
    samples = time_calls(lambda: engine.run(inputs), seconds, _MOST_CALLS)
    percentiles = {name: float(np.percentile(samples, q)) for name, q in _PERCENTILES.items()}
    rate, batch = len(samples) / sum(samples), len(inputs[0]) if inputs and inputs[0].ndim else 1
    return Latency(
        threads, loaded - started, first_call, len(samples), percentiles, rate, rate * batch
    )
