from itertools import pairwise

import pytest
import torch
from small_models import Model, assert_near, batches
from torch import nn

import octavo
from octavo.accuracy import guard
from octavo.accuracy.samples import Cutter
from octavo.report.decisions import Report


def mlp(*sizes):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in pairwise(sizes)))


def with_a_cancellation(gain):
    """`delicate` must find a small difference between two large inputs."""

    def forward(m, x):
        x = m.trunk(x)
        large = gain * x.roll(1, -1)
        return m.tail(m.delicate(torch.cat([x + large, large], -1)))

    model = Model(forward, trunk=mlp(64, 64, 64), delicate=nn.Linear(128, 64), tail=mlp(64, 64, 64))
    with torch.no_grad():
        model.delicate.weight[:, 64:] = -model.delicate.weight[:, :64]
    return model


def raised(fast):
    return {x.name: x.precision for x in fast.report.layers if "output's error" in x.reason}


@pytest.mark.parametrize(("gain", "precision"), [(60, "int16"), (20_000, "weight-int8")])
def test_only_the_layer_that_hurts_is_raised_and_no_further_than_needed(gain, precision):
    torch.manual_seed(0)
    model = with_a_cancellation(gain)
    fast = octavo.quantize(model, batches(4, 8, 64, count=8))
    assert raised(fast) == {"delicate": precision}
    assert "is to have at least 2" in str(fast.report)
    assert_near(fast, model, torch.randn(4, 8, 64))


def test_a_model_that_is_accurate_keeps_its_fastest_kernels():
    torch.manual_seed(0)
    fast = octavo.quantize(mlp(64, 64, 64), batches(4, 8, 64))
    assert not raised(fast)
    assert all(30 < layer.sqnr_db < 60 for layer in fast.report.layers)


@pytest.mark.parametrize("floor", [45, 70])
def test_a_given_floor_is_met(floor):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1))
    fast = octavo.quantize(model, batches(4, 4, 10, 10), min_sqnr_db=floor)
    x = torch.randn(4, 4, 10, 10)
    with torch.no_grad():
        assert (fast(x) - model(x)).norm() < 10 ** (-floor / 20) * model(x).norm()
    assert fast.report.sqnr_db >= floor


def test_a_low_floor_keeps_speed():
    torch.manual_seed(0)
    fast = octavo.quantize(with_a_cancellation(20), batches(4, 8, 64), min_sqnr_db=5)
    assert fast.report.int8_fraction == 1


def test_a_small_output_is_guarded_beside_a_large_one():
    torch.manual_seed(0)
    model = Model(lambda m, x: (1e4 * m.easy(x), m.hard(x)), easy=mlp(64, 64))
    model.hard = with_a_cancellation(60)
    assert "hard.delicate" in raised(octavo.quantize(model, batches(4, 8, 64)))


def test_scores_behind_an_integer_output_are_guarded():
    torch.manual_seed(0)
    model = Model(lambda m, x: m.scores(x).argmax(-1), scores=with_a_cancellation(200))
    fast = octavo.quantize(model, batches(4, 8, 64))
    x = torch.randn(16, 8, 64)
    assert (fast(x) == model(x)).float().mean() > 0.9


def test_a_layer_that_no_gradient_reaches_is_still_found():
    torch.manual_seed(0)
    model = Model(lambda m, x: (m.inner(x) * 1000).round(), inner=with_a_cancellation(200))
    fast = octavo.quantize(model, batches(4, 8, 64))
    assert_near(fast, model, torch.randn(4, 8, 64))


def test_an_offset_does_not_hide_the_error_of_logits():
    torch.manual_seed(0)

    def forward(m, x):
        large = 30 * m.wide(x)
        return {"logits": 10 * m.delicate(torch.cat([x + large, large], -1)) - 1000}

    model = Model(forward, wide=mlp(64, 512, 64), delicate=with_a_cancellation(1).delicate)
    fast = octavo.quantize(model, batches(32, 64, count=8))
    assert "delicate" in raised(fast)
    assert fast.report.sqnr_db > 50
    assert fast.report.top_class_agreement > 0.9
    assert "top class" in str(fast.report)
    assert Report.from_data(fast.report.to_data()) == fast.report


def test_error_that_a_qconfig_causes_is_reported_and_not_chased():
    torch.manual_seed(0)
    coarse = octavo.QConfig(
        activation=octavo.MinMaxObserver(quant_max=3),
        weight=octavo.MinMaxObserver(dtype=octavo.qint8, symmetric=True),
    )
    qconfig = octavo.QConfigMapping(module_name={"0": coarse})
    fast = octavo.quantize(mlp(32, 32, 32), batches(4, 8, 32), qconfig=qconfig)
    assert fast.report.int8_fraction == 1
    assert "keep the output below its floor" in str(fast.report)


def test_held_out_samples_are_spread_and_not_fitted_on_and_duplicates_count_once():
    batch = torch.arange(20.0, 60.0)[:, None].repeat(1, 8)
    data = [[batch], [batch[5:15]]]
    shares = Cutter(octavo.prepare(nn.Linear(8, 8), batch), data).share_out(data)
    fitting, held_out = (torch.cat([x for (x,) in each])[:, 0] for each in shares[::2])
    assert torch.equal(torch.cat([fitting, held_out]).sort().values, batch[:, 0])
    assert len(held_out) == 10
    assert held_out.sort().values.diff().max() < 8


def test_batches_are_cut_between_samples_and_not_along_a_sequence():
    batch = torch.randn(6, 4, 8)
    model = Model(lambda m, x: m.attention(x, x, x)[0], attention=nn.MultiheadAttention(8, 2))
    pieces = Cutter(octavo.prepare(model, batch), [[batch]]).cut([[batch]], 1)
    assert [x.shape for (x,) in pieces] == [(6, 1, 8)] * 4


def test_a_compiled_model_that_falls_short_of_what_the_guard_saw_is_refined_again(monkeypatch):
    judge = guard.judge

    def flattering(outputs, errors, goal, is_large):
        verdict = judge(outputs, errors, goal, is_large)
        return verdict if goal.extra_db else verdict._replace(missing_db=0, is_above_floors=True)

    monkeypatch.setattr(guard, "judge", flattering)
    monkeypatch.setattr(guard.Plan, "take_cheap_raises", lambda *_: False)
    torch.manual_seed(0)
    fast = octavo.quantize(with_a_cancellation(60), batches(4, 8, 64, count=8))
    assert fast.report.sqnr_db >= 25
    assert "delicate" in raised(fast)
