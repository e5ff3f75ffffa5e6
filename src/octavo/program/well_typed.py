"""Whether an expression node agrees with its primitive's rule, its view and its dtype."""

import math

import numpy as np

from octavo.program.dims import Shape
from octavo.program.expr import OPS, Expr
from octavo.program.functions import LARGEST
from octavo.program.views import ITEM_SIZES

_INTEGERS = {x: range(np.iinfo(x).min, np.iinfo(x).max + 1) for x in ITEM_SIZES if "int" in x}


def holds(dtype: str, number: float) -> bool:
    if dtype == "float32":
        return not LARGEST < abs(number) < math.inf
    if dtype == "float64":
        return True
    if dtype == "bool":
        return number in (0, 1)
    return isinstance(number, int) and number in _INTEGERS[dtype]


def is_well_typed(node: Expr, shape: Shape, total: str | None) -> bool:
    dtypes = [arg.dtype for arg in node.args]
    if node.dtype not in ITEM_SIZES or (node.view is None) == (node.op in ("load", "gather")):
        return False
    if node.view is not None:
        indexed = len(dtypes) > 0 and node.view.buffer is not None
        return (
            (node.view.dtype, node.view.shape[: len(shape)]) == (node.dtype, shape)
            and dtypes == ["int64"] * (len(node.view.shape) - len(shape))
            and (indexed if node.op == "gather" else not dtypes)
        )
    if node.op not in OPS:
        constant = node.op == "const" and holds(node.dtype, node.number)
        return not dtypes and (constant or (node.op == "total" and node.dtype == total))
    rule = OPS[node.op]
    if not dtypes or dtypes != ["bool"] * rule.conditions + [dtypes[-1]] * rule.arity:
        return False
    if node.op == "bitcast":
        return {node.dtype, dtypes[-1]} in ({"int32", "float32"}, {"int64", "float64"})
    return dtypes[-1] in rule.dtypes and (rule.result or dtypes[-1]) in ("any", node.dtype)
