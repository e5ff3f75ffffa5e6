"""Make an exported file fail on a sample far outside its calibrated range, and not clip it.

Only the first static ranges on each path are checked. Later ones lie inside fused integer kernels,
which a second reader of their floats would break up.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node

from octavo.api.stored_reference import sample_axis
from octavo.graph import ops
from octavo.graph.nodes import aten
from octavo.interop.onnx.assertions import Assertion
from octavo.interop.onnx.operands import Grid
from octavo.program.interface import Interface

LIMIT = "octavo_clipping_limit"
"""The constant that says by what factor a sample may pass the limits of the engines' watches."""
_ALLOWANCES = 4.0  # The engines recompute from one, but a refusal costs the user more.
_KEY = "octavo.range_check"


class RangeCheck(NamedTuple):
    """A sample may lie outside `low..high` by `allowance` on average over these `axes`."""

    low: float
    high: float
    allowance: float
    axes: list[int]

    def as_mark(self) -> dict[str, str]:
        """The metadata for its QuantizeLinear."""
        return {_KEY: json.dumps(self)}


def range_checks(reference: GraphModule, interface: Interface) -> dict[str, RangeCheck]:
    """By the name of the quantize node. A row that has its own scale can only be NaN."""
    inputs = zip(reference.graph.find_nodes(op="placeholder"), interface.inputs, strict=True)
    floats = {node for node, spec in inputs if "float" in spec.dtype}
    checks: dict[str, RangeCheck] = {}
    behind_static: set[Node] = set()
    for node in reference.graph.nodes:
        sources = () if node.target is aten.sym_size.int else node.all_input_nodes
        if not behind_static.isdisjoint(sources):
            behind_static.add(node)
        elif node.target is ops.quantize_per_tensor and (grid := Grid.of(node)):
            behind_static.add(node)
            if watch := node.meta.get("clipping"):
                axis, rank = sample_axis(reference, node)
                axes = [each for each in range(rank) if each != axis]
                checks[node.name] = RangeCheck(*grid.ends, watch.allowance / watch.values, axes)
        elif not floats.isdisjoint(sources):
            if node.target is ops.quantize_per_row and node.args[-1] is torch.int8:
                checks[node.name] = RangeCheck(-128, 128, 1, [-1])
            else:
                floats.add(node)
    return checks


def limit_of(graph: Any) -> Any:
    """The constant `LIMIT`, which the first call adds to the graph."""
    import onnx_ir

    if LIMIT not in graph.initializers:
        value = onnx_ir.tensor(np.array(_ALLOWANCES, np.float32), name=LIMIT)
        graph.register_initializer(onnx_ir.val(LIMIT, value.dtype, [], const_value=value))
    return graph.initializers[LIMIT]


def insert_range_checks(graph: Any) -> None:
    """Before each marked node of torch.onnx's result."""
    for number, node in enumerate([node for node in graph if _KEY in node.metadata_props]):
        assertion = Assertion(f"input_is_nan_or_far_outside_the_calibrated_range_{number}")
        check = RangeCheck(*json.loads(node.metadata_props[_KEY]))
        node.replace_input_with(0, _checked(assertion, node.inputs[0], check, limit_of(graph)))
        graph.insert_before(node, assertion.nodes)


def _checked(assertion: Assertion, x: Any, check: RangeCheck, limit: Any) -> Any:
    op = assertion.op
    low, high, allowance = (op("Constant", value_float=float(each)) for each in check[:3])
    excess = op("Abs", op("Sub", x, op("Clip", x, low, high)))
    if check.axes:
        excess = op("ReduceMean", excess, op("Constant", value_ints=check.axes))
    fits = op("LessOrEqual", op("Div", excess, allowance), limit)  # No NaN does.
    return op("Add", x, assertion.zero_if_all(fits))
