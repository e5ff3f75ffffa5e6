"""The quantized operands of a layer, as the export handles them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.graph import ops
from octavo.graph.nodes import argument, constant
from octavo.interop.onnx.operators import repeated

_INT16_MAX, _LARGEST_BIAS = 2**15 - 1, 2**30
_SAFE_WEIGHT = 64  # Two products of this with any byte fit 16 bits.


class Grid(NamedTuple):
    """An activation's parameters, as `quantize_per_tensor` takes them."""

    scale: float
    zero_point: int
    low: int
    high: int
    dtype: torch.dtype = torch.uint8

    @classmethod
    def of(cls, node: Any) -> "Grid | None":
        """That of a quantize or dequantize node of eight bits, unsigned as x86 kernels want it."""
        if getattr(node, "target", None) is ops.dequantize_per_tensor:
            node = node.args[0]
        if getattr(node, "target", None) is not ops.quantize_per_tensor:
            return None
        scale, zero_point, low, high, dtype = node.args[1:]
        shift = {torch.uint8: 0, torch.int8: 128}.get(dtype)
        return None if shift is None else cls(scale, zero_point + shift, low + shift, high + shift)

    @classmethod
    def covering(cls, low: float, high: float) -> "Grid":
        scale = (high - low) / 255
        return cls(scale, round(-low / scale), 0, 255)

    @property
    def ends(self) -> tuple[float, float]:
        return (self.low - self.zero_point) * self.scale, (self.high - self.zero_point) * self.scale


class Weight(NamedTuple):
    name: str
    integers: Tensor
    scales: Tensor
    zero_points: Tensor
    axis: int

    @classmethod
    def of(cls, module: GraphModule, node: Any) -> "Weight | None":
        """That which a node dequantizes, if it is a constant."""
        if not isinstance(node, Node) or node.target not in ops.DEQUANTIZE:
            return None
        if (integers := constant(module, node.args[0])) is None:
            return None
        values = (constant(module, x) if isinstance(x, Node) else x for x in node.args[1:3])
        scales, points = map(torch.as_tensor, values)
        name, axis = node.all_input_nodes[0].name, argument(node, 3) or 0
        return cls(name, integers, scales.float(), points.to(integers.dtype), axis)

    def spread(self, values: Tensor) -> Tensor:
        return ops.along(values, self.axis, self.integers) if values.ndim else values

    def as_matrix(self) -> "Weight":
        """[inputs, outputs], as MatMul takes it."""
        integers = self.integers.flatten(1).T
        return self._replace(name=f"{self.name}_matrix", integers=integers, axis=1)

    def bias_for(self, name: str, bias: Tensor, input_scale: float) -> "Weight | None":
        """The bias in steps of the layer's sums, to which integer kernels add it, if it fits."""
        if self.scales.numel() not in (1, len(bias)):
            return None
        scales = self.scales * input_scale
        integers = (bias.double() / scales).round()
        if not integers.abs().max() < _LARGEST_BIAS:
            return None
        return Weight(name, integers.int(), scales, torch.zeros_like(scales, dtype=torch.int32), 0)

    def without_saturation(
        self, largest_input: int, groups: int, transposed: bool
    ) -> tuple["Weight", int]:
        """A weight for the input repeated so many times, with the same sums on every CPU.

        Without VNNI, x86 kernels add two neighbouring products in 16 bits, and saturate. Where
        that can happen, the weight is split into parts that are too small for it.
        """
        values = self.integers.short() - self.spread(self.zero_points.short())
        # Either may reach the kernel, since some runtimes fold the zero point into the weight.
        signed = self.integers.short() - 128 * (self.integers.dtype is torch.uint8)
        if transposed:
            values, signed = values.transpose(0, 1), signed.transpose(0, 1)
        per_group = values.shape[1] // groups if transposed else values.shape[1]
        is_depthwise = groups > 1 and per_group == 1 and len(values) in (1, groups)  # 32-bit sums.
        reach = max(_largest_pair(x, per_group) for x in (values, signed))
        if is_depthwise or reach * largest_input <= _INT16_MAX:
            return self, 1
        times = max(1, -(-int(values.abs().max()) // _SAFE_WEIGHT))
        # Whole parts that add up to each value.
        within = groups if transposed else 1
        offsets = torch.arange(times).repeat_interleave(per_group).repeat(within).short()
        parts = (repeated(values, times, 1, within) + ops.along(offsets, 1, values)) // times
        integers = (parts.transpose(0, 1) if transposed else parts).to(torch.int8)
        zeros = torch.zeros_like(self.zero_points, dtype=torch.int8)
        return Weight(f"{self.name}_split", integers, self.scales, zeros, self.axis), times


def _largest_pair(weight: Tensor, channels: int) -> int:
    if channels % 2:  # Each runtime pairs the odd channel differently.
        return 2 * int(weight.abs().max())
    return int((weight[:, ::2] + weight[:, 1::2]).abs().max())
