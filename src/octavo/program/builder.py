"""Assembles a Program step by step."""

from collections.abc import Sequence

import numpy as np

from octavo.program.dims import Condition, Shape, product
from octavo.program.interface import Input, Interface
from octavo.program.program import Buffer, Output, Program, input_buffer
from octavo.program.signature import Signature
from octavo.program.steps import Product, Recurrence, Step, reads, writes
from octavo.program.views import View, dense


class ProgramBuilder:
    """Hands out views of inputs, constants and temporaries. Append to `steps`, then `finish`."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.specs = tuple(inputs)
        self.inputs = [dense(input_buffer(i), x.dtype, x.shape) for i, x in enumerate(inputs)]
        self.constants: dict[str, np.ndarray] = {}
        self.temporaries: dict[str, Buffer] = {}
        self.steps: list[Step] = []
        self.conditions: list[Condition] = []
        self._lookalikes: dict[tuple[object, ...], list[str]] = {}

    def constant(self, array: np.ndarray | np.generic) -> View:
        """Equal arrays, such as the weights of a module called twice, are stored once."""
        array = np.asarray(array)
        sample = array.flat[:: array.size // 64 + 1].tobytes()
        names = self._lookalikes.setdefault((array.dtype, array.shape, sample), [])
        name = next((n for n in names if np.array_equal(self.constants[n], array)), None)
        if name is None:
            names.append(name := f"constant.{len(self.constants)}")
            self.constants[name] = np.array(array, order="C")
        return dense(name, array.dtype.name, array.shape)

    def temporary(self, dtype: str, shape: Shape, order: Sequence[int] = ()) -> View:
        name = f"temporary.{len(self.temporaries)}"
        self.temporaries[name] = Buffer(dtype, product(shape))
        return dense(name, dtype, shape, order)

    def finish(self, outputs: Sequence[View], interface: Interface | None = None) -> Program:
        """Each output is a whole row-major temporary. Whatever none of them needs is dropped."""
        used: set[str | None] = {view.buffer for view in outputs}
        kept: list[Step] = []
        for step in reversed(self.steps):
            if any(view.buffer in used for view in writes(step)):
                kept.append(step)
                used.update(view.buffer for view in reads(step) + writes(step))
                used.add(step.weight if isinstance(step, Product | Recurrence) else None)
        signature = Signature.positional([x.name for x in self.specs], len(outputs))
        return Program(
            interface or Interface(self.specs, (), signature),
            {name: array for name, array in self.constants.items() if name in used},
            {name: buffer for name, buffer in self.temporaries.items() if name in used},
            tuple(reversed(kept)),
            tuple(Output(str(view.buffer), view.dtype, view.shape) for view in outputs),
            tuple(self.conditions),
        )
