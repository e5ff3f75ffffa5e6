"""Product kernels against the reference engine, and that against exact integer arithmetic."""

import platform

import numpy as np
import pytest
import torch
from engine_checks import run_everywhere

from octavo.engines.cpu.compiler import assembly
from octavo.engines.cpu.isa import ISAS
from octavo.engines.cpu.tiles import Tile, tile_ir
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import product, symbol
from octavo.program.expr import total
from octavo.program.interface import Input
from octavo.program.steps import Product, Store, Window


def product_program(dtype, weight, zero_point=0, groups=1, stride=1, padding=0, dilation=1):
    kernel = weight.shape[1:-1]
    sizes = [symbol(f"size{axis}") for axis in range(len(kernel))]
    builder = ProgramBuilder([Input("x", dtype, (symbol("n"), *sizes, weight.shape[-1] * groups))])
    output = tuple(
        (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for size, taps in zip(sizes, kernel, strict=True)
    )
    window = Window(kernel, *((x,) * len(kernel) for x in (stride, dilation, padding, 1)), output)
    value = total("float32" if dtype == "float32" else "int32")
    result = builder.temporary(value.dtype, (symbol("n") * product(output), len(weight)))
    name, store = builder.constant(weight).buffer, Store(result, value)
    builder.steps.append(
        Product("layer", builder.inputs[0], name, store, window, groups, zero_point)
    )
    return builder.finish([result])


def check_linear(weight, batches, zero_point):
    program = product_program(batches[0].dtype.name, weight, zero_point)
    for x, (sums,) in zip(batches, run_everywhere(program, *([x] for x in batches)), strict=True):
        exact = (x.astype(np.int64) - zero_point) @ weight.T.astype(np.int64)
        np.testing.assert_array_equal(sums, exact)


@pytest.mark.parametrize("largest", [31, 64, 127])  # Short sums, bounded pairs, and no bound.
@pytest.mark.parametrize(
    ("columns", "depth", "zero_point"), [(1, 1, 3), (15, 31, 0), (64, 64, 128), (337, 97, 255)]
)
def test_linear_is_exact_below_at_and_above_the_tile(columns, depth, zero_point, largest):
    rng = np.random.default_rng(columns)
    weight = rng.integers(-largest, largest + 1, (columns, depth), np.int8)
    batches = [rng.integers(0, 256, (rows, depth), np.uint8) for rows in (1, 2, 3, 4, 5, 6, 7, 401)]
    quiet = np.clip(rng.integers(-40, 41, (50, depth)) + zero_point, 0, 255).astype(np.uint8)
    check_linear(weight, [*batches, quiet], zero_point)


@pytest.mark.parametrize("weight_value", [-128, -64, -32, 32, 64, 65, 127])
@pytest.mark.parametrize("zero_point", [0, 128])
def test_worst_case_values_on_both_sides_of_each_bound(weight_value, zero_point):
    # With all values equal the Cauchy-Schwarz bound is tight, so one level too many would wrap.
    levels = np.repeat(np.arange(256, dtype=np.uint8), 6)
    x = np.ascontiguousarray(np.broadcast_to(levels[:, None], (len(levels), 64)))
    check_linear(np.full((16, 64), weight_value, np.int8), [x], zero_point)


@pytest.mark.parametrize("weight_value", [-16, 7])
@pytest.mark.parametrize("zero_point", [0, 128])
def test_runs_of_blocks_end_before_their_sums_could_wrap(weight_value, zero_point):
    levels = np.repeat(np.arange(256, dtype=np.uint8), 6)
    x = np.ascontiguousarray(np.broadcast_to(levels[:, None], (len(levels), 9 * 32 + 5)))
    check_linear(np.full((17, x.shape[1]), weight_value, np.int8), [x], zero_point)


@pytest.mark.parametrize(("columns", "depth"), [(5, 32), (47, 63), (48, 64), (101, 200)])
def test_seven_bit_operands_at_and_past_their_limits(columns, depth):
    rng = np.random.default_rng(depth)
    weight = rng.choice(np.array([-64, 63, -17, 40], np.int8), (columns, depth))
    batches = [rng.choice([64, 191, 100], (rows, depth)).astype(np.uint8) for rows in range(1, 15)]
    for level in (63, 192):
        batches.append(batches[13].copy())
        batches[-1][:6, :24] = level
    check_linear(weight, batches, 128)


def test_sixteen_bit_activations():
    rng = np.random.default_rng(0)
    x = rng.choice([-32768, -1, 12345, 32767], (13, 77)).astype(np.int16)
    check_linear(rng.integers(-128, 128, (37, 77), np.int8), [x], -5)


@pytest.mark.parametrize("weight_dtype", ["float32", "int8"])
def test_float_linear(weight_dtype):
    rng = np.random.default_rng(0)
    weight = (40 * rng.standard_normal((70, 43))).clip(-127, 127).astype(weight_dtype)
    x = rng.standard_normal((11, 43), np.float32)
    ((sums,),) = run_everywhere(product_program("float32", weight), [x])
    np.testing.assert_allclose(sums, x.astype(float) @ weight.T, atol=1e-3)


CONVOLUTIONS = {
    "stem": ((32, 7, 7, 3), {"stride": 2, "padding": 3}),
    "pointwise": ((48, 1, 1, 64), {}),
    "strided pointwise": ((20, 1, 1, 32), {"stride": 2}),
    "3x3": ((32, 3, 3, 32), {"padding": 1}),
    "3x3 unpadded and uneven": ((41, 3, 3, 50), {}),
    "grouped and dilated": ((21, 3, 2, 5), {"groups": 3, "dilation": 2, "padding": 2}),
    "grouped pointwise": ((40, 1, 1, 32), {"groups": 2}),
    "depthwise": ((40, 3, 3, 1), {"groups": 40, "padding": 1}),
    "depthwise 5x5": ((32, 5, 5, 1), {"groups": 32, "padding": 2, "stride": 2}),
    "depthwise 1-D": ((19, 31, 1), {"groups": 19, "padding": 15}),
    "1-D": ((17, 5, 9), {"padding": 4}),
    "3-D": ((9, 2, 3, 2, 4), {"padding": 1}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 0), ("uint8", 201), ("float32", 0)])
