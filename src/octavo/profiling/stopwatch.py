"""Timing in interleaved rounds, so that a busy spell on the machine falls on every job."""

import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

Job: TypeAlias = Callable[[], object]

_FEWEST_CALLS = 2
_POLL_SECONDS, _MOST_POLLS = 0.005, 40


def interleave(
    jobs: Mapping[str, Job],
    seconds: float,
    rounds: int,
    most_calls: int = 1000,
    before: Job | None = None,
) -> dict[str, list[float]]:
    """The seconds of each call. Each job gets about `seconds` in all, in `rounds` turns.

    A turn makes at least two timed calls, so a job too slow for its turns gets fewer of them.
    """
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for finished in range(rounds):
        for name, job in jobs.items():
            _wait_until_idle()
            job()  # Wakes its threads and refills the caches.
            samples[name] += time_calls(job, seconds / rounds, most_calls, before)
        if finished and min(map(sum, samples.values())) > 2 * seconds:
            break
    return samples


def time_calls(job: Job, seconds: float, most_calls: int, before: Job | None = None) -> list[float]:
    """Call `job` for about `seconds`. `before` runs ahead of each call, and is not timed."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < most_calls:
        if before:
            before()
        start = time.perf_counter()
        job()
        stop = time.perf_counter()
        samples.append(stop - start)
        if stop > deadline and len(samples) >= _FEWEST_CALLS:
            break
    return samples


def _wait_until_idle() -> None:
    """Every runtime's threads spin for a while after a call, and would slow the next runtime."""
    for _ in range(_MOST_POLLS):
        used = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - used < _POLL_SECONDS / 10:
            return
