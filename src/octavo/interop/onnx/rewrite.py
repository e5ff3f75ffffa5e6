"""Spell the reference graph's quantization so that ONNX runtimes find their integer kernels."""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.graph import ops
from octavo.graph.nodes import argument, aten, constant, is_transposed, readers, tidy
from octavo.graph.sharing import copy_sharing_constants
from octavo.interop.onnx import operators
from octavo.interop.onnx.mends import mend_ops
from octavo.interop.onnx.operands import Grid, Weight
from octavo.interop.onnx.range_checks import RangeCheck, range_checks
from octavo.program.interface import Interface

_WHOLE_STEPS = Grid(1.0, 128, 0, 255)


def in_onnx_terms(reference: GraphModule, interface: Interface, plain: bool) -> GraphModule:
    """A graph for torch.onnx, with no op of Octavo's. If `plain`, each layer keeps its form."""
    source = copy_sharing_constants(reference)
    module = GraphModule(source, source.graph)
    rewriter = _Rewriter(module, plain, {} if plain else range_checks(reference, interface))
    # Layers go first, while their operands still show how they are quantized.
    for targets, rewrite in (
        ((aten.linear.default,), rewriter.linear),
        ((aten.convolution.default,), rewriter.convolution),
        ((aten.embedding.default,), rewriter.embedding),
        (ops.DEQUANTIZE, rewriter.dequantize),
    ):
        for node in [node for node in module.graph.nodes if node.target in targets]:
            with module.graph.inserting_before(node):
                if replacement := rewrite(node):
                    node.replace_all_uses_with(replacement)
        module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    mend_ops(module)
    tidy(module)
    return module


