"""Time the tensor functions and the L2 observer beside PyTorch's.

python -m benchmarks.toolkit [--only tensors|observer] [--data DIR]
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import octavo
from benchmarks.timing import median_seconds
from benchmarks.workloads import workload
from octavo.graph.layers import activation_observers

LARGE, SMALL = 16_000_000, 100


def race_tensors(count: int, unit: str) -> None:
    x = torch.randn(rows := math.isqrt(count), rows)
    scales, points = torch.rand(rows, dtype=torch.float64) / 50 + 0.01, torch.zeros(rows).long()
    forms = {
        "per tensor": ("quantize_per_tensor", (x, 0.02, 128), "quint8"),
        "per channel": ("quantize_per_channel", (x, scales, points, 0), "qint8"),
    }
    for form, (name, arguments, dtype) in forms.items():
        quantizers = {
            library.__name__: partial(getattr(library, name), *arguments, getattr(library, dtype))
            for library in (octavo, torch)
            if hasattr(library, name)
        }
        dequantizers = {library: call().dequantize for library, call in quantizers.items()}
        for action, calls in (("quantize", quantizers), ("dequantize", dequantizers)):
            # Either way five bytes a value are read or written, as in a copy of 2.5.
            calls["copy"] = np.ones(count * 5 // 2, np.uint8).copy
            seconds = median_seconds(calls, rounds=3)
            scale = 1e3 if unit == "ms" else 1e6
            cells = "  ".join(f"{who} {t * scale:7.2f} {unit}" for who, t in seconds.items())
            print(f"{action:10} {form:11} {count:>10,} values  {cells}")


def race_observers(data: str | None, samples: int) -> None:
    """Calibrate ResNet-50's activations and choose their parameters, with each kind of observer."""
    from torch.ao.quantization import HistogramObserver

    work = workload("resnet50", data)
    batches = work.task.calibration(batch_size=4)[: samples // 4]
    weight = octavo.MinMaxObserver(dtype=octavo.qint8, symmetric=True, axis=0)
    qconfig = octavo.QConfig(activation=octavo.L2Observer(), weight=weight)
    observed = octavo.insert_observers(octavo.capture(work.model, batches[0]), qconfig)
    ours = activation_observers(observed)
    names = [name for name, child in observed.named_children() if child in ours]

    def calibrate(make: Callable[[], Any]) -> float:
        observers = [make() for _ in names]
        for name, observer in zip(names, observers, strict=True):
            setattr(observed, name, observer)
        start = time.perf_counter()
        for batch in batches:
            observed(**batch)
        for observer in observers:
            getattr(observer, "calculate_qparams", dict)()
        return time.perf_counter() - start

    kinds = {
        "no observer": torch.nn.Identity,
        "octavo": octavo.L2Observer,
        "torch": HistogramObserver,
    }
    rounds = [[calibrate(make) for make in kinds.values()] for _ in range(3)]
    cells = "  ".join(
        f"{who} {t:.2f} s" for who, t in zip(kinds, np.median(rounds, 0), strict=True)
    )
    print(f"ResNet-50, {4 * len(batches)} images, {len(names)} observers  {cells}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tensors", "observer"])
    parser.add_argument("--data", help="as for benchmarks.race; synthetic images without it")
    parser.add_argument("--samples", type=int, default=16)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # PyTorch has deprecated everything that is timed here.
    torch.set_grad_enabled(False)
    if options.only != "observer":
        race_tensors(LARGE, unit="ms")
        race_tensors(SMALL, unit="us")
    if options.only != "tensors":
        race_observers(options.data, options.samples)


if __name__ == "__main__":
    main()
