"""The pass that turns a calibrated observed graph into the reference graph."""

import copy
import operator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.config.agreement import show_scale
from octavo.graph import ops
from octavo.graph.choice import Group, QuantizedWeight
from octavo.graph.choose import backend_subject
from octavo.graph.flow import Flow, integer_flow
from octavo.graph.layers import Layer, weighted_layers
from octavo.graph.nodes import (
    add_constant,
    argument,
    is_observer,
    observer_at,
    source,
    tag,
    tidy,
    weight_index,
)
from octavo.graph.stage import require_stage
from octavo.graph.weights import quantize
from octavo.tensor.dtypes import qint32
from octavo.tensor.qparams import SMALLEST_SCALE, QParams


def insert_quant_dequant(observed: GraphModule, inplace: bool = False) -> GraphModule:
    """Replace each observer with a quantize and a dequantize node, and each weight with integers.

    A layer whose scales turn out to break a constraint of the back end stays in float.
    """
    require_stage(observed, "observed")
    # Most float weights are about to be dropped, so only those that remain are copied.
    borrowed = {id(each): each for each in observed.buffers(recurse=False)}
    module = observed if inplace else copy.deepcopy(observed, dict(borrowed))
    _Conversion(module).run()
    if not inplace:
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if id(buffer) in borrowed:
                setattr(module, name, buffer.clone())
    return module


