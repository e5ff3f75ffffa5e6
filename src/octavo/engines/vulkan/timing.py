"""Times each dispatch of a call by the adapter's own clock."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.engines.vulkan.device import Device
from octavo.engines.vulkan.engine import VulkanEngine
from octavo.engines.vulkan.workspace import Workspace, record
from octavo.errors import OctavoError

_MOST_QUERIES = 4096  # In one set.


class StepSeconds(NamedTuple):
    """A step that did not run has no `kernels`."""

    kernels: tuple[str, ...]
    seconds: float


class Clock:
    """Takes `count` timestamps, each when the work recorded before it is done."""

    def __init__(self, device: Device, count: int) -> None:
        if "timestamp-query" not in device.handle.features:
            raise OctavoError(f"{device.adapter.name} has no timestamps, so it cannot be profiled.")
        counts = [min(_MOST_QUERIES, count - first) for first in range(0, count, _MOST_QUERIES)]
        self._device, self._count = device, count
        self._sets = [device.handle.create_query_set(type="timestamp", count=n) for n in counts]
        self._buffer = device.buffer(8 * count, "QUERY_RESOLVE|COPY_SRC")

    def mark(self, encoder: Any, number: int) -> None:
        queries, index = self._sets[number // _MOST_QUERIES], number % _MOST_QUERIES
        writes = {"query_set": queries, "end_of_pass_write_index": index}
        encoder.begin_compute_pass(timestamp_writes=writes).end()

    def submit(self, encoder: Any) -> np.ndarray:
        """Runs the work, and gives the seconds from each mark to the next."""
        from wgpu.backends.wgpu_native._ffi import lib  # wgpu's Python API lacks the tick's length.

        for number, queries in enumerate(self._sets):
            offset = 8 * number * _MOST_QUERIES
            encoder.resolve_query_set(queries, 0, queries.count, self._buffer, offset)
        ticks = np.empty(self._count, np.int64)
        self._device.submit(encoder, [(self._buffer, ticks)])
        nanoseconds = lib.wgpuQueueGetTimestampPeriod(self._device.handle.queue._internal)
        return np.maximum(np.diff(ticks), 0) * nanoseconds * 1e-9


class DispatchTimer:
    def __init__(self, engine: VulkanEngine, inputs: Sequence[np.ndarray]) -> None:
        self._engine, self._device = engine, engine.device
        self._runs: list[np.ndarray] = []
        with self._device.in_use():
            workspace = Workspace(engine.executable)
            self._commands = workspace.commands(engine.plan(tuple(x.shape for x in inputs)))
            workspace.write(encoder := self._device.encoder(), inputs)
            self._device.submit(encoder)
            self._clock = Clock(self._device, len(self._commands) + 1)

    def run(self) -> None:
        """Make one more timed call."""
        with self._device.in_use():
            encoder = self._device.encoder()
            self._clock.mark(encoder, 0)
            for number, command in enumerate(self._commands, 1):
                record(encoder, [command])
                self._clock.mark(encoder, number)
            self._runs.append(self._clock.submit(encoder))

    def steps(self) -> list[StepSeconds]:
        """For each step, the sum of its dispatches' medians."""
        steps = [StepSeconds((), 0.0)] * len(self._engine.program.steps)
        for (dispatch, *_), seconds in zip(self._commands, np.median(self._runs, 0), strict=True):
            kernels, before = steps[dispatch.step]
            kernels = tuple(dict.fromkeys((*kernels, dispatch.kernel.name)))
            steps[dispatch.step] = StepSeconds(kernels, before + float(seconds))
        return steps


def copy_seconds(device: Device, size: int, calls: int = 5) -> float:
    """The median time of a plain copy of `size` bytes from one buffer to another."""
    with device.in_use():
        source, target = device.buffer(size), device.buffer(size)
        clock, encoder = Clock(device, calls + 1), device.encoder()
        for number in range(calls + 1):  # The first copy is not timed.
            encoder.copy_buffer_to_buffer(source, 0, target, 0, size)
            clock.mark(encoder, number)
        return float(statistics.median(clock.submit(encoder)))
