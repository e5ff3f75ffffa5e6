"""Make an exported file fail on a sample far outside its calibrated range, and not clip it.

Only the first static ranges on each path are checked. Later ones lie inside fused integer kernels,
which a second reader of their floats would break up.
"""

import json
from typing import Any, NamedTuple

import numpy as np
from torch.fx import GraphModule, Node

from octavo.api.stored_reference import sample_axis
from octavo.graph import ops
from octavo.graph.nodes import aten
from octavo.interop.onnx.operands import Grid

LIMIT = "octavo_clipping_limit"
"""The constant that says how many of its allowances a sample may lose."""
_ALLOWANCES = 4.0  # The engines recompute from one, near 30 dB. This is 12 dB worse.
_INT64 = 7  # In ONNX.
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


def range_checks(reference: GraphModule) -> dict[str, RangeCheck]:
    """By the name of the quantize node."""
    checks: dict[str, RangeCheck] = {}
    behind: set[Node] = set()
    for node in reference.graph.nodes:
        if node.target is not aten.sym_size.int and not behind.isdisjoint(node.all_input_nodes):
            behind.add(node)
        elif node.target is ops.quantize_per_tensor and (grid := Grid.of(node)):
            behind.add(node)
            if watch := node.meta.get("clipping"):
                axis, rank = sample_axis(reference, node)
                axes = [each for each in range(rank) if each != axis]
                checks[node.name] = RangeCheck(*grid.ends, watch.allowance / watch.values, axes)
    return checks


def insert_range_checks(graph: Any) -> None:
    """Into torch.onnx's result, after its optimizer, which would fold them away."""
    import onnx_ir

    marked = [node for node in graph if _KEY in node.metadata_props]
    if marked:
        value = onnx_ir.tensor(np.array(_ALLOWANCES, np.float32), name=LIMIT)
        limit = onnx_ir.val(LIMIT, value.dtype, [], const_value=value)
        graph.register_initializer(limit)
    for number, node in enumerate(marked):
        check, tape = RangeCheck(*json.loads(node.metadata_props[_KEY])), onnx_ir.tape.Tape()
        name = f"input_is_far_outside_the_calibrated_range_{number}"
        node.replace_input_with(0, _checked(tape, node.inputs[0], check, limit, name))
        graph.insert_before(node, tape.nodes)


def _checked(tape: Any, x: Any, check: RangeCheck, limit: Any, name: str) -> Any:
    """`x`, plus a zero whose Reshape is impossible for such a sample. ONNX has no assertion.

    OpenVINO drops this Reshape. An op that fails there is worse than clipping: on one thread,
    version 2026.5 hides the error and returns the outputs of the call before.
    """

    def op(kind: str, *inputs: Any, **attributes: Any) -> Any:
        result = tape.op(kind, inputs, attributes)
        result.name = result.producer().name = f"{name}_{len(tape.nodes)}"
        return result

    low, high, allowance = (op("Constant", value_float=float(each)) for each in check[:3])
    excess = op("Abs", op("Sub", x, op("Clip", x, low, high)))
    if check.axes:
        excess = op("ReduceMean", excess, op("Constant", value_ints=check.axes))
    is_far = op("Not", op("LessOrEqual", op("Div", excess, allowance), limit))  # Or is NaN.
    count = op("ReduceSum", op("Cast", is_far, to=_INT64), keepdims=0)
    shape = op("Add", count, op("Constant", value_ints=[1]))
    zero = op("Reshape", op("Constant", value_floats=[0.0]), shape)
    return op("Add", x, op("ReduceSum", zero, keepdims=0))
