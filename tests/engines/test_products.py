"""Product kernels against the reference engine, and that against exact integer arithmetic."""

import itertools
import platform

import numpy as np
import pytest
import torch
from engine_checks import ALL_ISAS, WIDE_TILES, run_everywhere

from octavo.engines.cpu.compiler import assembly
from octavo.engines.cpu.executable import generate
from octavo.engines.cpu.isa import ISAS
from octavo.engines.cpu.kernel import Workshop
from octavo.engines.cpu.tile_code import tile_ir
from octavo.engines.cpu.tiles import Tile
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import product, symbol
from octavo.program.expr import total
from octavo.program.interface import Input
from octavo.program.steps import Product, Store, Window


def product_program(
    dtype, weight, zero_point=0, groups=1, stride=1, padding=0, dilation=1, density=1.0
):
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
        Product(
            "layer", builder.inputs[0], name, store, window, groups, zero_point, density=density
        )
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


@pytest.mark.parametrize("zero_point", [0, 9])
@pytest.mark.parametrize("blocks", [1, 2, 5])
def test_each_pattern_of_loud_blocks(blocks, zero_point):
    rng = np.random.default_rng(blocks)
    weight = rng.integers(20, 60, (24, 32 * blocks + 8), np.int8)
    is_loud = np.arange(2**blocks)[:, None] >> np.arange(blocks + 1) & 1
    x = np.where(is_loud, 255, 11).repeat(6, 0).repeat(32, 1)[:, :-24].astype(np.uint8)
    check_linear(weight, [x, *np.split(x, 2**blocks)], zero_point)


@pytest.mark.parametrize("seed", range(3))
def test_runs_whose_loudest_column_changes_from_block_to_block(seed):
    # Each group's inputs are proportional to one column's weights, so its bound is tight.
    rng = np.random.default_rng(seed)
    weight = rng.integers(0, 33, (24, 11), np.int8).repeat(32, 1)
    gains = np.linspace(0.2, 3.9, 40)[:, None, None] * np.ones((1, 6, 1))
    rows = [
        (128 + sign * gains * column).reshape(-1, 352) for column in weight[:6] for sign in (1, -1)
    ]
    check_linear(weight, [np.concatenate(rows).astype(np.uint8)], 128)


def kernel_name(program, isa):
    return generate(program.steps[0], Workshop(ISAS[isa], program.constants), 0).name


@pytest.mark.parametrize(
    ("columns", "depth", "zero_point"),
    [(80, 160, 128), (101, 200, 0), (96, 191, 100), (81, 165, 255)],
)
def test_seven_bit_weights_with_rows_at_and_past_their_limits(columns, depth, zero_point):
    rng, low = np.random.default_rng(depth), np.clip(zero_point - 64, 0, 128)
    weight = rng.choice(np.array([-64, 63, -17, 40], np.int8), (columns, depth))
    assert kernel_name(product_program("uint8", weight), "avx512paired") == "gemm_paired"
    batches = []
    for rows, share in itertools.product([*range(1, 9), 50], (0, 0.003, 0.02, 0.04, 1)):
        inside = rng.choice([low, low + 127, low + 36], (rows, depth))
        outside = rng.choice([0, low - 1, low + 128, 255], inside.shape).clip(0, 255)
        batches.append(np.where(rng.random(inside.shape) < share, outside, inside).astype(np.uint8))
    check_linear(weight, batches, zero_point)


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
    "stem 5x5": ((17, 5, 5, 3), {"stride": 2, "padding": 2}),
    "stem 6x6": ((40, 6, 6, 2), {"stride": 2, "padding": 2}),
    "stem 8x8": ((5, 8, 8, 4), {"stride": 2, "padding": 5}),
    "pointwise": ((48, 1, 1, 64), {}),
    "strided pointwise": ((20, 1, 1, 32), {"stride": 2}),
    "3x3": ((32, 3, 3, 32), {"padding": 1}),
    "3x3 unpadded and uneven": ((41, 3, 3, 50), {}),
    "3x3 and paired": ((80, 3, 3, 20), {"stride": 2, "padding": 1}),
    "grouped and dilated": ((21, 3, 2, 5), {"groups": 3, "dilation": 2, "padding": 2}),
    "grouped pointwise": ((40, 1, 1, 32), {"groups": 2}),
    "depthwise": ((40, 3, 3, 1), {"groups": 40, "padding": 1}),
    "depthwise 5x5": ((32, 5, 5, 1), {"groups": 32, "padding": 2, "stride": 2}),
    "depthwise 2x4": ((17, 2, 4, 1), {"groups": 17, "padding": 1, "stride": 3}),
    "depthwise dilated": ((16, 3, 3, 1), {"groups": 16, "padding": 2, "dilation": 2}),
    "depthwise 7x7": ((53, 7, 7, 1), {"groups": 53, "padding": 3}),
    "depthwise 1x1": ((8, 1, 1, 1), {"groups": 8}),
    "depthwise 9x7": ((20, 9, 7, 1), {"groups": 20, "padding": 4}),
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


