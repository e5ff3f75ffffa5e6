"""A whole model as engines see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from octavo.program.dims import Condition, Dim, Shape, product
from octavo.program.interface import Input, Interface
from octavo.program.printing import listing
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
class Recomputation:
    """Other steps for the same outputs, from the same constants, with no activation rounded.

    `inputs` differ from the Program's only in their limits. `samples` names the size along which
    inputs and outputs may be cut into samples. If it is empty, the whole call is one.
    """

    inputs: tuple[Input, ...]
    temporaries: dict[str, Buffer]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    conditions: tuple[Condition, ...] = ()
    samples: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Steps that run in order over named buffers: inputs, constants and temporaries.

    `conditions` are what the model's layers need of the input sizes. Memory safety does not rest
    on them: the verifier derives its own. `tallies` is the buffer of all the stores' tallies,
    which starts as zeros. A sample that fills one is given to the `recomputation`.
    """

    interface: Interface
    constants: Mapping[str, np.ndarray]
    temporaries: dict[str, Buffer]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    conditions: tuple[Condition, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    tallies: Output | None = None
    recomputation: Recomputation | None = None

    def __str__(self) -> str:
        return listing(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Nodes go first, arguments before their users, or a long chain would recurse too deeply.
        steps = self.steps + (self.recomputation.steps if self.recomputation else ())
        return _rebuild, ([*map(expressions, steps)], vars(self))

    @property
    def results(self) -> tuple[Output, ...]:
        """All that an engine hands back."""
        return (*self.outputs, self.tallies) if self.tallies else self.outputs

    def recomputing(self) -> "Program":
        """The recomputation, as a Program."""
        own = self.recomputation
        assert own is not None
        interface = replace(self.interface, inputs=own.inputs)
        parts = own.temporaries, own.steps, own.outputs, own.conditions
        return Program(interface, self.constants, *parts)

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
