"""A whole model as engines see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from octavo.program.dims import Condition, Dim, Shape, product
from octavo.program.interface import Interface
from octavo.program.steps import Step, expressions


@dataclass(frozen=True)
class Buffer:
    dtype: str
    size: Dim


@dataclass(frozen=True)
class Output:
    """A temporary that is handed to the caller, in row-major order."""

    buffer: str
    dtype: str
    shape: Shape


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Steps that run in order over named buffers: inputs, constants and temporaries.

    `conditions` are what the model's layers need of the input sizes. Memory safety does not rest
    on them: the verifier derives its own.
    """

    interface: Interface
    constants: Mapping[str, np.ndarray]
    temporaries: dict[str, Buffer]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    conditions: tuple[Condition, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        # Nodes go first, arguments before their users, or a long chain would recurse too deeply.
        return _rebuild, ([*map(expressions, self.steps)], vars(self))

    def buffers(self) -> dict[str, Buffer]:
        inputs = enumerate(self.interface.inputs)
        return {
            **{input_buffer(i): Buffer(x.dtype, product(x.shape)) for i, x in inputs},
            **{name: Buffer(x.dtype.name, x.size) for name, x in self.constants.items()},
            **self.temporaries,
        }


def _rebuild(_: object, fields: dict[str, Any]) -> Program:
    return Program(**fields)


def input_buffer(index: int) -> str:
    return f"input.{index}"
