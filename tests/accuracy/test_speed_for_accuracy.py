"""What `refine` does for speed: int7 where accuracy is to spare, and the density of inputs."""

import pytest
import torch
from small_models import Model, batches
from torch import nn

import octavo
from octavo.program.steps import expressions, writes


def residual_layers(width):
    """`faint` adds little to the output, and `main` nearly all of it."""

    def forward(m, x):
        return m.main(x + 0.02 * m.faint(x).relu())

    torch.manual_seed(0)
    return Model(forward, faint=nn.Linear(width, width), main=nn.Linear(width, width))


def precisions(fast):
    return {x.name: x.precision for x in fast.report.layers if x.name in ("faint", "main")}


@pytest.fixture(scope="module")
def large():
    return residual_layers(768), batches(16, 768, count=6)


def test_a_layer_that_matters_little_runs_in_int7_and_costs_under_3_db(large):
    fast, careful = (octavo.quantize(*large, min_sqnr_db=floor) for floor in (None, 28))
    assert precisions(fast) == {"faint": "int7", "main": "int8"}
    assert precisions(careful) == {"faint": "int8", "main": "int8"}
    assert fast.report.sqnr_db > careful.report.sqnr_db - 3
    assert fast.report.int8_fraction == 1
    (step,) = (x for x in fast.program.steps if x.kind == "product" and x.name == "faint")
    assert abs(fast.program.constants[step.weight]).max() <= 63


def test_a_convolution_in_int7_has_narrow_weights_and_keeps_its_input():
    def forward(m, x):
        return m.main(m.faint(x).relu() * 0.02 + m.other(x))

    torch.manual_seed(0)
    layers = {name: nn.Conv2d(640, 640, 1) for name in ("faint", "other", "main")}
    fast = octavo.quantize(Model(forward, **layers), batches(2, 640, 6, 6, count=6), min_sqnr_db=20)
    assert set(precisions(fast).values()) == {"int7"} and fast.report.sqnr_db > 28
    for step in (x for x in fast.program.steps if x.kind == "product"):
        assert abs(fast.program.constants[step.weight]).max() <= 63
    quantize = next(step for step in fast.program.steps if writes(step)[0].dtype == "uint8")
    assert any(x.op == "min" and x.args[0].number == 255 for x in expressions(quantize))


def test_a_low_floor_spends_more(large):
    assert set(precisions(octavo.quantize(*large, min_sqnr_db=15)).values()) == {"int7"}


def test_a_small_model_keeps_its_eight_bits():
    fast = octavo.quantize(residual_layers(64), batches(16, 64, count=6))
    assert "int7" not in precisions(fast).values()


def test_the_share_of_inputs_that_a_relu_leaves_is_stored():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 32, 1), nn.ReLU(), nn.Conv2d(32, 8, 1))
    nn.init.constant_(model[0].bias, -0.4)
    data = batches(4, 8, 12, 12, count=6)
    actual = float((model[:2](data[0]) > 0).float().mean())
    steps = [x for x in octavo.quantize(model, data).program.steps if x.kind == "product"]
    assert [step.density for step in steps] == [1, pytest.approx(actual, abs=0.04)]


@pytest.mark.parametrize("groups", [1, 2])
def test_int7_is_foreseen_for_a_transposed_convolution(groups):
    torch.manual_seed(0)
    model = nn.ConvTranspose2d(32, 12, 2, stride=2, groups=groups)
    assert octavo.quantize(model, batches(2, 32, 5, 5)).report.sqnr_db > 30
