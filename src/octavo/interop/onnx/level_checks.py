"""Make an exported file fail on an input that is far fainter than calibration."""

from typing import Any

from torch.fx import GraphModule

from octavo.api.stored_reference import sample_axis
from octavo.graph.watches import FEWEST_FOR_VARIANCE
from octavo.interop.onnx.assertions import FLOAT, Assertion
from octavo.interop.onnx.range_checks import limit_of


def insert_level_checks(graph: Any, reference: GraphModule) -> None:
    inputs = zip(graph.inputs, reference.graph.find_nodes(op="placeholder"), strict=True)
    for number, (value, node) in enumerate(inputs):
        axis, rank = sample_axis(reference, node)
        if (watch := node.meta.get("level")) and any(watch.lowest) and rank:
            check = Assertion(f"input_is_far_fainter_than_in_calibration_{number}")
            rows = _by_channel(check, value, axis, rank, len(watch.lowest))
            lowest = check.op("Constant", value_floats=list(watch.lowest))
            check.require(graph, _is_audible(check, rows, check.op("Div", lowest, limit_of(graph))))


def _by_channel(check: Assertion, x: Any, axis: int | None, rank: int, channels: int) -> Any:
    """Floats of the shape [samples, channels, values]."""
    op = check.op
    x = op("Cast", x, to=FLOAT)
    if axis:
        x = op("Transpose", x, perm=[axis, *(each for each in range(rank) if each != axis)])
    samples = op("Constant", value_ints=[1]) if axis is None else op("Shape", x, end=1)
    first = 0 if axis is None else 1 + (channels > 1)
    length = op("ReduceProd", op("Shape", x, start=first))
    shape = op("Concat", samples, op("Constant", value_ints=[channels]), length, axis=0)
    return op("Reshape", x, shape, allowzero=1)


def _is_audible(check: Assertion, rows: Any, lowest: Any) -> Any:
    """Whether a sample has a channel above its limit. A flat one passes, as servers warm up so."""
    op = check.op
    last, zero = op("Constant", value_ints=[-1]), op("Constant", value_float=0.0)
    fewest = op("Constant", value_ints=[FEWEST_FOR_VARIANCE])
    is_long = op("GreaterOrEqual", op("Shape", rows, start=2), fewest)
    for centre in ("ReduceMax", "ReduceMean"):  # The first makes a flat row exactly 0.
        rows = op("Sub", rows, op("Where", is_long, op(centre, rows, last), zero))
    level = op("ReduceMean", op("Mul", rows, rows), last, keepdims=0)
    is_faint = op("LessOrEqual", op("ReduceMax", op("Sub", level, lowest), last), zero)
    return op("Not", op("And", is_faint, op("Greater", op("ReduceMax", level, last), zero)))
