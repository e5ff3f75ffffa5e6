"""Check real models on a Vulkan adapter against the CPU engine, and race ncnn on that adapter."""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import octavo
from benchmarks.options import model_parser, positive
from benchmarks.runtimes.base import to_arrays
from benchmarks.runtimes.octavo_int8 import saved_model
from benchmarks.scoring import sqnr_db
from benchmarks.timing import median_seconds
from benchmarks.vulkan_checks import differing_steps
from benchmarks.vulkan_ncnn import NcnnModel
from benchmarks.workloads import Workload, main_output, workload
from octavo.engines.vulkan.arrays import DeviceArray
from octavo.engines.vulkan.device import open_device
from octavo.engines.vulkan.engine import VulkanEngine
from octavo.engines.vulkan.timing import DispatchTimer, copy_seconds
from octavo.tensor.kernels import quantizer, run_quantize
from octavo.tensor.qparams import per_tensor_qparams

MODELS = ("resnet18", "resnet50", "mobilenetv2", "minilm", "distilbert")
PARTS = ("checks", "race", "quantize")
MOST_LOST_DB = 1
QUANTIZED_VALUES = 2**26
NO_HALVES = dict.fromkeys(("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic"), False)
PEERS = {
    "ncnn-int8": (True, {}),
    "ncnn-int8, no fp16": (True, NO_HALVES),
    "ncnn-float": (False, {}),
    "ncnn-float, no fp16": (False, NO_HALVES),
}


def main() -> None:
    parser = model_parser("vulkan", __doc__)
    parser.set_defaults(models=MODELS)
    parser.add_argument("--device", default="vulkan", help="an adapter from `octavo devices`")
    parser.add_argument("--only", choices=PARTS, help="skip the other parts")
    parser.add_argument("--samples", type=positive, default=32, help="for the SQNR (default: 32)")
    parser.add_argument("--rounds", type=positive, default=3, help="of the race (default: 3)")
    parser.add_argument("--peers", default="", help="race only those whose names have this text")
    options = parser.parse_args()
    parts, adapter = [options.only] if options.only else PARTS, open_device(options.device).adapter
    print(f"{adapter.name} ({adapter.kind}), {adapter.driver}", flush=True)
    is_right = True
    for name in options.models if parts != ["quantize"] else ():
        subject = workload(name, options.data)
        with tempfile.TemporaryDirectory() as scratch:
            path = saved_model(subject, options.saved or Path(scratch))
            if "checks" in parts:
                is_right &= check(subject, path, options.device, options.samples)
            if "race" in parts:
                race(subject, path, options.device, options.rounds, options.peers)
    if "quantize" in parts:
        race_a_copy(options.device)
    sys.exit(not is_right)


def check(subject: Workload, path: Path, device: str, count: int) -> bool:
    batches = subject.task.evaluation(limit=count)
    with torch.no_grad():
        expected = [main_output(subject.model(**batch)).numpy() for batch in batches]
    engines, samples = [octavo.load(path, each) for each in ("cpu", device)], to_arrays(batches)
    on_cpu, here = (sqnr_db(expected, (main_output(e(**x)) for x in samples)) for e in engines)
    program = engines[0].program
    steps, wrong = differing_steps(
        program, program.interface.signature.bind((), samples[0]), device
    )
    is_right = not wrong and here > on_cpu - MOST_LOST_DB
    print(
        f"{subject.name}: {'ok' if is_right else 'WRONG'}. SQNR {here:.2f} dB, and {on_cpu:.2f} on "
        f"the CPU. {steps - len(wrong)} of {steps} integer steps have the CPU's bits.",
        *wrong,
        flush=True,
    )
    return is_right


def race(subject: Workload, path: Path, device: str, rounds: int, peers: str) -> None:
    """A call takes a NumPy array and gives one. ncnn runs the convolutional nets only."""
    batch = subject.task.full_batch(1, subject.task.usual_size)
    (arrays,), start = to_arrays([batch]), time.perf_counter()
    engine = octavo.load(path, device)
    assert isinstance(engine, VulkanEngine)
    jobs = {"octavo": lambda: main_output(engine(**arrays))}
    jobs["octavo"]()
    print(f"{subject.name}: loading and the first call took {time.perf_counter() - start:.1f} s")
    if subject.transformer is None:
        peer = NcnnModel(subject.model, *subject.task.calibration()[0].values())
        for name, (is_int8, settings) in PEERS.items():
            if peers in name:
                run = peer.open(engine.adapter.name, is_int8, **settings)
                jobs[name] = partial(run, *arrays.values())
    with torch.no_grad():
        expected = [main_output(subject.model(**batch)).numpy()]
    seconds = median_seconds(jobs, rounds)
    for name, job in jobs.items():
        print(
            f"  {name:20} {1e3 * seconds[name]:9.2f} ms {seconds[name] / seconds['octavo']:6.2f}x "
            f"Octavo's time {sqnr_db(expected, [job()]):6.1f} dB",
            flush=True,
        )


def race_a_copy(name: str) -> None:
    """Both move the same bytes on the adapter. A whole call also allocates its result."""
    device, params = open_device(name), per_tensor_qparams(0.02, 128, octavo.quint8)
    floats = np.random.default_rng(0).standard_normal(QUANTIZED_VALUES, np.float32)
    x, moved = DeviceArray.of(floats, device), 5 * QUANTIZED_VALUES

    def quantize() -> None:
        run_quantize(x, params, name)
        device.finish()

    def copy() -> None:
        encoder, target = device.encoder(), device.buffer(moved // 2)
        encoder.copy_buffer_to_buffer(x.buffer, 0, target, 0, moved // 2)
        device.submit(encoder)
        device.finish()

    calls = median_seconds({"quantize": quantize, "copy": copy}, 3).values()
    numbers = [np.float32([1 / params.scale]), *np.int32([[128], [0], [255]])]
    timer = DispatchTimer(quantizer(octavo.quint8, (False,), name), [floats, *numbers])
    for _ in range(5):
        timer.run()
    stamped = timer.steps()[0].seconds, copy_seconds(device, moved // 2)
    print(f"Quantizing {QUANTIZED_VALUES:,} values, beside a buffer copy:")
    for method, (ours, plain) in {"by timestamps": stamped, "as whole calls": calls}.items():
        rates = f"{moved / ours / 1e9:.2f} and {moved / plain / 1e9:.2f} GB/s"
        print(f"  {method:15} {rates}: {plain / ours:.0%}")


if __name__ == "__main__":
    main()
