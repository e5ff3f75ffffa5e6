"""Each layer's error against the float model, in the float model's own units."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.metrics import Difference
from octavo.accuracy.products import rescaling_of
from octavo.accuracy.running import Inputs, run
from octavo.accuracy.sites import channel_axis
from octavo.errors import OctavoError
from octavo.graph import ops
from octavo.graph.nodes import aten, is_weighted, readers, weight_index
from octavo.graph.rotation import rotated, unrotated


@dataclass
class LayerError:
    """`own` is the error on the float model's input, and `accumulated` that on the input it gets.

    `clipped` of the float model's `inputs` lie outside the layer's static range.
    """

    node: Node
    own: Difference = field(default_factory=Difference)
    accumulated: Difference = field(default_factory=Difference)
    clipped: int = 0
    inputs: int = 0


class LayerErrors:
    """One for each weighted node of `reference`. `exact` is its captured or its observed graph."""

    def __init__(self, exact: GraphModule, reference: GraphModule) -> None:
        self._exact, self._reference = exact, reference
        self._errors = {x: LayerError(x) for x in filter(is_weighted, reference.graph.nodes)}
        self._twins = _twins(exact, list(self._errors))
        self._ends = {_end(twin, node): twin for node, twin in self._twins.items()}
        self._inputs: dict[Node, Tensor] = {}
        self._outputs: dict[Node, Tensor] = {}

    @property
    def layers(self) -> list[LayerError]:
        return list(self._errors.values())

    def add(self, pieces: Iterable[Inputs]) -> None:
        for piece in pieces:
            run(self._exact, piece, self._record)
            run(self._reference, piece, self._measure)

    def _record(self, node: Node, args: Any, value: Any) -> Any:
        if is_weighted(node):
            self._inputs[node] = _original_input(node, args[1 - weight_index(node)])
        if twin := self._ends.get(node):
            self._outputs[twin] = _original_output(twin, value)
        return value

    def _measure(self, node: Node, args: Any, value: Any) -> Any:
        if error := self._errors.get(node):
            twin, arguments = self._twins[node], list(args)
            arguments[1 - weight_index(node)] = _as_read(error, self._inputs.pop(twin))
            own, expected = node.target(*arguments), self._outputs.pop(twin)  # type: ignore[operator]
            error.own.add(expected, _original_output(node, own))
            error.accumulated.add(expected, _original_output(node, value))
        return value


def _twins(exact: GraphModule, layers: list[Node]) -> dict[Node, Node]:
    def kind(node: Node) -> Any:
        return aten.convolution.default if rescaling_of(node).is_by_pixel else node.target

    def outline(node: Node) -> tuple[int, ...]:
        shape = getattr(node.args[weight_index(node)], "meta", {}).get("shape", ())
        return tuple(size for size in shape if size != 1)

    others = list(filter(is_weighted, exact.graph.nodes))
    if [*map(kind, others)] != [*map(kind, layers)] or any(
        outline(a) != outline(b) and a.meta["choice"].offers
        for a, b in zip(layers, others, strict=True)
    ):
        raise OctavoError(
            "The float model has other layers than the quantized one. "
            "Give the model that was quantized."
        )
    return dict(zip(layers, others, strict=True))


def _end(twin: Node, layer: Node) -> Node:
    """The batch norm after `twin`, if `layer` has it folded in."""

    def norms(node: Node) -> list[Node]:
        return [each for each in readers(node) if each.target is aten.batch_norm.default]

    return norms(twin)[0] if len(norms(twin)) > len(norms(layer)) else twin


def _original_input(node: Node, x: Tensor) -> Tensor:
    if "rescaling" not in node.meta or not x.is_floating_point():
        return x
    scaling = rescaling_of(node)
    x = unrotated(x) if scaling.is_rotated else x
    x = x * _along(scaling.input_scale, node, x) + _along(scaling.shift, node, x)
    return x.movedim(-1, 1) if scaling.is_by_pixel else x


def _original_output(node: Node, y: Tensor) -> Tensor:
    if "rescaling" not in node.meta:
        return y
    scaling = rescaling_of(node)
    y = rotated(y) if scaling.is_rotated and node.target is aten.embedding.default else y
    y = y * _along(scaling.output_scale, node, y)
    return y.movedim(-1, 1) if scaling.is_by_pixel else y


def _as_read(error: LayerError, x: Tensor) -> Tensor:
    """The float model's `x` as the quantized layer would get it. Counts what is clipped."""
    node, scaling = error.node, rescaling_of(error.node)
    if not x.is_floating_point():
        return x
    x = x.movedim(1, -1) if scaling.is_by_pixel else x
    x = (x - _along(scaling.shift, node, x)) / _along(scaling.input_scale, node, x)
    x = rotated(x) if scaling.is_rotated else x
    error.inputs += x.numel()
    read: Any = node.args[0]
    if read.target is ops.dequantize_per_row:
        settings = read.args[0].args[0].args[1:]
        return ops.dequantize_per_row(*ops.quantize_per_row(x, *settings))
    if read.target is not ops.dequantize_per_tensor:
        return x
    scale, zero_point, low, high, _ = settings = read.args[0].args[1:]
    steps = torch.round(x / scale) + zero_point
    error.clipped += int(((steps < low) | (steps > high)).sum())
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *settings), scale, zero_point)


def _along(values: Tensor, node: Node, like: Tensor) -> Tensor:
    return ops.along(values, channel_axis(node), like)
