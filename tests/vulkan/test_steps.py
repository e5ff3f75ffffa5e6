"""Each kind of step, from lowered models, against the reference engine.

Set OCTAVO_TEST_GRAPHS to try more random graphs.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lowering.test_ops import Function
from random_graphs import RandomGraph
from small_models import with_spikes
from small_programs import rotating_program
from torch import nn
from vulkan_checks import BOTH, run_on_vulkan

import octavo
from octavo import OctavoError
from octavo.engines.reference.engine import ReferenceEngine
from octavo.engines.vulkan.engine import VulkanEngine
from octavo.graph.capture import capture
from octavo.lowering.lower import lower
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import symbol
from octavo.program.expr import const, load
from octavo.program.interface import Input
from octavo.program.quantization import quantize_rows
from octavo.program.steps import Loop, Scatter, Store


def check(function, *shapes, tunings=BOTH):
    torch.manual_seed(0)
    inputs = [2 * torch.randn(shape) for shape in shapes]
    program = lower(capture(Function(function).eval(), inputs[0]))
    run_on_vulkan(program, *([x.numpy()] for x in inputs), tunings=tunings)


@pytest.mark.parametrize("seed", range(int(os.environ.get("OCTAVO_TEST_GRAPHS", "150")) // 50))
def test_random_graphs(seed):
    graph = RandomGraph(seed)
    run_on_vulkan(lower(graph.module), *graph.calls, tunings=[BOTH[seed % 2]])


def test_reductions_along_short_long_and_free_rows():
    def function(x):
        return x.softmax(-1), x.argmax(-1), x.long().cumsum(-1), (x > 0).any(0), x[:, :3].prod(-1)

    check(function, (3, 37), (1, 3), (70, 515))


@pytest.mark.parametrize("width", [37, 1536])
def test_rows_are_quantized_as_on_the_cpu_where_no_float_rounds(width):
    shape = symbol("rows"), width
    builder = ProgramBuilder([Input("x", "float32", shape)])
    integers, scale = quantize_rows(load(builder.inputs[0]), 127, 203.0, 128, "layer")
    results = builder.temporary("uint8", shape), builder.temporary("float32", (shape[0], 1))
    builder.steps.append(
        Loop("layer", shape, tuple(map(Store, results, (integers.to("uint8"), scale))))
    )
    x = np.float32(np.random.default_rng(0).integers(-127, 128, (5, width)))
    x[:, 0], x[1, 1:] = 127, 1
    ((_, scales),) = run_on_vulkan(builder.finish(results), [x])
    assert scales[1] == 1 < scales[0]


@pytest.mark.parametrize("width", [16, 1040])
def test_rotated_rows_have_the_bits_of_the_cpu(width):
    x = np.random.default_rng(0).standard_normal((5, width), np.float32)
    run_on_vulkan(rotating_program(width), [x], [x[:1]])
    with pytest.raises(OctavoError, match="layer"):
        VulkanEngine(rotating_program(width)).run([x * np.float32("nan")])


def test_a_norm_that_shares_its_step_with_a_rotation():
    model, data = with_spikes()
    program = octavo.quantize(model, data).program
    x = data[0].numpy()
    (expected,), (actual,) = (kind(program).run([x]) for kind in (ReferenceEngine, VulkanEngine))
    assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)


def test_attention_with_masks_and_a_row_that_is_all_masked():
    def function(x):
        heads, mask = x.unflatten(-1, (2, 6)).transpose(1, 2), x[:, None, None, :, 0] > 1
        return F.scaled_dot_product_attention(heads, heads * 0.5, heads[..., :5], mask)

    in_bands = [replace(tuning, most_scores=1) for tuning in BOTH]
    check(function, (2, 7, 12), (3, 1, 12), (2, 270, 12), tunings=in_bands)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrence(kind):
    layer = kind(5, 7, bidirectional=kind is nn.GRU)
    check(layer, (6, 3, 5), (1, 11, 5), tunings=[BOTH[kind is nn.GRU]])


def test_pooling_with_nan_and_a_window_of_more_taps_than_a_shader_may_loop():
    def function(x):
        spoiled = x.where(x < 5, torch.nan)
        return F.max_pool2d(spoiled, 3, 2, 1), F.adaptive_avg_pool2d(x, 1)

    check(function, (2, 5, 9, 8), (1, 5, 3, 1))
    check(lambda x: F.adaptive_max_pool1d(x, 1) + F.avg_pool1d(x, x.shape[-1]), (1, 2, 70_000))


@pytest.mark.parametrize(
    ("dtype", "accumulate"),
    [("int16", False), ("uint8", True), ("int32", True), ("int64", True), ("float32", True)],
)
def test_scatter_with_collisions_and_strays(dtype, accumulate):
    builder = ProgramBuilder(
        [Input("places", "int64", (symbol("n"),)), Input("values", dtype, (symbol("n"),))]
    )
    output = builder.temporary(dtype, (11,))
    builder.steps.append(Loop("fill", (11,), (Store(output, const(7, dtype)),)))
    builder.steps.append(Scatter("scatter", *builder.inputs, output, accumulate))
    rng = np.random.default_rng(0)
    places = rng.choice([-1, 0, 1, 2, 5, 10, 11, 2**32 + 3], 999)
    inputs = [places, rng.integers(-(2**40), 2**40, 999).astype(dtype)]
    run_on_vulkan(builder.finish([output]), inputs, tunings=BOTH[1:])
