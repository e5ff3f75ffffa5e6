"""The probes of the real machine. Their figures are held only to what no CPU can miss."""

import time

import pytest

from octavo.engines.cpu.isa import ISAS, available_isas
from octavo.engines.cpu.limits import measure_limits, tick_seconds
from octavo.profiling.stopwatch import interleave


@pytest.mark.parametrize(("isa", "threads"), [("portable", 1), (available_isas()[-1], 2)])
def test_the_probes_do_their_work(isa, threads):
    peaks, levels = measure_limits(ISAS[isa], threads)
    assert [*peaks] == ["int8", "int16", "float"]
    assert (levels[0].name, levels[-1].name, levels[-1].capacity) == ("L2", "memory", None)
    # A loop that the compiler had removed would be faster than any core.
    rates = [*peaks.values(), *(level.gigabytes_per_second for level in levels)]
    assert all(0 < rate < 5000 * threads for rate in rates)


def test_a_tick_is_that_of_a_cpu_counter():
    assert 1e-10 < tick_seconds() < 1e-6


def test_jobs_take_turns_and_what_runs_before_them_is_not_timed(monkeypatch):
    log = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(log))
    jobs = {"quick": lambda: log.append(1), "slow": lambda: log.append(2)}
    samples = interleave(jobs, 1000, 2, most_calls=2, before=lambda: log.append(10))
    assert samples == {"quick": [1] * 4, "slow": [2] * 4}
    assert log == [1, 10, 1, 10, 1, 2, 10, 2, 10, 2] * 2
