"""Calibration inputs may hold NaN or infinities, as long as the model masks them in time."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from octavo.errors import OctavoError
from octavo.graph.capture.values import tensors_in

aten = torch.ops.aten

_LAYERS = (aten.linear, aten.convolution, aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)


class Unmasked(OctavoError):
    """NaN or an infinity has come from the inputs as far as `layer`."""

    layer: str

    @classmethod
    def of(cls, inputs: Mapping[str, Any], layer: str, batch: int | None) -> "Unmasked":
        start = "" if batch is None else f"Calibration batch {batch}: "
        causes = " and ".join(f"{name} holds {what}" for name, what in non_finite(inputs).items())
        error = cls(
            f"{start}{causes or 'a value is not finite'}, which reaches {layer} and would spoil "
            "the calibrated ranges. Mask such values earlier in the model, clean the batch or "
            "leave it out."
        )
        error.layer = layer
        return error


def non_finite(inputs: Mapping[str, Any]) -> dict[str, str]:
    """The inputs that are not finite, each with what it holds."""
    found = {}
    for name, value in inputs.items():
        if odd := [
            x for x in tensors_in(value) if x.is_floating_point() and not x.isfinite().all()
        ]:
            found[name] = "NaN" if any(x.isnan().any() for x in odd) else "an infinity"
    return found


def check_masked(observed: GraphModule, inputs: Mapping[str, Tensor], batch: int | None) -> None:
    """Raises `Unmasked` before any observer has seen the batch."""
    if non_finite(inputs):
        with suppress(IndexError, RuntimeError), torch.no_grad():  # The real run explains those.
            _Follower(observed, inputs, batch).run(*inputs.values())


class _Follower(Interpreter):
    """Runs the graph without its observers. `sources` has the inputs that spoil each node."""

    def __init__(
        self, observed: GraphModule, inputs: Mapping[str, Tensor], batch: int | None
    ) -> None:
        super().__init__(observed)
        self.extra_traceback = False
        self.inputs, self.batch = inputs, batch
        pairs, odd = zip(observed.graph.nodes, inputs, strict=False), non_finite(inputs)
        self.sources = {node: {name} & odd.keys() for node, name in pairs}

    def run_node(self, node: Node) -> Any:
        sources = (self.sources[each] for each in node.all_input_nodes)
        names = self.sources.setdefault(node, set().union(*sources))
        is_observer = "observes" in node.meta
        if is_observer or getattr(node.target, "overloadpacket", None) in _LAYERS:
            x = self.env[node.all_input_nodes[0]]
            # An infinity only saturates where it is observed, as that of an additive mask does.
            if names and (x.isnan() if is_observer else ~x.isfinite()).any():
                reader = next(iter(node.users), node) if is_observer else node
                blamed = {name: value for name, value in self.inputs.items() if name in names}
                raise Unmasked.of(blamed, reader.meta.get("path") or "a layer", self.batch)
            if is_observer:
                return x
        value = super().run_node(node)
        if names and isinstance(value, Tensor) and value.isfinite().all():
            names.clear()
        return value
