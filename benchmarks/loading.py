"""Time from a new process to the first answer, memory beside ONNX Runtime's, and file size."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.cache import DEFAULT_FOLDER, Cache
from benchmarks.machine import cpu_name
from benchmarks.options import model_parser, positive
from benchmarks.runtimes.base import to_arrays
from benchmarks.runtimes.octavo_int8 import saved_model
from benchmarks.runtimes.onnx_runtime import OnnxRuntime
from benchmarks.workloads import Workload, workload


def main() -> None:
    parser = model_parser("loading", __doc__)
    parser.add_argument("--rounds", type=positive, default=3, help="new processes for each time")
    options = parser.parse_args()
    print(cpu_name())
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            subject = workload(name, options.data)
            path = saved_model(subject, options.saved or Path(scratch))
            report(subject, path, Path(scratch), options.rounds)


def report(subject: Workload, path: Path, scratch: Path, rounds: int) -> None:
    def measure(runtime: str, model: Path, caches: list[int]) -> dict[str, float]:
        command = [sys.executable, "-m", "benchmarks.fresh_process", runtime, model, inputs]
        settings = (os.environ | {"OCTAVO_CACHE_DIR": str(scratch / str(n))} for n in caches)
        runs = [json.loads(subprocess.check_output(command, env=env)) for env in settings]
        return {key: statistics.median(run[key] for run in runs) for key in runs[0]}

    inputs = scratch / "inputs.npz"
    np.savez(inputs, **to_arrays([subject.task.full_batch(1, subject.task.usual_size)])[0])
    peer = OnnxRuntime("ort-int8", Cache(DEFAULT_FOLDER, subject), 2)
    rows = {
        "Octavo, cold": measure("octavo", path, [*range(rounds)]),
        "Octavo, cached": measure("octavo", path, [0] * rounds),
        "ONNX Runtime int8": measure("onnxruntime", peer.int8_model(), [0]),
    }
    if not subject.transformer:
        rows["ONNX Runtime float"] = measure("onnxruntime", peer.float_model(), [0])
    size, floats = path.stat().st_size, sum(x.nbytes for x in subject.model.parameters())
    print(f"\n{subject.name}: {size / 1e6:.1f} MB, {size / floats:.1%} of {floats / 1e6:.1f} MB")
    for name, row in rows.items():
        time = f"{row['answer']:.2f} s ({row['import']:.2f} in imports)"
        sizes = (f"{key} {row[key]:.0f}" for key in ("growth", "private", "resident", "peak"))
        print(f"  {name:20}{time}; {', '.join(sizes)} MB", flush=True)


if __name__ == "__main__":
    main()
