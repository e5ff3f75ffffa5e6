"""Runs a Program on a Vulkan adapter: one submit for each inference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.engines.engine import Engine, Shapes
from octavo.engines.faults import failed_check
from octavo.engines.plan_cache import PlanCache
from octavo.engines.vulkan.arrays import DeviceArray
from octavo.engines.vulkan.device import OutOfMemory, open_device
from octavo.engines.vulkan.executable import Executable, Plan
from octavo.engines.vulkan.float64 import without_float64
from octavo.engines.vulkan.tuning import Tuning
from octavo.engines.vulkan.workspace import Workspace, record
from octavo.errors import OctavoError
from octavo.program.program import Program, input_buffer
from octavo.program.verify import verify

_MOST_PLANS = 256


class VulkanEngine(Engine):
    """Any number of threads may call one engine. They take turns on the adapter.

    With `exact`, every elementwise float has the CPU's bits, and not only those behind an integer.
    """

    def __init__(
        self,
        program: Program,
        device: str = "vulkan",
        exact: bool = False,
        tuning: Tuning | None = None,
    ) -> None:
        verify(program)
        super().__init__(program := without_float64(program))
        self.device = open_device(device)
        self.adapter, self._settings = self.device.adapter, (device, exact, tuning)
        self._plans: PlanCache[Plan] = PlanCache(_MOST_PLANS)
        with self.device.in_use():
            self.executable = Executable(program, self.device, tuning or self.adapter.tuning, exact)
            self._workspace = Workspace(self.executable)

    def __reduce__(self) -> tuple[Any, ...]:
        return VulkanEngine, (self.program, *self._settings)

    def plan(self, shapes: Shapes) -> Plan:
        if shapes not in self._plans:
            plan = self.executable.plan(self.sizes(shapes), self.budget)
            self._plans.add(shapes, plan, on_clear=self._workspace.forget)
        return self._plans[shapes]

    def _alike(self, program: Program) -> "VulkanEngine":
        return VulkanEngine(program, *self._settings)

    def _execute(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        try:
            with self.device.in_use():
                plan = self.plan(tuple(array.shape for array in inputs))
                outputs = [np.empty(shape, dtype) for shape, dtype in plan.outputs]
                self._submit(plan, inputs, outputs)
        except OutOfMemory:
            with self.device.in_use():
                self._workspace.let_go()
            raise
        return outputs

    def run_on_device(self, inputs: Sequence[np.ndarray | DeviceArray]) -> list[DeviceArray]:
        """As `run`, but the results stay on the adapter, and the engine keeps little memory.

        It does not wait for them, unless the program has checks.
        """
        given = {input_buffer(i): x for i, x in enumerate(inputs) if isinstance(x, DeviceArray)}
        if [x.dtype for x in inputs] != self._dtypes or any(
            x.device is not self.device for x in given.values()
        ):
            raise OctavoError(f"The inputs have other dtypes, or are not on {self.adapter.device}.")
        buffers, workspace = {name: x.buffer for name, x in given.items()}, self._workspace
        with self.device.in_use(), workspace.borrowing(buffers):
            plan = self.plan(tuple(array.shape for array in inputs))
            self._submit(plan, inputs, [])
            return [
                DeviceArray(self.device, workspace.buffer(output.buffer), dtype, shape)
                for output, (shape, dtype) in zip(self.program.results, plan.outputs, strict=True)
            ]

    def _submit(
        self, plan: Plan, inputs: Sequence[np.ndarray | DeviceArray], outputs: Sequence[np.ndarray]
    ) -> None:
        workspace = self._workspace
        commands, encoder = workspace.commands(plan), self.device.encoder()
        workspace.write(encoder, inputs)
        workspace.clear_unfilled(encoder, plan)
        names = (output.buffer for output in self.program.results)
        wanted = [(workspace.buffer(name), x) for name, x in zip(names, outputs, strict=False)]
        fault = np.zeros(1, np.int32)
        if workspace.fault:
            encoder.clear_buffer(workspace.fault)
            wanted.append((workspace.fault, fault))
        record(encoder, commands)
        self.device.submit(encoder, wanted)
        if fault[0]:
            arrays = [x.read() if isinstance(x, DeviceArray) else x for x in inputs]
            step, node = self.executable.checks[~fault[0]]
            raise failed_check(self.program, step, node, arrays, plan.sizes)
