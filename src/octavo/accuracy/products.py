"""A Linear or a convolution as a batch of matrix products, with what the survey saw of it."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.fx import Node

from octavo.graph.choice import QuantizedWeight
from octavo.graph.layers import Layer
from octavo.graph.nodes import argument, aten
from octavo.graph.rotation import rotated, unrotated
from octavo.graph.weights import dequantize

# A weight that several calls read is fitted to each apart, unless the copies would pass both.
_MOST_COPIED_WEIGHTS = 100_000
_MOST_COPIED_SHARE = 0.1


@dataclass(frozen=True)
class Rescaling:
    """A layer reads `(x - shift) / input_scale` and writes `y / output_scale`.

    `x` and `y` are the float model's values. Each tensor has one value a channel, or one for all.
    If `is_rotated`, a Linear reads that rotated, and a table writes what must be rotated first.
    If `is_by_pixel`, a Linear stands for a 1x1 convolution, and has its channels last.
    """

    shift: Tensor = field(default_factory=lambda: torch.zeros(1))
    input_scale: Tensor = field(default_factory=lambda: torch.ones(1))
    output_scale: Tensor = field(default_factory=lambda: torch.ones(1))
    is_rotated: bool = False
    is_by_pixel: bool = False


def rescaling_of(node: Node) -> Rescaling:
    return node.meta.get("rescaling") or Rescaling()


@dataclass(eq=False)
class Product:
    """Its weight is [groups, outputs, depth], and depth runs over input channels, then taps.

    `rows` are [groups, rows, depth]. Each is the gradient of one output channel's weights on one
    piece, and `ones` has that of its bias. They are inputs summed over positions as the model's
    outputs sum them, so errors that add up across an image or a sentence count in full. An error
    `e` in a channel's weights stands for the noise `sensitivity * mean((rows @ e)^2)`. The rows
    from `fitted` on come from other pieces, and serve to check a fit.

    Calls with the same `shared` number must keep equal weights, which are then stored once.
    """

    layer: Layer
    shared: int | None = None
    rows: Tensor = field(init=False)
    ones: Tensor = field(init=False)
    sensitivity: Tensor = field(init=False)
    fitted: int = field(init=False)

    @property
    def groups(self) -> int:
        return argument(self.layer.node, 8) or 1

    @property
    def taps(self) -> int:
        return self.layer.weight.shape[2:].numel()

    @property
    def takes_bias(self) -> bool:
        """False if its bias is computed as the model runs, or is not one value a channel."""
        bias = self.layer.bias
        if bias is None:
            return argument(self.layer.node, 2) is None
        return bias.shape == (self.sensitivity.numel(),)

    def as_matrices(self, weight: Tensor) -> Tensor:
        grouped = weight.unflatten(0, (self.groups, -1))
        return (grouped.transpose(1, 2) if self.layer.channel_axis else grouped).flatten(2)

    def as_weight(self, matrices: Tensor) -> Tensor:
        grouped = matrices.unflatten(2, (-1, self.taps))
        grouped = grouped.transpose(1, 2) if self.layer.channel_axis else grouped
        return grouped.reshape(self.layer.weight.shape)

    def per_output(self, scales: Tensor) -> Tensor:
        """A weight's scales as [groups, outputs, 1]."""
        repeats = self.sensitivity.numel() // scales.numel()
        return scales.reshape(-1).repeat(repeats).view(self.groups, -1, 1)

    def rounding_errors(self, weight: QuantizedWeight) -> Tensor:
        return self.as_matrices(dequantize(*weight).sub_(self.layer.weight))

    def weight_gradient(self, x: Tensor, output_gradient: Tensor) -> Tensor:
        """As matrices, for the channels that `output_gradient` holds: alike many of each group."""
        node, shape = self.layer.node, list(self.layer.weight.shape)
        if node.target is aten.linear.default:
            rows = output_gradient.reshape(-1, output_gradient.shape[-1])
            return (rows.T @ x.reshape(-1, shape[1]))[None]
        axis = self.layer.channel_axis
        shape[axis] = output_gradient.shape[1] // (self.groups if axis else 1)
        operands = output_gradient, x, x.new_empty(shape), None, *node.args[3:]
        return self.as_matrices(aten.convolution_backward(*operands, [False, True, False])[1])

    def mean_input(self) -> Tensor:
        """[groups, 1, depth]: the part of the rows that a change of bias can stand in for."""
        if not self.takes_bias:
            return torch.zeros_like(self.rows[:, :1])
        # The outputs may not depend on the bias at all, as with attention's keys.
        total = self.ones.square().sum(1) + 1e-3 * self.ones.shape[1]
        return self.ones[:, None] @ self.rows / total[:, None, None]

    def centred_rows(self) -> Tensor:
        return torch.baddbmm(self.rows, self.ones[..., None], self.mean_input(), alpha=-1)

    def add_to_bias(self, offsets: Tensor) -> None:
        bias = self.layer.bias
        self.layer.set_bias(offsets.flatten() + (0 if bias is None else bias))

    def rescale_inputs(self, scale: Tensor, shift: Tensor | None = None) -> None:
        """Compute the same from `(x - shift) / scale`. Only a Linear can take a shift."""
        matrices, was = self.as_matrices(self.layer.weight), rescaling_of(self.layer.node)
        if shift is not None:
            self.add_to_bias(matrices @ shift)
            self.rows.addcmul_(self.ones[..., None], shift, value=-1)
            was = replace(was, shift=was.shift + shift * was.input_scale)
        columns = scale.repeat_interleave(self.taps).view(self.groups, 1, -1)
        self.layer.set_weight(self.as_weight(matrices * columns))
        self.rows /= columns
        self.layer.node.meta["rescaling"] = replace(was, input_scale=was.input_scale * scale)

    def rotate_inputs(self) -> None:
        """Make a Linear compute the same from its input rotated. No rescaling may follow."""
        self.layer.set_weight(unrotated(self.layer.weight))
        self.rows = rotated(self.rows)
        self.layer.node.meta["rescaling"] = replace(rescaling_of(self.layer.node), is_rotated=True)

    def rescale_outputs(self, scale: Tensor) -> None:
        """Compute `y / scale`."""
        layer, rows, was = self.layer, self.per_output(scale), rescaling_of(self.layer.node)
        layer.set_weight(self.as_weight(self.as_matrices(layer.weight) / rows))
        if layer.bias is not None:
            layer.set_bias(layer.bias / scale)
        self.sensitivity = self.sensitivity * rows[..., 0].square()
        layer.node.meta["rescaling"] = replace(was, output_scale=was.output_scale * scale)


def mark_shared_weights(products: list[Product]) -> None:
    alike = defaultdict(list)
    for product in products:
        weight = product.layer.weight
        sample = weight.flatten()[:: 1 + weight.numel() // 64]
        alike[weight.shape, *sample.tolist()].append(product)
    sizes = [(calls[0].layer.weight.numel(), len(calls)) for calls in alike.values()]
    copied = sum(size * (calls - 1) for size, calls in sizes)
    if copied > max(_MOST_COPIED_WEIGHTS, _MOST_COPIED_SHARE * sum(size for size, _ in sizes)):
        for number, calls in enumerate(alike.values()):
            for product in calls:
                product.shared = number if len(calls) > 1 else None
