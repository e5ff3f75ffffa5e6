"""An observed graph's trainable twin, and the way back.

The twin has a fake quantizer wherever `insert_quant_dequant` would round. Each is named after the
observer or the layer that it stands for, which is how the two graphs find each other.
"""

import copy
import operator
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import GraphModule, Node

from octavo.accuracy.fake_quantizers import FakeQuantizer, LayerQuantizer, RowQuantizer
from octavo.errors import OctavoError
from octavo.graph import nodes
from octavo.graph.capture.values import own_copy
from octavo.graph.capture.widen import widen
from octavo.graph.flow import integer_flow
from octavo.graph.layers import Layer, activation_observers, weighted_layers
from octavo.graph.sharing import copy_sharing_constants
from octavo.observers.base import Observer


def trainable_twin(observed: GraphModule, frozen: Container[str]) -> GraphModule:
    """`frozen` has the paths of the float model's parameters that are not to be trained."""
    twin = copy.deepcopy(observed)
    learned = _learned_constants(twin, frozen)
    _Swap(twin).run()
    for target in learned:
        value = getattr(twin, target)
        delattr(twin, target)
        twin.register_parameter(target, nn.Parameter(value))
    _follow_the_inputs_device(twin)
    nodes.tidy(twin)
    twin.meta = {}
    return twin


def with_trained_constants(observed: GraphModule, twin: GraphModule) -> GraphModule:
    """A copy of `observed` that computes in float with the twin's weights."""
    module = copy_sharing_constants(observed)
    for name, tensor in (twin.state_dict() | dict(twin.named_parameters())).items():
        if isinstance(tensor, nn.Parameter) and not tensor.isfinite().all():
            raise OctavoError(
                f"{name} holds NaN or an infinity, so the training has diverged. "
                "Go back to a checkpoint, and lower the learning rate."
            )
        if name in module._buffers:
            setattr(module, name, widen(own_copy(tensor)))
    return module


def measure_anew(observed: GraphModule, twin: GraphModule, args: Any, kwargs: Any) -> None:
    """Start the activations' scales from one call."""
    module = with_trained_constants(observed, twin)
    for observer in activation_observers(module):
        observer.reset()
    module(*args, **kwargs)
    for observer, quantizer in _observers_with_quantizers(module, twin):
        quantizer.start_at(observer.qparams())


def as_trained(observed: GraphModule, twin: GraphModule) -> GraphModule:
    """An observed graph that converts to what the twin computes."""
    module = with_trained_constants(observed, twin)
    for observer, quantizer in _observers_with_quantizers(module, twin):
        observer.pin(*quantizer.span(observer.symmetric))
    for layer in weighted_layers(module):
        changes: dict[str, Any] = {"sqnr_db": None}
        if isinstance(own := getattr(twin, _name(layer, "input"), None), FakeQuantizer):
            changes["input_range"] = own.span(_wanted(layer).symmetric)
        if rounder := getattr(twin, _name(layer, "weight"), None):
            weight = layer.weight.to(rounder.start.device)
            if (bias := layer.bias) is not None and _has_bias(layer):
                layer.set_bias(rounder(weight, bias.to(weight.device))[1].cpu())
            changes["pinned_weight"] = rounder.stored(weight)
        layer.choice = replace(layer.choice, **changes)
    return module


