"""NaN and infinities in calibration inputs: fine if the model masks them, and named if not."""

import math

import pytest
import torch
from small_models import Model, assert_near, batches
from torch import nn

import octavo
from octavo.graph.layers import activation_observers

MASKS = {
    "where": (math.nan, lambda x: x.where(x == x, 0.5)),
    "nan_to_num": (math.nan, lambda x: (2 * x - 1).nan_to_num()),
    "mean of the rest": (math.nan, lambda x: x.where(~x.isnan(), x.nanmean(-1, keepdim=True))),
    "clamp": (math.inf, lambda x: x.clamp(-3, 3)),
    "isfinite": (-math.inf, lambda x: x.masked_fill(~x.isfinite(), 0)),
}


def with_holes(hole, *shape, count=8):
    return [x.masked_fill(torch.rand(shape) < 0.15, hole) for x in batches(*shape, count=count)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("hole", "mask"), MASKS.values(), ids=MASKS)
def test_values_that_the_model_masks_are_calibrated_and_run(hole, mask):
    model = Model(lambda m, x: m.layer(mask(x)), layer=nn.Conv1d(8, 16, 3))
    fast = octavo.quantize(model, with_holes(hole, 8, 8, 20))
    assert fast.report.int8_fraction == 1
    assert fast.report.sqnr_db > 30
    assert_near(fast, model, *with_holes(hole, 3, 8, 31, count=1))


def test_holes_may_pass_around_the_layers_to_the_output():
    model = Model(lambda m, x: x + m.layer(x.nan_to_num()), layer=nn.Conv1d(8, 8, 3, padding=1))
    fast = octavo.quantize(model, with_holes(math.nan, 8, 8, 20))
    (x,) = with_holes(math.nan, 3, 8, 31, count=1)
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0.05, equal_nan=True)
    assert fast.report.int8_fraction == 1


class Pair(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.second = nn.Conv1d(8, 8, 1), layer

    def forward(self, masked, bare):
        return self.second(self.first(masked.nan_to_num()) + bare)


@pytest.mark.parametrize(
    ("layer", "hole", "what"),
    [(nn.Linear(6, 4), math.nan, "NaN"), (nn.GRU(6, 4), math.inf, "an infinity")],
)
def test_a_value_that_reaches_a_layer_is_refused_before_it_is_observed(layer, hole, what):
    batch = (*with_holes(hole, 4, 8, 6, count=2),)
    prepared = octavo.prepare(Pair(layer), (batch[0], torch.randn(4, 8, 6)))
    with pytest.raises(
        octavo.OctavoError, match=f"batch 0: bare holds {what}, which reaches second"
    ):
        prepared(*batch)
    assert not any(each.calibrated for each in activation_observers(prepared))


def test_a_model_that_runs_around_its_layers_is_treated_alike():
    def forward(m, x):
        return m.layer(x.nan_to_num() if len(x) > 2 and x.isnan().any() else x)

    model, data = Model(forward, layer=nn.Linear(16, 8)), with_holes(math.nan, 8, 16)
    assert_near(octavo.quantize(model, data), model, data[0])
    with pytest.raises(octavo.OctavoError, match="batch 3: x holds NaN, which reaches layer"):
        octavo.quantize(model, [*data[:3], data[3][:2]])
