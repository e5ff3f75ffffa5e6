"""Products of two activations: matmul and attention. A matmul runs in float."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch.fx import Node

from octavo.graph import ops
from octavo.graph.nodes import aten, is_layout
from octavo.graph.rotation import rotation_from
from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.pointwise import add, scaled_by
from octavo.lowering.values import Lazy
from octavo.program.dims import Shape
from octavo.program.expr import load, select
from octavo.program.functions import INF, sqrt
from octavo.program.steps import Attention, MatMul, may_be_integer, may_have_integer_values
from octavo.program.views import View, positions

_AFFINE = (aten.sub.Tensor, aten.mul.Tensor)  # What smoothing puts before a quantize.


def _matrices(c: Context, x: Any, batch: Shape, dense_rows: bool = False) -> View:
    x = c.lazy(x)
    if x.dtype != "float32":
        raise c.unsupported(f"there is no step for a product of {x.dtype} tensors")
    view = c.dense_along(x, -1) if dense_rows else c.store(x)
    return c.store(c.expand(Lazy.of(view), (*batch, *x.shape[-2:])))


@lowers("matmul mm bmm")
def matmul(c: Context, a: Any, b: Any) -> Lazy:
    left = c.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else c.lazy(a)
    right = c.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else c.lazy(b)
    batch = c.broadcast_shape(left.shape[:-2], right.shape[:-2])
    depth = c.agree(left.shape[-1], right.shape[-2])
    c.require_elements((depth,))
    operands = (
        _matrices(c, c.resize_axis(left, -1, depth), batch, dense_rows=True),
        _matrices(c, c.resize_axis(right, -2, depth), batch),
    )
    output = c.temporary("float32", (*batch, left.shape[-2], right.shape[-1]))
    c.steps.append(MatMul(c.name, *operands, output))
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return c.reshape(Lazy.of(output), (*batch, *a.shape[-2:-1], *columns))


@lowers("addmm")
def addmm(c: Context, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Lazy:
    result = c.lazy(scaled_by(c, matmul(c, a, b), alpha))
    return add(c, result, bias, beta) if beta else result


@lowers("scaled_dot_product_attention")
def attention(
    c: Context,
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Lazy:
    if dropout:
        raise c.unsupported("its attention drops weights at random")
    if enable_gqa:
        key, value = (_repeat_heads(c, x, query.shape[-3]) for x in (key, value))
    batch = c.broadcast_shape(*(x.shape[:-2] for x in (query, key, value)))
    depth, keys = c.agree(query.shape[-1], key.shape[-1]), c.agree(key.shape[-2], value.shape[-2])
    c.require_elements((depth, keys))
    if scale is None and isinstance(depth, int):
        scale = depth**-0.5
    elif not isinstance(scale, int | float):
        factor = (
            c.lazy(depth).map(lambda d: 1.0 / sqrt(d.to("float32"))) if scale is None else scale
        )
        query, scale = scaled_by(c, query, factor), 1.0
    queries = _matrices(c, c.resize_axis(query, -1, depth), batch, dense_rows=True)
    scores = (*queries.shape[:-1], keys)
    step = Attention(
        c.name,
        queries,
        _matrices(c, c.resize_axis(c.resize_axis(key, -1, depth), -2, keys), batch),
        _matrices(c, c.resize_axis(value, -2, keys), batch),
        _mask(c, mask, is_causal, scores),
        float(np.float32(scale)),
        # In the queries' order, the heads are joined again without a copy.
        c.temporary("float32", (*scores[:-1], value.shape[-1]), queries.axis_order()),
    )
    is_tolerant = c.node.meta.get("integer_scores", False) and _ends_quantized(c.node)
    step = replace(step, integer=is_tolerant and may_be_integer(step))
    is_tolerant = c.node.meta.get("integer_values", False)
    c.steps.append(replace(step, integer_values=is_tolerant and may_have_integer_values(step)))
    return Lazy.of(step.output)


def _ends_quantized(node: Node) -> bool:
    """Whether all that reads it quantizes it, which drowns the error of 16-bit products."""
    for reader in node.users:
        if rotation := rotation_from(reader):
            if not _ends_quantized(rotation[-1]):
                return False
        elif reader.target not in (*ops.QUANTIZE, aten.sym_size.int):
            is_affine = reader.target in _AFFINE and reader.args[0] is node
            if not ((is_layout(reader) or is_affine) and _ends_quantized(reader)):
                return False
    return True


def _repeat_heads(c: Context, x: Any, heads: Any) -> Lazy:
    *lead, own, length, width = x.shape
    x = c.expand(
        c.reshape(x, (*lead, own, 1, length, width)), (*lead, own, heads // own, length, width)
    )
    return c.reshape(x, (*lead, heads, length, width))


def _mask(c: Context, mask: Any, is_causal: bool, shape: Shape) -> View | None:
    if isinstance(mask, np.ndarray) and mask.dtype == bool and mask.all():
        mask = None
    if is_causal:
        row, column = (load(positions(shape[-2:], axis)) for axis in (0, 1))
        past = Lazy(shape[-2:], column <= row)
        mask = (
            past
            if mask is None
            else c.combine(
                lambda x, seen: x & seen if x.dtype == "bool" else select(seen, x, -INF), mask, past
            )
        )
    return None if mask is None else c.store(c.expand(c.settled(mask), shape))
