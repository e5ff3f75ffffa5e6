"""Race Octavo against PyTorch, ONNX Runtime and OpenVINO, and measure what each gets right."""

import argparse
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from rich.console import Console

from benchmarks.cache import DEFAULT_FOLDER, Cache
from benchmarks.machine import cpu_name
from benchmarks.options import model_parser, positive
from benchmarks.results import Race, Result, summary
from benchmarks.runtimes.base import Arrays, Runner, Runtime, to_arrays
from benchmarks.runtimes.octavo_int8 import Octavo
from benchmarks.runtimes.onnx_runtime import OnnxRuntime
from benchmarks.runtimes.open_vino import OpenVino
from benchmarks.runtimes.torch_float import TorchFloat
from benchmarks.scoring import Score, cached_score, score
from benchmarks.timing import median_seconds
from benchmarks.workloads import Workload, workload

PEERS = {
    "torch-float": TorchFloat,
    "ort-float": OnnxRuntime,
    "openvino-float": OpenVino,
    "ort-int8": OnnxRuntime,
    "openvino-int8": OpenVino,
}


def main() -> None:
    options = _parse_options()
    torch.set_num_threads(options.threads)
    console = Console(highlight=False, markup=False)
    console.print(f"{cpu_name()}, threads: {options.threads}\n")
    races = []
    for name in options.models:
        subject = workload(name, options.data)
        if _size(subject, options) != subject.task.usual_size and not subject.has_free_size:
            console.print(f"{name} takes {subject.task.usual_size} pixels only: left out.\n")
            continue
        races.append(_race(subject, options))
        console.print(races[-1].table())
    console.print(summary(races))
    if options.json:
        record = {"cpu": cpu_name(), "threads": options.threads, "races": [*map(asdict, races)]}
        options.json.write_text(json.dumps(record, indent=2) + "\n")


def _race(subject: Workload, options: argparse.Namespace) -> Race:
    cache = Cache(options.cache, subject)
    runtimes = [
        PEERS[name](name, cache, options.threads)
        if name in PEERS
        else Octavo(name, cache, options.threads, options.saved)
        for name in options.runtimes
    ]
    results = [Result(runtime.name, **asdict(_score(runtime, options))) for runtime in runtimes]
    batches, inputs = _timed_batches(subject, options)
    race = Race(subject.name, inputs, subject.task.metric_name, results)
    if options.only != "accuracy":
        seconds = _time(runtimes, batches, options.rounds)
        for runtime, result in zip(runtimes, results, strict=True):
            result.milliseconds = 1000 * seconds[runtime.name] / len(batches)
            if isinstance(runtime, Octavo):
                race.share_of_peak = runtime.least_seconds(batches) / seconds[runtime.name]
    race.rank()
    return race


def _score(runtime: Runtime, options: argparse.Namespace) -> Score:
    if runtime.name not in PEERS:
        return Score() if options.only == "speed" else score(runtime)
    # An int8 peer is scored even in a race for speed alone: a broken one must not count.
    return Score() if options.only == "speed" and not runtime.is_int8 else cached_score(runtime)


def _size(subject: Workload, options: argparse.Namespace) -> int:
    return (options.length if subject.is_text else options.image_size) or subject.task.usual_size


def _timed_batches(subject: Workload, options: argparse.Namespace) -> tuple[list[Arrays], str]:
    if options.padded and subject.is_text:
        batches = subject.task.evaluation(options.batch)
        return to_arrays(batches), f"mean of {len(batches)} padded batches of {options.batch}"
    size = _size(subject, options)
    inputs = f"batch {options.batch}, {size} {'tokens' if subject.is_text else 'pixels'}"
    return to_arrays([subject.task.full_batch(options.batch, size)]), inputs


def _time(runtimes: list[Runtime], batches: list[Arrays], rounds: int) -> dict[str, float]:
    def run_all(run: Runner) -> None:
        for batch in batches:
            run(batch)

    shapes = (
        {name: array.shape for name, array in batches[0].items()} if len(batches) == 1 else None
    )
    jobs = {runtime.name: partial(run_all, runtime.open(shapes)) for runtime in runtimes}
    return median_seconds(jobs, rounds)


def _runtime_names(text: str) -> list[str]:
    known = [*PEERS, "octavo"]
    chosen = []
    for word in text.split(","):
        names = [*PEERS] if word == "peers" else [n for n in known if word in (n, *n.split("-"))]
        if not names:
            raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(known)}")
        chosen += names
    return [name for name in known if name in chosen]


def _parse_options() -> argparse.Namespace:
    parser = model_parser("race", __doc__)
    add = parser.add_argument
    add("--threads", type=positive, default=2, help="default: 2")
    add("--batch", type=positive, default=1, help="default: 1")
    add("--length", type=positive, help="tokens in a row (default: 128)")
    add("--image-size", type=positive, help="pixels along a side (default: 224)")
    add("--padded", action="store_true", help="time the evaluation texts, padded, in file order")
    add("--rounds", type=positive, default=7, help="turns that each runtime gets (default: 7)")
    add(
        "--runtimes",
        type=_runtime_names,
        default="peers,octavo",
        metavar="A,B",
        help=f"any of octavo, peers, {', '.join(PEERS)}, or a part such as int8 (default: all)",
    )
    add("--only", choices=["speed", "accuracy"], help="skip the other measurement")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    add("--cache", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: %(default)s")
    options = parser.parse_args()
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


if __name__ == "__main__":
    main()
