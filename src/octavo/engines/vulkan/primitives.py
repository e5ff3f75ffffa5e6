"""The primitives of `program.expr` in WGSL."""

from collections.abc import Sequence

import numpy as np

from octavo.engines.vulkan.access import narrowed
from octavo.engines.vulkan.shader import Kernel
from octavo.program.dims import Dim

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_INTEGER_OPERATORS = OPERATORS | {"and": "&", "or": "|", "lt": "<", "le": "<=", "eq": "=="}
_ROUNDING = (*OPERATORS, "fma", "sqrt")


def type_of(dtype: str) -> str:
    return {"bool": "bool", "int64": "i64"}.get(dtype, "i32")


def constant(k: Kernel, number: float, dtype: str) -> str:
    if dtype == "bool":
        return k.let(f"bool({int(number)})")
    if dtype == "float32":
        return k.let(f"i32({np.float32(number).view(np.int32)})")
    if dtype == "int64":
        low, high = np.array([number], "<i8").view("<i4")
        return k.let(f"wide({low}, {high})")
    return k.let(f"i32({int(number)})")


def wide_parameter(k: Kernel, value: Dim) -> str:
    return k.let(f"wide({k.parameter(value, 'low')}, {k.parameter(value // 2**32, 'high')})")


def primitive(k: Kernel, op: str, dtype: str, args: Sequence[str], exact: bool = False) -> str:
    """`dtype` is that of the last argument."""
    if op in ("select", "rarely"):
        return k.let(f"select({args[2]}, {args[1]}, {args[0]})")
    if dtype != "float32":
        return k.let(_integer(op, dtype, *args))
    if exact or op not in _ROUNDING:
        return k.let(f"{'exact' if op in _ROUNDING else 'float'}_{op}({', '.join(args)})")
    floats = [f"as_float({arg})" for arg in args]
    text = f" {OPERATORS[op]} ".join(floats) if op in OPERATORS else f"{op}({', '.join(floats)})"
    return k.let(f"bitcast<i32>({text}) ^ {_opaque_zero(k)}")  # Keeps `(x + big) - big` from `x`.


def _opaque_zero(k: Kernel) -> str:
    """A driver cannot know that this is 0, and so rewrites no algebra across an xor with it."""
    return k.parameter(0, "opaque")


def _integer(op: str, dtype: str, a: str, b: str) -> str:
    is_wide = dtype == "int64"
    match op:
        case "min" | "max":
            return f"{op}({a}, {b})"
        case "xor":
            return f"{a} {'!=' if dtype == 'bool' else '^'} {b}"
        case "shl" | "shr":
            return f"{a} {'<<' if op == 'shl' else '>>'} (u32({b}) & {63 if is_wide else 31}u)"
        case "floordiv":
            return f"{'wide' if is_wide else 'int'}_floordiv({a}, {b})"
    text = f"{a} {_INTEGER_OPERATORS[op]} {b}"
    return narrowed(text, dtype) if op in OPERATORS else text


def cast(k: Kernel, value: str, source: str, target: str, exact: bool) -> str:
    if source == target:
        return value
    if target == "bool":
        return k.let(f"float_abs({value}) != 0" if source == "float32" else f"{value} != 0")
    if target == "float32":
        if source == "int64":
            return k.let(f"exact_from_wide({value})")
        return k.let(f"exact_from_int({value})" if exact else f"bitcast<i32>(f32({value}))")
    if source != "float32" and target == "int64":  # Mesa 22 miscompares a bare widened integer.
        return k.let(f"i64({value}) ^ i64({_opaque_zero(k)})")
    if source != "float32":
        return k.let(narrowed(f"i32({value})", target))
    if target == "int64":
        return k.let(f"float_to_wide({value})")
    limits = np.iinfo(target)
    return k.let(f"clamp(float_to_int({value}), {limits.min}, {limits.max})")
