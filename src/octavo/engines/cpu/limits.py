"""This machine's limits, measured: its rate of arithmetic, and the bandwidth of each cache.

A peak is the rate of the GEMM driver's fastest tile on operands that stay in L1. A bandwidth is the
rate of plain reads from a buffer that fits that level and no nearer one.
"""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from octavo.engines.cpu.arena import allocate
from octavo.engines.cpu.builder import Builder
from octavo.engines.cpu.compiler import Function, function_address, permanent_address
from octavo.engines.cpu.host import caches
from octavo.engines.cpu.isa import ISAS, Isa
from octavo.engines.cpu.kernel import LINE, Kernel, Workshop, round_up
from octavo.engines.cpu.strips import Matrix
from octavo.engines.cpu.tile_code import ROWS
from octavo.engines.cpu.tiles import Kind, Tile

_PANEL_BYTES = 16 << 10
_STREAMS = 4  # One stream of reads leaves part of the memory's bandwidth unused.
_BURSTS, _BURST_SECONDS = 10, 0.005

_Probe = Callable[[int], object]  # Does its piece of work that many times, without the GIL.


class Level(NamedTuple):
    """A level of the memory hierarchy holds `capacity` bytes for these threads; memory has None."""

    name: str
    capacity: int | None
    gigabytes_per_second: float


@functools.cache
def measure_limits(isa: Isa, threads: int) -> tuple[dict[str, float], tuple[Level, ...]]:
    """The peak GOPS of int8, int16 and float, with a multiply-add as two, and the levels."""
    kinds: dict[str, tuple[Kind, int]] = {
        "int8": ("short_sums" if isa.short_sums else "bytes", 1),
        "int16": ("words", 2),
        "float": ("floats", 4),
    }
    private, shared, _ = caches()
    near = private * threads
    levels: dict[str, tuple[int | None, int]] = {"L2": (near, near // 2)}
    if shared > 2 * near:
        levels["L3"] = shared, min(4 * near, (near + shared) // 2)
    levels["memory"] = None, min(max(4 * (shared + near), 128 << 20), 1 << 30)

    trials = {}
    for name, (kind, item_size) in kinds.items():
        tile = Tile.covering(isa, kind, 1 << 10, pitch=4 * isa.lanes * isa.vectors)
        operations = 2 * ROWS * _PANEL_BYTES // item_size
        trials[name] = _Trial([_tile_probe(tile) for _ in range(threads)], operations)
    for name, (_, size) in levels.items():
        share = round_up(size // threads, _STREAMS * LINE)
        trials[name] = _Trial([_read_probe(isa, share) for _ in range(threads)], share)
    with ThreadPoolExecutor(threads) as pool:
        for finished in range(1, 3 * _BURSTS):
            for trial in trials.values():  # Taking turns lets each meet a calm spell.
                trial.burst(pool)
            if finished >= _BURSTS and all(trial.had_the_cores for trial in trials.values()):
                break
    best = {name: trial.best_rate / 1e9 for name, trial in trials.items()}
    peaks = {name: best[name] for name in kinds}
    return peaks, tuple(Level(name, size, best[name]) for name, (size, _) in levels.items())


@functools.cache
def tick_seconds() -> float:
    """The period of the counter that timed kernels read."""
    k = Builder("read_ticks", "ptr")
    k.store(k.parameters[0], k.ticks())
    read, ticks = _bind(k, ISAS["portable"]), ctypes.c_int64()

    def sample() -> tuple[float, float, int]:
        before = time.perf_counter()
        read(ctypes.addressof(ticks))
        return time.perf_counter() - before, before, ticks.value

    _, start, first = min(sample() for _ in range(20))  # The one that nothing interrupted.
    time.sleep(0.005)
    _, stop, last = min(sample() for _ in range(20))
    return (stop - start) / max(1, last - first)


def _tile_probe(tile: Tile) -> _Probe:
    k = Kernel(f"peak_{tile.kind}", Workshop(tile.isa, {}), 0)
    depth = _PANEL_BYTES // tile.columns
    left = Matrix(k.scratch(ROWS * (depth + LINE)), depth + LINE)
    weights = Matrix(k.scratch(_PANEL_BYTES), _PANEL_BYTES)
    sums = Matrix(k.scratch(ROWS * tile.pitch), tile.pitch)
    one_run = k.scratch(ROWS * depth + 8)
    k.store(end := one_run + ROWS * depth, end)
    with k.loop(0, k.task):
        tile.multiply(k, (ROWS, depth, tile.columns), left, weights, sums, notes=one_run)
    assert isinstance(k.scratch_size, int)
    numbers = [permanent_address(x) if isinstance(x, Function) else x for x in k.arguments]
    function, table = _bind(k, tile.isa), np.array(numbers, np.int64)
    scratch = _resident(k.scratch_size)
    return lambda passes: function(table.ctypes.data, 0, passes, 0, scratch.ctypes.data, 0)


def _read_probe(isa: Isa, size: int) -> _Probe:
    k = Builder("read_streams", "ptr", "int64", "int64")
    start, length, passes = k.parameters
    seen = [k.variable(k.value(0, "int32", LINE // 4)) for _ in range(_STREAMS)]
    with k.loop(0, passes), k.loop(0, length, LINE) as offset:
        for stream, bits in enumerate(seen):
            bits.set(bits.get() ^ k.load(start + stream * length + offset, "int32", LINE // 4))
    for stream, bits in enumerate(seen):
        k.store(start + stream * LINE, bits.get())
    function, buffer = _bind(k, isa), _resident(size)
    return lambda passes: function(buffer.ctypes.data, size // _STREAMS, passes)


def _resident(size: int) -> np.ndarray:
    """Pages that were never written would all be one shared page of zeros."""
    buffer = allocate(size)
    buffer.fill(0)
    return buffer


def _bind(k: Builder, isa: Isa) -> Callable[..., None]:
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(k.parameters))
    return prototype(function_address(k.ir(), k.name, isa))


@dataclass
class _Trial:
    """A probe for each thread, whose every pass does `work` operations or reads that many bytes."""

    probes: Sequence[_Probe]
    work: int
    passes: int = 1
    best_rate: float = 0
    had_the_cores: bool = False

    def burst(self, pool: ThreadPoolExecutor) -> None:
        """Run all the probes at once. Noise only lowers their rate, so the best one counts."""
        while True:
            starts, stops, used = zip(*pool.map(self._run, self.probes), strict=True)
            if min(used) >= _BURST_SECONDS:
                break
            self.passes *= 2
        seconds = max(stops) - min(starts)
        self.best_rate = max(self.best_rate, self.work * self.passes * len(used) / seconds)
        self.had_the_cores |= min(used) > 0.9 * seconds

    def _run(self, probe: _Probe) -> tuple[float, float, float]:
        start, used = time.perf_counter(), time.thread_time()
        probe(self.passes)
        return start, time.perf_counter(), time.thread_time() - used
