"""Finding the Vulkan adapters, and choosing one by a device's name."""

import contextlib
import functools
import os
from dataclasses import dataclass, field
from typing import Any

from octavo.engines.vulkan.tuning import Tuning, tuning_for
from octavo.errors import OctavoError

# wgpu's names for the kinds of adapter, and ours. The best is first.
_KINDS = {
    "DiscreteGPU": "discrete",
    "IntegratedGPU": "integrated",
    "VirtualGPU": "virtual",
    "Unknown": "unknown",
    "CPU": "software",
}


@dataclass(frozen=True)
class Adapter:
    device: str
    name: str
    kind: str
    driver: str
    handle: Any = field(compare=False, repr=False)

    @property
    def tuning(self) -> Tuning:
        limits = self.handle.limits
        threads = limits["max-compute-invocations-per-workgroup"]
        return tuning_for(self.kind, threads, limits["max-compute-workgroup-storage-size"])


def is_vulkan(device: object) -> bool:
    return isinstance(device, str) and device.partition(":")[0] == "vulkan"


def choose_adapter(device: str) -> Adapter:
    """`device` is "vulkan", or that with a colon and an adapter's number or a part of its name."""
    found, wanted = list_adapters(), device.partition(":")[2].strip().lower()
    for adapter in found:
        if adapter.device == f"vulkan:{wanted}" or (
            not wanted.isdigit() and wanted in adapter.name.lower()
        ):
            return adapter
    choices = ", ".join(f'"{adapter.device}" ({adapter.name})' for adapter in found)
    raise OctavoError(f"There is no adapter {device!r}. Use {choices}.")


def list_adapters() -> tuple[Adapter, ...]:
    """Every Vulkan adapter, the best first. It raises if there is none."""
    refuse_after_fork()
    if found := _enumerate():
        return found
    raise OctavoError(
        "No Vulkan driver was found. Install your GPU's, or Mesa's software driver (on Debian and "
        'Ubuntu, the package mesa-vulkan-drivers), or use device="cpu".'
    )


def refuse_after_fork() -> None:
    """A child has none of the driver's threads, and would wait for them forever."""
    if _first_process() != os.getpid():
        raise OctavoError(
            "This process was forked after its parent had used Vulkan, and no driver survives "
            'that. Start workers with multiprocessing\'s "spawn" method, or use device="cpu".'
        )


@functools.cache
def _first_process() -> int:
    return os.getpid()


@functools.cache
def _enumerate() -> tuple[Adapter, ...]:
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except ImportError as error:
        raise OctavoError(
            f'The Vulkan engine needs wgpu ({error}). Run: pip install "octavo[vulkan]"'
        ) from error
    with contextlib.suppress(RuntimeError):  # The program has started wgpu by itself.
        set_instance_extras(backends=["Vulkan"])  # Spares starting OpenGL's drivers.
    handles = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] == "Vulkan"]
    kinds = {x: _KINDS.get(x.info["adapter_type"], "unknown") for x in handles}
    handles.sort(key=lambda x: [*_KINDS.values()].index(kinds[x]))
    return tuple(
        Adapter(f"vulkan:{number}", x.info["device"], kinds[x], x.info["description"], x)
        for number, x in enumerate(handles)
    )
