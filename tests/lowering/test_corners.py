"""Corners of single ops, where a rule is easily a little different from PyTorch."""

import math

import numpy as np
import pytest
import torch
from engine_checks import FASTEST, run_everywhere
from torch.fx import symbolic_trace

from octavo.engines.loading import create_engine
from octavo.graph import ops
from octavo.lowering.lower import lower
from octavo.program.dims import symbol
from octavo.program.interface import Input, Interface
from octavo.program.signature import Signature

aten = torch.ops.aten


def lowered(function, *shape):
    graph = symbolic_trace(lambda x: (function(x),))
    spec = Input("x", "float32", tuple(symbol(n) if isinstance(n, str) else n for n in shape))
    graph.meta["interface"] = Interface((spec,), (), Signature.positional(["x"], 1))
    return lower(graph)


def check(function, shape, *inputs, tolerance=0):
    calls = ([x.numpy()] for x in inputs)
    results = run_everywhere(lowered(function, *shape), *calls, isas=FASTEST)
    for x, (got,) in zip(inputs, results, strict=True):
        np.testing.assert_allclose(got, function(x).numpy(), tolerance, tolerance, strict=True)


def cast(x, dtype):
    return aten._to_copy.default(x, dtype=dtype)


def count(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)


def test_whole_powers_and_logarithms_of_two_are_exact():
    exponents = torch.arange(-126.0, 128.0)
    check(aten.exp2.default, ["n"], exponents)
    check(lambda x: aten.pow.Scalar(2, x), ["n"], exponents)
    check(aten.log2.default, ["n"], 2**exponents)
    edges = torch.tensor([math.nan, math.inf, -math.inf, 0, -1, 200, -200, 0.3, 17.5])
    for function in (aten.exp2.default, aten.log2.default):
        check(function, ["n"], edges, tolerance=4e-7)


def test_alpha_scales_after_promotion():
    check(lambda x: aten.add.Tensor(x, cast(x, torch.uint8), alpha=3), ["n"], count(200))


def test_hardtanh_keeps_integers():
    check(lambda x: aten.hardtanh.default(cast(x, torch.int32), 0.0, 6.0), ["n"], count(9))


def test_a_limit_that_is_nan_wins():
    check(lambda x: aten.clamp.Tensor(x, aten.sqrt.default(x)), ["n"], torch.tensor([-1.0, 4]))


def test_an_empty_part_counts_for_the_dtype_of_a_join():
    check(
        lambda x: aten.cat.default([aten.slice.Tensor(x, 0, 0, 0), cast(x, torch.int64)]),
        [3],
        count(3),
    )


def test_a_join_passes_over_an_empty_vector_of_free_size():
    def function(x):
        return aten.cat.default([aten.slice.Tensor(aten.select.int(x, 1, 0), 0, 9), x], 1)

    check(function, ["n", 2], count(3, 2))


def test_circular_padding_wraps_around_what_cropping_leaves():
    check(lambda x: aten.pad.default(x, [2, -1], "circular"), [1, 2, "n"], count(1, 2, 5))


@pytest.mark.parametrize("ends", [lambda n: (1, 2), lambda n: (-2, -1), lambda n: (n - 1, None)])
def test_a_slice_of_one_place_broadcasts_along_a_free_axis(ends):
    def function(x):
        return aten.mul.Tensor(aten.slice.Tensor(x, 0, *ends(aten.sym_size.int(x, 0))), x)

    check(function, ["n", 3], count(2, 3), count(7, 3))


def test_a_slice_of_one_place_may_be_empty():
    check(lambda x: aten.slice.Tensor(x, 0, 5, 6), ["n"], count(3), count(9))


@pytest.mark.parametrize("ends", [(1, None), (1, -1), (-90, None), (0, 90)], ids=str)
def test_a_chain_of_slices_keeps_its_size_short(ends):
    def function(x):
        for _ in range(12):
            x = aten.slice.Tensor(x, 0, *ends)
        return x

    assert len(repr(lowered(function, "n").outputs[0].shape)) < 300
    check(function, ["n"], count(5), count(100))


def test_interpolation_by_a_factor_has_pytorchs_length_and_places():
    def resize(factor):
        return lambda x: aten.upsample_linear1d.vec(x, None, False, [factor])

    check(resize(0.7), [1, 1, 90], count(1, 1, 90), tolerance=1e-5)  # 0.7 * 90 is just below 63.
    check(resize(1.05), [1, 1, "n"], count(1, 1, 6), count(1, 1, 50), tolerance=1e-5)


@pytest.mark.parametrize(("length", "given"), [("n", 70_000), (70_000, 70_000), (40_000, 40_000)])
def test_a_long_average_of_int16_does_not_overflow(length, given):
    def function(x):
        q = ops.quantize_per_tensor(x, 2.0**-15, -32768, -32768, 32767, torch.int16)
        x = ops.dequantize_per_tensor(q, 2.0**-15, -32768)
        return aten.avg_pool1d.default(x, [aten.sym_size.int(x, 2)])

    x = torch.full((1, 1, given), 1.75)
    (got,) = create_engine(lowered(function, 1, 1, length)).run([x.numpy()])
    assert got.item() == 1.75


def test_a_mean_over_four_axes_of_a_channels_last_tensor():
    def function(x):
        return aten.mean.dim(aten.permute.default(x, [0, 5, 1, 2, 3, 4]), [2, 3, 4, 5])

    check(function, ["n", 2, 2, 2, 2, 3], count(1, 2, 2, 2, 2, 3))


def test_steps_that_are_always_empty_get_no_code():
    def function(x):
        return aten.matmul.default(x, aten.slice.Tensor(x, 1, 0, 0))

    check(function, [3, 3], count(3, 3))


def test_the_sum_of_nothing_is_zero():
    program = lowered(lambda x: aten.sum.dim_IntList(x, [1]), "n", 0)
    ((sums,),) = run_everywhere(program, [np.zeros((3, 0), np.float32)])
    assert sums.tolist() == [0, 0, 0]
