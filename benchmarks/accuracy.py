"""Quantize with the defaults, and measure the result's accuracy and what quantizing took."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

import octavo
from benchmarks.cache import DEFAULT_FOLDER, Cache
from benchmarks.families import FAMILIES
from benchmarks.options import positive
from benchmarks.runtimes.octavo_int8 import Octavo
from benchmarks.scoring import score
from benchmarks.tasks import Batch
from benchmarks.workloads import NAMES, workload
from octavo.api.quantized import obstacles
from octavo.report.tables import Table, figure, percent


def main() -> None:
    options = _parse_options()
    for name in options.models:
        # A process for each model, so that the peak of its memory is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            facts = process.submit(_measure, name, options).result()
        print(Table((name, ""), list(facts.items()), words=(name, "")), end="\n\n", flush=True)


def _measure(name: str, options: argparse.Namespace) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        path = (options.saved or Path(scratch)) / f"{name}.safetensors"
        if name in FAMILIES:
            return _measure_family(name, options, path)
        subject = workload(name, options.data)
        facts = _quantize(subject.model, subject.task.calibration(), options.repeats, path)[1]
        if not options.no_evaluation:
            result = score(Octavo("octavo", Cache(DEFAULT_FOLDER, subject), None, path))
            facts["SQNR dB on other samples"] = figure(result.sqnr_db)
            facts[subject.task.metric_name] = f"{result.metric:.2f}" if options.data else ""
        return facts


def _measure_family(name: str, options: argparse.Namespace, path: Path) -> dict[str, str]:
    repository, encode, load = FAMILIES[name]
    model, batches = load(repository), encode(repository, options.data)
    cut = len(batches) * 3 // 4
    fast, facts = _quantize(model, batches[:cut], options.repeats, path)
    if not options.no_evaluation:
        # Only the outputs are wanted, and comparing a file spares capturing the model again.
        outputs = octavo.compare(model, octavo.load(path) if fast.program else fast, batches[cut:])
        for output in outputs.outputs:
            agreement = "" if output.agreement is None else f", {output.agreement:.1%} agree"
            facts[f"{output.name} on other samples"] = f"{figure(output.sqnr_db)} dB{agreement}"
    return facts


def _quantize(
    model: torch.nn.Module, batches: list[Batch], repeats: int, path: Path
) -> tuple[Any, dict[str, str]]:
    calibration: Iterable[Batch] = islice(cycle(batches), repeats * len(batches))
    float_bytes = sum(weight.nbytes for weight in model.parameters())
    start, cpu_start = time.perf_counter(), time.process_time()
    fast = octavo.quantize(model, calibration)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    report, left = fast.report, obstacles(fast.body)
    facts = {
        "seconds to quantize": f"{seconds:.1f} ({cpu_seconds:.1f} of CPU time)",
        "peak GB": f"{peak_bytes / 1e9:.2f} (the float model has {float_bytes / 1e9:.2f})",
        "int8_fraction": f"{report.int8_fraction:.3f}",
        "layers raised": str(sum("of the output's error" in x.reason for x in report.layers)),
        "share in int7": percent(
            sum(x.multiply_adds for x in report.layers if x.precision == "int7")
            / sum(x.multiply_adds for x in report.layers)
        ),
        "left to PyTorch": " ".join(left) or "nothing",
        "SQNR dB in the report": figure(report.sqnr_db),
    }
    if not left:
        fast.save(path)
        facts["file, of the float weights"] = percent(path.stat().st_size / float_bytes)
    return fast, facts


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    names, add = [*NAMES, *FAMILIES], parser.add_argument
    add("models", nargs="*", default=names, metavar="MODEL", help=f"any of {', '.join(names)}")
    add("--data", type=Path, metavar="DIR", help="the data sets, as for benchmarks.race")
    add("--saved", type=Path, metavar="DIR", help="keep the quantized models in this folder")
    add("--repeats", type=positive, default=1, help="give the calibration set this many times")
    add("--no-evaluation", action="store_true", help="only quantize")
    options = parser.parse_args()
    if unknown := set(options.models) - set(names):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(names)}")
    for folder in (options.data, options.saved):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return options


if __name__ == "__main__":
    main()
