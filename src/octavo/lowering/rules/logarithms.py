"""Logarithms: right to the last bit, unless only a layer reads them, as of a mel spectrogram."""

import functools
import math
from typing import Any

from torch.fx import Node

from octavo.graph import ops
from octavo.graph.nodes import is_view, op_names, readers
from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.pointwise import in_floats
from octavo.lowering.values import Lazy
from octavo.program import functions, powers
from octavo.program.expr import Expr

_LAYERS = {"linear", "convolution"}
# Each moves its result only a little when an operand's last bit moves.
_CONTINUOUS = """
    add sub rsub mul div neg abs relu clamp clamp_min clamp_max maximum minimum amax amin mean sum
    var std cat stack clone reshape constant_pad_nd layer_norm group_norm batch_norm
"""


def _only_layers_read(start: Node) -> bool:
    seen, waiting = {start}, [start]
    while waiting:
        for user in set(readers(waiting.pop())) - seen:
            names = set(op_names(user))
            if user.target in ops.QUANTIZE or not _LAYERS.isdisjoint(names):
                continue
            is_continuous = is_view(user) or not names.isdisjoint(_CONTINUOUS.split())
            if not is_continuous or user.kwargs.get("rounding_mode") or user.kwargs.get("dtype"):
                return False
            seen.add(user)
            waiting.append(user)
    return True


def _logarithm(base: int | None, c: Context, x: Any) -> Lazy:
    def quick(x: Expr) -> Expr:
        return functions.log(x) * (1 / math.log(base)) if base else functions.log(x)

    is_quick = c.float_dtype == "float32" and _only_layers_read(c.node.meta.get("original", c.node))
    return in_floats(c, quick if is_quick else functools.partial(powers.logarithm, base=base), x)


for _name, _base in (("log", None), ("log2", 2), ("log10", 10)):
    lowers(_name)(functools.partial(_logarithm, _base))
