"""The accumulator bounds, and the edits that the accuracy passes make."""

import pytest
import torch
from pass_checks import calibrated, calls, layers_of, precisions, sqnr_db
from small_models import Model
from torch import nn

import octavo
from octavo import OctavoError
from octavo.graph import ops
from octavo.graph.layers import weighted_layers


def lanes(integers):
    """Each row's largest pair sum and group norm, spelled out index by index."""
    rows = integers.movedim(1, -1).flatten(1).double()
    pairs, groups = {}, {}
    for k, column in enumerate(rows.T):
        pairs[k // 2] = pairs.get(k // 2, 0) + column
        groups[k // 32, k % 4 // 2] = groups.get((k // 32, k % 4 // 2), 0) + column**2
    return torch.stack([*pairs.values()]).abs().amax(0), torch.stack([*groups.values()]).amax(
        0
    ) ** 0.5


@pytest.mark.parametrize(
    ("make", "shape", "norm"),
    [(lambda: nn.Linear(70, 12), (2, 70), 159), (lambda: nn.Conv2d(5, 12, 3), (1, 5, 4, 4), 127)],
)
def test_weight_scales_meet_the_bounds_and_no_more(make, shape, norm):
    model = make()
    rows = model.weight.data.flatten(1)
    rows[0], rows[1], rows[2] = 1, 0, rows[2] * 1e30
    rows[3, 1:], rows[4] = 0, rows[4] * 1e-9
    model.bias.data.zero_()
    (layer,) = weighted_layers(calibrated(model, *shape)[0])
    pair_sums, norms = lanes(layer.quantized_weight().integers)
    assert pair_sums.max() <= 128
    assert norms.max() <= norm
    assert ((norms >= norm - 4) | (pair_sums >= 126)).tolist() == [True, False, *[True] * 10]
    (free,) = weighted_layers(calibrated(model, *shape, backend="unbounded")[0])
    assert free.quantized_weight().integers[0].unique().tolist() == [127]


def test_a_dead_channels_scale_is_raised_until_its_bias_fits():
    model = nn.Conv2d(5, 12, 3)
    model.weight.data[4] *= 1e-12
    model.bias.data[4] = 0.5
    (layer,) = weighted_layers(calibrated(model, 1, 5, 4, 4)[0])
    steps = layer.input_qparams().scale * layer.quantized_weight().params.scale
    assert 2**29 < 0.5 / steps[4] < 2**31


@pytest.mark.parametrize("size", [1e-38, 1e-20, 1.0, 1e37])
def test_dynamic_rows_meet_their_bound_at_any_size(size):
    x = torch.stack([torch.ones(70), torch.randn(70), torch.zeros(70)]) * size
    integers, scales = ops.quantize_per_row(x, 127, 203.0, torch.int8)
    assert lanes(integers)[1].max() <= 205
    assert ((ops.dequantize_per_row(integers, scales) - x).abs() <= scales * 0.501).all()


def test_a_nan_at_a_quantize_node_raises():
    with pytest.raises(OctavoError, match="NaN"):
        ops.quantize_per_tensor(torch.tensor([torch.nan]), 1.0, 0, 0, 255, torch.uint8)


@pytest.fixture(scope="module")
def model():
    def body(m, x):
        x = m.pool(m.stem(x).relu())
        return m.twice(m.twice(x).relu()) + x

    torch.manual_seed(0)
    convs = {name: nn.Conv2d(8, 8, 3, padding=1, bias=False) for name in ("stem", "twice")}
    return Model(body, pool=nn.MaxPool2d(2), **convs)


@pytest.fixture
def residual(model):
    return model, *calibrated(model, 2, 8, 8, 8)


def test_each_raise_helps_and_float_is_exact(residual):
    model, observed, x = residual
    figures = [sqnr_db(model(x), octavo.insert_quant_dequant(observed)(x))]
    for precision in ("int8", "int16", "weight-int8", "float"):
        for layer in weighted_layers(observed):
            layer.set_precision(precision, "it hurt.")
            layer.set_sqnr_db(12.5)
        reference = octavo.insert_quant_dequant(observed)
        figures.append(sqnr_db(model(x), reference(x)))
        stem = layers_of(reference)["stem"]
        assert (stem.precision, stem.reason, stem.sqnr_db) == (precision, "it hurt.", 12.5)
        assert octavo.build_report(reference) == octavo.build_report(observed)
    assert figures[0] + 1 < figures[1] < figures[2] - 3
    assert torch.equal(reference(x), model(x))


def test_a_raised_layer_reads_the_float_tensor_and_can_be_put_back(residual):
    _, observed, x = residual
    before = octavo.insert_quant_dequant(observed)(x)
    layer = weighted_layers(observed)[1]
    saved = layer.choice
    layer.set_precision("int16", "it hurt.")
    assert precisions(observed) == ["int8", "float", "int16", "int8"]
    dtypes = [
        x.args[-1] for x in calls(octavo.insert_quant_dequant(observed), "quantize_per_tensor")
    ]
    assert dtypes == [torch.uint8, torch.int16, torch.uint8]
    layer.choice = saved
    assert torch.equal(octavo.insert_quant_dequant(observed)(x), before)


def test_edits_touch_one_call(residual):
    model, observed, x = residual
    _, first, second = weighted_layers(observed)
    second.set_weight(second.weight * 0)
    second.set_bias(torch.ones(8))
    assert torch.equal(first.weight, model.twice.weight)
    assert first.bias is None
    torch.testing.assert_close(observed(x), model.pool(model.stem(x).relu()) + 1)


def test_pinned_weights_and_ranges_reach_the_reference_graph(residual):
    _, observed, x = residual
    stem = weighted_layers(observed)[0]
    integers = torch.randint(-9, 9, stem.weight.shape)
    with pytest.raises(OctavoError, match="accumulator bounds"):
        stem.pin_weight(integers * 14, torch.ones(8))
    stem.pin_weight(integers, torch.full((8,), 0.5))
    stem.input_observer.pin(-1.0, 254.0)
    reference = octavo.insert_quant_dequant(observed)
    rows, weight = calls(reference, "convolution")[0].args[:2]
    assert rows.args[1:] == (1.0, 1)
    assert torch.equal(reference.get_buffer(weight.args[0].target), integers.to(torch.int8))
    assert torch.equal(stem.fake_quantize_input(x), x.round().clamp_min(-1))


def test_an_embedding_can_be_lowered_to_int8_but_no_further():
    observed = octavo.insert_observers(octavo.capture(nn.Embedding(9, 4), torch.arange(3)))
    (table,) = weighted_layers(observed)
    with pytest.raises(OctavoError, match="cannot run"):
        table.set_precision("int16", "")
    table.set_precision("weight-int8", "it costs nothing.")
    assert calls(octavo.insert_quant_dequant(observed), "dequantize_per_channel")[0].args[3] == 0
