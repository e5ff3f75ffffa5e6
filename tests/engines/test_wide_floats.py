"""Float64, exact remainders, long sums and rare arms, on every engine."""

import numpy as np
import pytest
import torch
from engine_checks import run_everywhere
from engines.test_arithmetic import program_of

import octavo
from octavo.engines.reference.engine import ReferenceEngine
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import symbol
from octavo.program.expr import apply, const, gather, load, maximum, rarely, total
from octavo.program.file import write_program
from octavo.program.interface import Input, Interface
from octavo.program.signature import Signature
from octavo.program.steps import Loop, Pool, Scatter, Store, Window

TIMES = 1.7e9 + np.random.default_rng(0).uniform(0, 1, 77)


def long_sums_program():
    return program_of(
        lambda x: [apply(op, x) for op in ("long_sum", "long_running_sum")], "float32"
    )


def long_pool_program():
    length = symbol("n")
    builder = ProgramBuilder([Input("x", "float32", (1, length, 19))])
    store = Store(builder.temporary("float32", (1, 19)), total("float32"))
    window = Window((length,), (1,), (1,), (0,), (1,), (1,))
    builder.steps.append(Pool("", builder.inputs[0], "long_sum", store, window))
    return builder.finish([store.view])


def test_rows_of_float64_keep_what_float32_would_lose():
    def rows(x):
        gaps = x - 1.7e9
        bits = (x.bits_as("int64") + 1).bits_as("float64")
        scans = apply("running_sum", gaps), apply("product", gaps + 0.5)
        return [x - apply("peak", x), x - apply("sum", x) / 77, *scans, bits, maximum(0.0, -gaps)]

    (actual,) = run_everywhere(program_of(rows, "float64"), [TIMES])
    gaps = TIMES - 1.7e9
    np.testing.assert_array_equal(actual[0], TIMES - TIMES.max())
    np.testing.assert_allclose(actual[1], gaps - gaps.mean(), atol=1e-6)
    np.testing.assert_array_equal(actual[2], gaps.cumsum())
    np.testing.assert_allclose(actual[3], (gaps + 0.5).prod(), 1e-14)
    np.testing.assert_array_equal(actual[4], np.nextafter(TIMES, np.inf))
    assert not actual[5].any()


def test_float64_is_gathered_scattered_and_saved(tmp_path):
    builder = ProgramBuilder([Input("places", "int64", shape := (symbol("n"),))])
    table = builder.constant(TIMES).expand((*shape, 77))
    picked, sums = builder.temporary("float64", shape), builder.temporary("float64", (77,))
    builder.steps += [
        Loop("", shape, (Store(picked, gather(table, [load(builder.inputs[0])])),)),
        Loop("", (77,), (Store(sums, const(0.1, "float64")),)),
        Scatter("", builder.inputs[0], picked, sums, accumulate=True),
    ]
    program, places = builder.finish([sums]), np.random.default_rng(1).integers(0, 77, 100)
    np.add.at(expected := np.full(77, 0.1), places, TIMES[places])
    np.testing.assert_array_equal(run_everywhere(program, [places])[0][0], expected)
    write_program(program, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(octavo.load(tmp_path / "model.safetensors")(places), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_double_signature_takes_and_gives_float64_whatever_the_program_computes(dtype):
    builder = ProgramBuilder([Input("x", dtype, (77,))])
    store = Store(builder.temporary(dtype, (77,)), load(builder.inputs[0]) - 1.7e9)
    builder.steps.append(Loop("", (77,), (store,)))
    plain = Signature.positional(["x"], 1)
    signature = Signature(plain.parameters, ("x",), plain.output, ("float64",), ("float64",))
    engine = ReferenceEngine(builder.finish([store.view], Interface(builder.specs, (), signature)))
    for x in (TIMES, np.float32(TIMES)):
        expected = np.float64(x.astype(dtype) - 1.7e9)
        np.testing.assert_array_equal(engine(x), expected, strict=True)
        np.testing.assert_array_equal(engine(torch.tensor(x)).numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fmod_is_exact_for_short_and_long_quotients(dtype):
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    divisors = rng.uniform(-9, 9, 3000).astype(dtype)
    multiples = (divisors * np.floor(np.logspace(0, 18, 3000))).astype(dtype)
    beside = [np.nextafter(multiples, multiples * side) for side in (0, 1, 2)]
    noise = np.frombuffer(rng.bytes(2 * 2000 * size), dtype).reshape(2, -1)
    a, b = np.concatenate([*beside, noise[0]]), np.concatenate([*[divisors] * 3, noise[1]])
    ((rest,),) = run_everywhere(program_of(lambda *xs: [apply("fmod", *xs)], dtype, dtype), [a, b])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(rest, np.fmod(a, b))


def test_long_sums_round_once():
    x = np.full(50_001, 0.1, np.float32)
    ((whole, running),) = run_everywhere(long_sums_program(), [x])
    np.testing.assert_array_equal(running, np.float32(x.cumsum(dtype=np.float64)))
    assert whole[0] == running[-1] != x.cumsum()[-1]
    ((pooled,),) = run_everywhere(long_pool_program(), [np.full((1, 3001, 19), x[0])])
    np.testing.assert_array_equal(pooled, running[3000])


def test_a_rare_arm_may_share_its_work_and_feed_a_reduction():
    def arms(x):
        shared = x * 3.0
        first = rarely(x > 90.0, (shared + 1.0) * (shared + 2.0), x)
        second = rarely(x > 95.0, first * first - shared, first)
        return [second - apply("peak", second), rarely(x < 5.0, shared, -x)]

    x = np.arange(101, dtype=np.float32)
    ((centred, plain),) = run_everywhere(program_of(arms, "float32"), [x])
    first = np.where(x > 90, (3 * x + 1) * (3 * x + 2), x)
    second = np.where(x > 95, first * first - 3 * x, first)
    np.testing.assert_array_equal(centred, second - second.max())
    np.testing.assert_array_equal(plain, np.where(x < 5, 3 * x, -x))
