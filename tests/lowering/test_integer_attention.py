"""Attention whose result is quantized takes its products in int16."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine_checks import ALL_ISAS, run_everywhere
from small_models import Model, batches
from torch import nn

import octavo
from octavo.engines.cpu.engine import CpuEngine
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import symbol
from octavo.program.interface import Input
from octavo.program.steps import Attention

LENGTH = symbol("length")


def attention_program(mask_dtype, integer_values, depth=32):
    inputs = [Input(name, "float32", (2, LENGTH, depth)) for name in "qkv"]
    builder = ProgramBuilder([*inputs, Input("mask", mask_dtype, (2, 1, LENGTH))])
    *operands, mask = builder.inputs
    output = builder.temporary("float32", (2, LENGTH, depth))
    step = Attention("", *operands, mask.expand((2, LENGTH, LENGTH)), depth**-0.5, output)
    builder.steps.append(replace(step, integer=True, integer_values=integer_values))
    return builder.finish([output])


@pytest.mark.parametrize("integer_values", [False, True])
@pytest.mark.parametrize("mask_dtype", ["bool", "float32"])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_it_is_within_55_db_of_float64(mask_dtype, size, integer_values):
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 2, 70, 32), np.float32)
    q, k = q * np.float32(3 * size), k / np.float32(size)
    v = v * np.float32(size)
    seen = rng.random((2, 1, 70)) < 0.8
    mask = seen if mask_dtype == "bool" else np.where(seen, 0.5, -np.inf).astype(np.float32)
    ((result,),) = run_everywhere(attention_program(mask_dtype, integer_values), [q, k, v, mask])
    operands = (torch.tensor(x).double() for x in (q, k, v))
    exact = F.scaled_dot_product_attention(*operands, torch.tensor(seen)).numpy()
    assert np.square(result - exact).sum() < 10**-5.5 * np.square(exact).sum()


@pytest.mark.parametrize("length", [1, 9, 10, 700])
def test_the_largest_sums_of_integer_values_fit(length):
    q, v = np.zeros((2, length, 32), np.float32), np.ones((2, length, 32), np.float32)
    v[1], seen = -1, np.ones((2, 1, length), bool)
    ((result,),) = run_everywhere(attention_program("bool", True), [q, q, v, seen])
    np.testing.assert_allclose(result, v, rtol=2e-3)


@pytest.mark.parametrize("gap", [0, 9, 11.2, 14, 17])
def test_a_long_tail_of_faint_keys_keeps_its_weight(gap):
    builder = ProgramBuilder(
        [Input(x, "float32", (1, n, 16)) for x, n in zip("qkv", (1, 8192, 8192), strict=True)]
    )
    output = builder.temporary("float32", (1, 1, 16))
    builder.steps.append(Attention("", *builder.inputs, None, 0.25, output, None, True, True))
    q, k = np.ones((1, 1, 16), np.float32), np.zeros((1, 8192, 16), np.float32)
    v = np.random.default_rng(0).normal(2, 1, k.shape).astype(np.float32)
    k[0, 0] = gap / 4
    ((result,),) = run_everywhere(builder.finish([output]), [q, k, v])
    exact = F.scaled_dot_product_attention(*(torch.tensor(x).double() for x in (q, k, v))).numpy()
    assert np.square(result - exact).sum() < 10**-5.5 * np.square(exact).sum()


@pytest.mark.parametrize(("operand", "integer_values"), [(1, False), (1, True), (2, True)])
def test_padding_changes_no_bit_and_a_nan_is_not_lost(operand, integer_values):
    rng = np.random.default_rng(0)
    padded = [*rng.standard_normal((3, 2, 45, 32), np.float32), np.ones((2, 1, 45), bool)]
    padded[3][..., 21:], padded[1][:, 21:] = False, np.inf
    padded[operand][1, 3, 3] = np.nan
    short = [x[:, :21] for x in padded[:3]] + [padded[3][..., :21]]
    (long,), (alone,) = run_everywhere(attention_program("bool", integer_values), padded, short)
    np.testing.assert_array_equal(long[0, :21], alone[0])
    assert np.isfinite(alone[0]).all() and np.isnan(alone[1]).all()


@pytest.mark.parametrize("is_output", [False, True])
def test_only_a_result_that_is_quantized_is_integer(is_output):
    def forward(m, x):
        heads = m.inner(x).unflatten(-1, (2, 16)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        return m.outer(mixed) + (mixed if is_output else 0)

    model = Model(forward, inner=nn.Linear(32, 32), outer=nn.Linear(32, 32))
    steps = octavo.quantize(model, batches(2, 9, 32)).program.steps
    assert [step.integer for step in steps if step.kind == "attention"] == [not is_output]


@pytest.mark.parametrize(("bias", "is_integer"), [(1, True), (1000, False)])
def test_keys_with_a_large_bias_keep_float_scores(bias, is_integer):
    def forward(m, x):
        heads = (layer(x)[:, None] for layer in (m.query, m.key, m.value))
        return m.outer(F.scaled_dot_product_attention(*heads)[:, 0])

    torch.manual_seed(0)
    layers = {name: nn.Linear(64, 64, name != "value") for name in ("query", "key", "value")}
    model = Model(forward, **layers, outer=nn.Linear(64, 64, bias=False))
    model.key.weight.data[:8] = 0
    model.key.bias.data[:8], model.query.bias.data[:8] = bias * torch.rand(8), bias / 10
    fast = octavo.quantize(model, batches(2, 20, 64))
    assert [x.integer for x in fast.program.steps if x.kind == "attention"] == [is_integer]
    assert fast.report.sqnr_db > 30
    (row,) = (x for x in fast.report.layers if "attention" in x.op)
    assert ("int16" in row.reason) == is_integer


@pytest.mark.parametrize(("bias", "is_integer"), [(1, True), (300, False)])
def test_values_with_a_large_bias_stay_float(bias, is_integer):
    def forward(m, x):
        return m.outer(F.scaled_dot_product_attention(x[:, None], x[:, None], m.value(x)[:, None]))

    model = Model(forward, value=nn.Linear(32, 32), outer=nn.Linear(32, 32))
    model.value.bias.data[0] = bias
    steps = octavo.quantize(model, batches(2, 20, 32)).program.steps
    assert [x.integer_values for x in steps if x.kind == "attention"] == [is_integer]


def test_values_of_padding_may_hold_anything():
    rng = np.random.default_rng(0)
    operands = [*rng.standard_normal((3, 2, 32, 32), np.float32), np.ones((2, 1, 32), bool)]
    operands[3][..., 21:] = False
    program = attention_program("bool", True)
    ((expected,),) = run_everywhere(program, operands)
    operands[2][:, 21:] = np.nan
    for isa in ALL_ISAS:
        np.testing.assert_array_equal(CpuEngine(program, 1, isa).run(operands)[0], expected)


def test_scores_that_refine_has_not_tried_stay_float():
    layer, x = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), torch.randn(2, 9, 32)
    prepared = octavo.prepare(layer, x)
    prepared(x)
    steps = octavo.convert(prepared).program.steps
    assert [step.integer for step in steps if step.kind == "attention"] == [False]
