"""The primitives on special values, on every engine, and the functions built from them."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from engine_checks import ALL_ISAS, run_everywhere

from octavo.engines.cpu.builder import IS_X86
from octavo.engines.cpu.engine import CpuEngine
from octavo.engines.cpu.isa import ISAS
from octavo.engines.reference.primitives import fma
from octavo.program import angles, functions
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import symbol
from octavo.program.expr import CHECKS, OPS, ROW_OPS, Expr, apply, load
from octavo.program.interface import Input
from octavo.program.steps import Loop, Store
from octavo.program.views import ITEM_SIZES

FLOATS = [
    0.0,
    -0.0,
    0.5,
    -1.5,
    2.5,
    255.5,
    1e-45,
    -1e-39,
    2.0**31,
    -(2.0**31),
    2.0**63,
    -3e38,
    np.inf,
    -np.inf,
    np.nan,
]
FUNCTIONS = vars(functions) | vars(angles)
INTEGERS = [0, 1, -1, 7, -7, 31, 32, 127, -128, 2**15, 2**24 + 1, 2**31 - 1, -(2**31), -(2**63)]


def program_of(function, *dtypes):
    shape = (symbol("n"),)
    builder = ProgramBuilder([Input(f"x{i}", dtype, shape) for i, dtype in enumerate(dtypes)])
    stores = [
        Store(builder.temporary(x.dtype, shape), x) for x in function(*map(load, builder.inputs))
    ]
    builder.steps.append(Loop("test", shape, tuple(stores)))
    return builder.finish([store.view for store in stores])


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_every_primitive_on_special_values(dtype):
    def everything(*operands):
        plain = OPS.keys() - ROW_OPS.keys() - CHECKS.keys() - {"select", "rarely"}
        rules = [(op, OPS[op]) for op in sorted(plain) if dtype in OPS[op].dtypes]
        results = [apply(op, *operands[: rule.arity]) for op, rule in rules if rule.result != "any"]
        return results + [
            Expr("cast", other, operands[:1]) for other in ITEM_SIZES if other != dtype
        ]

    values = np.array(FLOATS if "float" in dtype else INTEGERS).astype(dtype)
    inputs = [grid.ravel() for grid in np.meshgrid(values, values, values)]
    (outputs,) = run_everywhere(program_of(everything, *[dtype] * 3), inputs)
    assert len(outputs) >= 9


def test_fma_rounds_once_where_float64_would_round_twice():
    rng = np.random.default_rng(0)
    # The product is half of c's last place, but for a part too small for float64 to keep.
    a = np.float32(1 + rng.integers(1, 300, 500) * 2.0**-23)
    b, c = np.float32((2 - a) * 2.0**-24), np.float32(1 + rng.integers(0, 1000, 500) * 2.0**-23)
    exact = [
        Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z))
        for x, y, z in zip(a, b, c, strict=True)
    ]
    expected = np.float32([round(value * 2**23) / 2**23 for value in exact])
    assert (np.float32(a.astype(float) * b + c) != expected).any()
    np.testing.assert_array_equal(fma(a, b, c), expected)
    no_fma = [replace(ISAS["portable"], cpu="x86-64")] if IS_X86 else []
    program = program_of(lambda *xs: [apply("fma", *xs)], *["float32"] * 3)
    run_everywhere(program, [a, b, c], isas=ALL_ISAS + no_fma)


@pytest.mark.parametrize(
    ("name", "relative", "absolute"),
    [
        *((name, 4e-7, 2e-45) for name in ("exp", "expm1", "log", "log1p", "erf", "atan")),
        ("sigmoid", 4e-7, 1e-38),
        ("tanh", 3e-6, 0),
        ("gelu", 2e-7, 3e-6),
        ("gelu_tanh", 2e-7, 3e-6),
        ("sin", 0, 3e-7),
        ("cos", 0, 3e-7),
    ],
)
def test_functions_are_as_close_as_documented(name, relative, absolute):
    sizes = np.logspace(-44, 38, 4000)
    x = np.float32([*sizes, *-sizes, *np.linspace(-110, 110, 8001), np.nan, -np.inf, np.inf])
    x = x[:-2] if "gelu" in name else x  # PyTorch gives NaN for the infinities.
    ((actual,),) = run_everywhere(program_of(lambda x: [FUNCTIONS[name](x)], "float32"), [x])
    gelus = {"gelu": torch.nn.GELU(), "gelu_tanh": torch.nn.GELU("tanh")}
    exact = (gelus.get(name) or getattr(torch, name))(torch.tensor(x).double())
    np.testing.assert_allclose(actual, exact.float().numpy(), relative, absolute)


def test_the_callers_denormal_mode_is_neither_used_nor_changed():
    engine, tiny = CpuEngine(program_of(lambda x: [x + x], "float32")), np.float32([1e-45] * 20)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU has no such mode")
    try:
        (doubled,), flushed = engine.run([tiny]), tiny + tiny
    finally:
        torch.set_flush_denormal(False)
    assert (doubled.view(np.int32) == 2).all()
    assert not flushed.any()


def test_a_clamp_that_was_reduced_is_narrowed_in_a_later_pass():
    def narrowed(x):
        clamped = functions.clamp(x, 0, 255)
        return [clamped.to("uint8") + functions.row_sum(clamped).to("uint8")]

    x = np.arange(-99, 477, 7, dtype=np.int32)
    ((result,),) = run_everywhere(program_of(narrowed, "int32"), [x])
    np.testing.assert_array_equal(result, (x.clip(0, 255) + x.clip(0, 255).sum()) % 256)
