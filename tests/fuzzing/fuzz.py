"""Load and run mutations of valid files. Each must give an OctavoError, or run safely.

    cd tests && python -m fuzzing.fuzz FOLDER --count 100000

Odd numbers have a right checksum. What loads is called, run again with every buffer against an
unmapped page, and run on the reference engine. All this happens in a child process with a cap on
its memory and on each mutation's time. A mutation follows from its number and FOLDER's seeds.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
from fences import run_fenced
from fuzzing.mutations import craft, damage_bytes
from safetensors import safe_open

import octavo
from octavo.engines.loading import create_engine
from octavo.program.dims import evaluate, symbols
from octavo.program.input_limits import limits_waived
from octavo.program.structure import put_together

MOST_SECONDS, MOST_BYTES = 30, 4 << 30
OUTCOMES = REFUSED_FILE, REFUSED_CALL, RAN, FAILED = range(4)


class Seed:
    def __init__(self, path):
        self.content, self.inputs = path.read_bytes(), [*np.load(path.with_suffix(".npz")).values()]
        with safe_open(path, "numpy") as file:
            self.structure, self.constants = file.metadata()["octavo.program"], file.get_tensors()
        self.structure = json.dumps(json.loads(self.structure) | {"metadata": {}})

    def mutation(self, number, rng):
        if number % 2:
            return craft(self.structure, self.constants, rng)
        return damage_bytes(self.content, rng)

    def inputs_for(self, interface, rng):
        """Its own inputs, repeated or cut to what a changed interface asks for."""
        sizes, arrays = {}, []
        for index, spec in enumerate(interface.inputs):
            own = self.inputs[index % len(self.inputs)]
            for axis, dim in enumerate(spec.shape):
                usual = own.shape[axis % own.ndim]
                for name in sorted(symbols(dim)):
                    sizes.setdefault(name, rng.choice([usual] * 5 + [0, 1, 19]))
        for index, spec in enumerate(interface.inputs):
            own = self.inputs[index % len(self.inputs)]
            shape = [min(max(0, evaluate(dim, sizes)), 1000) for dim in spec.shape]
            small = np.prod(shape, dtype=float) < 1e6
            arrays.append(np.resize(own, shape).astype(spec.dtype) if small else own)
        return arrays


def attempt(path, device, seed, rng):
    try:
        engine = octavo.load(path, device, rng.choice([1, 2]) if device == "cpu" else None)
    except octavo.OctavoError:
        return REFUSED_FILE
    assert str(engine.program).replace("\n", "").isprintable()
    interface = engine.program.interface
    inputs = seed.inputs_for(interface, rng)
    tensors, parameters = iter(inputs), interface.signature.parameters
    try:
        named = {p.name: put_together(p.structure, tensors, False) for p in parameters}
    except ValueError:  # An input that claims to be one number.
        return REFUSED_CALL
    try:
        with limits_waived():
            engine(**named)
            if device == "cpu" and engine.plan(tuple(x.shape for x in inputs)).memory_size < 2**26:
                run_fenced(engine, inputs, rng.choice(["after", "after", "before"]))
            create_engine(engine.program, "reference")(**named)
    except octavo.OctavoError:
        return REFUSED_CALL
    return RAN


def work(folder, device, numbers, current, counts, slowest):
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    seeds = [Seed(path) for path in sorted(folder.glob("*.safetensors"))]
    weights = [1 / len(seed.structure) for seed in seeds]  # Equal time for each.
    path = folder / f"mutation-{os.getpid()}"
    for current.value in numbers:
        rng, started = random.Random(current.value), time.process_time()
        (seed,) = rng.choices(seeds, weights)
        path.unlink(missing_ok=True)
        path.write_bytes(seed.mutation(current.value, rng))
        signal.alarm(MOST_SECONDS)
        try:
            counts[attempt(path, device, seed, rng)] += 1
        except Exception:
            counts[FAILED] += 1
            print(f"Mutation {current.value}:", traceback.format_exc(limit=-4))
        slowest.value = max(slowest.value, time.process_time() - started)
    path.unlink(missing_ok=True)


def supervise(folder, device, numbers):
    """The number of mutations with each outcome, and the CPU time of the slowest."""
    context = multiprocessing.get_context("fork")
    current, slowest = context.RawValue("q", numbers.start), context.RawValue("d")
    counts = context.RawArray("q", len(OUTCOMES))
    while numbers:
        arguments = folder, device, numbers, current, counts, slowest
        child = context.Process(target=work, args=arguments)
        child.start()
        child.join()
        if child.exitcode:
            counts[FAILED] += 1
            print(f"Mutation {current.value} ended the process with status {child.exitcode}.")
        numbers = range(current.value + 1, numbers.stop)
    return [*counts], slowest.value


def write_seeds(folder):
    from fuzzing import seeds  # It needs torch, so it gets a process of its own.

    seeds.write_seeds(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the seeds, which are made if missing")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ["OCTAVO_CACHE_DIR"] = str(options.folder)
    if not any(options.folder.glob("*.npz")):
        maker = multiprocessing.Process(target=write_seeds, args=(options.folder,))
        maker.start()
        maker.join()
    numbers = range(options.first, options.first + options.count)
    counts, slowest = supervise(options.folder, options.device, numbers)
    names = "refused at load", "refused at the call", "ran", "failed"
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    extremes = {"slowest, s": round(slowest, 2), "peak memory, MiB": peak}
    print(json.dumps(dict(zip(names, counts, strict=True)) | extremes))
    sys.exit(counts[FAILED] > 0)


if __name__ == "__main__":
    main()
