"""Elementwise ops, reductions, norms and ranges against PyTorch, on seeded edge arguments.

`OCTAVO_TEST_SEEDS` tries more seeds.
"""

import math
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine_checks import FASTEST, run_everywhere
from lowering.test_ops import Function

from octavo.engines.cpu.engine import CpuEngine
from octavo.graph.capture import capture
from octavo.lowering.lower import lower

SEEDS = pytest.mark.parametrize("seed", range(int(os.environ.get("OCTAVO_TEST_SEEDS", 1))))
FLOATS = [torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -3, 2.5, math.inf, -math.inf, math.nan]
NUMBERS = [0, 1, -1, 2, 3, -2, 60, 255, 256, -129, 2**31, True, 0.0, 0.1, -0.5, 0.5, 2.0, 1e30]
CALLS = 40


def draw(dtype, *shape, is_tame=False):
    """Small whole numbers, fractions, values of any size, and special ones."""
    kind, small = torch.randint(4, shape), torch.randint(-5, 6, shape)
    if dtype is torch.bool:
        return small > 0
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        ends = torch.tensor([limits.min, limits.max])[torch.randint(2, shape)]
        wide = torch.randint(-(2**62), 2**62, shape) >> torch.randint(63, shape)
        return (small if is_tame else small.where(kind < 2, wide.where(kind < 3, ends))).to(dtype)
    fractions = 2 * torch.randn(shape, dtype=dtype)
    usual = fractions.where(kind == 0, small)
    if is_tame:
        return usual
    wide = fractions / 4 * torch.finfo(dtype).max ** (2 * torch.rand(shape, dtype=dtype) - 1)
    special = torch.tensor(SPECIAL, dtype=dtype)[torch.randint(len(SPECIAL), shape)]
    return usual.where(kind < 2, wide.where(kind < 3, special))


class Call:
    """Arguments that are `Input`s stand for the model's tensors."""

    def __init__(self, function, *args, **kwargs):
        self.function, self.args, self.kwargs = function, args, kwargs

    def __call__(self, tensors):
        def given(x):
            return tensors[x.index] if isinstance(x, Input) else x

        options = {name: given(x) for name, x in self.kwargs.items()}
        result = self.function(*map(given, self.args), **options)
        return list(result) if isinstance(result, tuple) else [result]

    def __repr__(self):
        return f"{self.function.__name__}{self.args} {self.kwargs}"

    def works_on(self, tensors):
        try:
            self(tensors)
        except (RuntimeError, TypeError, IndexError, ValueError):
            return False
        return True


class Input:
    def __init__(self, index, tensor):
        self.index, self.shape, self.dtype = index, tensor.shape, tensor.dtype

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"


def inputs_of(tensors):
    return [Input(index, tensor) for index, tensor in enumerate(tensors)]


def results_of(graph, *calls):
    arrays = ([x.numpy() for x in tensors] for tensors in calls)
    dtypes = graph.interface.signature.output_dtypes  # An engine's call widens float64 outputs.
    return [
        [np.float64(x) if to == "float64" else x for x, to in zip(outputs, dtypes, strict=True)]
        for outputs in run_everywhere(lower(graph), *arrays, isas=FASTEST)
    ]


def check(calls, tensors, places=0, slack=0):
    """Floats may be off by `places` last places of themselves plus `slack`. With none, zeros must
    have PyTorch's signs too."""
    calls = [call for call in calls if call.works_on(tensors)]
    assert calls
    model = Function(lambda given: [x for call in calls for x in call(given)])
    (outputs,) = results_of(capture(model, (tensors,)), tensors)
    expected = [(call, x.numpy()) for call in calls for x in call(tensors)]
    faults = []
    for (call, want), got in zip(expected, outputs, strict=True):
        if (want.dtype, want.shape) != (got.dtype, got.shape):
            faults.append(f"{call}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}")
            continue
        is_right = want == got
        if want.dtype.kind == "f":
            limits = np.finfo(want.dtype)
            margin = places * limits.eps * slack + limits.tiny * bool(places)
            is_right = np.isclose(got, want, places * limits.eps, margin, equal_nan=True)
            is_right &= bool(places) | np.isnan(want) | (np.signbit(want) == np.signbit(got))
        if not is_right.all():
            given = [tensors[x.index].numpy() for x in call.args if isinstance(x, Input)]
            at = [x[~is_right][:3] for x in given if x.shape == want.shape]
            faults.append(f"{call} of {at}: {got[~is_right][:3]}, not {want[~is_right][:3]}")
    assert not faults, "\n".join(faults)


