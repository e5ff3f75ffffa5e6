"""The guard and the report, where one pooled figure would hide an error or flatter the model."""

import pytest
import torch
import torch.nn.functional as F
from small_models import Model, batches, sqnr_by_sample
from torch import nn

import octavo
from octavo.accuracy import outputs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def delicate(width):
    """Its outputs are small differences of large inputs, so int8 gives them some 10 dB."""
    layer = nn.Linear(64, width, bias=False)
    layer.weight.data[:, 32:] = -layer.weight.data[:, :32]
    return Model(
        lambda m, x: m.layer(torch.cat([x + 60 * x.roll(1, -1), 60 * x.roll(1, -1)], -1)),
        layer=layer,
    )


def small_part_db(join, pick, shape=(8, 32), width=2):
    model = Model(lambda m, x: join(300 * m.large(x), m.small(x)), large=nn.Linear(32, 40))
    model.small = delicate(width)
    fast, x = octavo.quantize(model, batches(*shape, count=8)), torch.randn(64, *shape[1:])
    assert fast.report.worst_sqnr_db >= 20
    assert {x.name: x.precision for x in fast.report.layers}["large"] == "int8"
    return sqnr_by_sample(pick(model(x))[None], pick(fast(x))[None])


def test_small_columns_are_right_beside_large_ones():
    def interleaved(large, small):
        return F.pad(large, (2, 0)) + F.pad(small, (0, 40))

    assert small_part_db(interleaved, lambda y: y[:, :2]) > 20


def test_a_small_piece_along_a_free_axis_is_right():
    def joined(large, small):
        return torch.cat([large.flatten(), small.flatten()])

    assert small_part_db(joined, lambda y: y[-128:]) > 20


def test_what_varies_about_an_offset_is_right():
    model = Model(lambda m, x: 290 + m.net(x)[:, None] / 1000 * 30, net=delicate(3))
    fast, x = octavo.quantize(model, batches(8, 32, count=8)), torch.randn(64, 32)
    assert sqnr_by_sample(model(x)[None] - 290, fast(x)[None] - 290) > 20


def test_the_worst_sample_is_right_and_the_order_of_batches_changes_nothing():
    model = nn.Sequential(nn.Conv1d(4, 16, 3, bias=False), nn.GroupNorm(1, 16), nn.Conv1d(16, 8, 3))
    data = [x * 0.6**number for number, x in enumerate(batches(2, 4, 32, count=10))]
    fast, again = (octavo.quantize(model, each) for each in (data, data[::-1]))
    x = torch.randn(10, 4, 32) * 0.6 ** torch.arange(10.0)[:, None, None]
    assert sqnr_by_sample(model(x), fast(x)).min() > 20
    assert torch.equal(fast(x), again(x))
    assert fast.report == again.report


def test_a_router_stays_exact_and_the_layers_beside_it_fast():
    def forward(m, x):
        return torch.where(m.router(x) > 0, m.left(x), m.right(x))

    model = Model(forward, router=nn.Linear(48, 1), left=nn.Linear(48, 48), right=nn.Linear(48, 48))
    fast, x = octavo.quantize(model, batches(8, 48)), torch.randn(3000, 48)
    assert sqnr_by_sample(model(x), fast(x)).min() > 20
    assert fast.report.int8_fraction > 0.95


def test_a_threshold_at_which_nothing_jumps_costs_nothing():
    def forward(m, x):
        return m.second(torch.where((y := m.first(x)) > 0, y, y / 10))

    model = Model(forward, first=nn.Linear(64, 64), second=nn.Linear(64, 64))
    assert octavo.quantize(model, batches(8, 64)).report.int8_fraction == 1


def test_a_model_that_no_precision_can_follow_is_refused():
    model = Model(lambda m, x: (300 * m.layer(x)).sin(), layer=nn.Linear(32, 32).bfloat16())
    with pytest.raises(octavo.OctavoError, match=r"the floor is 25.*give model.float\(\)"):
        octavo.quantize(model, [x.bfloat16() for x in batches(8, 32)])


