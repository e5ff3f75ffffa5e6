"""Lower a reference graph to a Program, node by node. All shapes are inferred here."""

import inspect
import operator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch.fx import GraphModule, Node, map_arg

from octavo.graph.rotation import rotation_from
from octavo.graph.watches import with_float_activations
from octavo.lowering import rules as rules  # Importing them fills RULES.
from octavo.lowering.context import RULES, Context
from octavo.lowering.fusion import fuse_epilogues, fuse_row_loops
from octavo.lowering.live_rows import mark_live_rows
from octavo.lowering.rules.quantized import rotate
from octavo.lowering.values import Dequantized, DequantizedRows, Lazy
from octavo.lowering.watching import watch_level
from octavo.program.dims import can_cut, product
from octavo.program.program import Program, Recomputation
from octavo.program.views import View

_LONGEST_EXPRESSION = 400


def lower(reference: GraphModule) -> Program:
    """Raises `Unsupported` for the first node that has no native step."""
    interface, recomputing = reference.meta["interface"], reference.meta.get("recomputation")
    context = Context(interface.inputs)
    context.samples = reference.meta.get("sample_size")
    program = _lower(reference, context)
    if recomputing is None or program.tallies is None:
        return program
    second = Context(interface.inputs)
    second.share_constants(context)
    again = _lower(with_float_activations(reference), second)
    shapes = [each.shape for each in (*interface.inputs, *program.outputs)]
    samples = (reference.meta["is_separable"] and context.samples) or ""
    samples = samples if can_cut(shapes, samples) else ""
    parts = again.temporaries, again.steps, again.outputs, again.conditions
    return replace(
        program,
        constants={**program.constants, **again.constants},
        recomputation=Recomputation(recomputing, *parts, samples),
    )


def _lower(reference: GraphModule, context: Context) -> Program:
    inputs = iter(context.inputs)
    values: dict[Node, Any] = {}
    outputs: list[View] = []
    rotations = {x: chain[-1] for chain in map(rotation_from, reference.graph.nodes) for x in chain}
    for node in reference.graph.nodes:
        context.node = node
        args, kwargs = map_arg((node.args, dict(node.kwargs)), values.__getitem__)
        if node.op == "placeholder":
            values[node] = Lazy.of(next(inputs))
        elif node.op == "get_attr":
            values[node] = _array(context, operator.attrgetter(str(node.target))(reference))
        elif node.op == "output":
            for source, value in zip(cast(Any, node.args[0]), args[0], strict=True):
                context.node = source  # What is still to compute belongs to its layer.
                outputs.append(_as_output(context, context.lazy(value), outputs))
        elif last := rotations.get(node):
            values[node] = _share(context, rotate(context, args[0])) if node is last else args[0]
        else:
            values[node] = _share(context, _apply_rule(context, args, kwargs))
        if level := node.meta.get("level"):
            values[node] = watch_level(context, context.lazy(values[node]), level)
    kept = {view.buffer for view in outputs}
    context.steps = fuse_row_loops(fuse_epilogues(context.steps, kept, context.temporaries))
    return mark_live_rows(context.finish(outputs, reference.meta["interface"]))


def _array(context: Context, tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to(getattr(torch, context.dtype(tensor.dtype))).numpy()


def _apply_rule(context: Context, args: Any, kwargs: Any) -> Any:
    target = context.node.target
    rule = RULES.get(target) or RULES.get(getattr(target, "overloadpacket", None))
    if rule is None:
        raise context.unsupported(f"there is no step for {getattr(target, '__name__', target)}")
    try:
        inspect.signature(rule).bind(context, *args, **kwargs)
    except TypeError as error:
        raise context.unsupported(f"there is no step for this form of {target}") from error
    return rule(context, *args, **kwargs)


def _share(context: Context, value: Any) -> Any:
    """Store a value that several ops read, so that it is computed once."""
    if not isinstance(value, Lazy) or isinstance(value, Dequantized | DequantizedRows):
        return value
    readers = [
        user for user in context.node.users if user.target is not torch.ops.aten.sym_size.int
    ]
    shared = len(readers) > 1 and not context.is_cheap(value)
    return context.settled(value) if shared or len(value.nodes) > _LONGEST_EXPRESSION else value


def _as_output(context: Context, value: Lazy, earlier: list[View]) -> View:
    view = value.stored
    if view is None or any(view.buffer == other.buffer for other in earlier):
        return context.copy(value)
    buffer = context.temporaries.get(str(view.buffer))
    whole = buffer is not None and buffer.size == product(view.shape) and view.offset == 0
    return view if whole and view.is_contiguous() else context.copy(value)
