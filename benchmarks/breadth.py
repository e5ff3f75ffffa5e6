"""The CPU time of each public function and command, on one thread, on a small and a large input.

Small is 100 values, or a 2-layer MLP of width 16. Large is 4 million values, or a 4-layer
transformer of width 384 with 8 batches of 8 by 64 tokens. Each figure is the best of a few calls.
"""

import argparse
import inspect
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import octavo
from benchmarks.endurance import encoder
from benchmarks.machine import cpu_name

Jobs = Iterator[tuple[str, Callable[[], object]]]


def small() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


def large() -> nn.Module:
    return encoder(4, 384).eval()


def tensors(is_large: bool, _: Path) -> Jobs:
    side, channels = (2048, 64) if is_large else (10, 4)
    x, grid = torch.randn(side, side), (0.05, 128)
    per_channel = torch.full((side,), 0.05), torch.zeros(side, dtype=torch.int64), 0, octavo.qint8
    q, by_row = (
        octavo.quantize_per_tensor(x, *grid, octavo.quint8),
        octavo.quantize_per_channel(x, *per_channel),
    )
    image = q.reshape(1, channels, *[side // int(channels**0.5)] * 2)
    kernel = octavo.quantize_per_tensor(torch.randn(channels, channels, 3, 3), 0.1, 0, octavo.qint8)
    calls = {
        "quantize_per_tensor": (x, *grid, octavo.quint8),
        "quantize_per_channel": (x, *per_channel),
        "quantize_per_tensor_dynamic": (x, octavo.quint8),
        "choose_qparams": (x, octavo.quint8),
        "from_integers": (q.int_repr(), *grid),
        "fake_quantize_per_tensor": (x, *grid, octavo.quint8),
        "fake_quantize_per_channel": (x, *per_channel),
        **dict.fromkeys(("add", "sub", "mul", "div"), (q, q, *grid)),
        "linear": (q, by_row, None, *grid),
        **dict.fromkeys(("conv2d", "conv_transpose2d"), (image, kernel, None, *grid)),
    }
    for name, arguments in calls.items():
        yield name, partial(getattr(octavo, name), *arguments)
    yield "upsample_nearest2d", partial(octavo.upsample_nearest2d, image, scale_factor=2)
    yield "QTensor.dequantize", q.dequantize
    yield "QTensor.transpose", lambda: q.transpose(0, 1).int_repr()
    for kind in ("MinMax", "MovingAverage", "Percentile", "L2", "KL"):
        yield f"{kind}Observer", partial(_observe, getattr(octavo, f"{kind}Observer"), x)


def _observe(kind: type, x: torch.Tensor) -> None:
    (observer := kind())(x)
    observer.calculate_qparams()


def _subject(is_large: bool) -> tuple[nn.Module, list[torch.Tensor]]:
    shape = (8, 64, 384) if is_large else (8, 16)
    return large() if is_large else small(), [torch.randn(shape) for _ in range(8)]


def stages(is_large: bool, folder: Path) -> Jobs:
    (model, batches), path = _subject(is_large), folder / "model.safetensors"
    graph, prepared = octavo.capture(model, batches[0]), octavo.prepare(model, batches[0])
    observed = octavo.insert_observers(graph)
    for batch in batches:
        prepared(batch), observed(batch)
    fast, reference = octavo.convert(prepared), octavo.convert_to_reference(prepared)
    calls = {
        **dict.fromkeys(("capture", "prepare", "prepare_qat"), (model, batches[0])),
        "insert_observers": (graph,),
        "insert_quant_dequant": (observed,),
        "refine": (prepared, batches),
        **dict.fromkeys(("convert", "convert_to_reference"), (prepared,)),
        "quantize": (model, batches),
        "build_report": (reference,),
        **dict.fromkeys(("lint", "kernel_assembly"), (fast,)),
        "compare": (model, fast, batches),
        "profile": (fast, batches[0]),
        "export_onnx": (fast, folder / "model.onnx"),
        "get_backend_config": ("cpu",),
    }
    for name, arguments in calls.items():
        yield name, partial(getattr(octavo, name), *arguments)
    yield "save", partial(fast.save, path)
    yield "load", partial(octavo.load, path)


def commands(is_large: bool, folder: Path) -> Jobs:
    data, path = folder / "data.npy", folder / "model.safetensors"
    np.save(data, torch.cat(batches := _subject(is_large)[1]))
    model = f"benchmarks.breadth:{'large' if is_large else 'small'}"
    shape = ["--shape", ",".join(map(str, batches[0].shape))]
    python = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    yield "import octavo", partial(python, [sys.executable, "-c", "import octavo"])
    for arguments in (
        ["--help"],
        ["devices"],
        ["quantize", model, "--calibration", data, "-o", path],
        ["inspect", path],
        ["compare", model, path, "--data", data],
        ["export", path, "-o", folder / "model.onnx"],
        ["profile", path, *shape],
        ["bench", path, *shape, "--threads", "1", "--seconds", "0.1"],
    ):
        command = [sys.executable, "-c", "from octavo.cli.main import main; main()", *arguments]
        yield f"octavo {arguments[0]}", partial(python, command, stderr=subprocess.DEVNULL)


def best_seconds(job: Callable[[], object]) -> float:
    def now() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    seconds: list[float] = []
    while len(seconds) < 50 and sum(seconds) < (2 if len(seconds) < 2 else 0.2):
        started = now()
        job()
        seconds.append(now() - started)
    return min(seconds)


def main() -> None:
    parts = {part.__name__: part for part in (tensors, stages, commands)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.breadth", description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    os.environ.update(OCTAVO_THREADS="1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for part in [only] if only else parts:
            for is_large in (False, True):
                for name, job in parts[part](is_large, Path(folder)):
                    rows.setdefault(name, []).append(best_seconds(job))
    print(f"{cpu_name()}\n{'':28}{'small, ms':>12}{'large, ms':>12}")
    for name, seconds in rows.items():
        print(f"{name:28}" + "".join(f"{1e3 * each:12.3f}" for each in seconds))
    functions = (name for name in octavo.__all__ if inspect.isfunction(getattr(octavo, name)))
    if not only and (missing := [name for name in functions if name not in rows]):
        print("Not timed:", ", ".join(missing))


if __name__ == "__main__":
    main()