class _Swap:
    """Replaces a graph's observers with fake quantizers."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self.flow = module, integer_flow(module.graph)
        self.layers = {layer.node: layer for layer in weighted_layers(module)}

    def run(self) -> None:
        """All is read off the observers before the first is removed."""
        sites = [node for node in self.module.graph.nodes if nodes.is_observer(node)]
        writes = {x: self._shared(x) for x in sites if self._is_written(x)}
        reads = {(x, user): self._reading(x, user) for x in sites for user in x.users}
        quantized = [layer for layer in self.layers.values() if layer.precision != "float"]
        rounders = {x: self._rounder(x, reads.get((x.node.args[0], x.node))) for x in quantized}
        for site in sites:
            value = site.all_input_nodes[0]
            value = self._call(writes[site], site, value) if site in writes else value
            made = {None: value, writes.get(site): value}
            for user in list(site.users):
                if (name := reads[site, user]) not in made:
                    made[name] = self._call(name, site, value)
                user.replace_input_with(site, made[name])
            self.module.graph.erase_node(site)
        for layer, name in rounders.items():
            self._round_weight(layer, name)

    def _is_written(self, site: Node) -> bool:
        return site.meta["observes"] == "output" and nodes.source(site) in self.flow.writes

    def _reading(self, site: Node, reader: Node) -> str | None:
        if site.meta["observes"] == "weight" or (nodes.source(site), reader) not in self.flow.reads:
            return None
        if not (layer := self.layers.get(reader)):
            return self._shared(site)
        if layer.choice.dtypes.is_dynamic:
            return self._add(_name(layer, "input"), RowQuantizer(layer.row_arguments()))
        if (params := layer.input_qparams()).dtype is self._observer(site).dtype:
            return self._shared(site)
        return self._add(_name(layer, "input"), FakeQuantizer(params, _wanted(layer)))

    def _shared(self, site: Node) -> str:
        observer = self._observer(site)
        return self._add(
            _shared_name(str(site.target)), FakeQuantizer(observer.qparams(), observer)
        )

    def _rounder(self, layer: Layer, input_name: str | None) -> str:
        reader = getattr(self.module, input_name or "", None)
        observer = self._observer(layer.node.args[nodes.weight_index(layer.node)])
        static = reader if isinstance(reader, FakeQuantizer) else None
        rounder = LayerQuantizer(layer.quantized_weight().params, observer, layer.bounds, static)
        return self._add(_name(layer, "weight"), rounder)

    def _round_weight(self, layer: Layer, name: str) -> None:
        node, graph = layer.node, self.module.graph
        places = (1, 2) if _has_bias(layer) else (nodes.weight_index(node),)
        both = self._call(name, node, *(node.args[place] for place in places))
        with graph.inserting_before(node):
            for index, place in enumerate(places):
                node.update_arg(place, graph.call_function(operator.getitem, (both, index)))

    def _observer(self, site: Any) -> Observer:
        observer = nodes.observer_at(self.module, site)
        assert observer is not None
        return observer

    def _add(self, name: str, quantizer: nn.Module) -> str:
        if not hasattr(self.module, name):
            self.module.add_module(name, quantizer)
        return name

    def _call(self, name: Any, before: Node, *args: Any) -> Node:
        with self.module.graph.inserting_before(before):
            return self.module.graph.call_module(name, args)


def _learned_constants(module: GraphModule, frozen: Container[str]) -> list[str]:
    """Those that come from parameters, and not masks or a batch norm's statistics."""
    origins = {x: x.meta.get("parameters", ()) for x in module.graph.find_nodes(op="get_attr")}
    for layer in weighted_layers(module):
        places = (1, 2) if _has_bias(layer) else (nodes.weight_index(layer.node),)
        for place in places:  # Folding has made new constants of these.
            node = nodes.source(nodes.argument(layer.node, place))
            origins[node] = origins[node] or [f"{layer.name}.weight".lstrip(".")]
    learned = (x for x, paths in origins.items() if any(path not in frozen for path in paths))
    targets = dict.fromkeys(str(node.target) for node in learned if nodes.is_float(node))
    return [target for target in targets if getattr(module, target).isfinite().all()]


def _follow_the_inputs_device(module: GraphModule) -> None:
    """Capture ran on the CPU, and wrote that into the ops that make tensors."""
    graph = module.graph
    *_, last_input = graph.find_nodes(op="placeholder")
    with graph.inserting_after(last_input):
        device = graph.call_function(getattr, (last_input, "device"))
    for node in graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)


def _observers_with_quantizers(
    module: GraphModule, twin: GraphModule
) -> Iterator[tuple[Observer, FakeQuantizer]]:
    for name, observer in module.named_children():
        if isinstance(observer, Observer) and hasattr(twin, _shared_name(name)):
            yield observer, getattr(twin, _shared_name(name))


def _has_bias(layer: Layer) -> bool:
    return nodes.weight_index(layer.node) == 1 and layer.bias is not None


def _wanted(layer: Layer) -> Observer:
    assert layer.choice.qconfig.activation is not None
    return layer.choice.qconfig.activation


def _name(layer: Layer, role: str) -> str:
    return f"{layer.node.name}_{role}_rounding"


def _shared_name(observer_name: str) -> str:
    return observer_name.replace("_observer", "_quantizer")
