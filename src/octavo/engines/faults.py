"""Messages for values that a model cannot take, traced back to the inputs by name."""

from collections.abc import Sequence

import numpy as np

from octavo.errors import OctavoError
from octavo.program.dims import Sizes, evaluate
from octavo.program.expr import nodes
from octavo.program.program import Program, input_buffer
from octavo.program.steps import expressions, reads, writes


def failed_check(
    program: Program, step_index: int, node_index: int, inputs: Sequence[np.ndarray], sizes: Sizes
) -> OctavoError:
    """The error for a gather or check, numbered as in `expressions`, that failed while running."""
    step = program.steps[step_index]
    node = expressions(step)[node_index]
    where = node.source or step.name or "the model"
    upstream = {n.view.buffer for n in nodes(node.args) if n.view is not None}
    if any(n.op == "total" for n in nodes(node.args)):
        upstream.update(view.buffer for view in reads(step))
    for earlier in reversed(program.steps[:step_index]):
        if any(view.buffer in upstream for view in writes(earlier)):
            upstream.update(view.buffer for view in reads(earlier))
    sources = {
        spec.name: array
        for index, (spec, array) in enumerate(zip(program.interface.inputs, inputs, strict=True))
        if input_buffer(index) in upstream and array.size
    }
    shapes = zip(program.interface.inputs, inputs, strict=True)
    sized = ", ".join(f"{spec.name} has shape {array.shape}" for spec, array in shapes)
    if node.view is not None:
        limits = [evaluate(size, sizes) - 1 for size in node.view.shape[-len(node.args) :]]
        spans = ", ".join(f"{name} holds {x.min()} to {x.max()}" for name, x in sources.items())
        return OctavoError(
            f"An index is out of range in {where}, which takes "
            f"{' and '.join(f'0 to {limit}' for limit in limits)}: {spans or sized}. "
            "Keep ids within the model's tables, and sequences within its longest length."
        )
    origin = ", ".join(sources) or "the model's constants"
    if node.op == "check_divisor":
        return OctavoError(f"An integer is divided by zero in {where}. Check {origin}.")
    broken = [name for name, x in sources.items() if not np.isfinite(x).all()]
    if broken:
        return OctavoError(
            f"{', '.join(broken)} holds NaN or infinity, which {where} cannot quantize. "
            "Replace those values."
        )
    return OctavoError(
        f"NaN or infinity reached {where}, which cannot quantize it. The model computed it from "
        f"{origin}: check that the float model gives finite values on this input."
    )
