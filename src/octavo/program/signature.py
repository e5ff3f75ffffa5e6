"""How a Python call maps to a model's flat inputs, and its flat outputs back to a result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from octavo.errors import OctavoError
from octavo.program import structure
from octavo.program.cached import cached_property
from octavo.program.structure import Group, Slot, Structure

_NOT_TENSORS = frozenset(structure.JSON_TYPES)


@dataclass(frozen=True)
class Parameter:
    """One parameter of `forward`. It is optional if leaving it out gives what was captured."""

    name: str
    structure: Structure
    optional: bool = False


@dataclass(frozen=True)
class Signature:
    """`positions` names the parameters that may be given by position, in order.

    The dtypes are the float model's, as torch names them ("bfloat16"), or empty if unknown.
    """

    parameters: tuple[Parameter, ...]
    positions: tuple[str, ...]
    output: Structure
    output_dtypes: tuple[str, ...] = ()
    input_dtypes: tuple[str, ...] = ()

    @classmethod
    def positional(cls, input_names: Sequence[str], output_count: int) -> "Signature":
        """Plain tensors in, and one tensor or a tuple of them out."""
        several = Group("tuple", tuple(range(output_count)), (Slot(),) * output_count)
        parameters = tuple(Parameter(name, Slot()) for name in input_names)
        return cls(parameters, tuple(input_names), Slot() if output_count == 1 else several)

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(
            name
            for parameter in self.parameters
            for name in structure.slot_names(parameter.structure, parameter.name)
        )

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        names = structure.slot_names(self.output, "output")
        return tuple(name.removeprefix("output.") for name in names)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The input tensors of a call, in the order of `input_names`."""
        if (
            not kwargs
            and len(args) == self._plain_count
            and _NOT_TENSORS.isdisjoint(map(type, args))
        ):
            return [*args]
        given = self._by_name(args, kwargs) if args else kwargs
        tensors: list[Any] = []
        needed, optional = self._by_need
        for name, shape in needed.items():
            if name not in given:
                raise OctavoError(f"{name} is missing. It was given in calibration, so pass it.")
            structure.take_apart(shape, given[name], name, tensors)
        if len(given) > len(needed):
            for name in given.keys() - needed.keys():
                if name not in optional:
                    raise OctavoError(
                        f"{name} was not given in calibration, so the quantized model cannot take "
                        "it. Leave it out, or quantize again with batches that have it."
                    )
                structure.take_apart(optional[name], given[name], name, tensors)
        return tensors

    def build(self, flat_outputs: Sequence[Any], own_classes: bool = False) -> Any:
        """The model's result. An instance of a class is a dict, unless `own_classes` is set."""
        if type(self.output) is Slot and not self.output.is_number:
            return flat_outputs[0]
        return structure.put_together(self.output, iter(flat_outputs), own_classes)

    def to_data(self) -> dict[str, Any]:
        return {
            "parameters": [
                {"name": p.name, "holds": structure.to_data(p.structure), "optional": p.optional}
                for p in self.parameters
            ],
            "positions": list(self.positions),
            "output": structure.to_data(self.output),
            "output_dtypes": list(self.output_dtypes),
            "input_dtypes": list(self.input_dtypes),
        }

    @classmethod
    def from_data(cls, data: Any) -> "Signature":
        try:
            parameters = tuple(
                Parameter(p["name"], structure.from_data(p["holds"]), p["optional"] is True)
                for p in data["parameters"]
            )
            output = structure.from_data(data["output"])
            dtypes = tuple(data["output_dtypes"]), tuple(data["input_dtypes"])
            signature = cls(parameters, tuple(data["positions"]), output, *dtypes)
            signature._check()
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise OctavoError(f"The model's signature is damaged: {error!r}.") from error
        return signature

    def _check(self) -> None:
        names = [parameter.name for parameter in self.parameters]
        texts = (*names, *self.positions, *self.output_dtypes, *self.input_dtypes)
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("a name is not a string")
        if len(set(names)) < len(names) or len(set(self.positions)) < len(self.positions):
            raise ValueError("a parameter is named twice")
        if any(any(structure.slot_names(x, "tensor")) for x in self._by_need[1].values()):
            raise ValueError("an optional parameter holds a tensor")
        if len(self.output_dtypes) not in (0, len(self.output_names)):
            raise ValueError("the outputs and their dtypes differ in number")
        if len(self.input_dtypes) not in (0, len(self.input_names)):
            raise ValueError("the inputs and their dtypes differ in number")

    @cached_property
    def _plain_count(self) -> int | None:
        """How many tensors the model takes, if that is all and they are its first arguments."""
        needed = self._by_need[0]
        is_plain = all(isinstance(x, Slot) for x in needed.values())
        return len(needed) if is_plain and (*needed,) == self.positions[: len(needed)] else None

    @cached_property
    def _by_need(self) -> tuple[dict[str, Structure], dict[str, Structure]]:
        return (
            {p.name: p.structure for p in self.parameters if not p.optional},
            {p.name: p.structure for p in self.parameters if p.optional},
        )

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positions):
            raise OctavoError(
                f"The model takes {len(self.positions)} positional arguments "
                f"({', '.join(self.positions)}), but was given {len(args)}."
            )
        given = dict(zip(self.positions, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise OctavoError(f"{name} was given both by position and by name.")
            given[name] = value
        return given
