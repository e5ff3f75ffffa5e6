"""An engine in long service: overhead, idling, too many threads, leaks, and growth with the job."""

import argparse
import gc
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import octavo
from benchmarks.fresh_process import memory
from benchmarks.machine import cpu_name
from benchmarks.timing import median_seconds
from octavo.engines.resources import usable_cores


def encoder(depth: int, width: int = 128) -> nn.Module:
    layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, batch_first=True)
    return nn.Sequential(*(layer() for _ in range(depth)))


def converted(model: nn.Module, *shape: int) -> nn.Module:
    prepared = octavo.prepare(model, (example := torch.randn(shape),))
    prepared(example)
    return octavo.convert(prepared)


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def overhead(path: Path) -> None:
    fast = octavo.quantize(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), [torch.randn(64, 8)])
    fast.save(path)
    engine, x = octavo.load(path), noise(1, 8)
    jobs = {
        "loaded, NumPy": partial(engine, x),
        "loaded, torch": partial(engine, torch.from_numpy(x)),
        "the quantized module": partial(fast, torch.from_numpy(x)),
    }
    for name, seconds in median_seconds(jobs, 3).items():
        print(f"A call of an 8x8 Linear, {name}: {1e6 * seconds:.1f} us")


def threads(path: Path) -> None:
    converted(encoder(4, 384), 2, 16, 384).save(path)
    x, cores = noise(1, 128, 384), usable_cores()
    counts = [cores, cores + 1, 2 * cores, 8 * cores, 32 * cores]
    jobs = {str(count): partial(octavo.load(path, threads=count), x) for count in counts}
    seconds = median_seconds(jobs, 3)
    for count in counts[1:]:
        print(f"{count} threads on {cores} cores: {seconds[str(count)] / seconds[str(cores)]:.2f}x")
    time.sleep(0.5)
    started = time.process_time()
    time.sleep(1)
    print(f"CPU time in an idle second: {1e3 * (time.process_time() - started):.2f} ms")


def leaks(path: Path) -> None:
    def call() -> None:
        engine(rows[: rng.integers(1, 41), : rng.integers(1, 41)])

    def load_and_call() -> None:
        octavo.load(path)(noise(2, 1024))

    converted(encoder(1, 16), 2, 16, 16).save(path)
    engine, rows, rng = octavo.load(path), noise(40, 40, 16), np.random.default_rng(0)
    _report_leak("100,000 calls in 1,600 shapes", call, 100_000)
    converted(nn.Linear(1024, 1100), 2, 1024).save(path)
    _report_leak("1,000 loads of a 1 MB model", load_and_call, 1000)


def _report_leak(name: str, job: Callable[[], None], count: int) -> None:
    def held_after(repeats: int) -> np.ndarray:
        for _ in range(repeats):
            job()
        gc.collect()
        mappings = Path("/proc/self/maps").read_text().count("\n")
        return np.array([memory()["private"], mappings, len(os.listdir("/proc/self/fd"))])

    settled = held_after(count // 10)
    megabytes, mappings, files = held_after(count) - settled
    print(f"{name}: {megabytes:+.2f} MB, {mappings:+.0f} mappings, {files:+.0f} open files")


def growth(path: Path) -> None:
    """Times and the working memory, each as a multiple of that of the usual job."""
    cases = {"usual": (3, 4, 128), "batch": (3, 40, 128), "length": (3, 4, 1280)}
    cases["depth"] = (30, 4, 128)
    jobs, costs, making = {}, {}, {}
    converted(encoder(1), 2, 16, 128)  # Pays for torch.export's imports.
    for name, (depth, batch, length) in cases.items():
        if depth not in making:
            started = time.process_time()
            converted(encoder(depth), 2, 16, 128).save(path)
            making[depth] = time.process_time() - started
        x, engine = noise(batch, length, 128), octavo.load(path)
        loading = median_seconds({"": partial(octavo.load, path)}, 1)[""]
        jobs[name], plan = partial(engine, x), engine.plan((x.shape,))
        work = engine.budget.operations(plan.sizes)
        costs[name] = np.array([work, plan.memory_size, making[depth], loading])
    seconds = median_seconds(jobs, 3)
    for name in [*cases][1:]:
        work, size, convert, load = costs[name] / costs["usual"]
        print(
            f"10x the {name}: {work:.1f}x the operations, {seconds[name] / seconds['usual']:.1f}x "
            f"the time, {size:.1f}x the memory"
            + (f", {convert:.1f}x to convert, {load:.1f}x to load" if name == "depth" else "")
        )


def main() -> None:
    parts = {part.__name__: part for part in (overhead, threads, leaks, growth)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(cpu_name())
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name in [only] if only else parts:
            parts[name](Path(folder, "model.safetensors"))


if __name__ == "__main__":
    main()
