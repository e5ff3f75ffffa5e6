"""Check that real models give the reference engine's bits on every path of the CPU engine."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np

import octavo
from benchmarks.machine import cpu_name
from benchmarks.options import model_parser
from benchmarks.runtimes.octavo_int8 import saved_model
from benchmarks.tasks import Batch
from benchmarks.workloads import Workload, workload
from octavo.engines.cpu.isa import available_isas
from octavo.engines.engine import Engine
from octavo.engines.loading import create_engine
from octavo.program.file import read_program, write_program
from octavo.program.program import Program


def main() -> None:
    options = model_parser("same_bits", __doc__).parse_args()
    print(f"{cpu_name()}: {', '.join(available_isas())}, on 1 and 2 threads, and reloaded")
    is_same = True
    for name in options.models:
        subject = workload(name, options.data)
        if options.saved:
            program = read_program(saved_model(subject, options.saved))
        else:
            program = octavo.quantize(subject.model, subject.task.calibration()).program
        batches = [subject.task.full_batch(1, subject.task.usual_size), *unseen_batches(subject)]
        found = differences(program, batches)
        print(f"{name}: {'DIFFERENT' if found else 'same bits'} on {len(batches)} batches")
        print("".join(f"  {line}\n" for line in found), end="", flush=True)
        is_same &= not found
    sys.exit(not is_same)


def unseen_batches(subject: Workload) -> list[Batch]:
    """Small batches of sizes that calibration never showed. One of texts is padded."""
    task = subject.task
    if subject.is_text:
        padded = task.full_batch(3, 19)
        for row, length in enumerate((19, 4, 11)):
            for tensor in padded.values():
                tensor[row, length:] = 0
        return [padded, task.full_batch(1, 3)]
    if not subject.has_free_size:
        return [task.full_batch(2, task.usual_size)]
    oblong = {name: x[..., :59].contiguous() for name, x in task.full_batch(3, 77).items()}
    return [oblong, task.full_batch(1, 32)]


def differences(program: Program, batches: Sequence[Batch]) -> list[str]:
    """A line for each output of a CPU path that is not the reference engine's."""
    signature = program.interface.signature
    inputs = [[x.numpy() for x in signature.bind((), batch)] for batch in batches]
    expected = list(map(create_engine(program, "reference").run, inputs))
    found = []
    for path, engine in _cpu_paths(program):
        for arrays, wanted in zip(inputs, expected, strict=True):
            for name, a, b in zip(signature.output_names, wanted, engine.run(arrays), strict=True):
                if a.shape != b.shape or a.tobytes() != b.tobytes():
                    gap = f"by up to {np.abs(a - b).max():g}" if a.shape == b.shape else "in shape"
                    found.append(f"{path}, input of {arrays[0].shape}: {name} differs {gap}")
    return found


def _cpu_paths(program: Program) -> Iterator[tuple[str, Engine]]:
    for isa in available_isas():
        for threads in (1, 2):
            with mock.patch.dict(os.environ, OCTAVO_ISA=isa):
                engine = create_engine(program, "cpu", threads)
            yield f"{isa} with threads={threads}", engine
    with tempfile.TemporaryDirectory() as folder:
        write_program(program, Path(folder, "model.safetensors"))
        yield "saved and reloaded", octavo.load(Path(folder, "model.safetensors"))


if __name__ == "__main__":
    main()
