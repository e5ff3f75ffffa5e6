"""The reference graph within a saved file, from which `export_onnx` works.

It is one more constant, which no step reads: zlib over a safetensors file of its own. That holds
the graph as JSON, and the arrays that the Program lacks. Others are named and not repeated.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load, save
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from octavo.errors import OctavoError
from octavo.graph.nodes import axis_of
from octavo.graph.watches import ClippingWatch, LevelWatch
from octavo.lowering.lower import RULES
from octavo.program.program import Program

_CONSTANT = "reference"
_LAYOUT = "channels_last"  # Nearest resizing depends on it.
_TORCH_VALUES = (torch.dtype, torch.layout, torch.memory_format)
_MOST_BYTES = 2**31


def with_reference(program: Program, reference: GraphModule) -> Program:
    holders, places = _Holders(program), {x: i for i, x in enumerate(reference.graph.nodes)}
    arrays: dict[str, np.ndarray] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Node):
            return {"node": places[value]}
        if isinstance(value, torch.device):
            return {"device": "cpu"}
        return {"torch": str(value)} if isinstance(value, _TORCH_VALUES) else value

    def describe(node: Node) -> dict[str, Any]:
        if node.op == "placeholder":
            level = node.meta.get("level")
            watched = {"level": [level, *sample_axis(reference, node)]} if level else {}
            return {"input": node.meta["shape"], **watched}
        if node.op == "get_attr":
            array = attrgetter(str(node.target))(reference).numpy()
            if (holder := holders.find(array)) is None:
                arrays[str(places[node])] = np.array(array, order="C")
            return {"constant": array.shape, "held": holder}
        args, kwargs = map_aggregate((node.args, node.kwargs), plain)
        facts: dict[str, Any] = {_LAYOUT: True} if node.meta.get(_LAYOUT) else {}
        if watch := node.meta.get("clipping"):
            facts["clipping"] = [*watch, *sample_axis(reference, node)]
        return {"op": _name(node.target), "args": args, "kwargs": kwargs, **facts}

    nodes = [{"name": node.name, **describe(node)} for node in places]
    arrays["graph"] = np.frombuffer(json.dumps(nodes).encode(), np.uint8)
    packed = np.frombuffer(zlib.compress(save(arrays), 1), np.uint8)
    return replace(program, constants={**program.constants, _CONSTANT: packed})


def sample_axis(reference: GraphModule, node: Node) -> tuple[int | None, int]:
    """The axis that counts the samples of an input or a quantize node, and how many axes it has."""
    if stored := node.meta.get("sample_axis"):
        return stored
    dims = (node.all_input_nodes or [node])[0].meta.get("dims", ())
    return axis_of(dims, reference.meta.get("sample_size")), len(dims)


def read_reference(program: Program) -> GraphModule:
    """A graph over flat tensors, whose inputs have the `shape` of the example in their meta."""
    if _CONSTANT not in program.constants:
        raise OctavoError(
            "This file holds no reference graph to export, as it was saved by Octavo 0.1. "
            "Quantize the model and save it again."
        )
    try:
        packed = program.constants[_CONSTANT].tobytes()
        arrays = load(zlib.decompressobj().decompress(packed, _MOST_BYTES))
        return _rebuild(json.loads(arrays["graph"].tobytes()), arrays, program)
    except (
        zlib.error,
        SafetensorError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
    ) as error:
        raise OctavoError(
            f"The file's reference graph is damaged ({error!r}). Copy or save it again."
        ) from error


def _rebuild(nodes: list[Any], arrays: dict[str, np.ndarray], program: Program) -> GraphModule:
    """torch.fx turns a graph into Python, so no text from the file goes in unchecked."""
    graph, constants = Graph(), {}
    made: list[Node] = []

    def value(data: Any) -> Any:
        match data:
            case list():
                return list(map(value, data))
            case {"node": int(place)}:
                return made[place]
            case {"device": _}:
                return torch.device("cpu")
            case {"torch": str(name)}:
                found = vars(torch)[name.removeprefix("torch.")]
                if isinstance(found, _TORCH_VALUES):
                    return found
            case None | int() | float() | str():
                return data
        raise ValueError("an argument is of no known kind")

    for place, data in enumerate(nodes):
        if not all(map(str.isidentifier, [data["name"], *data.get("kwargs", ())])):
            raise ValueError("a name is no identifier")
        if "input" in data:
            node = graph.placeholder(f"input_{place}")
            node.meta["shape"] = tuple(map(int, data["input"]))
            if "level" in data:
                (lowest, highest, may_be_flat), axis, rank = data["level"]
                node.meta["level"] = LevelWatch(tuple(map(float, lowest)), highest, may_be_flat)
                node.meta["sample_axis"] = axis and int(axis), int(rank)
        elif "constant" in data:
            held, shape = data["held"], data["constant"]
            array = _restored(program, held, shape) if held else arrays[str(place)]
            node = graph.get_attr(f"{data['name']}_")
            constants[str(node.target)] = torch.tensor(array)
        elif data["op"] == "output":
            node = graph.output(value(data["args"][0]))
        else:
            kwargs = {name: value(x) for name, x in data["kwargs"].items()}
            call = _lowered_ops()[data["op"]], tuple(value(data["args"])), kwargs
            node = graph.create_node("call_function", *call, name=data["name"])
            node.meta[_LAYOUT] = _LAYOUT in data
            if "clipping" in data:
                allowance, values, axis, rank = data["clipping"]
                node.meta["clipping"] = ClippingWatch(float(allowance), max(int(values), 1))
                node.meta["sample_axis"] = axis, int(rank)
        made.append(node)
    return GraphModule(constants, graph)


class _Holders:
    """Finds the Program's constant with an array's values. Lowering moves a weight's axes."""

    def __init__(self, program: Program) -> None:
        self.constants = program.constants
        self.alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for name, array in program.constants.items():
            self.alike[_mark(array)].append(name)

    def find(self, array: np.ndarray) -> tuple[str, list[int]] | None:
        """Its name, and the order in which it has the array's axes."""
        for order in _orders(array.ndim):
            moved = np.ascontiguousarray(array.transpose(order)).ravel()
            for name in self.alike[_mark(moved)]:
                if np.array_equal(moved, self.constants[name].ravel()):
                    return name, order
        return None


def _mark(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.size, array.flat[:64].tobytes()


def _orders(rank: int) -> Iterator[list[int]]:
    if rank > 2:
        yield [0, *range(2, rank), 1]
    yield [*range(rank)]


def _restored(program: Program, held: tuple[str, list[int]], shape: list[int]) -> np.ndarray:
    name, order = held
    moved = program.constants[name].reshape([shape[axis] for axis in order])
    return np.ascontiguousarray(moved.transpose(np.argsort(order))).reshape(shape)


def _name(target: Any) -> str:
    is_function = callable(target) and not isinstance(target, torch._ops.OpOverload)
    return f"{target.__module__}:{target.__name__}" if is_function else str(target)


@cache
def _lowered_ops() -> dict[str, Any]:
    """A saved model was lowered whole, so its graph can call nothing else."""
    found = []
    for key in RULES:
        is_packet = isinstance(key, torch._ops.OpOverloadPacket)
        found += [getattr(key, name) for name in key.overloads()] if is_packet else [key]
    return {_name(target): target for target in found}
