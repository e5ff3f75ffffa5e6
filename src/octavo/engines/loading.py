"""From a saved file or a Program to an engine."""

import os

from octavo.engines.engine import Engine
from octavo.engines.vulkan.adapters import is_vulkan
from octavo.errors import OctavoError
from octavo.program.file import read_program
from octavo.program.program import Program


def load(path: str | os.PathLike[str], device: str = "cpu", threads: int | None = None) -> Engine:
    """Open a saved model, which is then called as the float model was. Needs no torch.

    `device` is "cpu", "vulkan" for a GPU ("vulkan:1" or "vulkan:intel" chooses among several), or
    "reference" for the slow NumPy engine that defines the bits.
    `threads` defaults to `OCTAVO_THREADS`, or else to the cores that this process may use.
    """
    return create_engine(read_program(path, keep_open=True), device, threads)


def create_engine(
    program: Program, device: str = "cpu", threads: int | None = None, exact: bool = False
) -> Engine:
    """`exact` asks a GPU for the CPU's bits in elementwise floats too, and not only in integers."""
    # Each engine is imported on demand, so that none needs another's libraries.
    if device == "cpu":
        from octavo.engines.cpu.engine import CpuEngine

        return CpuEngine(program, threads)
    if device == "reference":
        from octavo.engines.reference.engine import ReferenceEngine

        return ReferenceEngine(program)
    if is_vulkan(device):
        from octavo.engines.vulkan.engine import VulkanEngine

        return VulkanEngine(program, device, exact)
    raise OctavoError(f'There is no device {device!r}. Use "cpu", "vulkan" or "reference".')
