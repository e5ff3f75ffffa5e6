"""The primitives in WGSL, and which of them are exact."""

import numpy as np
import pytest
from engines.test_arithmetic import FLOATS, FUNCTIONS, INTEGERS, program_of
from vulkan_checks import BOTH, run_on_vulkan

from octavo.engines.vulkan.exactness import exact_nodes
from octavo.program import functions
from octavo.program.expr import CHECKS, OPS, ROW_OPS, Expr, apply, total
from octavo.program.quantization import centred, round_to_grid
from octavo.program.views import ITEM_SIZES

DTYPES = [dtype for dtype in ITEM_SIZES if dtype != "float64"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_primitive_on_special_values(dtype):
    def everything(*operands):
        plain = OPS.keys() - ROW_OPS.keys() - CHECKS.keys() - {"select", "rarely"}
        rules = [(op, OPS[op]) for op in sorted(plain) if dtype in OPS[op].dtypes]
        results = [apply(op, *operands[: x.arity]) for op, x in rules if x.result != "any"]
        results += [Expr("cast", other, operands[:1]) for other in DTYPES]
        return [*results, operands[0].to("int64") > 200]

    values = np.array(FLOATS if dtype == "float32" else [*INTEGERS, 2**31, 2**62 + 2**38])
    inputs = [grid.ravel() for grid in np.meshgrid(*[values.astype(dtype)] * 3)]
    run_on_vulkan(program_of(everything, *[dtype] * 3), inputs, tunings=BOTH[1:], exact=True)


def test_float_arithmetic_in_integers_has_ieee_bits():
    rng, count = np.random.default_rng(0), 60_000
    patterns = rng.integers(0, 2**32, (3, 4, count), np.uint32)
    patterns[:, 1] = patterns[:, 1] & 0x81FFFFFF | 0x3E000000  # Sums that cancel.
    patterns[:, 2] &= 0xFFFFF800  # Short digits, which make ties.
    patterns[:, 3] &= np.uint32([0x81FFFFFF, 0xC1FFFFFF, 0x80FFFFFF])[:, None]  # Denormals.
    a, b, c = patterns.view(np.float32).reshape(3, -1)
    with np.errstate(all="ignore"):
        c[count : 2 * count : 2] = -(a * b)[count : 2 * count : 2]
    wide = rng.integers(-(2**63), 2**63, len(a)) >> rng.integers(0, 63, len(a))

    def rounding(a, b, c, wide):
        whole = [apply(op, a) for op in ("sqrt", "floor", "round", "nearest")]
        converted = wide.to("float32"), wide.to("int32").to("float32"), a.to("int64")
        return [
            a + b,
            a - c,
            a * b,
            a / b,
            apply("fmod", a, b),
            apply("fma", a, b, c),
            *whole,
            *converted,
        ]

    program = program_of(rounding, *["float32"] * 3, "int64")
    run_on_vulkan(program, [a, b, c, wide], tunings=BOTH[1:], exact=True)


def test_requantizing_is_exact_at_and_beside_ties():
    rng, count = np.random.default_rng(1), 100_000
    sums = (rng.integers(-(2**31), 2**31, count) >> rng.integers(0, 24, count)).astype(np.int32)
    residual, ratio = rng.integers(0, 256, count, np.uint8), np.float32(rng.uniform(0, 2, count))
    ties = rng.integers(-9, 270, count) + 0.5 - (residual - 77.0) * ratio
    multiplier = np.float32(ties / np.where(sums, sums, 1))
    multiplier.view(np.int32)[:] += rng.integers(-2, 3, count, np.int32)

    def requantize(sums, multiplier, residual, ratio):
        steps = sums.to("float32") * multiplier + centred(residual, 77) * ratio
        return [round_to_grid(steps, 3, 0, 255, "uint8")]

    program = program_of(requantize, "int32", "float32", "uint8", "float32")
    ((exact,),) = run_on_vulkan(program, [sums, multiplier, residual, ratio])
    fused = np.float32(sums * multiplier.astype(float) + (residual - 77.0) * ratio)
    assert (np.clip(np.rint(fused) + 3, 0, 255) != exact).mean() > 0.01  # The cases are hard.


def test_only_floats_behind_an_integer_are_exact():
    scaled = total("int32").to("float32") * 0.1
    assert scaled in exact_nodes([apply("nearest", scaled)])
    assert scaled in exact_nodes([functions.floor(scaled)])
    assert not exact_nodes([functions.gelu(scaled)])
    assert not exact_nodes([apply("nearest", total("float32") * 0.1)])


def test_functions_stay_finite_and_near_for_large_arguments():
    sizes = np.logspace(-3, 38, 500)
    x = np.float32([*sizes, *-sizes, *np.linspace(-110, 110, 881), np.nan])
    names = "gelu", "gelu_tanh", "tanh", "sigmoid", "erf", "atan"

    def bounded(x):
        return [FUNCTIONS[name](x) / (abs(x) + 1.0) for name in names]

    ((*outputs,),) = run_on_vulkan(program_of(bounded, "float32"), [x], tunings=BOTH[1:])
    assert np.isfinite(np.stack(outputs)[:, :-1]).all()
