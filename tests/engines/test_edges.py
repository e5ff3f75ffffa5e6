"""The kernels other than products, just below, at and just above their tiles, on extreme values."""

import itertools
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from engine_checks import run_everywhere

from octavo.program.builder import ProgramBuilder
from octavo.program.dims import symbol
from octavo.program.expr import apply, gather, load, total
from octavo.program.functions import clamp
from octavo.program.interface import Input
from octavo.program.steps import (
    Attention,
    Loop,
    MatMul,
    Pool,
    Product,
    Recurrence,
    Scatter,
    Store,
    Window,
)

B, M, N, K = map(symbol, "bmnk")
ROWS, LANES = (1, 5, 6, 7, 13), (1, 15, 16, 17, 31, 32, 33, 63, 64, 65)


def extreme(dtype, *shape, peak=1e18):
    """A mix of the dtype's limits and ordinary values. Products of two floats stay finite."""
    rng = np.random.default_rng(shape)
    if dtype == "float32":
        edges = rng.choice([-peak, -0.0, 1e-45, peak], shape)
        return np.where(rng.random(shape) < 0.3, edges, rng.standard_normal(shape)).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.choice([low, low + 1, 0, 1, high, high], shape).astype(dtype)


def builder_of(*specs):
    return ProgramBuilder([Input(f"x{i}", *spec) for i, spec in enumerate(specs)])


@pytest.mark.parametrize(("side", "offset"), [("after", 1), ("before", -1)])
def test_the_fences_catch_one_byte_too_many(side, offset):
    builder = builder_of(("uint8", (5,)))
    output = builder.temporary("uint8", (5,))
    store = Store(replace(output, offset=offset), load(builder.inputs[0]))
    builder.steps.append(Loop("", (5,), (store,)))
    script = f"""
import pickle, resource, sys, numpy, fences, octavo.engines.engine, octavo.engines.loading
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
octavo.engines.engine.verify = lambda program: []
engine = octavo.engines.loading.create_engine(pickle.load(sys.stdin.buffer))
fences.run_fenced(engine, [numpy.zeros(5, "uint8")], {side!r})
"""
    program, tests = pickle.dumps(builder.finish([output])), Path(__file__).parents[1]
    assert subprocess.run([sys.executable, "-c", script], input=program, cwd=tests).returncode < 0


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("length", [N, 15, 33])
def test_loops(dtype, length):
    builder, shape = builder_of((dtype, (M, length)), ("int64", (M, length))), (M, length)
    x, index = map(load, builder.inputs)
    table = builder.constant(extreme(dtype, 7)).expand((*shape, 7))
    outputs = []
    for value, size in [
        (x + x, shape),
        (gather(table, [index]) + apply("running_sum", x) - apply("peak", x), shape),
        (apply("sum", x), (M, 1)),
    ]:
        outputs.append(builder.temporary(dtype, size))
        builder.steps.append(Loop("", shape, (Store(outputs[-1], value),)))
    outputs.append(builder.temporary(dtype, (length, M)))
    builder.steps.append(Loop("", shape, (Store(outputs[-1].permute((1, 0)), x),)))
    lengths = [length] if isinstance(length, int) else [*LANES, 2047, 2048, 2049]
    sizes = itertools.product((1, 3, 4, 5, 17), lengths)
    calls = [[extreme(dtype, *size), extreme("uint8", *size).astype(int) % 7] for size in sizes]
    run_everywhere(builder.finish(outputs), *calls)


@pytest.mark.parametrize("channels", [15, 16, 33])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_pools_and_depthwise_convolutions(dtype, channels):
    builder, outputs = builder_of((dtype, (B, M, N, channels))), []
    window = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1), (M, N))
    weight = builder.constant(extreme("int8", channels, 3, 3, 1)).buffer
    value, source = total("float32" if dtype == "float32" else "int32"), builder.inputs[0]
    for op in ("max", "sum", "depthwise"):
        outputs.append(builder.temporary(value.dtype, (B * M * N, channels)))
        store, zero_point = Store(outputs[-1], value), 255 * (dtype == "uint8")
        builder.steps.append(
            Product("", source, weight, store, window, channels, zero_point)
            if op == "depthwise"
            else Pool("", source, op, store, window)
        )
    sizes = [(1, 1, 1), (2, 2, 3), (1, 3, 2), (3, 4, 5), (1, 9, 17)]
    run_everywhere(builder.finish(outputs), *([extreme(dtype, *n, channels)] for n in sizes))


