"""Timing in interleaved rounds, so that a busy spell on the machine falls on every runtime."""

import statistics
import time
from collections.abc import Callable, Mapping

from octavo.profiling.stopwatch import time_calls

PAUSE_SECONDS = 0.1  # Lets the idle threads of the last runtime stop spinning.
TURN_SECONDS = 0.15
MOST_CALLS = 100_000


def median_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            time.sleep(PAUSE_SECONDS)
            job()  # Wakes its threads and refills the caches.
            samples[name] += time_calls(job, TURN_SECONDS, MOST_CALLS)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
