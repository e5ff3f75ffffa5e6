"""The layers of an observed graph, as the accuracy passes read and edit them.

An edit touches one call of one layer. An observed graph always computes in float: what is set
here takes effect in `insert_quant_dequant`. `saved = layer.choice` and `layer.choice = saved`
undo a change of precision, of a pinned weight or of `sqnr_db`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.config.agreement import default_qconfig, input_constraints, precision_of
from octavo.config.backend import AccumulatorBounds, DTypeConfig
from octavo.errors import OctavoError
from octavo.graph import nodes, ops
from octavo.graph.choice import Choice, Group, QuantizedWeight, groups
from octavo.graph.nodes import aten
from octavo.graph.stage import require_stage
from octavo.graph.weights import dequantize, quantize, quantize_weight, within_bounds
from octavo.observers.base import Observer
from octavo.observers.uncalibrated import DynamicObserver
from octavo.tensor.dtypes import qint32
from octavo.tensor.qparams import QParams, per_channel_qparams

# A qint32 bias may fill half the accumulator, and leaves the rest to the products.
_LARGEST_BIAS = 2.0**30


def weighted_layers(observed: GraphModule) -> list["Layer"]:
    """Each Linear, convolution and embedding with a constant weight, in order; float ones too."""
    require_stage(observed, "observed")
    found = (Layer(observed, each) for each in groups(observed.graph))
    return [layer for layer in found if nodes.is_weighted(layer.node) and layer.has_weight]


def activation_observers(observed: GraphModule) -> list[Observer]:
    """The observers that calibration feeds."""
    roles = ("input", "output")
    sites = (node for node in observed.graph.nodes if node.meta.get("observes") in roles)
    found = dict.fromkeys(nodes.observer_at(observed, node) for node in sites)
    return [each for each in found if each and not isinstance(each, DynamicObserver)]


class Layer:
    """`node` is the op, and `output` the last node of its pattern."""

    def __init__(self, module: GraphModule, group: Group) -> None:
        self.module, self.node, self.output = module, group.head, group.tail
        self.name: str = self.node.meta.get("path") or ""

    @property
    def choice(self) -> Choice:
        return self.node.meta["choice"]

    @choice.setter
    def choice(self, choice: Choice) -> None:
        self.node.meta["choice"] = choice

    @property
    def precision(self) -> str:
        return precision_of(self.choice.dtypes, weighted=True)

    @property
    def fixed(self) -> bool:
        """Whether the user's QConfig decided this layer."""
        return self.choice.fixed

    @property
    def bounds(self) -> AccumulatorBounds | None:
        """The bounds on its weight. Depthwise and transposed kernels sum in 32 bits."""
        is_grouped = self.node.target is aten.convolution.default and self.node.args[8] != 1
        if self.channel_axis or (is_grouped and self.weight.shape[1] == 1):
            return None
        return self.choice.dtypes.accumulator

    @property
    def channel_axis(self) -> int:
        """The weight's axis of output channels. Groups of a transposed one share its scales."""
        return int(nodes.is_transposed(self.node))

    @property
    def input(self) -> Node:
        """The tensor that it reads, before any observer."""
        return nodes.source(nodes.argument(self.node, 1 - nodes.weight_index(self.node)))

    @property
    def input_observer(self) -> Observer | None:
        """Other readers of the tensor may share it. Its `pin` fixes the range for them all."""
        is_table = self.node.target is aten.embedding.default
        return None if is_table else nodes.observer_at(self.module, self.node.args[0])

    @property
    def has_weight(self) -> bool:
        return nodes.constant(self.module, self._weight_node) is not None

    @property
    def weight(self) -> Tensor:
        """Other layers may share it, so never write to it: call `set_weight`."""
        weight = nodes.constant(self.module, self._weight_node)
        assert weight is not None
        return weight

    @property
    def bias(self) -> Tensor | None:
        """None if it has none, or computes one as it runs."""
        return nodes.constant(self.module, nodes.argument(self.node, 2))

    def set_weight(self, weight: Tensor) -> None:
        """Also drops pinned integers."""
        site, index = self.node, nodes.weight_index(self.node)
        if nodes.is_observer(self._weight_node):
            site, index = self._weight_node, 0
        self._set_constant(site, index, "weight", weight)
        self.choice = replace(self.choice, pinned_weight=None)

    def set_bias(self, bias: Tensor) -> None:
        is_computed = self.bias is None and nodes.argument(self.node, 2) is not None
        if is_computed or self.node.target is aten.embedding.default:
            raise OctavoError(f"{nodes.describe(self.node)} cannot take a constant bias.")
        self._set_constant(self.node, 2, "bias", bias)

    def quantized_weight(self) -> QuantizedWeight:
        """The integers and scales that `insert_quant_dequant` would store now."""
        if self.choice.pinned_weight:
            return self.choice.pinned_weight
        observer = nodes.observer_at(self.module, self._weight_node)
        if observer is None:
            raise OctavoError(f"{nodes.describe(self.node)} is float, so it has no integers.")
        if self.precision == "int7" and not self.fixed:  # It may have been observed for int8.
            observer = self.choice.qconfig.weight or observer
        axis = self.channel_axis
        weight = self.weight.transpose(0, axis)
        integers, params = quantize_weight(weight, observer, self.bounds, self._scales_for_bias())
        params = params._replace(axis=None if params.axis is None else axis)
        return QuantizedWeight(integers.transpose(0, axis).contiguous(), params)

    def pin_weight(self, integers: Tensor, scales: Tensor) -> None:
        """Store these symmetric integers, with one scale for each index of `channel_axis`."""
        limits, shape = self.choice.dtypes.weight, tuple(self.weight.shape)
        if limits is None or limits.dtype.min == 0 or tuple(integers.shape) != shape:
            raise OctavoError(f"{nodes.describe(self.node)} has no signed weight of that shape.")
        low, high = limits.quant_range
        breaks_bounds = self.bounds and not within_bounds(integers, self.bounds).all()
        if breaks_bounds or integers.min().item() < low or integers.max().item() > high:
            raise OctavoError(
                f"The integers for {nodes.describe(self.node)} leave {low}..{high} or break its "
                "accumulator bounds. Raise the scales of those channels and round again."
            )
        zeros = np.zeros(shape[self.channel_axis], np.int32)
        params = per_channel_qparams(
            scales, zeros, self.channel_axis, shape, limits.dtype, low, high
        )
        pinned = QuantizedWeight(integers.to(ops.storage_dtype(limits.dtype), copy=True), params)
        self.choice = replace(self.choice, pinned_weight=pinned)

    def input_qparams(self) -> QParams:
        """For a static layer. One raised to 16 bits covers all that was seen, pinned or not."""
        observer, wanted = self.input_observer, self.choice.qconfig.activation
        assert observer is not None and wanted is not None
        if observer.dtype is wanted.dtype:
            return observer.qparams()
        observer.require_data()
        wider = wanted.fresh()
        wider.pin(*self.choice.input_range or (observer.low, observer.high))
        return wider.qparams()

    def row_arguments(self) -> tuple[int, float, torch.dtype]:
        """For a dynamic layer, what `quantize_per_row` takes after the tensor."""
        observer, bounds = self.choice.qconfig.activation, self.choice.dtypes.accumulator
        assert observer is not None
        norm = bounds and bounds.activation_group_norm
        # Rounding adds up to 2 to the norm of 16 values.
        return observer.quant_max, norm - 2.0 if norm else 0.0, ops.storage_dtype(observer.dtype)

    def fake_quantize_input(self, x: Tensor) -> Tensor:
        """The values that the layer computes with when it is given `x`."""
        if self.choice.dtypes.is_dynamic:
            return ops.dequantize_per_row(*ops.quantize_per_row(x, *self.row_arguments()))
        if self.choice.dtypes.input:
            return dequantize(quantize(x, params := self.input_qparams()), params)
        return x

    def can_run_as(self, precision: str, *, bounded: bool = False) -> bool:
        return self._offer(precision, bounded) is not None

    def set_precision(
        self,
        precision: str,
        reason: str,
        *,
        bounded: bool = False,
        input_range: tuple[float, float] | None = None,
    ) -> None:
        """Run as "int7", "int8", "int16", "weight-int8" or "float", and drop pinned integers.

        `reason` ends a sentence such as "fc (Linear) runs in int16: ...". `input_range` is for
        a static layer raised to int16.
        """
        dtypes = self._offer(precision, bounded)
        if dtypes is None:
            raise OctavoError(
                f"The back end cannot run {nodes.describe(self.node)} as {precision}."
            )
        self.choice = replace(
            self.choice,
            dtypes=dtypes,
            qconfig=default_qconfig(dtypes),
            reason=reason,
            pinned_weight=None,
            input_range=input_range,
        )
        if self.attach_weight_observer():
            self.module.recompile()

    def set_sqnr_db(self, sqnr_db: float | None) -> None:
        self.choice = replace(self.choice, sqnr_db=None if sqnr_db is None else float(sqnr_db))

    def attach_weight_observer(self) -> bool:
        """Insert it if it is missing. It reads the weight at conversion, not in each batch."""
        template = self.choice.qconfig.weight
        if template is None or self.precision == "float" or nodes.is_observer(self._weight_node):
            return False
        observer = template.fresh()
        observer.enabled, observer.label = False, f"the weight of {nodes.describe(self.node)}"
        site = nodes.add_observer(self.module, observer, self._weight_node, "weight")
        self.node.update_arg(nodes.weight_index(self.node), site)
        return True

    @property
    def _weight_node(self) -> Any:
        return self.node.args[nodes.weight_index(self.node)]

    def _offer(self, precision: str, bounded: bool) -> DTypeConfig | None:
        if precision == "float":
            return DTypeConfig()
        for offer in self.choice.offers:
            alike = precision_of(offer, True) == precision and bool(offer.accumulator) == bounded
            if alike and self._is_observed_for(offer):
                return offer
        return None

    def _is_observed_for(self, offer: DTypeConfig) -> bool:
        writes = (user for user in self.output.users if user.meta.get("observes") == "output")
        writer = nodes.observer_at(self.module, next(writes, None))
        if offer.output and not (writer and writer.dtype is offer.output.dtype):
            return False
        observer, limits = self.input_observer, input_constraints(offer)
        if limits is None:
            return True
        if observer is None or isinstance(observer, DynamicObserver) != offer.is_dynamic:
            return False
        return limits.dtype is observer.dtype or limits.dtype.bits > observer.dtype.bits

    def _scales_for_bias(self) -> Tensor | None:
        """A bias that does not fit would slow the whole layer down, for one dead channel."""
        dtypes = self.choice.dtypes
        is_free = self.precision in ("int7", "int8") and not (self.fixed or dtypes.is_dynamic)
        if self.bias is None or not (dtypes.bias_dtype is qint32 or is_free):
            return None
        peaks = self.bias.abs().view(-1, self.weight.shape[self.channel_axis]).amax(0)
        return peaks / (float(self.input_qparams().scale) * _LARGEST_BIAS)

    def _set_constant(self, site: Node, index: int, role: str, value: Tensor) -> None:
        old, value = nodes.argument(site, index), value.detach().float().contiguous()
        twins = (node for node in self.module.graph.find_nodes(op="get_attr") if node is not old)
        if old and len(old.users) == 1 and all(node.target != old.target for node in twins):
            setattr(self.module, old.target, value)
            return
        constant = nodes.add_constant(self.module, f"{self.node.name}_{role}", value, site)
        nodes.set_argument(site, index, constant)
        self.module.recompile()