class _Conversion:
    """All that can fail happens in the constructor, before the graph is touched."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.flow = integer_flow(module.graph)
        self.layers = {layer.node: layer for layer in weighted_layers(module)}
        self.weights = {
            layer: layer.quantized_weight()
            for layer in self.layers.values()
            if layer.precision != "float"
        }
        self.params = self._calibrated(self.flow)
        self._stored: dict[tuple[Any, ...], list[tuple[Tensor, Node]]] = {}

    def run(self) -> None:
        self._enforce_constraints()
        outcomes = {group.head: self.flow.outcome(group) for group in self.flow.groups}
        for layer, weight in self.weights.items():
            if layer.precision != "float":
                self._store_weight(layer, weight)
        # Last first, so that each observer's readers still see the tensor through observers only.
        for node in reversed(list(filter(is_observer, self.module.graph.nodes))):
            self._replace_observer(node)
        for head, choice in outcomes.items():
            head.meta["choice"] = replace(choice, pinned_weight=None)
        self.module.meta["stage"] = "reference"
        tidy(self.module)

    def _calibrated(self, flow: Flow) -> dict[tuple[Node, Node | None], QParams]:
        """By tensor and reader, or by tensor and None for a write."""
        params: dict[tuple[Node, Node | None], QParams] = {}
        for node in self.module.graph.nodes:
            if observer := observer_at(self.module, node):
                tensor = source(node)
                if node.meta["observes"] == "output" and tensor in flow.writes:
                    params[tensor, None] = observer.qparams()
                for reader in (user for user in node.users if (tensor, user) in flow.reads):
                    if reader not in self.layers:
                        params[tensor, reader] = observer.qparams()
                    elif not self.layers[reader].choice.dtypes.is_dynamic:
                        params[tensor, reader] = self.layers[reader].input_qparams()
        return params

    def _enforce_constraints(self) -> None:
        refusals = {group: self._refusal(group) for group in self.flow.groups}
        for group, refusal in refusals.items():
            if refusal:
                subject = backend_subject(self.module.meta["backend"])
                group.head.meta["choice"] = group.choice.in_float(f"{subject} {refusal}")
        if any(refusals.values()):
            self.flow = integer_flow(self.module.graph)

    def _refusal(self, group: Group) -> str | None:
        """The constraints that only the data can break."""
        dtypes, layer = group.choice.dtypes, self.layers.get(group.head)
        weight = self.weights.get(layer) if layer else None
        for role, limits, params in (
            *(("input", dtypes.input, self.params.get(edge)) for edge in group.inputs),
            ("weight", dtypes.weight, weight.params if weight else None),
            ("output", dtypes.output, self.params.get((group.tail, None))),
        ):
            most = limits and limits.scale_max_upper_bound
            if most and params and params.scale.max() > np.float32(most):
                return (
                    f"needs scales of at most {show_scale(most)} (scale_max_upper_bound), but its "
                    f"{role} needs {params.scale.max():.3g}. Clip the range with a "
                    "PercentileObserver or a FixedObserver, or raise the bound."
                )
        bias = _quantized_bias(layer, weight, self.params) if layer and weight else None
        if bias and bias.integers.double().abs().max() >= qint32.max:
            return "needs a qint32 bias, which overflows at its fixed weight scale. Raise that."
        return None

    def _replace_observer(self, node: Node) -> None:
        tensor, before = source(node), node.all_input_nodes[0]
        is_written = node.meta["observes"] == "output" and tensor in self.flow.writes
        pairs: dict[tuple[Any, ...], Node] = {}

        def pair(x: Node, arguments: tuple[Any, ...]) -> Node:
            if arguments not in pairs:
                pairs[arguments] = self._round_trip(x, arguments, node)
            return pairs[arguments]

        if is_written:
            before = pair(before, ops.per_tensor_arguments(self.params[tensor, None]))
        for reader in list(node.users):
            value = before
            if (tensor, reader) in self.flow.reads:
                params = self.params.get((tensor, reader))
                if params is None:
                    value = pair(before, self.layers[reader].row_arguments())
                else:
                    value = pair(before, ops.per_tensor_arguments(params))
            reader.replace_input_with(node, value)
        self.module.graph.erase_node(node)

    def _round_trip(self, x: Node, arguments: tuple[Any, ...], site: Node) -> Node:
        """`arguments` are those of `quantize_per_row` or of `quantize_per_tensor`."""
        name, dtype = source(site).name, arguments[-1]

        def call(suffix: str, target: Any, *operands: Any, dtype: Any = torch.float32) -> Node:
            return tag(self._call(f"{name}_{suffix}", target, operands, site), site, dtype)

        if len(arguments) == 3:
            both = call("rows", ops.quantize_per_row, x, *arguments, dtype=None)
            rows = call("quantized", operator.getitem, both, 0, dtype=dtype)
            scales = call("scales", operator.getitem, both, 1)
            for key in scales.meta.keys() & {"shape", "dims"}:
                scales.meta[key] = (*scales.meta[key][:-1], 1)
            return call("dequantized", ops.dequantize_per_row, rows, scales)
        integers = call("quantized", ops.quantize_per_tensor, x, *arguments, dtype=dtype)
        integers.meta["clipping"] = site.meta.get("clipping")
        return call("dequantized", ops.dequantize_per_tensor, integers, *arguments[:2])

    def _store_weight(self, layer: Layer, weight: QuantizedWeight) -> None:
        if bias := _quantized_bias(layer, weight, self.params):
            layer.node.update_arg(2, self._store(bias, argument(layer.node, 2), layer.node))
        index = weight_index(layer.node)
        layer.node.update_arg(index, self._store(weight, argument(layer.node, index), layer.node))

    def _store(self, value: QuantizedWeight, old: Node, site: Node) -> Node:
        """Layers that end up with equal integers and scales share them."""
        integers, params = value
        key = integers.shape, params.scale.tobytes(), params.zero_point.tobytes(), *params[2:]
        alike = self._stored.setdefault(key, [])
        for other, node in alike:
            if torch.equal(integers, other):
                return node

        name = source(old).name

        def store(suffix: str, tensor: Tensor) -> Node:
            return add_constant(self.module, f"{name}_{suffix}", tensor.clone(), site)

        target, stored = ops.dequantize_per_tensor, store("quantized", integers)
        if params.axis is None:
            rest: tuple[Any, ...] = ops.per_tensor_arguments(params)[:2]
        else:
            target = ops.dequantize_per_channel
            scales, zero_points = map(torch.from_numpy, params[:2])
            rest = store("scales", scales), store("zero_points", zero_points), params.axis
        node = self._call(f"{name}_dequantized", target, (stored, *rest), site)
        alike.append((integers, tag(node, stored, torch.float32)))
        return node

    def _call(self, name: str, target: Any, arguments: tuple[Any, ...], before: Node) -> Node:
        with self.module.graph.inserting_before(before):
            return self.module.graph.create_node("call_function", target, arguments, name=name)


def _quantized_bias(
    layer: Layer, weight: QuantizedWeight, calibrated: dict[tuple[Node, Node | None], QParams]
) -> QuantizedWeight | None:
    """For a back end that wants qint32: its scale is the input's times the weight's."""
    if layer.choice.dtypes.bias_dtype is not qint32 or layer.bias is None:
        return None
    scale = calibrated[layer.input, layer.node].scale * weight.params.scale
    scale = np.maximum(scale, np.float32(SMALLEST_SCALE))
    axis = None if weight.params.axis is None else 0
    if axis is not None:
        scale = np.resize(scale, len(layer.bias))
    zeros = np.zeros(scale.shape, np.int32)
    params = QParams(np.asarray(scale), zeros, qint32, qint32.min, qint32.max, axis)
    return QuantizedWeight(quantize(layer.bias, params), params)
