"""A Vulkan adapter's step times and limits, in the terms of the CPU's."""

import functools
from collections.abc import Sequence
from typing import assert_never

import numpy as np

from octavo.engines.cpu.executable import KernelFacts
from octavo.engines.cpu.limits import Level
from octavo.engines.cpu.timing import StepTime
from octavo.engines.vulkan.device import open_device
from octavo.engines.vulkan.engine import VulkanEngine
from octavo.engines.vulkan.timing import DispatchTimer, copy_seconds
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import symbol
from octavo.program.expr import total
from octavo.program.interface import Input
from octavo.program.steps import (
    Attention,
    Loop,
    MatMul,
    Pool,
    Product,
    Recurrence,
    Scatter,
    Step,
    Store,
    expressions,
)
from octavo.report.profile import Machine

HOW_ADAPTERS_ARE_TIMED = (
    "Layers are timed by the adapter's timestamps, and an epilogue counts as part of its GEMM. The "
    "call also uploads the inputs and reads the outputs back. The peaks are those of the engine's "
    "own kernels on a large product."
)

_DTYPES = {"int8": ("uint8", "int8"), "int16": ("int16", "int8"), "float": ("float32", "float32")}
_WIDTH, _ROWS, _LONG_ENOUGH = 1024, (128, 2048, 32768), 0.002
_COPIED_BYTES = 128 << 20


class AdapterTimer:
    def __init__(self, engine: VulkanEngine, inputs: Sequence[np.ndarray]) -> None:
        self._engine, self._timer = engine, DispatchTimer(engine, inputs)

    def run(self) -> None:
        self._timer.run()

    def steps(self) -> list[StepTime]:
        steps, packing = self._engine.program.steps, self._engine.executable.packing_seconds
        times = []
        for number, (kernels, seconds) in enumerate(self._timer.steps()):
            name = "+".join(kernels) or "skipped"
            facts = KernelFacts(name, "", packing[number], 0)
            times.append(StepTime(facts, seconds, {_phase(steps[number]): seconds}, 0.0))
        return times


def _phase(step: Step) -> str:
    match step:
        case Loop():
            quantizes = any(node.op == "check_number" for node in expressions(step))
            return "pack" if quantizes else "other"
        case Product() | MatMul():
            return "gemm"
        case Pool() | Attention() | Recurrence() | Scatter():
            return "other"
        case _:
            assert_never(step)


@functools.cache
def this_adapter(device: str) -> Machine:
    opened = open_device(device)
    peaks = {name: _peak_gops(device, *dtypes) for name, dtypes in _DTYPES.items()}
    rate = 2 * _COPIED_BYTES / copy_seconds(opened, _COPIED_BYTES) / 1e9
    return Machine(opened.adapter.name, "Vulkan", 0, peaks, (Level("memory", None, rate),))


def _peak_gops(device: str, dtype: str, weight_dtype: str) -> float:
    shape = symbol("rows"), _WIDTH
    builder = ProgramBuilder([Input("x", dtype, shape)])
    weight = builder.constant(np.ones((_WIDTH, _WIDTH), weight_dtype))
    sums = total("float32" if dtype == "float32" else "int32")
    store = Store(builder.temporary(sums.dtype, shape), sums)
    builder.steps.append(Product("", builder.inputs[0], str(weight.buffer), store))
    engine = VulkanEngine(builder.finish([store.view]), device)
    for rows in _ROWS:
        timer = DispatchTimer(engine, [np.ones((rows, _WIDTH), dtype)])
        for _ in range(3):
            timer.run()
        if (seconds := timer.steps()[0].seconds) > _LONG_ENOUGH:
            break
    return 2 * rows * _WIDTH**2 / seconds / 1e9
