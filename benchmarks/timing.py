"""Timing in interleaved rounds, so that a busy spell on the machine falls on every runtime."""

import statistics
import time
from collections.abc import Callable, Mapping

PAUSE_SECONDS = 0.1  # Lets the idle threads of the last runtime stop spinning.
TURN_SECONDS = 0.15
TURN_CALLS = 2


def median_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            time.sleep(PAUSE_SECONDS)
            job()  # Wakes its threads and refills the caches.
            samples[name] += _turn(job)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _turn(job: Callable[[], object]) -> list[float]:
    seconds: list[float] = []
    while len(seconds) < TURN_CALLS or sum(seconds) < TURN_SECONDS:
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    return seconds
