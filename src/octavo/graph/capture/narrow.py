"""Compute in float32 those float64 ops whose extra digits reach no output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from octavo.graph import nodes
from octavo.graph.capture.constants import is_random
from octavo.graph.capture.float64_plans import Planner, Seen, maker, only_weighs_scores
from octavo.graph.capture.widen import drop_needless_casts
from octavo.graph.nodes import aten

_LARGEST = torch.finfo(torch.float32).max
_FACTORIES = (aten.full.default, aten.scalar_tensor.default, aten.empty.memory_format)
_MOST_ERROR = 1e-3  # Of what varies in an output. Rounding to int8 costs ten times that.
_LEAST_VARIATION = 1e-14  # Of an output's size. Less is float64's own rounding.


def narrow_graph(module: GraphModule, example: Sequence[Tensor]) -> tuple[str, ...]:
    """Takes the fastest plan that keeps the outputs on `example`. Gives notes for the report."""
    if all(node.meta.get("dtype") is not torch.float64 for node in module.graph.nodes):
        return ()
    exact = _Survey(module)
    expected, planner = exact.run(*example), Planner(exact.seen)
    *plans, last = planner.plans()
    for narrow in plans:
        actual = _Trial(module, planner, narrow, exact.noise).run(*example)
        if all(map(_is_faithful, expected, actual)):
            break
    else:
        narrow = last
    kept = dict.fromkeys(nodes.describe(node) for node in planner.layers if node not in narrow)
    _Rewriter(module, planner, narrow).rewrite()
    return tuple(
        f"{layer} runs in float64, since float32 would lose what varies in its values. "
        "Take their offset away ahead of it to have it quantized."
        for layer in kept
    )


def _narrowed(value: Any) -> Any:
    """A tensor, number or dtype as an op in float32 takes it. A mask's finfo.min stays finite."""
    if isinstance(value, Tensor) and value.dtype is torch.float64:
        return value.clamp(-_LARGEST, _LARGEST).where(value.isfinite(), value).float()
    if isinstance(value, float) and _LARGEST < abs(value) < float("inf"):
        return _LARGEST if value > 0 else -_LARGEST
    return torch.float32 if value is torch.float64 else value


def _narrowed_call(node: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Defaults that follow the dtype are spelled out."""
    if node.target is aten.rms_norm.default and nodes.argument(node, 3) is None:
        args = *(*args, None)[:3], torch.finfo(torch.float64).eps
    if node.target in _FACTORIES:
        kwargs = {**kwargs, "dtype": torch.float32}
    return map_aggregate((args, kwargs), _narrowed)


def _is_faithful(expected: Tensor, actual: Tensor) -> bool:
    if not expected.is_floating_point():
        return expected.shape == actual.shape and (expected.is_complex() or expected.equal(actual))
    finite = expected.isfinite()
    if not finite.equal(actual.isfinite()):
        return False
    exact, rough = (x.double().where(finite, 0) for x in (expected, actual))
    if exact.any():  # Squares must neither overflow nor vanish.
        exact, rough = (x / exact.abs().max() for x in (exact, rough))
    size = exact.norm()
    spreads = [(exact - exact.mean(axis, keepdim=True)).norm() for axis in range(exact.ndim)]
    variation = min([size, *(x for x in spreads if x > _LEAST_VARIATION * size)])
    return bool((rough - exact).norm() <= _MOST_ERROR * variation)


class _Survey(Interpreter):
    """Runs the graph as it is. `noise` has what each random op drew."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.seen: dict[Node, Seen] = {}
        self.noise: dict[Node, Any] = {}

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        tensors = [x for x in tree_leaves(value) if isinstance(x, Tensor)]
        doubles = (x for x in tensors if x.dtype is torch.float64 and x.numel())
        peak = max((x.nan_to_num(0, 0, 0).abs().max().item() for x in doubles), default=0)
        self.seen[node] = Seen(frozenset(x.dtype for x in tensors), peak)
        if is_random(node):
            self.noise[node] = value
        return value


class _Trial(Interpreter):
    """Runs the graph as a plan would leave it."""

    def __init__(
        self, module: GraphModule, planner: Planner, narrow: set[Node], noise: dict[Node, Any]
    ) -> None:
        super().__init__(module)
        self.planner, self.narrow, self.noise = planner, narrow, noise

    def run_node(self, node: Node) -> Any:
        return self.noise[node] if node in self.noise else super().run_node(node)

    def fetch_args_kwargs_from_env(self, node: Node) -> tuple[Any, Any]:
        def fetch(source: Node) -> Any:
            value: Any = self.env[source]
            is_double = isinstance(value, Tensor) and self.planner.is_double(source)
            return value.double() if is_double else value

        args, kwargs = map_arg((node.args, node.kwargs), fetch)
        return _narrowed_call(node, args, kwargs) if node in self.narrow else (args, kwargs)


class _Rewriter:
    """Puts a cast wherever an op reads the other precision. Outputs may stay narrow."""

    def __init__(self, module: GraphModule, planner: Planner, narrow: set[Node]) -> None:
        self.module, self.planner, self.narrow = module, planner, narrow
        self.casts: dict[tuple[Node, bool], Node] = {}

    def rewrite(self) -> None:
        graph = self.module.graph
        for node in graph.find_nodes(op="get_attr"):
            if self.planner.is_double(node) and self.narrow.issuperset(node.users):
                setattr(self.module, node.target, _narrowed(getattr(self.module, node.target)))
                self.narrow.add(node)
        for node in graph.nodes:
            if maker(node) in self.narrow and node.meta.get("dtype") is torch.float64:
                node.meta["dtype"] = torch.float32
        for node in self.planner.doubles:
            is_narrow = node in self.narrow
            if is_narrow:
                node.args, node.kwargs = _narrowed_call(node, node.args, node.kwargs)
            for source in filter(self.planner.is_double, node.all_input_nodes):
                if (maker(source) in self.narrow) != is_narrow:
                    node.replace_input_with(source, self._cast(source, node))
        drop_needless_casts(self.module)
        self.module.recompile()

    def _cast(self, source: Node, reader: Node) -> Node:
        key = source, reader in self.narrow and only_weighs_scores(reader)
        if key not in self.casts:
            with self.module.graph.inserting_before(reader):
                self.casts[key] = self._new_cast(source, reader, is_mask=key[1])
        return self.casts[key]

    def _new_cast(self, source: Node, reader: Node, is_mask: bool) -> Node:
        def call(op: Any, gives: torch.dtype, *args: Any, **kwargs: Any) -> Node:
            return nodes.tag(self.module.graph.call_function(op, args, kwargs), source, gives)

        if reader not in self.narrow:
            return call(aten._to_copy.default, torch.float64, source, dtype=torch.float64)
        if (value := nodes.constant(self.module, source)) is not None:
            twin = nodes.add_constant(self.module, f"{source.name}_float", _narrowed(value), reader)
            twin.meta = source.meta | twin.meta
            return twin
        if is_mask:
            hidden = call(aten.eq.Scalar, torch.bool, source, -float("inf"))
            finite = call(aten.clamp.default, torch.float64, source, -_LARGEST)
            source = call(aten.where.self, torch.float64, hidden, source, finite)
        return call(aten._to_copy.default, torch.float32, source, dtype=torch.float32)
