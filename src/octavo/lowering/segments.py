"""Cut a graph around the ops that cannot be lowered.

The result is a *driver*: a graph that runs those *foreign* ops in PyTorch, and calls one Program
for each stretch of ops between them. Only tensors enter a Program. Constants, dequantize nodes and
arithmetic on sizes are *repeated* wherever they are read, so that integers cross a cut and a
product after it still sees its quantized operands.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from octavo.graph.capture import CapturedGraph
from octavo.graph.capture.values import dtype_name
from octavo.lowering.context import Unsupported
from octavo.lowering.lower import lower
from octavo.program import dims
from octavo.program.dims import Shape
from octavo.program.interface import Input, Interface
from octavo.program.program import Program
from octavo.program.signature import Signature
from octavo.program.views import ITEM_SIZES

_SIZE = torch.ops.aten.sym_size.int


class ForeignOp(NamedTuple):
    path: str
    op: str
    reason: str


class _Port(NamedTuple):
    """An input of a segment: a tensor, or with `axis` an empty tensor as long as that axis."""

    node: Node
    axis: int | None = None


@dataclass(frozen=True)
class _Segment:
    ports: list[_Port]
    outputs: list[Node]
    program: Program


def size_carrier(tensor: Tensor, axis: int) -> Tensor:
    """Brings one size into a Program at no cost."""
    return torch.empty(tensor.shape[axis], 0, dtype=torch.float32)


def lower_in_segments(
    reference: CapturedGraph, first: Unsupported, runner: Callable[[Program], nn.Module]
) -> tuple[CapturedGraph, list[ForeignOp]]:
    """The driver and its foreign ops. `first` is what `lower` raised for the whole graph.

    `runner` makes the module that runs a Program on flat tensors.
    """
    cutter = _Cutter(reference)
    cutter.blame(first)
    while failure := cutter.cut():
        if not cutter.blame(failure):
            raise failure
    ops = [
        ForeignOp(node.meta.get("path", ""), _op_name(node), cutter.reasons.get(node, _FOLLOWS))
        for node in cutter.pieces
        if isinstance(node, Node) and hasattr(node.target, "namespace") and not _is_repeated(node)
    ]
    return cutter.driver(runner), ops


_FOLLOWS = "it reads a value that only PyTorch can hold"


class _Cutter:
    def __init__(self, reference: CapturedGraph) -> None:
        self.reference = reference
        self.inputs = list(reference.graph.find_nodes(op="placeholder"))
        self.reasons: dict[Node, str] = {}
        self.pieces: list[Node | _Segment] = []
        self._foreign: set[Node] = set()
        self._specs: dict[Node, Input] = {}
        self._lowered: dict[tuple[Node, ...], _Segment] = {}

    def blame(self, failure: Unsupported) -> bool:
        """Leave the op that failed to PyTorch. Returns whether that is news."""
        node: Any = failure.node.meta.get("original", failure.node)
        if node.target is operator.getitem:
            node = node.args[0]
        is_news = node.op == "call_function" and node not in self.reasons
        if is_news:
            self.reasons[node] = failure.reason
        return is_news

    def cut(self) -> Unsupported | None:
        """Fill `pieces`, or return the failure of the next op that turns out to be foreign."""
        self._foreign = self._find_foreign()
        self._specs = dict(zip(self.inputs, self.reference.interface.inputs, strict=True))
        self.pieces = []
        for is_foreign, run in groupby(self._work(), self._foreign.__contains__):
            nodes = tuple(run)
            if is_foreign:
                self.pieces += nodes
                self._specs.update(_recorded_specs(nodes))
                continue
            try:
                segment = self._lowered.get(nodes) or self._lower(nodes)
            except Unsupported as failure:
                return failure
            self._lowered[nodes] = segment
            self.pieces.append(segment)
            for node, output in zip(segment.outputs, segment.program.outputs, strict=True):
                self._specs[node] = Input(_label(node), output.dtype, output.shape)
        return None

    def driver(self, runner: Callable[[Program], nn.Module]) -> CapturedGraph:
        graph, runners = Graph(), dict[str, nn.Module]()
        copies = {node: graph.node_copy(node) for node in self.inputs}

        def copy(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
                copies[node].meta = {"path": node.meta.get("path", "")}
            return copies[node]

        for piece in self.pieces:
            if isinstance(piece, Node):
                copy(piece)
                continue
            args = tuple(
                copy(node)
                if axis is None
                else graph.call_function(size_carrier, (copy(node), axis))
                for node, axis in piece.ports
            )
            runners[name := f"segment_{len(runners)}"] = runner(piece.program)
            results = graph.call_module(name, args)
            for index, node in enumerate(piece.outputs):
                copies[node] = graph.call_function(operator.getitem, (results, index))
        copy(self.reference.graph.output_node())
        for node in self.inputs:
            copies[node].meta = {}
        driver = CapturedGraph(self._constants(graph) | runners, graph, "Driver")
        driver.meta["interface"] = self.reference.interface
        return driver

    def _find_foreign(self) -> set[Node]:
        """The ops that failed, and all that read a number, tuple or dtype that no Program takes."""
        foreign: set[Node] = set()
        stranded: set[Node] = set()
        for node in self.reference.graph.nodes:
            dtype = node.meta.get("dtype")
            is_odd = dtype is not None and dtype_name(dtype) not in ITEM_SIZES
            is_stuck = node.target is not _SIZE and not stranded.isdisjoint(node.all_input_nodes)
            if node.op == "call_function" and (node in self.reasons or is_odd or is_stuck):
                foreign.add(node)
            if is_odd or (node in foreign and not _recorded_dims(node)):
                stranded.add(node)
        return foreign

    def _work(self) -> Iterator[Node]:
        """The nodes that run once, in order. An op's results are unpacked right after it."""
        for node in self.reference.graph.nodes:
            is_op = node.op == "call_function" and node.target is not operator.getitem
            if is_op and (node in self._foreign or not _is_repeated(node)):
                yield node
                yield from (user for user in node.users if user.target is operator.getitem)

    def _lower(self, nodes: tuple[Node, ...]) -> _Segment:
        graph, inside = Graph(), set(nodes)
        ports: dict[_Port, Node] = {}
        copies: dict[Node, Node] = {}

        def port(key: _Port) -> Node:
            if key not in ports:
                with graph.inserting_after(next(reversed(ports.values()), None) or graph._root):
                    ports[key] = graph.placeholder(f"input_{len(ports)}")
                if key.axis is None:
                    ports[key].meta["level"] = key.node.meta.get("level")
            return ports[key]

        def is_outside(node: Node) -> bool:
            return node not in inside and (node in self._foreign or not _is_repeated(node))

        def copy(node: Any) -> Node:
            if node in copies:
                return copies[node]
            if is_outside(node):
                return port(_Port(node))
            if node.target is _SIZE and is_outside(node.args[0]):
                copies[node] = graph.call_function(_SIZE, (port(_Port(*node.args)), 0))
            else:
                copies[node] = graph.node_copy(node, copy)
            copies[node].meta = node.meta | {"original": node}
            return copies[node]

        outputs = [node for node in nodes if self._is_read_outside(node, inside)]
        for node in nodes:
            copy(node)
        graph.output(tuple(map(copy, outputs)))
        for home in self._missing_homes([self._spec(key).shape for key in ports]):
            port(home)
        specs = tuple(map(self._spec, ports))
        signature = Signature.positional([node.name for node in ports.values()], len(outputs))
        module = CapturedGraph(self._constants(graph), graph, "Segment")
        module.meta["interface"] = Interface(specs, (), signature)
        module.meta["sample_size"] = self.reference.meta.get("sample_size")
        return _Segment(list(ports), outputs, lower(module))

    def _is_read_outside(self, node: Node, inside: set[Node]) -> bool:
        return any(
            self._is_read_outside(user, inside)
            if _is_repeated(user) and user not in self._foreign
            else user not in inside
            for user in node.users
        )

    def _spec(self, port: _Port) -> Input:
        spec = self._specs[port.node]
        if port.axis is None:
            return spec
        return Input(f"the size of {spec.name}", "float32", (spec.shape[port.axis], 0))

    def _missing_homes(self, shapes: Sequence[Shape]) -> Iterator[_Port]:
        """A Program reads each symbol from an axis that has just that size."""
        sizes = [size for shape in shapes for size in shape]
        missing = set().union(*map(dims.symbols, sizes)) - set(map(dims.symbol_name, sizes))
        for node, spec in self._specs.items():
            for axis, size in enumerate(spec.shape):
                if (name := dims.symbol_name(size)) in missing:
                    missing.remove(name)
                    yield _Port(node, axis)

    def _constants(self, graph: Graph) -> dict[str, Any]:
        targets = (str(node.target) for node in graph.nodes if node.op == "get_attr")
        return {target: operator.attrgetter(target)(self.reference) for target in targets}


def _is_repeated(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "get_attr"
    if not hasattr(node.target, "namespace"):
        return node.target is not operator.getitem
    return _op_name(node).startswith(("aten.sym_", "octavo.dequantize"))


def _recorded_dims(node: Node) -> tuple[torch.dtype, Shape] | None:
    """The dtype and shape that capture recorded, if `node` is a tensor."""
    return (node.meta["dtype"], node.meta["dims"]) if "dims" in node.meta else None


def _recorded_specs(nodes: Iterable[Node]) -> Iterator[tuple[Node, Input]]:
    for node in nodes:
        if recorded := _recorded_dims(node):
            yield node, Input(_label(node), dtype_name(recorded[0]), recorded[1])


def _label(node: Node) -> str:
    return f"the result of {node.meta.get('path') or node.name}"


def _op_name(node: Node) -> str:
    return str(node.target).removesuffix(".default")
