"""An engine in a process that forks, is interrupted, idles, exits, and runs for a long time."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from small_programs import linear_program, sample

import octavo
from octavo.engines import resources
from octavo.engines.cpu import compiler, pool
from octavo.engines.loading import create_engine

MODEL = Path(__file__).parents[1] / "program" / "version_1.safetensors"
PREAMBLE = f"""
import multiprocessing, os, signal, sys, threading, time
import numpy as np, octavo
engine = octavo.load({str(MODEL)!r}, threads=3)
inputs = [np.ones((4, 60), np.int64), np.ones((4, 3, 64, 64), np.float32)]
expected = engine.run(inputs)[0]

def check(engine=engine):
    assert (engine.run(inputs)[0] == expected).all()

def keep_busy(job):
    def forever():
        while True:
            job()
    threading.Thread(target=forever, daemon=True).start()
"""


@pytest.fixture
def run(tmp_path):
    def run(script):
        (tmp_path / "script.py").write_text(PREAMBLE + textwrap.dedent(script))
        command = [sys.executable, "-W", "ignore::DeprecationWarning", tmp_path / "script.py"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert (done.returncode, done.stderr) == (0, "")

    return run


def test_fork_while_other_threads_call_and_load(run):
    run(f"""
    stop = threading.Event()
    def load():
        while not stop.is_set():
            check(octavo.load({str(MODEL)!r}))
    (loader := threading.Thread(target=load)).start()
    keep_busy(check)
    for _ in range(8):
        if (child := os.fork()) == 0:
            check()
            workers = threading.active_count() - 1
            check(octavo.load({str(MODEL)!r}, threads=1))
            os._exit(workers != 2)
        assert os.waitpid(child, 0)[1] == 0
    stop.set()
    """)


def test_an_engine_is_sent_to_a_spawned_process(run):
    run("""
    if __name__ == "__main__":
        child = multiprocessing.get_context("spawn").Process(target=check, args=(engine,))
        child.start()
        child.join()
        assert child.exitcode == 0
    """)


def test_exit_in_the_middle_of_calls(run):
    run("""
    for _ in range(3):
        keep_busy(check)
    check()
    """)


def test_ctrl_c_at_any_moment_leaves_the_engine_whole(run):
    run("""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for number in range(300):
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + number))
            while True:
                check()
        except KeyboardInterrupt:
            check()
    """)


def test_ctrl_c_stops_a_long_call_between_its_steps(monkeypatch):
    def interrupted(job, threads):
        stretches.append(pool.run_job(job, threads))
        if len(stretches) == 2:
            raise KeyboardInterrupt

    expected, stretches = octavo.load(MODEL).run(sample()), []
    monkeypatch.setattr("octavo.engines.budget._STRETCH", 1000)
    monkeypatch.setattr("octavo.engines.cpu.workspace.run_job", interrupted)
    engine = octavo.load(MODEL, threads=2)
    with pytest.raises(KeyboardInterrupt):
        engine.run(sample())
    np.testing.assert_array_equal(engine.run(sample())[0], expected[0])
    assert len(stretches) > 6


def test_ctrl_c_while_a_worker_starts_gives_no_two_the_same_number(monkeypatch):
    def start(thread):
        names.append(thread.name)
        if len(names) == 1:
            raise KeyboardInterrupt

    names, workers = [], pool._Pool()
    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        workers.wake(2)
    workers.wake(2)
    assert names == ["octavo-1", "octavo-2"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_pool_is_never_scheduled(run):
    run("""
    def activity():
        workers = [x for x in threading.enumerate() if x.name.startswith("octavo")]
        lines = [line for x in workers for line in open(f"/proc/self/task/{x.native_id}/status")]
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    while True:  # The timeout fails the test if they never settle.
        before = activity()
        time.sleep(0.3)
        if activity() == before and sum("sleeping" in line for line in before) == 2:
            break
    """)


def test_eight_threads_load_and_call_several_models():
    def answer(number):
        if number % 2:
            return octavo.load(MODEL, threads=3).run(sample(1 + number % 3, 9, 30, number))[0]
        engine = create_engine(linear_program(number % 8 + 20, 70), threads=2)
        return engine(np.full((300, 70), number, np.uint8))

    with ThreadPoolExecutor(8) as callers:
        answers = [*callers.map(answer, [*range(12)] * 2)]
    for got, expected in zip(answers, [*map(answer, range(12))] * 2, strict=True):
        np.testing.assert_array_equal(got, expected)


def test_calls_of_ever_new_shapes_hold_a_bounded_number_of_objects():
    def objects_after(first):
        for rows in range(first, first + 1024):
            engine(np.zeros((rows, 4), np.uint8))
        gc.collect()
        return sys.getallocatedblocks()

    engine = create_engine(linear_program(3, 4))
    settled = objects_after(300)
    assert objects_after(1324) - settled < 500


def test_a_released_engine_gives_back_its_memory_and_its_code(monkeypatch):
    monkeypatch.setattr(compiler, "_MOST_UNUSED", 2)
    monkeypatch.setattr(compiler, "_LINKS_PER_LINKER", 1)
    kept, x = create_engine(linear_program(5, 7)), np.ones((9, 7), np.uint8)
    expected, counts = kept(x), []
    for columns in range(200, 206):
        engine = create_engine(linear_program(columns, 7))
        engine(x)
        memory = weakref.ref(engine._idle[0].memory)
        del engine
        assert memory() is None
        counts.append(len(compiler._libraries) + len(compiler._linkers))
    assert counts[-1] <= counts[3]
    np.testing.assert_array_equal(kept(x), expected)


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 8, None),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "4096"}, 3, 4096),
        ("0::/a/b", {"a/cpu.max": "10000 100000", "a/b/cpu.max": "400000 100000"}, 1, None),
        ("0::/a", {"a/cpu.max": "6400000 100000", "a/memory.max": "8192"}, 8, 8192),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, None),
        (
            "4:memory:/m\n2:cpu,cpuacct:/docker/hidden",
            {
                "cpu/cpu.cfs_quota_us": "200000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/m/memory.limit_in_bytes": "4096",
            },
            2,
            4096,
        ),
    ],
)
def test_affinity_and_quotas_set_the_defaults(
    tmp_path, monkeypatch, membership, files, cores, memory
):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv("OCTAVO_THREADS", raising=False)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (pool.choose_threads(None), resources.usable_memory()) == (cores, memory or installed)