class _Rewriter:
    """Each public method gives a node's replacement, or None if the node stays."""

    def __init__(self, module: GraphModule, plain: bool, checks: dict[str, RangeCheck]) -> None:
        self.module, self.plain, self.checks = module, plain, checks

    def linear(self, node: Any) -> Node | None:
        x, weight, bias = node.args[0], self._byte_weight(node), argument(node, 2)
        scales = None
        if weight and x.target is ops.dequantize_per_row:
            quantize = x.args[0].args[0]
            floats, quant_max, _, dtype = quantize.args
            if dtype is not torch.int8:
                return None
            # The bound on group norms is dropped: it serves only Octavo's own 16-bit sums.
            both = self._call(operators.scaled_rows, floats, quant_max)
            x, scales = (self._call(operator.getitem, both, index) for index in (0, 1))
            weight, times = self._exact(weight, _WHOLE_STEPS.zero_point + quant_max)
            x = self._call(operators.repeated, x, times, -1, 1) if times > 1 else x
            x = self._on_grid(x, _WHOLE_STEPS)
            if check := self.checks.get(quantize.name):
                self.checks[x.all_input_nodes[0].name] = check
        elif weight and (grid := Grid.of(x)):
            weight, times = self._exact(weight, grid.high)
            x, bias = self._repeated(x, grid, times, -1), self._whole_bias(node, weight, grid)
        else:
            return None
        return self._call(operators.product, x, self._stored(weight.as_matrix()), scales, bias)

    def convolution(self, node: Any) -> Node | None:
        x, _, bias, stride, padding, _, _, _, groups = node.args
        if not (weight := self._byte_weight(node)) or not (grid := Grid.of(x)):
            return None
        weight, times = self._exact(weight, grid.high, groups, is_transposed(node))
        x = self._repeated(x, grid, times, 1, groups)
        # ONNX Runtime has no integer convolution that writes floats, but has such a MatMul.
        if not (self.plain or is_transposed(node) or _written_grid(node)):
            if weight.integers.shape[2:].numel() == groups == 1 and not any(padding):
                if max(stride) > 1:
                    x = self._on_grid(self._call(operators.strided, x, stride), grid)
                rows = self._on_grid(self._call(torch.movedim, x, 1, -1), grid)
                matrix = self._stored(weight.as_matrix())
                result = self._call(operators.product, rows, matrix, None, bias)
                return self._call(torch.movedim, result, -1, 1)
            self._quantize_before_add(node)
        node.args = x, self._stored(weight), self._whole_bias(node, weight, grid), *node.args[3:]
        return None

    def embedding(self, node: Any) -> Node | None:
        weight = Weight.of(self.module, node.args[0])
        return weight and self._call(operators.looked_up, *self._parts(weight), node.args[1])

    def dequantize(self, node: Any) -> Node:
        if weight := Weight.of(self.module, node):
            return self._call(operators.folded, *self._parts(weight))
        quantize = node.args[0].args[0] if node.target is ops.dequantize_per_row else node.args[0]
        if not (grid := Grid.of(node)):  # No runtime has kernels for 16 bits, so it stays float.
            return quantize.args[0]
        numbers = [self._number(grid.scale, torch.float32), self._number(grid.zero_point)]
        if grid.low > 1 or grid.high < 255:  # The one integer that symmetry omits is let in.
            numbers += map(self._number, (grid.low, grid.high))
        result = self._call(operators.round_trip, quantize.args[0], *numbers)
        if check := self.checks.get(quantize.name):
            result.kwargs = {"mark": check.as_mark()}
        return result

    def _byte_weight(self, layer: Node) -> Weight | None:
        weight = Weight.of(self.module, layer.args[1])
        return weight if weight and weight.integers.element_size() == 1 else None

    def _exact(
        self, weight: Weight, largest_input: int, groups: int = 1, transposed: bool = False
    ) -> tuple[Weight, int]:
        if self.plain:
            return weight, 1
        return weight.without_saturation(largest_input, groups, transposed)

    def _repeated(self, x: Node, grid: Grid, times: int, axis: int, groups: int = 1) -> Node:
        if times == 1:
            return x
        return self._on_grid(self._call(operators.repeated, x, times, axis, groups), grid)

    def _quantize_before_add(self, layer: Node) -> None:
        """Between a quantized operand and a quantized sum, the range that matters is known."""
        add: Any
        add, *others = readers(layer)
        if others or add.target is not aten.add.Tensor or add.kwargs:
            return
        total, operand = _written_grid(add), Grid.of(add.args[add.args[0] is layer])
        if total and operand:
            low, high = total.ends[0] - operand.ends[1], total.ends[1] - operand.ends[0]
            grid = Grid.covering(low, high)
            with self.module.graph.inserting_before(add):
                add.replace_input_with(layer, self._on_grid(layer, grid))

    def _whole_bias(self, layer: Node, weight: Weight, grid: Grid) -> Any:
        bias = argument(layer, 2)
        whole, values = Weight.of(self.module, bias), constant(self.module, bias)
        if values is not None:
            whole = weight.bias_for(f"{layer.name}_bias", values, grid.scale)
        return self._stored(whole) if whole else bias

    def _on_grid(self, x: Node, grid: Grid) -> Node:
        integers = self._call(ops.quantize_per_tensor, x, *grid)
        return self._call(ops.dequantize_per_tensor, integers, *grid[:2])

    def _stored(self, weight: Weight) -> Node:
        integers = self._constant(weight.name, weight.integers)
        scales = self._constant(f"{weight.name}_scales", weight.scales)
        points = self._constant(f"{weight.name}_zero_points", weight.zero_points)
        return self._call(operators.dequantize, integers, scales, points, weight.axis)

    def _parts(self, weight: Weight) -> tuple[Node, Node, Node | None]:
        """The operands of `operators.folded`."""
        scales, points = map(weight.spread, (weight.scales, weight.zero_points.float()))
        return (
            self._constant(weight.name, weight.integers),
            self._constant(f"{weight.name}_steps", scales),
            self._constant(f"{weight.name}_offsets", points) if points.any() else None,
        )

    def _number(self, value: float, dtype: torch.dtype = torch.uint8) -> Node:
        name = re.sub(r"\W", "_", f"{dtype}_{value}".removeprefix("torch."))
        return self._constant(name, torch.tensor(value, dtype=dtype))

    def _constant(self, name: str, value: Tensor) -> Node:
        """Layers that share a weight go on sharing it."""
        if not hasattr(self.module, name := f"q_{name}"):
            self.module.register_buffer(name, value.contiguous())
        return self.module.graph.get_attr(name)

    def _call(self, function: Callable[..., Any], *args: Any) -> Node:
        return self.module.graph.call_function(function, args)


def _written_grid(node: Node) -> Grid | None:
    """The grid on which alone a result is read, behind at most a ReLU or a clip."""
    user, *others = readers(node) or [node]
    if others or user is node:
        return None
    is_clip = user.target in (aten.relu.default, aten.hardtanh.default)
    return _written_grid(user) if is_clip else Grid.of(user)
