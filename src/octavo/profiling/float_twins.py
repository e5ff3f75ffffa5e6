"""What a quantized product would take in float: the same shape, run alone on the float kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from octavo.engines.cpu.engine import CpuEngine
from octavo.engines.cpu.isa import Isa
from octavo.engines.cpu.timing import StepTimer
from octavo.profiling.stopwatch import time_calls
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import Dim
from octavo.program.expr import load, total
from octavo.program.interface import Input
from octavo.program.steps import Product, Store, Window

_SECONDS, _MOST_CALLS = 0.02, 50


@dataclass(frozen=True)
class _Twin:
    input: tuple[int, ...]
    weight: tuple[int, ...]
    output: tuple[int, ...]
    window: Window
    groups: int


class FloatTwins:
    """Times each distinct shape once."""

    def __init__(self) -> None:
        self._time = cache(_time)

    def seconds(self, step: Product, engine: CpuEngine, size: Callable[[Dim], int]) -> float:
        window = Window(**{name: tuple(map(size, x)) for name, x in vars(step.window).items()})
        source, result = (tuple(map(size, x.shape)) for x in (step.input, step.store.view))
        weight = engine.program.constants[step.weight].shape
        twin = _Twin(source, weight, result, window, step.groups)
        return self._time(twin, engine.threads, engine.isa)


def _time(twin: _Twin, threads: int, isa: Isa) -> float:
    builder = ProgramBuilder([Input("input", "float32", twin.input)])
    weight = builder.constant(np.ones(twin.weight, np.float32))
    bias = builder.constant(np.ones(twin.output[-1], np.float32)).expand(twin.output)
    store = Store(builder.temporary("float32", twin.output), total("float32") + load(bias))
    step = Product("", builder.inputs[0], str(weight.buffer), store, twin.window, twin.groups)
    builder.steps.append(step)
    engine = CpuEngine(builder.finish([store.view]), threads, isa)
    timer = StepTimer(engine, [np.ones(twin.input, np.float32)])
    for seconds in (0, _SECONDS):  # At least four calls, so that the median is a warm one.
        time_calls(timer.run, seconds, _MOST_CALLS)
    return timer.steps()[0].seconds