def test_convolution_equals_pytorch_on_whole_numbers(name, dtype, zero_point):
    shape, options = CONVOLUTIONS[name]
    rng = np.random.default_rng(len(name))
    weight = rng.integers(-30, 31, shape, np.int8)
    axes, channels = len(shape) - 2, shape[-1] * options.get("groups", 1)
    sizes = [(1, *[3] * axes), (2, *(9, 14, 5)[:axes]), (1, *(23, 21, 4)[:axes])]
    images = [rng.integers(0, 256, (*size, channels)).astype(dtype) for size in sizes]
    program = product_program(dtype, weight, zero_point, **options)
    convolve = getattr(torch.nn.functional, f"conv{axes}d")
    for x, (sums,) in zip(images, run_everywhere(program, *([x] for x in images)), strict=True):
        operands = (torch.tensor(t).double().movedim(-1, 1) for t in (x, weight))
        exact = convolve(next(operands) - zero_point, next(operands), **options)
        np.testing.assert_array_equal(sums, exact.movedim(1, -1).flatten(0, -2).numpy())


@pytest.mark.parametrize("scale", [1, 2, 3])  # The largest sums lie either side of 2^25.
def test_3x3_convolution_with_the_largest_sums(scale):
    weight = np.full((32, 3, 3, 64 * scale), -128, np.int8)
    weight[::2] = 127
    x = np.full((1, 9, 9, 64 * scale), 255, np.uint8)
    ((sums,),) = run_everywhere(product_program("uint8", weight), [x])
    np.testing.assert_array_equal(sums, np.tile(255 * weight.sum((1, 2, 3), int), (49, 1)))


@pytest.mark.parametrize("name", ["avx2", "avxvnni", "avx512vnni"])
@pytest.mark.parametrize("kind", ["bytes", "words", "floats"])
def test_each_x86_tile_assembles_to_its_instruction(name, kind):
    if "x86" not in platform.machine():
        pytest.skip("needs LLVM's x86 target")
    isa = ISAS[name]
    wanted = {
        "bytes": "vpmaddubsw" if name == "avx2" else "vpdpbusd",
        "words": "vpmaddwd" if name == "avx2" else "vpdpwssd",
        "floats": "vfmadd",
    }[kind]
    lines = assembly(tile_ir(Tile(isa, kind, isa.vectors)), isa).splitlines()
    products = [line for line in lines if wanted in line]
    assert len(products) == 9 * isa.vectors * sum(range(7))  # A block and a step, for 1 to 6 rows.
    assert all(("zmm" in line) == (isa.lanes == 16) for line in products)
