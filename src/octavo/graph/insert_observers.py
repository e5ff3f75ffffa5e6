"""The pass that decides what to quantize, and puts an observer on each such tensor."""

import copy
from collections import defaultdict

from torch.fx import GraphModule, Node

from octavo.config.agreement import violations
from octavo.config.backend import BackendConfig
from octavo.config.built_in import BUILT_IN, get_backend_config
from octavo.config.qconfig import QConfig, QConfigMapping, as_mapping
from octavo.graph.capture.samples import Samples
from octavo.graph.choice import Edge, Group
from octavo.graph.choose import choose
from octavo.graph.flow import Flow, integer_flow
from octavo.graph.join_attention import join_attention
from octavo.graph.join_gelu import join_gelu
from octavo.graph.layers import weighted_layers
from octavo.graph.nodes import add_observer, describe, readers, tidy
from octavo.graph.requests import check_entries
from octavo.graph.stage import require_stage
from octavo.observers.base import Observer

_Slot = tuple[Node, str]
"""A tensor and an observer's settings. Readers that agree on both read the same integers."""


def insert_observers(
    graph: GraphModule,
    qconfig: QConfig | QConfigMapping | None = None,
    backend: str | BackendConfig = "cpu",
    inplace: bool = False,
) -> GraphModule:
    """Fold, match patterns and insert observers. The result computes what `graph` does.

    Run calibration batches through it, then call `insert_quant_dequant`.
    """
    require_stage(graph, "captured")
    mapping, backend = as_mapping(qconfig), get_backend_config(backend)
    check_entries([graph.graph], mapping)
    observed = observe_in_place(graph if inplace else copy.deepcopy(graph), mapping, backend)
    observed.meta["samples"] = Samples()  # What `convert` measures the report's SQNR on.
    return observed


def observe_in_place(
    module: GraphModule, mapping: QConfigMapping, backend: BackendConfig
) -> GraphModule:
    """For a graph that is one part of a model, where an entry may match only in another part."""
    if backend.name in BUILT_IN:  # Another back end may have patterns for the parts.
        join_gelu(module.graph)
        join_attention(module)
        module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    choose(module, mapping, backend)
    module.meta.pop("module_types", None)  # Later stages are pickled, and some classes cannot be.
    module.meta.update(stage="observed", backend=backend.name)
    _Wiring(integer_flow(module.graph)).insert(module)
    for layer in weighted_layers(module):
        layer.attach_weight_observer()
    tidy(module)
    return module


class _Wiring:
    """Picks the observer for each quantized read and write."""

    def __init__(self, flow: Flow) -> None:
        self.reads: dict[Edge, Observer] = {}
        self.writes: dict[Node, Observer] = {}
        self.links: dict[_Slot, list[_Slot]] = defaultdict(list)
        for group in flow.groups:
            self._plan_required(group, flow)
        sharers = [group for group in flow.groups if group.choice.shares_observer]
        for group in reversed(sharers):
            if flow.is_quantized(group) and group.tail not in flow.writes:
                self._share(group, self._as_others_read(group.tail, group))
        for group in flow.groups:
            for edge in group.inputs:
                if edge in flow.reads and edge not in self.reads:
                    self.reads[edge] = self._as_others_read(edge[0], group)

    def insert(self, module: GraphModule) -> None:
        observers: dict[_Slot, Observer] = {}
        nodes: dict[_Slot, Node] = {}
        written: dict[Node, Node] = {}

        def observe(tensor: Node, template: Observer, role: str) -> Node:
            slot = _slot(tensor, template)
            if slot not in observers:
                observers.update(dict.fromkeys(self._linked(slot), template.fresh()))
                observers[slot].label = _name(tensor)
            if slot not in nodes:
                before = written.get(tensor, tensor)
                nodes[slot] = add_observer(module, observers[slot], before, role)
            return nodes[slot]

        for tensor, template in self.writes.items():
            users = readers(tensor)
            written[tensor] = observe(tensor, template, "output")
            for user in users:
                user.replace_input_with(tensor, written[tensor])
        for (tensor, user), template in self.reads.items():
            user.replace_input_with(written.get(tensor, tensor), observe(tensor, template, "input"))

    def _plan_required(self, group: Group, flow: Flow) -> None:
        edges = [edge for edge in group.inputs if edge in flow.required]
        for edge in edges:
            self.reads[edge] = self._as_written(edge[0], group)
        if group.tail in flow.writes:
            output = group.choice.qconfig.output
            if group.choice.shares_observer:
                # Several inputs keep their writers' observers only if those are like this one's.
                output = self.reads[edges[0]] if len(edges) == 1 else _activation(group)
                self._share(group, output)
            assert output is not None
            self.writes[group.tail] = output

    def _share(self, group: Group, template: Observer) -> None:
        output = _slot(group.tail, template)
        for edge in group.inputs:
            self.reads[edge] = template
            self.links[output].append(_slot(edge[0], template))
            self.links[_slot(edge[0], template)].append(output)

    def _as_written(self, tensor: Node, group: Group) -> Observer:
        """The writer's observer, which saves a requantization, unless the reader asks for more."""
        own, theirs = _activation(group), self.writes.get(tensor)
        if theirs is None or group.choice.qconfig.is_dynamic or own.known_scale:
            return own
        within = own.quant_min <= theirs.quant_min and theirs.quant_max <= own.quant_max
        return theirs if within and _suits(theirs, group) else own

    def _as_others_read(self, tensor: Node, group: Group) -> Observer:
        others = [self.reads.get((tensor, reader)) for reader in readers(tensor)]
        suitable = (each for each in [self.writes.get(tensor), *others] if _suits(each, group))
        return next(suitable, None) or _activation(group)

    def _linked(self, slot: _Slot) -> set[_Slot]:
        found, pending = {slot}, [slot]
        while pending:
            fresh = set(self.links[pending.pop()]) - found
            found |= fresh
            pending += fresh
        return found


def _suits(observer: Observer | None, group: Group) -> bool:
    """Whether the back end would take the group's input from this observer."""
    dtypes = group.choice.dtypes
    limits = [dtypes.input, dtypes.output if group.choice.shares_observer else None]
    return observer is not None and not any(
        violations(observer, each, "activation") for each in limits if each
    )


def _activation(group: Group) -> Observer:
    assert group.choice.qconfig.activation is not None
    return group.choice.qconfig.activation


def _slot(tensor: Node, template: Observer) -> _Slot:
    # A user's class may have settings that its repr does not show.
    is_ours = type(template).__module__.startswith("octavo.")
    return tensor, repr(template) if is_ours else str(id(template))


def _name(tensor: Node) -> str:
    if tensor.op == "call_function":
        return f"the output of {describe(tensor)}"
    return f"the {'input' if tensor.op == 'placeholder' else 'constant'} {tensor.name}"
