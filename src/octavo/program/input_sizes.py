"""Read the free sizes from the shapes of a call's inputs, and check them against an Interface."""

from collections.abc import Iterable, Sequence

from octavo.errors import OctavoError
from octavo.program.dims import Condition, Sizes, evaluate, symbol_name, symbols
from octavo.program.interface import Input, Interface


def read_sizes(interface: Interface, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The value of each symbol. Raises an OctavoError that names the input which does not fit."""
    pairs = list(zip(interface.inputs, shapes, strict=True))
    sizes: dict[str, int] = {}
    for expected, shape in pairs:
        if len(shape) != len(expected.shape):
            raise _misfit(expected, shape, f"it must have {len(expected.shape)} dimensions")
        for dim, size in zip(expected.shape, shape, strict=True):
            if name := symbol_name(dim):
                sizes.setdefault(name, size)
    for expected, shape in pairs:
        for axis, (dim, size) in enumerate(zip(expected.shape, shape, strict=True)):
            if size != (wanted := evaluate(dim, sizes)):
                origin = "" if isinstance(dim, int) else f", which is {dim}"
                raise _misfit(expected, shape, f"its axis {axis} must have size {wanted}{origin}")
    check_conditions(interface.conditions, sizes)
    return sizes


def check_conditions(conditions: Iterable[Condition], sizes: Sizes) -> None:
    for condition in conditions:
        if not condition.holds(sizes):
            names = sorted(symbols(condition.left) | symbols(condition.right))
            given = " and ".join(f"{name} is {sizes[name]}" for name in names)
            source = f" ({condition.source})" if condition.source else ""
            raise OctavoError(
                f"{given}, but the model needs "
                f"{condition.left} {condition.relation} {condition.right}{source}. "
                "Give inputs of other sizes."
            )


def _misfit(expected: Input, shape: Sequence[int], cause: str) -> OctavoError:
    return OctavoError(
        f"{expected.name} has shape {tuple(shape)}, but {cause}. Reshape or resize it."
    )
