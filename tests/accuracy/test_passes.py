"""Each pass keeps the float function, and helps where its kind of trouble is."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from small_models import Model, batches
from torch import nn

import octavo
from octavo.accuracy.judged import find_judged
from octavo.accuracy.metrics import Difference
from octavo.accuracy.outputs import Outputs
from octavo.accuracy.products import rescaling_of
from octavo.accuracy.ranges import best_range
from octavo.accuracy.samples import Cutter
from octavo.accuracy.survey import take_survey
from octavo.graph.layers import weighted_layers
from octavo.graph.weights import dequantize, within_bounds


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def sqnr_db(expected, actual):
    difference = Difference()
    difference.add(expected, actual)
    return difference.sqnr_db


def calibrated(model, data, **settings):
    prepared = octavo.prepare(model, data[0], **settings)
    for x in data:
        prepared(x)
    return prepared


def plain_and_refined(model, data):
    """The SQNR of each on the last batch, which neither has seen, and the refined graph.

    The floor is 0 dB, so what is gained comes from the passes.
    """
    *data, x = data
    prepared = calibrated(model, data)
    refined = octavo.refine(prepared, data, min_sqnr_db=0)
    assert octavo.build_report(refined).int8_fraction > 0.95
    figures = [sqnr_db(model(x), octavo.convert_to_reference(y)(x)) for y in (prepared, refined)]
    return *figures, refined


def unbalance(writer, *readers):
    """Spread the channels between the layers over a factor of 300. The function stays the same."""
    gains = 300 ** torch.rand(len(writer.bias))
    transposed = isinstance(writer, nn.ConvTranspose2d)
    writer.weight.transpose(int(transposed), -1).mul_(gains)
    writer.bias.mul_(gains)
    for reader in readers:
        if getattr(reader, "groups", 1) == 1 and not isinstance(reader, nn.ConvTranspose2d):
            reader.weight.transpose(1, -1)[..., : len(gains)].div_(gains)
        elif isinstance(reader, nn.ConvTranspose2d):
            reader.weight.transpose(0, -1).div_(gains)
        else:
            columns = gains.view(reader.groups, 1, -1, 1, 1)
            reader.weight.unflatten(0, (reader.groups, -1)).div_(columns)
    return gains


def conv(inputs, outputs, **settings):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **settings)


def added_nodes(graph):
    targets = (torch.ops.aten.mul.Tensor, torch.ops.aten.sub.Tensor)
    return [node for node in graph.graph.nodes if node.target in targets]


BETWEEN = {
    "relu": (lambda: conv(16, 8), F.relu),
    "leaky pool": (lambda: conv(16, 8), lambda x: F.max_pool2d(F.leaky_relu(x), 2)),
    "pad and resize": (
        lambda: conv(16, 8),
        lambda x: F.interpolate(F.pad(x, (1, 1, 1, 1)), None, 2),
    ),
    "grouped": (lambda: conv(16, 8, groups=4), F.relu),
    "depthwise": (lambda: conv(16, 16, groups=16), F.relu),
    "transposed": (lambda: nn.ConvTranspose2d(16, 8, 4, 2, groups=2), F.relu),
    "pooled head": (lambda: nn.Linear(16, 8), lambda x: x.relu().mean((2, 3))),
}


@pytest.mark.parametrize("kind", BETWEEN)
def test_equalization_folds_scales_into_both_neighbours(kind):
    make, between = BETWEEN[kind]
    model = Model(lambda m, x: m.second(between(m.first(x))), first=conv(32, 16), second=make())
    unbalance(model.first, model.second)
    data = batches(4, 32, 8, 8, count=9)
    plain, refined, graph = plain_and_refined(model, data)
    assert refined > max(32, plain + 8)
    assert kind == "pooled head" or not added_nodes(graph)
    assert sqnr_db(model(data[0]), graph(data[0])) > refined


@pytest.mark.parametrize("activation", [torch.relu, torch.sigmoid])
def test_equalization_follows_adds_and_cats(activation):
    def forward(m, x):
        y = m.first(x).relu()
        y = (m.branch(y) + y).relu()
        return m.last(torch.cat([y, activation(m.side(x))], 1))

    parts = {"first": conv(8, 16), "branch": conv(16, 16), "side": conv(8, 8), "last": conv(24, 8)}
    model = Model(forward, **parts)
    gains = unbalance(model.first, model.branch, model.last)
    model.branch.weight.transpose(0, -1).mul_(gains)
    model.branch.bias.mul_(gains)
    plain, refined, graph = plain_and_refined(model, batches(4, 8, 8, 8, count=9))
    assert refined > max(32, plain + 8)
    assert activation is torch.sigmoid or not added_nodes(graph)


@pytest.mark.parametrize(
    "between",
    [
        lambda x: F.pad(x, (1, 1, 1, 1), value=3.0),
        lambda x: x + 1,
        lambda x: x + x.flip(1),
        lambda x: x + x.mean(1, keepdim=True),
        lambda x: torch.cat([x, x.roll(1, 1)], 2),
        lambda x: F.max_pool3d(x, (3, 1, 1), 1, (1, 0, 0)),
        lambda x: x.transpose(1, 2),
    ],
)
def test_scales_do_not_pass_ops_that_they_would_change(between):
    model = Model(lambda m, x: m.second(between(m.first(x))), first=conv(4, 8), second=conv(8, 8))
    unbalance(model.first, model.second)
    data = batches(2, 4, 8, 8)
    refined = octavo.refine(calibrated(model, data), data)
    assert sqnr_db(model(data[0]), refined(data[0])) > 30


def test_equalization_passes_a_frozen_batch_norm():
    def forward(m, x):
        return m.second((m.first(x) * m.gains + m.offsets).relu())

    gains = 300 ** torch.rand(16, 1, 1)
    parts = {"gains": gains, "offsets": gains * torch.randn(16, 1, 1) / 4}
    model = Model(forward, first=conv(32, 16), second=conv(16, 8), **parts)
    model.second.weight /= gains
    plain, refined, graph = plain_and_refined(model, batches(4, 32, 8, 8, count=9))
    assert refined > max(32, plain + 8)
    assert len(added_nodes(graph)) == 1  # The model's own.


def test_a_tensor_that_is_also_an_output_keeps_its_scale():
    def forward(m, x):
        return (y := m.first(x).relu()), m.second(y)

    model = Model(forward, first=conv(8, 16), second=conv(16, 8))
    unbalance(model.first, model.second)
    data = batches(2, 8, 8, 8)
    reference = octavo.convert_to_reference(octavo.refine(calibrated(model, data), data))
    assert min(map(sqnr_db, model(data[0]), reference(data[0]))) > 30


@pytest.mark.parametrize("is_residual", [False, True])
def test_smoothing_removes_offsets_and_outlier_channels(is_residual):
    def forward(m, x):
        x = m.norm(x)
        return m.linear(x) + x[..., 8:] if is_residual else m.linear(x)

    model = Model(forward, norm=nn.LayerNorm(40), linear=nn.Linear(40, 32))
    model.norm.weight[:2], model.norm.bias[2:4] = 100, 200
    model.linear.weight[:, :2] /= 100
    model.linear.bias -= model.linear.weight[:, 2:4].sum(1) * 200
    plain, refined, graph = plain_and_refined(model, batches(4, 12, 40, count=9))
    assert refined > max(35, plain + 15)
    assert len(added_nodes(graph)) == 2 * is_residual


def test_a_range_clips_only_extremes_that_hardly_matter():
    model = nn.Conv2d(32, 8, 1)
    data = [torch.randn(2, 32, 16, 16) for _ in range(8)]
    prepared = calibrated(model, data, backend="unbounded")
    cutter, layers = Cutter(prepared, [[x] for x in data]), weighted_layers(prepared)
    shares = cutter.share_out([[x] for x in data])
    outputs = Outputs(cutter, shares, find_judged(prepared, [], 25))
    (site,) = take_survey(prepared, layers, shares, outputs).sites
    gains = torch.ones(32).index_fill(0, torch.tensor(0), 0.1)
    matters = site.seen.rescaled(gains)
    matters = replace(matters, sensitivity=site.seen.sensitivity)
    hardly = replace(matters, sensitivity=site.seen.sensitivity * gains**6)
    wide, narrow = (best_range(site.observer, [seen]).high for seen in (matters, hardly))
    assert narrow < 0.8 * wide
    assert wide > 0.9 * 10 * max(x[:, 0].max() for (x,) in shares.fitting)


def test_ranges_cover_calibration_data_that_refine_did_not_see():
    model, quiet = conv(8, 8), batches(2, 8, 8, 8)
    loud = 10 * torch.randn(2, 8, 8, 8)
    refined = octavo.refine(calibrated(model, [*quiet, loud]), quiet)
    assert sqnr_db(model(loud), octavo.convert(refined)(loud)) > 20


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(600, 96), (16, 600)), (lambda: nn.Conv2d(64, 96, 3, 2), (64, 9, 9))],
)
def test_rounding_errors_cancel_on_correlated_inputs_within_the_bounds(make, shape):
    patterns = torch.randn(6, *shape[-1:]) if len(shape) == 2 else torch.randn(6, shape[0])

    def draw():
        rows = torch.randn(4, 81 if len(shape) == 3 else 16, 6) @ patterns
        return rows.mT.reshape(4, *shape) if len(shape) == 3 else rows

    model, data = make(), [draw() for _ in range(8)]
    (layer,) = weighted_layers(octavo.refine(calibrated(model, data), data, min_sqnr_db=0))
    pinned = layer.quantized_weight()
    assert within_bounds(pinned.integers, layer.bounds).all()
    scale = rescaling_of(layer.node).input_scale
    layer.set_weight((model.weight.movedim(1, -1) * scale).movedim(-1, 1))
    x = (draw().movedim(1, -1) / scale).movedim(-1, 1) if len(shape) == 3 else draw() / scale
    apply = F.conv2d if len(shape) == 3 else F.linear
    compensated, nearest = (
        apply(x, dequantize(*each) - layer.weight).norm()
        for each in (pinned, layer.quantized_weight())
    )
    assert compensated < nearest / 2


def test_bias_correction_takes_out_the_mean_error():
    model, data = nn.Conv2d(64, 64, 1), [5 + 0.1 * x for x in batches(4, 64, 6, 6, count=8)]
    prepared = calibrated(model, data)
    plain, refined = (
        (octavo.convert_to_reference(x)(data[-1]) - model(data[-1])).mean((0, 2, 3)).norm()
        for x in (prepared, octavo.refine(prepared, data))
    )
    assert refined < plain / 5


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_file_is_under_a_third_of_the_float_weights(is_tied, tmp_path):
    table, head = nn.Embedding(4000, 128), nn.Linear(128, 4000, bias=False)
    norm = nn.LayerNorm(128)
    norm.weight.uniform_(0.5, 2)
    if is_tied:
        head.weight = table.weight
    table.weight.mul_(0.05)
    model = nn.Sequential(table, nn.Linear(128, 128), norm, head)
    fast = octavo.quantize(model, [torch.randint(4000, (4, 16)) for _ in range(8)])
    fast.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 0.3 * sum(x.nbytes for x in model.parameters())
    ids = torch.randint(4000, (4, 16))
    assert sqnr_db(model(ids), fast(ids)) > 30


def test_a_block_that_is_called_many_times_is_smoothed_and_stored_once():
    def forward(m, x):
        for _ in range(4):
            x = x + m.down(F.gelu(m.up(m.norm(x))))
        return x

    model = Model(forward, norm=nn.LayerNorm(256), up=nn.Linear(256, 512), down=nn.Linear(512, 256))
    model.norm.weight[:3] = 100
    model.up.weight[:, :3] /= 100
    fast = octavo.quantize(model, batches(2, 8, 256))
    assert fast.report.int8_fraction == 1 and fast.report.sqnr_db > 35
    matrices = [x for x in fast.program.constants.values() if x.size == 256 * 512]
    assert len(matrices) == 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x.sin(),
        lambda m, x: (x > 0, x.shape[0] * torch.ones(8)),
        lambda m, x: m.linear(x[0]),
        lambda m, x: m.linear(x) * 0,
        lambda m, x: m.linear(x).masked_fill(x > 1, -torch.inf),
        lambda m, x: m.linear(x * 1e-20),
        lambda m, x: m.linear(x * 1e15),
        lambda m, x: m.linear(x).sum(),
        lambda m, x: m.linear(x[:, :0].sum(1, keepdim=True).expand(-1, 16)),
    ],
)
def test_odd_models_go_through(forward):
    model, data = Model(forward, linear=nn.Linear(16, 16)), batches(8, 16, count=32)
    assert octavo.quantize(model, data).report.sqnr_db > 25


def test_a_back_end_with_quantized_outputs_gets_no_float_nodes():
    dtypes = octavo.DTypeConfig(
        input_dtype=octavo.quint8, output_dtype=octavo.quint8, weight_dtype=octavo.qint8
    )
    patterns = nn.Conv2d, (nn.Conv2d, nn.ReLU)
    configs = [octavo.BackendPatternConfig(pattern=x, dtype_configs=[dtypes]) for x in patterns]
    model, data = nn.Sequential(conv(8, 16), nn.ReLU(), conv(16, 8)), batches(4, 8, 8, 8)
    unbalance(model[0], model[2])
    prepared = calibrated(model, data, backend=octavo.BackendConfig(name="npu", configs=configs))
    refined = octavo.refine(prepared, data)
    fast = octavo.convert(refined)
    assert fast.report.int8_fraction == 1 and fast.report.sqnr_db > 30
    assert not added_nodes(refined)
    assert octavo.convert(octavo.refine(prepared, data, min_sqnr_db=60)).report.sqnr_db > 60


def test_refining_twice_does_no_harm():
    model, data = nn.Sequential(conv(8, 16), nn.ReLU(), conv(16, 8)), batches(4, 8, 8, 8)
    unbalance(model[0], model[2])
    twice = octavo.refine(octavo.refine(calibrated(model, data), data), data)
    assert octavo.compare(model, octavo.convert(twice), data).layers[0].sqnr_db > 30


def test_a_table_that_int8_would_ruin_stays_in_float():
    model = Model(lambda m, ids: m.linear(m.table(ids)[..., 1:]), table=nn.Embedding(500, 33))
    model.linear = nn.Linear(32, 32)
    model.table.weight[:, 0] = 1000
    fast = octavo.quantize(model, [torch.randint(500, (4, 16)) for _ in range(8)])
    assert [layer.precision for layer in fast.report.layers] == ["float", "int8"]
    assert fast.report.sqnr_db > 30


def test_refine_leaves_its_argument_and_what_a_qconfig_fixed():
    model = nn.Sequential(conv(8, 16), nn.ReLU(), conv(16, 16), nn.ReLU(), conv(16, 8))
    unbalance(model[0], model[2])
    unbalance(model[2], model[4])
    own = octavo.QConfig(
        activation=octavo.MinMaxObserver(),
        weight=octavo.MinMaxObserver(dtype=octavo.qint8, symmetric=True, axis=0),
    )
    data = batches(2, 8, 8, 8)
    prepared = calibrated(model, data, qconfig=octavo.QConfigMapping(module_name={"2": own}))
    state = copy.deepcopy(prepared.state_dict())
    refined = octavo.refine(prepared, data)
    torch.testing.assert_close(prepared.state_dict(), state, rtol=0, atol=0)
    before, after = (weighted_layers(graph)[1] for graph in (prepared, refined))
    assert torch.equal(after.quantized_weight().integers, before.quantized_weight().integers)
    assert torch.equal(after.bias, before.bias)
    assert after.input_qparams().scale == before.input_qparams().scale


def test_the_same_data_gives_the_same_model():
    model, data = nn.Sequential(conv(8, 16), nn.ReLU(), conv(16, 8)), batches(4, 8, 8, 8)
    first = octavo.quantize(model, data)(data[0])
    torch.manual_seed(1)
    assert torch.equal(octavo.quantize(model, data)(data[0]), first)
