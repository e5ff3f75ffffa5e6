"""Inputs that are louder or fainter than calibration."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from small_models import Model, assert_near, batches, sqnr_by_sample
from torch import nn

import octavo
from octavo.engines.loading import create_engine
from octavo.profiling.inputs import invent_inputs
from octavo.program.steps import Pool

GAINS = torch.tensor([1, 1.5, 2, 4, 30, 1 / 3, 1 / 10, 1 / 300, 1e-4])


def convolutions(bias=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 16, 3, bias=bias), nn.ReLU(), nn.Conv2d(16, 8, 3, bias=bias))


def at_each_gain(*shape):
    return torch.randn(len(GAINS), *shape) * GAINS.view(-1, *[1] * len(shape))


def assert_each_right(fast, model, x):
    assert sqnr_by_sample(model(x), fast(x)).min() > 20


def stays_in_range(fast, x):
    return create_engine(fast.program).stays_in_range([x.numpy()])


@pytest.mark.parametrize("bias", [False, True])
def test_each_sample_is_right_at_any_level_whatever_its_batch_even_from_a_file(bias, tmp_path):
    model, x = convolutions(bias), at_each_gain(3, 12, 12)
    fast = octavo.quantize(model, batches(4, 3, 12, 12, count=8))
    assert fast.report.int8_fraction == 1
    assert stays_in_range(fast, torch.randn(32, 3, 12, 12))
    assert_each_right(fast, model, x)
    assert torch.equal(fast(x), torch.cat([fast(each) for each in x.split(1)]))
    fast.save(path := tmp_path / "model")
    for other in (
        octavo.load(path),
        octavo.load(path, "reference"),
        pickle.loads(pickle.dumps(fast)),
    ):
        assert torch.equal(other(x), fast(x))


def test_the_file_holds_each_weight_once(tmp_path):
    model = nn.Sequential(nn.Conv2d(64, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3))
    octavo.quantize(model, batches(2, 64, 6, 6)).save(path := tmp_path / "model")
    assert path.stat().st_size < 0.3 * sum(x.nbytes for x in model.parameters())


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.float64, torch.bfloat16])
def test_inputs_of_other_dtypes_are_watched_too(dtype):
    def draw(x):
        return (600 * x).clamp(-32000, 32000).to(dtype)

    own = dtype if dtype.is_floating_point else torch.float32
    model = Model(lambda m, x: m.net(x.to(own) / 600), net=convolutions().to(own))
    fast = octavo.quantize(model, map(draw, batches(4, 3, 12, 12, count=8)))
    assert_each_right(fast, model, draw(at_each_gain(3, 12, 12)[:-1]))


def test_a_faint_input_is_not_drowned_by_the_shifts_and_biases_of_linear_layers():
    torch.manual_seed(0)
    layers = nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64, bias=False)
    model = nn.Sequential(*layers)
    fast = octavo.quantize(model, [x + 2 for x in batches(16, 64)])
    assert_each_right(fast, model, (torch.randn(len(GAINS), 64) + 2) * GAINS[:, None])


@pytest.mark.parametrize("length", [2, 2000])
def test_a_sum_over_another_length_is_right(length):
    torch.manual_seed(0)
    model = Model(
        lambda m, x: m.after(m.before(x).relu().sum(-1, keepdim=True).expand(-1, -1, 3)),
        before=nn.Conv1d(4, 32, 1, bias=False),
        after=nn.Conv1d(32, 32, 3, bias=False),
    )
    assert_each_right(octavo.quantize(model, batches(8, 4, 200)), model, torch.randn(4, 4, length))


def test_one_large_value_inside_the_model_is_noticed():
    model, x = convolutions(bias=True), torch.randn(2, 3, 12, 12)
    fast = octavo.quantize(model, batches(4, 3, 12, 12, count=8))
    x[1, 0, 6, 6] = 40
    assert stays_in_range(fast, x[:1]) and not stays_in_range(fast, x[1:])
    assert_each_right(fast, model, x)


LAYOUTS = {
    "frames as a batch": lambda m, x: (
        m.net(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (x.shape[1], -1)).transpose(0, 1)
    ),
    "samples that mix": lambda m, x: m.net(x.flatten(0, 1) - x.mean((0, 1)) / 100)[::2],
    "a step in PyTorch": lambda m, x: m.net[2](m.net[:2](x[:, 0]).cummax(-1)[0]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loud_sample_is_right_however_the_samples_lie(layout):
    model, x = Model(LAYOUTS[layout], net=convolutions()), torch.randn(3, 2, 3, 8, 8)
    fast = octavo.quantize(model, batches(4, 2, 3, 8, 8, count=8))
    x[1] *= 10
    assert_each_right(fast, model, x)
    if layout == "frames as a batch":
        assert torch.equal(fast(x)[2:], fast(x[2:]))


@pytest.mark.parametrize("relu", [nn.ReLU(), nn.Identity()])
def test_a_max_pool_before_int16_reads_integers_after_a_relu_and_is_watched(relu):
    first, _, second = convolutions()
    model = nn.Sequential(first, relu, nn.MaxPool2d(3, 2, 1), second)
    fast = octavo.quantize(model, batches(4, 3, 13, 13, count=8), min_sqnr_db=42)
    x = at_each_gain(3, 13, 13)
    assert fast.report.layers[-1].precision == "int16"
    (pool,) = (step for step in fast.program.steps if isinstance(step, Pool))
    assert pool.input.dtype == ("int16" if isinstance(relu, nn.ReLU) else "float32")
    assert stays_in_range(fast, x[:1])
    assert sqnr_by_sample(fast.reference(x[:1]), fast(x[:1])) > 60
    assert_each_right(fast, model, x)


def test_a_model_that_normalizes_its_input_stays_on_its_fast_path():
    model = nn.Sequential(nn.InstanceNorm2d(3, eps=1e-30), convolutions())
    fast, x = octavo.quantize(model, batches(4, 3, 12, 12, count=8)), at_each_gain(3, 12, 12)
    assert stays_in_range(fast, x)
    assert_each_right(fast, model, x)


def test_a_level_at_which_even_the_weights_fail_is_refused_by_name():
    torch.manual_seed(0)
    model = Model(lambda m, x: F.pad(m.net(x), (0, 1)).sin(), net=convolutions())
    fast = octavo.quantize(model, batches(4, 3, 12, 12, count=8))
    assert_near(fast, model, 2 * torch.randn(4, 3, 12, 12))
    with pytest.raises(octavo.OctavoError, match=r"x holds .* far outside the calibrated"):
        fast(1000 * torch.randn(4, 3, 12, 12))


def test_a_qconfig_with_zero_points_is_recomputed_from_its_integers():
    weight = octavo.MinMaxObserver(dtype=octavo.quint8, axis=0)
    qconfig = octavo.QConfig(activation=octavo.MinMaxObserver(), weight=weight)
    model = convolutions()
    fast = octavo.quantize(model, batches(4, 3, 12, 12, count=8), qconfig=qconfig)
    assert_each_right(fast, model, at_each_gain(3, 12, 12))
    assert all(x.dtype.kind != "f" or x.size <= 16 for x in fast.program.constants.values())


def test_a_watched_model_is_profiled_on_made_up_inputs_that_stay_in_range():
    fast = octavo.quantize(convolutions(), [200 + x / 10 for x in batches(4, 3, 12, 12)])
    engine = create_engine(fast.program)
    inputs = invent_inputs(engine, [("", (1, 3, 12, 12))])
    assert engine.stays_in_range(inputs)
    assert {"0", "2"} <= {layer.name for layer in octavo.profile(engine, *inputs).layers}


FRONT_ENDS = {
    "an exponential": (torch.exp, lambda x: x / 2 - 5),
    "a difference": (lambda x: x.diff(), lambda x: x[..., :1] / 2 + x / 100),
    "offsets by channel": (lambda x: x - torch.arange(3.0)[:, None, None], lambda x: x / 300),
    "a faint spot": (lambda x: x, lambda x: F.pad(x[..., 1:3, 1:4] / 300, (40, 40, 41, 41))),
    "a flat image": (lambda x: x, lambda x: torch.full_like(x, 0.004)),
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_what_is_faint_only_inside_the_model_or_in_places_is_right(name):
    front, unusual = FRONT_ENDS[name]
    norm = nn.InstanceNorm2d(8, eps=1e-12) if "offsets" in name else nn.Identity()
    model = Model(lambda m, x: m.norm(m.net(front(x))), net=convolutions(), norm=norm)
    fast = octavo.quantize(model, [x / 2 for x in batches(4, 3, 12, 12, count=8)])
    assert_each_right(fast, model, unusual(torch.randn(2, 3, 12, 12)))


@pytest.mark.parametrize(
    ("head", "pick"),
    [
        (lambda y: y + 290, lambda y: y - 290),
        (lambda y: y.softmax(1), lambda y: y - 1 / 8),
        (lambda y: (y, y.mean()), lambda y: y[0]),
        (lambda y: F.pad(y, (0, 1), value=-1e4), lambda y: y[..., :-1]),
    ],
)
def test_no_offset_fill_or_loss_hides_a_sample_that_is_out_of_range(head, pick):
    model = Model(lambda m, x: head(m.net(x)), net=convolutions())
    fast = octavo.quantize(model, batches(4, 3, 12, 12, count=8))
    x = torch.randn(3, 3, 12, 12) * torch.tensor([1, 0.02, 6]).view(-1, 1, 1, 1)
    assert sqnr_by_sample(pick(model(x)), pick(fast(x))).min() > 20
    assert fast.report.worst_sqnr_db < 50


def test_a_sum_of_fewer_items_is_right_in_linear_layers():
    torch.manual_seed(0)
    layers = {"each": nn.Linear(4, 32), "all": nn.Linear(32, 16)}
    model = Model(lambda m, x: m.all(m.each(x).relu().sum(1)), **layers)
    assert_each_right(octavo.quantize(model, batches(8, 1024, 4)), model, torch.randn(8, 6, 4))


def test_an_input_that_was_always_zero_is_still_read():
    model = convolutions(bias=True)
    fast = octavo.quantize(model, torch.zeros(8, 3, 12, 12))
    assert_each_right(fast, model, torch.randn(2, 3, 12, 12))


def test_one_very_faint_calibration_sample_is_recomputed_and_raises_no_layer():
    model, data = convolutions(), torch.randn(32, 3, 12, 12)
    data[5] /= 1000
    fast = octavo.quantize(model, data.split(8))
    assert fast.report.int8_fraction == 1
    assert_each_right(fast, model, data)


def test_a_click_is_noticed_however_long_the_sound():
    torch.manual_seed(0)
    model = Model(lambda m, x: m.layer(x).amax(-1), layer=nn.Conv1d(1, 16, 9))
    x = torch.randn(1, 1, 100_000)
    x[..., 77] = 25
    assert_each_right(octavo.quantize(model, batches(8, 1, 256)), model, x)
