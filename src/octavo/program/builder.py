"""Assembles a Program step by step."""

from collections.abc import Sequence

import numpy as np

from octavo.program.analysis import needed_steps
from octavo.program.dims import Condition, Dim, Shape, product
from octavo.program.interface import Input, Interface
from octavo.program.program import Buffer, Output, Program, input_buffer
from octavo.program.signature import Signature
from octavo.program.steps import Product, Recurrence, Step, reads, stores, writes
from octavo.program.views import View, dense

_TALLIES = "tallies"


class ProgramBuilder:
    """Hands out views of inputs, constants and temporaries. Append to `steps`, then `finish`."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.specs = tuple(inputs)
        self.inputs = [dense(input_buffer(i), x.dtype, x.shape) for i, x in enumerate(inputs)]
        self.constants: dict[str, np.ndarray] = {}
        self.temporaries: dict[str, Buffer] = {}
        self.steps: list[Step] = []
        self.conditions: list[Condition] = []
        self.samples: str | None = None  # The size that counts them.
        self._slots: Dim = 0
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

    def share_constants(self, other: "ProgramBuilder") -> None:
        self.constants, self._lookalikes = other.constants, other._lookalikes

    def temporary(self, dtype: str, shape: Shape, order: Sequence[int] = ()) -> View:
        name = f"temporary.{len(self.temporaries)}"
        self.temporaries[name] = Buffer(dtype, product(shape))
        return dense(name, dtype, shape, order)

    def slots(self, count: Dim) -> View:
        """Room for a tally, in the one buffer that they all share."""
        start, self._slots = self._slots, self._slots + count
        self.temporaries[_TALLIES] = Buffer("int32", self._slots)
        return View(_TALLIES, "int32", (count,), (1,), start)

    def finish(self, outputs: Sequence[View], interface: Interface | None = None) -> Program:
        """Each output is a whole row-major temporary. Whatever none of them needs is dropped."""
        used: set[str | None] = {_TALLIES, *(view.buffer for view in outputs)}
        kept = [self.steps[number] for number in needed_steps(self.steps, used)]
        for step in kept:
            used.update(view.buffer for view in reads(step) + writes(step))
            used.add(step.weight if isinstance(step, Product | Recurrence) else None)
        tallied = (x.tally.slots.shape[0] for step in kept for x in stores(step) if x.tally)
        assert sum(tallied) == self._slots, "a pass has dropped a tally"
        signature = Signature.positional([x.name for x in self.specs], len(outputs))
        return Program(
            interface or Interface(self.specs, (), signature),
            {name: array for name, array in self.constants.items() if name in used},
            {name: buffer for name, buffer in self.temporaries.items() if name in used},
            tuple(kept),
            tuple(Output(str(view.buffer), view.dtype, view.shape) for view in outputs),
            tuple(self.conditions),
            tallies=Output(_TALLIES, "int32", (self._slots,)) if self._slots != 0 else None,
        )
