"""Python arithmetic on sizes. Whole numbers stay formulas, and fractions become 0-d tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from octavo.lowering.context import Context, lowers
from octavo.program import dims, expr, functions, powers
from octavo.program.dims import Dim, Formula


@lowers("sym_size")
def size(c: Context, x: Any, axis: int) -> Dim:
    return x.shape[axis]


@lowers("sym_numel")
def element_count(c: Context, x: Any) -> Dim:
    return dims.product(x.shape)


@lowers(operator.getitem)
def item(c: Context, values: Any, index: int) -> Any:
    if values[index] is None:
        raise c.unsupported(f"result {index} of {c.node.all_input_nodes[0].target} is not computed")
    return values[index]


def _arithmetic(
    target: Any, whole: Callable[..., Dim] | None, fractional: Callable[..., expr.Expr] | None
) -> None:
    @lowers(target)
    def rule(c: Context, *operands: Any) -> Any:
        if whole and all(isinstance(x, int | Formula) for x in operands):
            return whole(*operands)
        if fractional is None:
            raise c.unsupported(f"{target.__name__} makes a size from a fraction")
        return c.combine(lambda *xs: fractional(*(x.to(c.float_dtype) for x in xs)), *operands)


for _same in (operator.add, operator.sub, operator.mul, operator.neg):
    _arithmetic(_same, _same, _same)
_arithmetic(operator.floordiv, operator.floordiv, None)
_arithmetic(operator.mod, operator.mod, None)
_arithmetic(operator.truediv, None, operator.truediv)
_arithmetic(torch.sym_max, dims.maximum, expr.maximum)
_arithmetic(torch.sym_min, dims.minimum, expr.minimum)
_arithmetic(torch.sym_float, None, lambda x: x)
_arithmetic(torch._sym_sqrt, None, functions.sqrt)  # type: ignore[attr-defined]


@lowers(operator.pow)
def size_power(c: Context, base: Any, exponent: Any) -> Any:
    if isinstance(base, int | Formula) and isinstance(exponent, int) and 0 <= exponent <= 4:
        return dims.product([base] * exponent)
    return c.combine(lambda *xs: powers.power(*(x.to(c.float_dtype) for x in xs)), base, exponent)


@lowers(torch.sym_sum)
def size_sum(c: Context, terms: list[Dim]) -> Dim:
    return sum(terms)
