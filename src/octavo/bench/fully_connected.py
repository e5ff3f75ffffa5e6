"""Races the fully connected layer against float and the peers. Each result is checked first."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from octavo.bench.flushing import cache_flusher
from octavo.bench.layers import Layer, Runtime
from octavo.bench.results import FLOAT, OCTAVO, LayerResult
from octavo.bench.shapes import Shape
from octavo.engines.loading import create_engine
from octavo.errors import OctavoError
from octavo.profiling.stopwatch import Job, interleave

_ROUNDS = 3
_EXACT_ROWS = 7
# In units of a typical output. Rounding to 7 bits gives a mean error of about 0.02.
_MEAN_ERROR, _WORST_ERROR = 0.06, 0.4


def race(
    shapes: Iterable[Shape],
    thread_counts: Sequence[int],
    runtimes: Mapping[str, Runtime],
    seconds: float,
) -> Iterator[LayerResult]:
    """Each runtime gets about `seconds` for each shape, thread count and state of the caches."""
    torch_threads = torch.get_num_threads()
    try:
        with cache_flusher() as flush:
            for shape in shapes:
                layer = Layer.random(shape)
                for threads in thread_counts:
                    torch.set_num_threads(threads)
                    jobs = {name: runtime(layer, threads) for name, runtime in runtimes.items()}
                    wrong = _wrong_runtimes(shape, layer, jobs)
                    jobs = {name: job for name, job in jobs.items() if name not in wrong}
                    for caches, before in (("warm", None), ("flushed", flush)):
                        samples = interleave(jobs, seconds, _ROUNDS, before=before)
                        medians = {name: statistics.median(x) for name, x in samples.items()}
                        yield LayerResult(*shape, threads, caches, medians, wrong)
    finally:
        torch.set_num_threads(torch_threads)


def _wrong_runtimes(shape: Shape, layer: Layer, jobs: Mapping[str, Job]) -> tuple[str, ...]:
    """All are compared with the float product, and Octavo bit for bit with its reference too."""
    outputs = {name: np.asarray(job()) for name, job in jobs.items()}
    expected = outputs[FLOAT]
    # The size that outputs have when no terms cancel.
    energy = np.square(layer.rows).mean(0) @ np.square(layer.weight).mean(0)
    typical = float(np.sqrt(energy + np.square(layer.bias).mean()))

    def is_close(output: np.ndarray) -> bool:
        errors = np.abs(output - expected) / typical
        return bool(errors.mean() <= _MEAN_ERROR and errors.max() <= _WORST_ERROR)

    wrong = tuple(name for name, output in outputs.items() if not is_close(output))
    rows = np.unique(np.linspace(0, shape.m - 1, _EXACT_ROWS).astype(int))
    exact = create_engine(layer.program, "reference")(layer.rows[rows])
    if OCTAVO in wrong or not np.array_equal(outputs[OCTAVO][rows], exact):
        raise OctavoError(
            f"Octavo's result is wrong for M, N, K = {tuple(shape)}, so it was not timed. "
            "This is a bug: please report it with the output of `octavo devices`."
        )
    return wrong
