import pytest
import torch
from small_models import Model, assert_near, batches
from torch import nn

import octavo


def convolutions(bias=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, bias=bias), nn.ReLU(), nn.Conv2d(8, 8, 3, bias=bias))


def pictures():
    return [torch.rand(4, 3, 12, 12) for _ in range(4)]


def test_an_input_at_another_scale_is_refused_by_name_even_from_a_file(tmp_path):
    model = Model(lambda m, x: m.net((x - 0.5) / 0.25), net=convolutions())
    fast = octavo.quantize(model, pictures())
    fast.save(tmp_path / "model")
    for run in (
        fast,
        octavo.load(tmp_path / "model"),
        octavo.load(tmp_path / "model", "reference"),
    ):
        with pytest.raises(octavo.OctavoError, match=r"x holds .* far outside the calibrated"):
            run(255 * pictures()[0])
        with pytest.raises(octavo.OctavoError, match="far outside"):
            run(4 * pictures()[0] - 2)
    x = pictures()[0]
    x[0, 0, 0, 0] = 1.3
    assert_near(fast, model, x)


def test_a_faint_input_is_refused_only_where_it_would_be_answered_wrongly():
    data, faint = batches(4, 3, 12, 12), torch.randn(4, 3, 12, 12) / 255
    assert_near(octavo.quantize(convolutions(), data), convolutions(), faint)
    fast = octavo.quantize(convolutions(bias=False), data)
    with pytest.raises(octavo.OctavoError, match="far smaller than in calibration"):
        fast(faint)
    assert fast(0 * faint).abs().max() < 0.01


@pytest.mark.parametrize(
    "make", [lambda: nn.Sequential(nn.InstanceNorm2d(3), convolutions()), lambda: nn.Linear(12, 8)]
)
def test_a_model_that_copes_with_any_scale_takes_any(make):
    model = make()
    assert_near(octavo.quantize(model, pictures()), model, 255 * pictures()[0])


def test_nothing_that_calibration_showed_is_refused():
    data = [*pictures(), 5 * pictures()[0], pictures()[0] / 500]
    prepared = octavo.prepare(convolutions(bias=False), data[0])
    for x in data:
        prepared(x)
    fast = octavo.convert(octavo.refine(prepared, data[:4]))
    assert all(fast(x).isfinite().all() for x in data)