def test_matmul():
    builder = builder_of(("float32", (B, M, K)), ("float32", (B, K, N)))
    output = builder.temporary("float32", (B, M, N))
    builder.steps.append(MatMul("", *builder.inputs, output))
    sizes = zip(itertools.cycle((1, 7, 8, 9)), itertools.product(ROWS, LANES), strict=False)
    calls = [[extreme("float32", 2, m, k), extreme("float32", 2, k, n)] for k, (m, n) in sizes]
    run_everywhere(builder.finish([output]), *calls)


@pytest.mark.parametrize(
    ("depth", "masked"), [(15, "keys"), (16, "pairs"), (33, None), (64, "keys")]
)
def test_attention(depth, masked, **options):
    queries, keys = ("float32", (B, M, depth)), ("float32", (B, N, depth))
    builder = builder_of(queries, keys, keys, ("bool", (B, M if masked == "pairs" else 1, N)))
    *operands, mask = builder.inputs
    output = builder.temporary("float32", (B, M, depth))
    mask = mask.expand((B, M, N)) if masked else None
    builder.steps.append(Attention("", *operands, mask, 0.25, output, **options))
    calls = []
    for m, n in zip(itertools.cycle(ROWS[1:]), LANES * 2, strict=False):
        seen = extreme("uint8", 2, m if masked == "pairs" else 1, n) > 0
        seen[0, :, n // 2 :] = False
        q, k = (extreme("float32", 2, length, depth, peak=30) for length in (m, n))
        calls.append([q, k, extreme("float32", 2, n, depth), seen])
    run_everywhere(builder.finish([output]), *calls)


@pytest.mark.parametrize(("depth", "masked"), [(16, "keys"), (48, "pairs"), (64, None)])
@pytest.mark.parametrize("integer_values", [False, True])
def test_integer_attention(depth, masked, integer_values):
    test_attention(depth, masked, integer=True, integer_values=integer_values)


@pytest.mark.parametrize(("colours", "dtype"), [(2, "float32"), (3, "uint8"), (4, "int16")])
def test_planes_are_woven_into_pixels(colours, dtype):
    builder = builder_of((dtype, (B, colours, N)))
    output = builder.temporary(dtype, (B, N, colours))
    planes = load(builder.inputs[0].permute([0, 2, 1]))
    builder.steps.append(Loop("", output.shape, (Store(output, planes),)))
    calls = [[extreme(dtype, 2, colours, n)] for n in (*LANES, 2047, 2048, 2049)]
    for (x,), (woven,) in zip(calls, run_everywhere(builder.finish([output]), *calls), strict=True):
        np.testing.assert_array_equal(woven, x.swapaxes(1, 2))


@pytest.mark.parametrize("width", [15, 16, 17])
def test_recurrence(width):
    builder = builder_of(("float32", (M, B, width)), ("float32", (B, width)))
    (x, start), output = builder.inputs, builder.temporary("float32", (M, B, width))
    weight = builder.constant(extreme("float32", 2 * width, width, peak=9)).buffer
    value = load(x) + total("float32", 0) - total("float32", 1) + total("float32", 2)
    builder.steps.append(Recurrence("", (start,), weight, (Store(output, value),), width == 16))
    calls = [[extreme("float32", 3, b, width), extreme("float32", b, width)] for b in ROWS]
    run_everywhere(builder.finish([output]), *calls)


@pytest.mark.parametrize("accumulate", [False, True])
def test_scatter(accumulate):
    builder = builder_of(("int32", (M,)), ("int64", (N,)), ("int32", (N,)))
    (start, index, value), output = builder.inputs, builder.temporary("int32", (M,))
    builder.steps.append(Loop("", (M,), (Store(output, load(start)),)))
    builder.steps.append(Scatter("", index, value, output, accumulate))
    places = [np.int64([0, m - 1, m, -1, 2**62, -(2**63), m - 1]) for m in ROWS]
    calls = [[extreme("int32", x[2]), x, extreme("int32", 7)] for x in places]
    run_everywhere(builder.finish([output]), *calls)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_a_last_slab_that_ends_in_one_column_writes_no_more(dtype):
    rng = np.random.default_rng(0)
    builder = ProgramBuilder([Input("x", "uint8", (M, 400))])
    weight = builder.constant(rng.integers(-60, 60, (81, 400), np.int8)).buffer
    result = builder.temporary(dtype, (M, 81))
    value = apply("nearest", total("int32").to("float32") * 1e-3)
    store = Store(result, clamp(value, 0, 255).to(dtype))
    builder.steps.append(Product("", builder.inputs[0], weight, store))
    run_everywhere(builder.finish([result]), [rng.integers(0, 256, (7, 400), np.uint8)])
