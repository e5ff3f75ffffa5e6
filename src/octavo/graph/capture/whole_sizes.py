"""Compute a size in integers if it comes from a stride, or a fraction as in `math.ceil(n / 2)`."""

import operator
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import GraphModule, Node

from octavo.graph.capture.formulas import Translator
from octavo.program.dims import Atom, Dim, Shape, symbol_name

_OPERATORS = {"//": operator.floordiv, "min": torch.sym_min, "max": torch.sym_max}


def make_sizes_whole(
    module: GraphModule, shapes: tuple[Shape, ...], translator: Translator
) -> None:
    """`shapes` are those of the graph's inputs."""
    graph = module.graph
    homes = {
        symbol_name(dim): (node, axis)
        for node, shape in zip(graph.nodes, shapes, strict=False)
        for axis, dim in enumerate(shape)
    }

    def replace(node: Node, size: Dim) -> None:
        def call(target: Any, *args: Any) -> Node:
            made = graph.call_function(target, args)
            made.meta = {key: value for key, value in node.meta.items() if key != "val"}
            return made

        def atom(value: Atom) -> Node:
            if isinstance(value, str):
                return call(torch.ops.aten.sym_size.int, *homes[value])
            return call(_OPERATORS[value[0]], formula(value[1]), formula(value[2]))

        def formula(dim: Dim) -> Any:
            if isinstance(dim, int):
                return dim
            terms = [
                chain(operator.mul, [factor, *map(atom, atoms)]) for atoms, factor in dim.terms
            ]
            return chain(operator.add, terms)

        def chain(target: Any, operands: list[Any]) -> Any:
            return reduce(partial(call, target), operands)

        with graph.inserting_before(node):
            node.replace_all_uses_with(formula(size))

    for node in list(graph.nodes):
        value, sources = node.meta.get("val"), node.all_input_nodes
        is_stride = node.target is torch.ops.aten.sym_stride.int
        if isinstance(value, torch.SymInt) and (is_stride or any(map(_is_fraction, sources))):
            try:
                size = translator.dim(value.node.expr)
            except (KeyError, ValueError):
                continue
            if not isinstance(size, int):
                replace(node, size)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


def _is_fraction(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymFloat)
