"""Opens a model in a new process and calls it once. Prints the times and the memory as JSON.

python -m benchmarks.fresh_process octavo|onnxruntime MODEL INPUTS.npz
"""

import json
import sys
import time
from pathlib import Path

import numpy as np


def memory() -> dict[str, float]:
    """In MB: all that is resident, the part that no other process can share, and the peak."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    fields = {"resident": "VmRSS", "private": "RssAnon", "peak": "VmHWM"}
    return {name: int(status[field].split()[0]) * 1024 / 1e6 for name, field in fields.items()}


def main(runtime: str, model: str, inputs_path: str) -> None:
    inputs = dict(np.load(inputs_path))
    started = time.perf_counter()
    if runtime == "octavo":
        import octavo.engines.cpu.engine  # What `load` would import.
        import octavo.engines.loading

        imported, before = time.perf_counter(), memory()
        engine = octavo.load(model, threads=2)
        engine(**inputs)
    else:
        import onnxruntime

        imported, before = time.perf_counter(), memory()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 2, 3
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        session.run(None, inputs)
    seconds = {"import": imported - started, "answer": time.perf_counter() - started}
    after = memory()
    print(json.dumps(seconds | after | {"growth": after["private"] - before["private"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