def named(names, home=torch):
    return [getattr(home, name) for name in names.split()]


@pytest.fixture
def rng(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


@SEEDS
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
def test_functions_of_one_tensor(dtype, rng):
    (x,) = inputs_of(tensors := [draw(dtype, 400)])
    for limit in (89, 710):  # PyTorch's sinh and cosh overflow a little too early.
        tensors[0][(tensors[0].double().abs() - limit).abs() < 1] = 1
    close = named("""
        exp exp2 expm1 log log2 log10 log1p rsqrt atan asin acos sinh cosh asinh acosh atanh erf
        sigmoid sqrt
    """)
    check([Call(function, x) for function in close], tensors, places=4)
    check([Call(function, x) for function in (torch.sin, torch.cos)], tensors, places=2, slack=1)
    check([Call(function, x) for function in (torch.tan, torch.tanh)], tensors, places=30)


@SEEDS
@pytest.mark.parametrize("dtype", FLOATS)
def test_activations(dtype, rng):
    (x,) = inputs_of(tensors := [draw(dtype, 400).clamp(-1e30, 1e30)])
    calls = [Call(f, x) for f in named("relu relu6 silu mish hardswish hardsigmoid selu", F)]
    calls += [Call(F.gelu, x, approximate=form) for form in ("none", "tanh")]
    calls += [Call(F.leaky_relu, x, slope) for slope in (0, -2, 0.3)]
    calls += [Call(F.elu, x, alpha) for alpha in (0, -2, 0.3)]
    calls += [Call(F.softplus, x, *options) for options in ((), (-2, 5), (0.1, 0))]
    calls += [Call(F.hardtanh, x, *limits) for limits in ((0, 0), (-math.inf, 0.3))]
    check(calls, tensors, places=30, slack=1)


@SEEDS
def test_exact_functions_of_every_dtype(rng):
    inputs = inputs_of(tensors := [draw(dtype, 100) for dtype in DTYPES])
    functions = named("""
        neg abs sign floor ceil trunc round reciprocal isnan isinf isfinite bitwise_not logical_not
    """)
    calls = [Call(function, x) for function in functions for x in inputs]
    casts = [(x, to) for x in inputs for to in DTYPES]
    # C leaves the cast of a float that an integer cannot hold undefined.
    casts = [(x, to) for x, to in casts if x.dtype not in FLOATS or to in (*FLOATS, torch.bool)]
    check(rng.sample(calls + [Call(torch.Tensor.to, *cast) for cast in casts], 2 * CALLS), tensors)


def operands(rng, inputs):
    x, other = rng.choice(inputs), rng.choice([rng.choice(inputs), rng.choice(NUMBERS)])
    return (x, other) if rng.random() < 0.8 else (other, x)


def tensors_of_all_kinds(is_tame=False):
    return [
        draw(dtype, *shape, is_tame=is_tame) for shape in ((99,), (99,), ()) for dtype in DTYPES
    ]


@SEEDS
def test_promotion_and_wrapping(rng):
    inputs = inputs_of(tensors := tensors_of_all_kinds())
    functions = named("""
        add sub mul lt le gt ge eq ne bitwise_and bitwise_or bitwise_xor logical_and logical_xor
    """)
    calls = [Call(rng.choice(functions), *operands(rng, inputs)) for _ in range(3 * CALLS)]
    calls += [Call(torch.where, inputs[7], *operands(rng, inputs)) for _ in range(CALLS // 2)]
    check(calls, tensors)


@SEEDS
def test_limits_and_scaled_sums(rng):
    inputs = inputs_of(tensors := tensors_of_all_kinds())
    limits = [None, math.nan, *NUMBERS]
    calls = [
        rng.choice(
            [
                Call(rng.choice([torch.maximum, torch.minimum]), *rng.sample(inputs, 2)),
                Call(torch.clamp, *rng.sample(inputs, 3)),
                Call(torch.clamp, rng.choice(inputs), *rng.sample(limits, 2)),
                Call(torch.add, *operands(rng, inputs), alpha=rng.choice([0, -1, 2, 0.5, True])),
                Call(torch.sub, *operands(rng, inputs), alpha=rng.choice([0, -1, 2, 0.5])),
            ]
        )
        for _ in range(2 * CALLS)
    ]
    check(calls, tensors, places=1)


@SEEDS
def test_quotients_and_remainders(rng):
    tensors = tensors_of_all_kinds()
    for x in tensors:
        if x.is_floating_point():  # PyTorch's fmod gives NaN where the quotient overflows.
            x.copy_(x.where((x.abs() < 1e15) & (x.abs() > 1e-15) | ~x.isfinite(), x * 0))
        else:  # It traps on the lowest integer divided by -1.
            x[(x == 0) | (x.long() == -(2**31)) | (x.long() == -(2**63))] = 7
    inputs = inputs_of(tensors)
    forms = [(torch.div, {"rounding_mode": mode}) for mode in (None, "floor", "trunc")]
    forms += [(function, {}) for function in named("remainder fmod floor_divide")]
    calls = [rng.choice(forms) for _ in range(2 * CALLS)]
    check([Call(f, *operands(rng, inputs), **options) for f, options in calls], tensors)


@SEEDS
def test_powers_and_angles_of_two_tensors(rng):
    inputs = inputs_of(tensors := tensors_of_all_kinds())
    calls = [Call(torch.pow, *operands(rng, inputs)) for _ in range(CALLS // 2)]
    calls += [Call(torch.pow, inputs[0], rng.choice([-2, -0.5, 1.5, 1 / 3, 8])) for _ in range(3)]
    calls += [
        Call(function, x, inputs[8 + x.index])
        for x in inputs[:2]
        for function in (torch.pow, torch.atan2)
    ]
    check(calls, tensors, places=4)


def tensors_of_any_shape(rng, dtypes):
    shapes = [[rng.choice([1, 2, 3, 5, 19]) for _ in range(rank)] for rank in (0, 1, 2, 3, 4)]
    shapes += [[3, 0], [0, 2, 3]]
    tensors = [draw(rng.choice(dtypes), *shape, is_tame=True) for shape in shapes * 2]
    for x in tensors[: len(shapes)]:
        if x.is_floating_point():
            x[torch.rand(x.shape) < 0.05] = rng.choice([math.nan, math.inf, -math.inf])
    return tensors


def any_axis(rng, x):
    return rng.randrange(-max(1, len(x.shape)), max(1, len(x.shape)))


@SEEDS
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reductions(rng):
    inputs = inputs_of(tensors := tensors_of_any_shape(rng, FLOATS * 2 + DTYPES))

    def reduction():
        x, keep = rng.choice(inputs), rng.random() < 0.5
        axes = rng.choice([None, (), any_axis(rng, x), (any_axis(rng, x), any_axis(rng, x))])
        dtype = rng.choice([None, None, torch.float64, *[torch.int16] * (x.dtype not in FLOATS)])
        order = rng.choice([0, 1, 2, 3, 0.5, -1, math.inf, -math.inf])
        return rng.choice(
            [
                Call(rng.choice(named("sum mean")), x, axes, keep, dtype=dtype),
                Call(rng.choice(named("any all amax amin")), x, axes, keep),
                Call(rng.choice(named("any all max min argmax argmin prod sum mean")), x),
                Call(rng.choice(named("max min argmax argmin")), x, any_axis(rng, x), keep),
                Call(rng.choice(named("prod cumsum")), x, any_axis(rng, x), dtype=dtype),
                Call(rng.choice(named("var std")), x, axes, correction=rng.choice([0, 1, 2.5])),
                Call(torch.linalg.vector_norm, x, order, axes, keep, dtype=dtype),
            ]
        )

    check([reduction() for _ in range(2 * CALLS)], tensors, places=100, slack=3)


@SEEDS
@pytest.mark.parametrize("dtype", FLOATS)
def test_norms(dtype, rng):
    tensors = tensors_of_any_shape(rng, [dtype])
    tensors += [
        draw(dtype, 6, is_tame=True),
        torch.rand(6, dtype=dtype),
        draw(dtype, 3, 6, 6, is_tame=True),
    ]
    *inputs, row, variance, cube = inputs_of(tensors)
    calls = []
    for x in rng.sample(inputs, 8):
        sizes, eps = x.shape[-rng.choice([1, 2]) :], rng.choice([1e-5, 0.5])
        function = rng.choice([torch.softmax, torch.log_softmax])
        calls.append(Call(function, x, any_axis(rng, x), rng.choice([None, torch.float64])))
        calls.append(Call(rng.choice([F.layer_norm, F.rms_norm]), x, sizes, eps=eps))
    for _ in range(2):
        weight, bias = (rng.choice([None, row]) for _ in range(2))
        calls += [
            Call(F.layer_norm, cube, [6], weight, bias),
            Call(F.rms_norm, cube, [6], weight),
            Call(F.group_norm, cube, rng.choice([1, 2, 6]), weight, bias),
            Call(F.instance_norm, cube, weight=weight, bias=bias),
            Call(F.batch_norm, cube, row, variance, weight, bias),
            Call(F.batch_norm, cube, None, None, weight, bias, training=True),
        ]
    check(calls, tensors, places=100, slack=3)


@SEEDS
def test_ranges_at_every_length(rng):
    ends = [rng.uniform(-9, 9) for _ in range(2)]

    def ranges(x):
        n = x.shape[0]
        exact = [
            torch.linspace(*limits, dtype=dtype)
            for limits in ((0, n - 1, n), (0, n - 1, 8), (*ends, n), (x[0], x[-1], n), (1, n, 1))
            for dtype in (*FLOATS, torch.int64)
        ]
        exact += [torch.arange(0.5, n), torch.arange(n, -1, -0.25), torch.arange(3, 3 * n, 2)]
        return [*exact, torch.logspace(0, n - 1, n, base=2), torch.full((n,), 1 / n).double()]

    inputs = [torch.randn(n) for n in (2, 3, *rng.sample(range(4, 120), 12))]
    results = results_of(capture(Function(ranges), torch.randn(9)), *([x] for x in inputs))
    for x, outputs in zip(inputs, results, strict=True):
        for index, (want, got) in enumerate(zip(ranges(x), outputs, strict=True)):
            np.testing.assert_array_equal(got, want.numpy(), f"output {index}", strict=True)


def test_long_sums_do_not_drift():
    def sums(x):
        image = x.view(1, -1, 2).mT
        return [x.sum(), x.mean(), x.cumsum(0), image.mean(2), x.norm(), x.softmax(0)]

    x = torch.full((400_000,), 0.1)
    engine = CpuEngine(lower(capture(Function(sums), torch.randn(64))))
    for want, got in zip(sums(x.double()), engine.run([x.numpy()]), strict=True):
        np.testing.assert_allclose(got, want, 2e-7)


def test_products_and_pools_of_float64_keep_an_offset():
    def steps(x):
        rows, ties = x[0, 0], torch.stack([x, x.flip(0), x], -1)
        return [
            *(x @ rows.T, rows[0] @ x.mT, x @ rows[0], rows[0] @ rows[1]),
            *(F.linear(x, rows, rows[:, 0]), torch.addmm(rows[:, 1], rows, rows.T, alpha=0.1)),
            F.max_pool2d(x, (2, 3), (1, 2), 1, (2, 1), ceil_mode=True),
            *(
                F.avg_pool2d(x, 3, 2, 1, ceil, pad)
                for ceil in (False, True)
                for pad in (False, True)
            ),
            *(F.avg_pool2d(x, 2, divisor_override=3), F.adaptive_avg_pool2d(x, (3, 4))),
            *(F.interpolate(x, (11, 7), mode=mode) for mode in ("bilinear", "bicubic")),
            F.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True),
            *(*ties.sort(stable=True), ties.topk(2).values),
            *(F.pad(x, (1, 2), value=1.7e9 + 0.1), F.pad(x, (1, 1, 2, 0), "reflect")),
        ]

    x = 1.7e9 + torch.rand(2, 4, 8, 9, dtype=torch.float64)
    (outputs,) = results_of(capture(Function(steps), x), [x])
    for index, (want, got) in enumerate(zip(steps(x), outputs, strict=True)):
        np.testing.assert_allclose(got, want, 4e-15, err_msg=f"output {index}", strict=True)


def test_an_offset_does_not_drown_what_varies_in_float32():
    def statistics(x):
        return [x.var(1), (x * 0 + 0.1).std(1), F.batch_norm(x.T, middle, torch.full((2,), 0.3))]

    torch.manual_seed(0)
    x, middle = 3e6 + torch.randn(2, 4000), torch.full((2,), 3e6)
    ((variance, flat, normal),) = results_of(capture(Function(statistics), x), [x])
    np.testing.assert_allclose(variance, x.double().var(1), 1e-5)
    np.testing.assert_allclose(normal, (x.T - middle) / (0.3 + 1e-5) ** 0.5, 1e-6)
    assert not flat.any()
