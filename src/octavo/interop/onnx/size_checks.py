"""Make an exported file fail on the sizes that its graph is not for, such as another branch's."""

from functools import cache, reduce
from typing import Any

from octavo.interop.onnx.assertions import Assertion
from octavo.program.dims import Atom, Dim, symbol_name
from octavo.program.interface import Interface


def insert_size_checks(graph: Any, interface: Interface) -> None:
    check = Assertion("input_sizes_do_not_suit_the_model")
    op, sizes, others = check.op, {}, []
    for value, spec in zip(graph.inputs, interface.inputs, strict=True):
        for axis, dim in enumerate(spec.shape):
            if (name := symbol_name(dim)) and name not in sizes:
                sizes[name] = value, axis
            elif not isinstance(dim, int):
                others.append((value, axis, dim))

    def size(value: Any, axis: int) -> Any:
        return op("Shape", value, start=axis, end=axis + 1)

    @cache
    def atom(part: Atom) -> Any:
        if isinstance(part, str):
            return size(*sizes[part])
        kind, a, b = part[0], number(part[1]), number(part[2])
        if kind != "//":
            return op(kind.title(), a, b)
        b = op("Add", b, check.as_integer(op("Equal", b, number(0))))  # Of an empty tensor.
        return op("Div", op("Sub", a, op("Mod", a, b)), b)

    @cache
    def number(dim: Dim) -> Any:
        if isinstance(dim, int):
            return op("Constant", value_ints=[dim])
        terms = (joined("Mul", [number(factor), *map(atom, atoms)]) for atoms, factor in dim.terms)
        return joined("Add", [*terms])

    def joined(kind: str, values: list[Any]) -> Any:
        return reduce(lambda a, b: op(kind, a, b), values)

    facts = [op("Equal", size(value, axis), number(dim)) for value, axis, dim in others]
    for each in interface.conditions:
        kind = "GreaterOrEqual" if each.relation == ">=" else "Equal"
        fact = op(kind, number(each.left), number(each.right))
        facts.append(op("Not", fact) if each.relation == "!=" else fact)
    if facts:
        check.require(graph, joined("And", facts))
