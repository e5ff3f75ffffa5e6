"""What the benchmarks measure, and its tables."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from octavo.report.tables import Table, counted, figure

OCTAVO, FLOAT = "Octavo", "float"


@dataclass(frozen=True)
class LayerResult:
    """`seconds` has each runtime's median. Those that gave a `wrong` result were not timed."""

    m: int
    n: int
    k: int
    threads: int
    caches: str
    seconds: dict[str, float]
    wrong: tuple[str, ...]

    @property
    def gops(self) -> float:
        return 2 * self.m * self.n * self.k / self.seconds[OCTAVO] / 1e9

    @property
    def speedup(self) -> float:
        """Over the fastest of the others, float included."""
        others = (seconds for name, seconds in self.seconds.items() if name != OCTAVO)
        return min(others) / self.seconds[OCTAVO]


@dataclass(frozen=True)
class Latency:
    """Of whole calls from Python, in seconds. A sample is a row of the first input."""

    threads: int
    load_seconds: float
    first_call_seconds: float
    calls: int
    percentiles: dict[str, float]
    calls_per_second: float
    samples_per_second: float


def layer_tables(results: Sequence[LayerResult], runtimes: Sequence[str]) -> list[str | Table]:
    """A titled table for each thread count and state of the caches."""
    groups = defaultdict(list)
    for result in results:
        groups[result.threads, result.caches].append(result)
    headings = ("M", "N", "K", *runtimes, "GOPS", "speed-up")
    parts: list[str | Table] = []
    for (threads, caches), group in groups.items():
        worst = min(group, key=lambda result: result.speedup)
        mean = statistics.geometric_mean(result.speedup for result in group)
        parts += [
            "",
            f"{counted(threads, 'thread')}, {caches} caches: median us",
            Table(headings, [_layer_row(result, runtimes) for result in group]),
            f"Speed-up over the fastest other: {mean:.2f} in geometric mean, "
            f"and {worst.speedup:.2f} at worst ({worst.m},{worst.n},{worst.k}).",
        ]
    return parts


def _layer_row(result: LayerResult, runtimes: Sequence[str]) -> list[str]:
    times = (figure(result.seconds.get(name), 1e6) or "wrong" for name in runtimes)
    sizes = map(str, (result.m, result.n, result.k))
    return [*sizes, *times, figure(result.gops), f"{result.speedup:.2f}"]


def latency_table(results: Sequence[Latency]) -> Table:
    times = [f"{name} ms" for name in (*results[0].percentiles, "first", "load")]
    rows = []
    for x in results:
        seconds = (*x.percentiles.values(), x.first_call_seconds, x.load_seconds)
        rates = figure(x.calls_per_second), figure(x.samples_per_second)
        rows.append([str(x.threads), str(x.calls), *(_milliseconds(s) for s in seconds), *rates])
    return Table(["threads", "calls", *times, "calls/s", "samples/s"], rows)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.4f}" if seconds < 1e-3 else figure(seconds, 1e3)