@pytest.mark.parametrize(
    ("shape", "options"),
    [((130, 3, 3, 128), {"padding": 1}), ((128, 2, 1, 1056), {"stride": 2}), ((191, 512), {})],
)
def test_sparse_inputs_of_any_density(shape, options):
    rng = np.random.default_rng(0)
    weight = rng.choice(np.array([-128, 127, 3, -50], np.int8), shape)
    weight[0], weight[1] = -128, 127
    program = product_program("uint8", weight, density=0.01, **options)
    assert kernel_name(program, "avx2") == kernel_name(program, "avx512paired") == "sparse"
    size = (2, 9, 8, shape[-1]) if options else (131, shape[-1])
    images = [rng.integers(0, 256, size, np.uint8) * (rng.random(size) < x) for x in (0, 0.1, 1)]
    # Quads that total the most that fits, one more, and so much that each is listed four times.
    images += [np.resize(np.array(x, np.uint8), size) for x in (64, [64, 64, 64, 65], 255)]
    run_everywhere(program, *([x] for x in images), isas=[x for x in ALL_ISAS if x.sparse_density])


def test_sparse_inputs_with_the_stand_ins_for_avx512():
    rng = np.random.default_rng(0)
    program = product_program("uint8", rng.integers(-128, 128, (128, 128), np.int8), density=0.01)
    run_everywhere(program, [rng.integers(0, 3, (9, 128), np.uint8)], isas=[WIDE_TILES])


@pytest.mark.parametrize("scale", [1, 2, 3])  # The largest sums lie either side of 2^25.
def test_3x3_convolution_with_the_largest_sums(scale):
    weight = np.full((32, 3, 3, 64 * scale), -128, np.int8)
    weight[::2] = 127
    x = np.full((1, 9, 9, 64 * scale), 255, np.uint8)
    ((sums,),) = run_everywhere(product_program("uint8", weight), [x])
    np.testing.assert_array_equal(sums, np.tile(255 * weight.sum((1, 2, 3), int), (49, 1)))


@pytest.mark.parametrize("tap", [-108, -107, 107, 108, 127])  # From 108 a pair would wrap.
def test_3x3_convolution_with_the_largest_transformed_operands(tap):
    gains = np.array([0, -4, -4, 1, 1, 0])
    patch = np.where(np.outer(gains, gains) > 0, 255, 0).astype(np.uint8)
    x = np.ascontiguousarray(np.broadcast_to(patch[None, :, :, None], (1, 6, 6, 32)))
    run_everywhere(product_program("uint8", np.full((32, 3, 3, 32), tap, np.int8)), [x], [255 - x])


@pytest.mark.parametrize("zero_point", [0, 255])
def test_stem_with_the_largest_transformed_weights(zero_point):
    rng = np.random.default_rng(0)
    weight = rng.choice(np.array([-128, 127], np.int8), (16, 8, 8, 3))
    by_cells = (np.arange(8)[:, None] // 2 + np.arange(8) // 2) % 2
    weight[0], weight[1], weight[2] = -128, 127, np.where(by_cells, 127, -128)[..., None]
    program = product_program("uint8", weight, zero_point, stride=2, padding=1)
    assert kernel_name(program, "avx2") == "stem"
    images = rng.choice(np.array([0, 255], np.uint8), (3, 1, 40, 61, 3))
    images[0] = 255 - zero_point
    run_everywhere(program, *([x] for x in images))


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


def test_the_paired_tile_saves_three_multiplications_in_eight_and_stays_in_registers():
    if "x86" not in platform.machine():
        pytest.skip("needs LLVM's x86 target")
    isa = ISAS["avx512paired"]
    lines = assembly(tile_ir(Tile(isa, "paired", 2, seeded=True)), isa).splitlines()
    assert sum("vpdpbusd" in line for line in lines) == (5 + 1) * 2 * sum(range(7))
    assert not [line for line in lines if "zmm" in line and "rsp" in line]
