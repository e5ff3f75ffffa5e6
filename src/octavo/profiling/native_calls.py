"""Finds the native calls in one call of a model: one, or several where PyTorch runs between."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from octavo.engines.cpu.engine import CpuEngine
from octavo.engines.engine import Engine, Shapes
from octavo.engines.vulkan.engine import VulkanEngine
from octavo.errors import OctavoError

Timeable: TypeAlias = CpuEngine | VulkanEngine


@dataclass(frozen=True)
class NativeCall:
    """Calls of one engine on the same shapes are equal, and are timed as one."""

    engine: Timeable
    shapes: Shapes
    inputs: tuple[np.ndarray, ...] = field(compare=False)


def engines_of(model: Any) -> list[Timeable]:
    """A loaded model is an engine. A quantized module holds one in each of its native parts."""
    parts = model.modules() if hasattr(model, "programs") else ()
    engines = [model] if isinstance(model, Engine) else [x.engine for x in parts if _has_engine(x)]
    if not engines:
        raise OctavoError(
            f"This {type(model).__name__} has no native steps to profile. "
            "Pass the model that octavo.quantize, octavo.convert or octavo.load returned. That is "
            "`.model` of a pipeline and `[0].model` of a sentence model, with tokenized inputs."
        )
    if not all(isinstance(engine, Timeable) for engine in engines):
        raise OctavoError(
            'The reference engine cannot be profiled. Load the model with device="cpu" or "vulkan".'
        )
    return engines  # type: ignore[return-value]


def _has_engine(module: Any) -> bool:
    return isinstance(vars(module).get("engine"), Engine)


def record_calls(engines: Sequence[Timeable], call: Callable[[], object]) -> list[NativeCall]:
    calls: list[NativeCall] = []
    thread = threading.get_ident()

    def run(engine: Timeable, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = type(engine).run(engine, inputs)
        if threading.get_ident() == thread:
            copies = tuple(array.copy() for array in inputs)
            calls.append(NativeCall(engine, tuple(array.shape for array in copies), copies))
        return outputs

    try:
        for engine in engines:
            vars(engine)["run"] = partial(run, engine)
        call()
    finally:
        for engine in engines:
            vars(engine).pop("run", None)
    if not calls:
        raise OctavoError(
            "This call ran wholly in PyTorch, so it has no native steps to profile. "
            "Pass inputs like those of calibration."
        )
    return calls
