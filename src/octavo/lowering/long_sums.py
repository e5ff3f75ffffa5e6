"""Gives a wider total to each sum of floats that is, or may become, long enough to drift."""

from dataclasses import replace

from octavo.program.dims import Dim, product
from octavo.program.expr import Expr, rewrite
from octavo.program.steps import Loop, Pool, Step, expressions, with_values

# Sixteen lanes share a row, while a window has one total.
_LONGEST_ROW, _LONGEST_WINDOW = 4096, 256


def with_long_sums(step: Step) -> Step:
    if isinstance(step, Pool) and (step.op, step.input.dtype) == ("sum", "float32"):
        is_long = _may_exceed(product(step.window.kernel), _LONGEST_WINDOW)
        return replace(step, op="long_sum") if is_long else step
    is_long = isinstance(step, Loop) and _may_exceed(step.shape[-1], _LONGEST_ROW)
    if isinstance(step, Loop) and is_long and any(map(_is_float_sum, expressions(step))):
        roots = [store.value for store in step.stores]
        values = rewrite(roots, lambda x: replace(x, op="long_sum") if _is_float_sum(x) else x)
        return with_values(step, values)
    return step


def _may_exceed(length: Dim, limit: int) -> bool:
    return not isinstance(length, int) or length > limit


def _is_float_sum(node: Expr) -> bool:
    return (node.op, node.dtype) == ("sum", "float32")
