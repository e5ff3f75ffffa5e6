"""Graphs with quantize and dequantize nodes, lowered, against the same graph in PyTorch."""

import numpy as np
import pytest
import torch
from engine_checks import ALL_ISAS, FASTEST, run_everywhere
from torch.fx import symbolic_trace

from octavo.graph import ops
from octavo.lowering.lower import lower
from octavo.program.dims import symbol
from octavo.program.interface import Input, Interface
from octavo.program.signature import Signature

aten = torch.ops.aten
GRIDS = {
    "uint8": (0.03, 120, 0, 255, torch.uint8),
    "narrow": (0.05, 3, 0, 127, torch.uint8),
    "int8": (0.03, -7, -128, 127, torch.int8),
    "int16": (2e-4, -300, -32768, 32767, torch.int16),
    "int32": (1e-9, 5, -(2**31), 2**31 - 1, torch.int32),
}


class Graph(torch.nn.Module):
    def __init__(self, function, constants):
        super().__init__()
        self.function = function
        for name, value in constants.items():
            self.register_parameter(name, torch.nn.Parameter(value, requires_grad=False))

    def forward(self, x):
        return (self.function(self, x),)


def run(function, x, isas=FASTEST, **constants):
    """The lowered program, its output and PyTorch's."""
    graph = symbolic_trace(Graph(function, constants))
    spec = Input("x", "float32", (symbol("n"), *x.shape[1:]))
    graph.meta["interface"] = Interface((spec,), (), Signature.positional(["x"], 1))
    program = lower(graph)
    ((actual,),) = run_everywhere(program, [x.numpy()], isas=isas)
    return program, actual, graph(x)[0].numpy()


def snap(x, grid):
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid[:2])


def weights(*shape, dtype=torch.int8, zero_point=0):
    limits = torch.iinfo(dtype)
    return {
        "w": torch.randint(limits.min, limits.max + 1, shape).to(dtype),
        "scales": torch.rand(shape[0]) * 1e-3 + 1e-4,
        "points": torch.full(shape[:1], zero_point),
        "bias": torch.randn(shape[0]),
    }


def weight(m):
    return ops.dequantize_per_channel(m.w, m.scales, m.points, 0)


def convolve(m, x, groups=1):
    return aten.convolution.default(
        x, weight(m), m.bias, [1, 1], [1, 1], [1, 1], False, [0, 0], groups
    )


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_quantize_gives_the_same_integers_at_ties_and_limits(grid):
    ties = (torch.arange(-300, 300) + 0.5) * grid[0]
    extremes = torch.tensor([torch.inf, 1e38, 3e9 * grid[0], 2.0, 1e-45, 0.0])
    x = torch.cat([ties, extremes, -extremes, 3 * torch.randn(1001)])
    _, actual, expected = run(lambda m, x: ops.quantize_per_tensor(x, *grid), x, ALL_ISAS)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("width", [1, 31, 48, 100])
def test_dynamic_rows_keep_their_group_norms_at_every_exponent(width):
    x = torch.randn(64, width).sign() * torch.logspace(-44, 37, 64)[:, None]
    _, integers, _ = run(
        lambda m, x: ops.quantize_per_row(x, 127, 203.0, torch.int8)[0], x, ALL_ISAS
    )
    assert ops.largest_group_norm(torch.from_numpy(integers).float()).max() <= 205
    assert np.abs(integers[-1]).min() >= 50


@pytest.mark.parametrize("grid", ["uint8", "int8", "int16"])
@pytest.mark.parametrize(
    "options", [{}, {"zero_point": 9}, {"dtype": torch.uint8, "zero_point": 100}]
)
def test_static_convolution_with_a_float_output(grid, options):
    program, actual, expected = run(
        lambda m, x: convolve(m, snap(x, GRIDS[grid]), groups=2),
        torch.randn(2, 12, 7, 9),
        **weights(10, 6, 3, 3, **options),
    )
    assert {step.input.dtype for step in program.steps if step.kind == "product"} <= {
        "uint8",
        "int16",
    }
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_residual_block_is_one_step_even_where_a_bias_overflows_int32():
    def block(m, x):
        x = snap(x, GRIDS["uint8"])
        y = aten.relu.default(aten.add.Tensor(convolve(m, x), x))
        return aten.permute.default(ops.quantize_per_tensor(y, *GRIDS["narrow"]), [0, 2, 3, 1])

    constants = weights(32, 32, 3, 3)
    constants["scales"][::4] = 1e-15
    program, actual, expected = run(block, torch.randn(2, 32, 9, 9), ALL_ISAS, **constants)
    assert [step.kind for step in program.steps] == ["loop", "product"]
    errors = np.abs(actual.astype(int) - expected)
    assert errors.max() <= 1  # The bias is rounded to a whole sum.
    assert errors.mean() < 0.01


@pytest.mark.parametrize(("dtype", "depth"), [(torch.int8, 200_000), (torch.int16, 3000)])
def test_a_sum_that_could_pass_int32_is_split(dtype, depth):
    def layer(m, x):
        rows = ops.quantize_per_row(x, torch.iinfo(dtype).max, 0.0, dtype)
        return aten.linear.default(ops.dequantize_per_row(rows[0], rows[1]), weight(m), m.bias)

    constants = weights(3, depth)
    constants["w"][:] = 127
    program, actual, _ = run(layer, torch.ones(2, depth), **constants)
    assert sum(step.kind == "product" for step in program.steps) > 1
    exact = 127.0 * depth * constants["scales"] + constants["bias"]
    np.testing.assert_allclose(actual, exact.expand(2, 3), rtol=1e-6)


def test_weight_only_layers_and_tables_stay_int8():
    def model(m, x):
        rows = aten.embedding.default(weight(m), aten._to_copy.default(x, dtype=torch.int64))
        return aten.linear.default(rows, weight(m), m.bias)

    program, actual, expected = run(model, torch.rand(5, 3) * 20, **weights(20, 33))
    assert [x.dtype for x in program.constants.values() if x.size == 20 * 33] == [np.int8]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("grid", ["uint8", "int8", "int16"])
def test_pooling_padding_and_joining_stay_in_integers(grid):
    def model(m, x):
        x = snap(x, GRIDS[grid])
        x = aten.constant_pad_nd.default(aten.max_pool2d.default(x, [3], [2], [1]), [1, 0])
        x = snap(aten.cat.default([x, aten.flip.default(x, [2])], 1), GRIDS[grid])
        return aten.avg_pool2d.default(x, [3], [1], [1])

    program, actual, expected = run(model, torch.randn(2, 5, 9, 9) - 1, ALL_ISAS)
    assert [x.dtype for x in program.temporaries.values()].count("float32") == 1
    np.testing.assert_allclose(actual, expected, atol=1e-6)
