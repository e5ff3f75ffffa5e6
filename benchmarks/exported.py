"""Measure exported models in ONNX Runtime and OpenVINO, beside Octavo's own engine.

python -m benchmarks.exported resnet50 distilbert --data DIR
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import octavo
from benchmarks.runtimes.base import to_arrays
from benchmarks.runtimes.onnx_files import in_onnx_runtime, in_openvino
from benchmarks.scoring import sqnr_db
from benchmarks.timing import median_seconds
from benchmarks.workloads import NAMES, Workload, main_output, workload

PRODUCTS = ("Conv", "MatMul", "Gemm", "FullyConnected")


def measure(work: Workload, saved: Path, folder: Path, options: argparse.Namespace) -> None:
    start = time.perf_counter()
    octavo.export_onnx(saved, path := folder / "model.onnx", plain=options.plain)
    seconds, megabytes = time.perf_counter() - start, path.stat().st_size / 1e6
    print(f"{work.name}: exported in {seconds:.0f} s, {megabytes:.1f} MB")
    engine = octavo.load(saved, threads=options.threads)
    runs = {"octavo": lambda arrays: main_output(engine(**arrays))}
    for name, runtime in (("onnxruntime", in_onnx_runtime), ("openvino", in_openvino)):
        runs[name], kernels = runtime(path, options.threads)
        print(
            f"  {name}: { ({k: n for k, n in kernels.items() if any(x in k for x in PRODUCTS)}) }"
        )
    batches = work.task.evaluation(limit=options.samples)
    with torch.inference_mode():
        expected = [main_output(work.model(**batch)).numpy() for batch in batches]
    (timed,) = to_arrays([work.task.full_batch(1, work.task.usual_size)])
    times = median_seconds({name: partial(run, timed) for name, run in runs.items()}, rounds=3)
    for name, run in runs.items():
        decibels = sqnr_db(expected, [run(arrays) for arrays in to_arrays(batches)])
        print(f"  {name:12} {decibels:5.1f} dB {1000 * times[name]:6.1f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=NAMES)
    parser.add_argument("--data", help="as for benchmarks.race")
    parser.add_argument("--samples", type=int, help="by default all")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--saved", type=Path, help="a folder that keeps the quantized models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            work = workload(name, options.data)
            saved = (options.saved or Path(folder)) / f"{name}.safetensors"
            if not saved.exists():
                octavo.quantize(work.model, work.task.calibration()).save(saved)
            measure(work, saved, Path(folder), options)


if __name__ == "__main__":
    main()
