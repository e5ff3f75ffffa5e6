"""What all engines share: binding a call, and checking its dtypes and shapes."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.engines.budget import Budget
from octavo.engines.recomputing import any_full, mend
from octavo.errors import OctavoError
from octavo.program.dims import Sizes, evaluate
from octavo.program.input_limits import check_limits, has_limits
from octavo.program.input_sizes import check_conditions, read_sizes
from octavo.program.program import Program
from octavo.program.verify import verify

Shapes = tuple[tuple[int, ...], ...]

_OTHER_FLOATS = ("float16", "bfloat16", "float64")


class Engine(ABC):
    """Runs a Program. Call it as the float model was called, with NumPy arrays or torch tensors."""

    _recomputing: "Engine | None" = None

    def __init__(self, program: Program) -> None:
        self.program = program
        self._obligations = verify(program)
        self.budget = Budget(program)
        self._dtypes = [np.dtype(spec.dtype) for spec in program.interface.inputs]
        self._signature = program.interface.signature
        inputs = list(enumerate(program.interface.inputs))
        self._limited = [(index, spec) for index, spec in inputs if has_limits(spec)]
        # A model takes and gives its own dtypes, also where the Program has them in float32.
        self._own_inputs, self._own_outputs = (
            {index: dtype for index, dtype in enumerate(dtypes) if dtype in _OTHER_FLOATS}
            for dtypes in (self._signature.input_dtypes, self._signature.output_dtypes)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, torch = self._signature.bind(args, kwargs), None
        for index, value in enumerate(inputs):
            if type(value) is not np.ndarray or self._own_inputs:
                torch = sys.modules.get("torch") if hasattr(value, "numpy") else torch
                inputs[index] = self._to_numpy(index, value)
        outputs: list[Any] = self.run(inputs)
        if torch is not None:
            outputs = [torch.from_numpy(x) for x in outputs]
        for index, dtype in self._own_outputs.items():
            if torch is not None:
                outputs[index] = outputs[index].to(getattr(torch, dtype))
            elif dtype != "bfloat16":  # NumPy has none.
                outputs[index] = outputs[index].astype(dtype, copy=False)
        return self._signature.build(outputs)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Flat inputs to flat outputs, which are new arrays."""
        if len(inputs) != len(self._dtypes):
            raise OctavoError(f"The model takes {len(self._dtypes)} tensors, not {len(inputs)}.")
        arrays = [*inputs]
        try:
            for index, dtype in enumerate(self._dtypes):
                array = arrays[index]
                if not isinstance(array, np.ndarray) or array.dtype != dtype:
                    raise self._wrong_dtype(index, getattr(array, "dtype", type(array).__name__))
                # Native code trusts the shape, which a subclass could misstate.
                if type(array) is not np.ndarray or not array.flags.c_contiguous:
                    arrays[index] = np.asarray(array, order="C")
            for index, spec in self._limited:
                check_limits(spec, arrays[index])
            results = self._execute(arrays)
            if self.program.tallies is None:
                return results
            if not any_full(results[-1]):
                return results[:-1]
            sizes = self.sizes([array.shape for array in arrays])
            return mend(self.program, arrays, results, sizes, self.run, self._recompute)
        except MemoryError as error:
            shapes = ", ".join(str(array.shape) for array in arrays)
            raise OctavoError(
                f"Inputs of shape {shapes} need more memory than is free. Use smaller batches."
            ) from error

    def stays_in_range(self, inputs: list[np.ndarray]) -> bool:
        """Whether no sample of these contiguous inputs would be recomputed."""
        return self.program.tallies is None or not any_full(self._execute(inputs)[-1])

    def _recompute(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Most engines never need these kernels, so they are made at the first such sample."""
        if self._recomputing is None:
            self._recomputing = self._alike(self.program.recomputing())
        return self._recomputing.run(inputs)

    @abstractmethod
    def _alike(self, program: Program) -> "Engine":
        """An engine for `program` with the same settings."""

    @abstractmethod
    def _execute(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """The Program's `results`, from contiguous inputs whose shapes `sizes` has yet to check."""

    def sizes(self, shapes: Sequence[tuple[int, ...]]) -> Sizes:
        """The value of each symbol, after checking that the model takes these shapes."""
        sizes = read_sizes(self.program.interface, shapes)
        check_conditions(self.program.conditions, sizes)
        check_conditions(
            (x.condition for x in self._obligations if evaluate(x.extent, sizes)), sizes
        )
        self.budget.check_operations(sizes)
        return sizes

    def _to_numpy(self, index: int, value: Any) -> Any:
        own, dtype = self._own_inputs.get(index), self._dtypes[index]
        converts = own is not None and dtype.kind == "f" and _dtype_name(value) in (own, "float32")
        if not hasattr(value, "numpy"):
            return value.astype(dtype, copy=False) if converts else value
        try:
            if converts:
                value = value.double() if dtype == np.float64 else value.float()
            return value.numpy(force=True)
        except (TypeError, RuntimeError) as error:
            raise self._wrong_dtype(index, f"{_dtype_name(value)} ({error})") from error

    def _wrong_dtype(self, index: int, given: object) -> OctavoError:
        spec = self.program.interface.inputs[index]
        return OctavoError(
            f"{spec.name} is {given}, but the model takes a {spec.dtype} array. Convert it."
        )


def _dtype_name(value: Any) -> str:
    return str(getattr(value, "dtype", "")).removeprefix("torch.")
