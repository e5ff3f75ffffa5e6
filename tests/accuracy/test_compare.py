import pytest
import torch
from small_models import Model, batches
from torch import nn

import octavo


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    stem[1].weight.data = 100 ** torch.rand(16)
    model = Model(
        lambda m, x: m.head(m.middle(m.stem(x)).mean((2, 3))),
        stem=stem,
        middle=nn.Conv2d(16, 16, 3),
        head=nn.Linear(16, 5),
    )
    model.middle.weight.data /= stem[1].weight.data.view(-1, 1, 1)
    return model.eval(), octavo.quantize(model, batches(8, 3, 12, 12))


def test_layers_come_worst_first_in_the_float_models_units(pair):
    model, fast = pair
    x = torch.randn(8, 3, 12, 12)
    comparison = octavo.compare(model, fast, iter([x]))
    layers = {layer.name: layer for layer in comparison.layers}
    assert layers.keys() == {"stem.0", "middle", "head"}
    own = [layer.sqnr_db for layer in comparison.layers]
    assert own == sorted(own) and own[0] > 30
    assert layers["middle"].accumulated_sqnr_db < layers["middle"].sqnr_db
    with torch.no_grad():
        measured = 20 * (model(x).norm() / (model(x) - fast(x)).norm()).log10().item()
    assert comparison.sqnr_db == pytest.approx(measured, abs=0.01)
    assert layers["head"].accumulated_sqnr_db == pytest.approx(measured, abs=3)
    assert "stem.0" in str(comparison)


def test_inputs_out_of_range_show_as_clipping(pair):
    comparison = octavo.compare(*pair, [10 * torch.randn(8, 3, 12, 12)])
    stem = next(layer for layer in comparison.layers if layer.name == "stem.0")
    assert 0.5 < stem.clipped < 0.9
    assert stem.sqnr_db < 10
    assert comparison.sqnr_db > 25  # Those samples were recomputed.


def test_a_saved_model_is_compared_by_its_outputs(pair, tmp_path):
    (model, fast), data = pair, batches(2, 3, 12, 12)
    fast.save(tmp_path / "model")
    comparison = octavo.compare(model, octavo.load(tmp_path / "model"), data)
    assert comparison.outputs == octavo.compare(model, fast, data).outputs
    assert len(comparison.layers) == 3


def test_a_model_in_parts():
    torch.manual_seed(0)
    model = Model(lambda m, x: m.up(x) if x.sum() > 0 else m.down(x), up=nn.Linear(16, 8))
    model.down = nn.Linear(16, 8)
    data = [torch.randn(8, 16) + shift for shift in (1, -1, 1, -1)]
    comparison = octavo.compare(model, octavo.quantize(model, data), data)
    assert {layer.name for layer in comparison.layers} == {"up", "down"}
    assert comparison.sqnr_db > 30


def test_wrong_arguments(pair):
    (model, fast), data = pair, batches(2, 3, 12, 12)
    with pytest.raises(octavo.OctavoError, match="second argument"):
        octavo.compare(fast, model, data)
    with pytest.raises(octavo.OctavoError, match="other layers"):
        octavo.compare(Model(lambda m, x: m.only(x), only=nn.Conv2d(3, 5, 12)), fast, data)
    with pytest.raises(octavo.OctavoError, match="empty"):
        octavo.compare(model, fast, [])