@pytest.mark.parametrize("rows", [[0], [0, 1], [0, 1, 2, 3], [0, 1] * 32])
def test_too_few_distinct_samples_give_no_figure(rows):
    report = octavo.quantize(nn.Linear(32, 32), torch.randn(4, 32)[rows].split(8)).report
    assert report.sqnr_db is report.worst_sqnr_db is report.top_class_agreement is None
    assert report.layers[0].sqnr_db is None
    assert "too few distinct samples" in str(report)


def test_models_that_draw_noise_or_keep_state_are_measured_fairly():
    def noisy(m, x):
        return m.layer(x + torch.randn(x.shape))

    def remembering(m, x):
        m.state = m.layer(x + m.state)
        return m.state

    for forward in noisy, remembering:
        model = Model(forward, layer=nn.Linear(32, 32))
        model.state = torch.zeros(())
        report = octavo.quantize(model, batches(8, 32, count=12)).report
        assert report.int8_fraction == 1
        assert 35 < report.sqnr_db < 50


def test_attention_and_recurrence_count_at_the_calibration_sizes():
    def forward(m, x):
        y = m.linear(m.gru(x)[0])[:, None]
        return F.scaled_dot_product_attention(y, y, y) + (y @ y.mT).mean()

    model = Model(forward, gru=nn.GRU(8, 16, batch_first=True), linear=nn.Linear(16, 32))
    report = octavo.quantize(model, [*batches(2, 4, 8), *batches(2, 20, 8)]).report
    tokens, pairs = (4 + 20) / 2, (4**2 + 20**2) / 2
    linear = tokens * 16 * 32
    others = tokens * 3 * 16 * (8 + 16) + pairs * (2 + 1) * 32
    assert report.int8_fraction == pytest.approx(linear / (linear + others))


def test_running_out_of_memory_is_not_swallowed(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    for owner, name in (torch.autograd, "grad"), (outputs, "run"):
        real = getattr(owner, name)
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="allocate"):
            patch.setattr(
                owner,
                name,
                lambda x, *a, real=real, **k: (
                    real if getattr(x, "meta", {}).get("stage") == "observed" else fail
                )(x, *a, **k),
            )
            octavo.quantize(nn.Linear(8, 8), batches(8, 8))


def test_an_op_with_no_derivative_blinds_only_the_layers_behind_it():
    def forward(m, x):
        return m.small(x) + torch.igamma(m.blind(x).abs() + 1, x.abs()) / 100

    model = Model(forward, small=delicate(32), blind=nn.Linear(32, 32))
    layers = {x.name: x.precision for x in octavo.quantize(model, batches(8, 32)).report.layers}
    assert layers["blind"] == "int8" != layers["small.layer"]


@pytest.mark.parametrize(
    ("other", "message"),
    [(lambda m, x: m.layer(x)[:, :4], "of shape"), (lambda m, x: {"y": m.layer(x)}, "the outputs")],
)
def test_compare_raises_on_outputs_that_do_not_match(other, message, tmp_path):
    model = Model(lambda m, x: m.layer(x), layer=nn.Linear(8, 8))
    (fast := octavo.quantize(model, batches(4, 8))).save(tmp_path / "model")
    for quantized in fast, octavo.load(tmp_path / "model"):
        with pytest.raises(octavo.OctavoError, match=message):
            octavo.compare(Model(other, layer=model.layer), quantized, batches(4, 8))


def test_copies_of_one_sample_with_jitter_give_no_figure():
    data = torch.randn(1, 32) + 1e-4 * torch.randn(64, 32)
    assert octavo.quantize(nn.Linear(32, 32), data.split(8)).report.sqnr_db is None


def test_a_bilinear_layer_counts():
    layers = {"linear": nn.Linear(8, 8), "both": nn.Bilinear(8, 8, 7)}
    model = Model(lambda m, x: m.both(m.linear(x), x), **layers)
    assert octavo.quantize(model, batches(8, 8)).report.int8_fraction == 1 / 8
