"""Models that no single graph covers."""

import copy
import pickle

import pytest
import torch
from small_models import Model, assert_near, batches, with_linear
from torch import nn

import octavo
from octavo import OctavoError

pytestmark = pytest.mark.filterwarnings("error:.*ran in float")


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, deep=False, gain=1.0, offset=None):
        x = self.first(x) * gain
        x = x if offset is None else x + offset
        return self.second(x) if deep else x


def by_sign(m, x):
    return m.first(x) if x.sum() > 0 else m.second(x)


def by_length(m, x):
    return m.first(x) if x.shape[1] > 10 else m.second(x)


def keywords(**columns):
    rows = zip(*columns.values(), strict=True)
    return [{"x": torch.randn(32, 16), **dict(zip(columns, row, strict=True))} for row in rows]


def test_a_flag_that_varies_is_honoured_and_a_steady_one_is_held(tmp_path):
    model = Switched()
    fast = octavo.quantize(model, keywords(deep=[False, True] * 3))
    x = torch.randn(5, 16)
    assert_near(fast, model, x)
    assert_near(fast, model, x, True)
    assert fast.report.int8_fraction == 1
    with pytest.raises(OctavoError, match=r"gain was always 1\.0"):
        fast(x, gain=2.0)
    with pytest.raises(OctavoError, match="the argument deep"):
        fast.save(tmp_path / "model.safetensors")


def test_a_number_that_varies_may_take_any_value():
    model = Switched()
    fast = octavo.quantize(model, keywords(gain=[0.5, 2.0] * 2))
    assert_near(fast, model, torch.randn(5, 16), gain=-1.25)
    precisions = {layer.name: layer.precision for layer in fast.report.layers}
    assert precisions["first"] != "float" == precisions["second"]


def test_a_tensor_that_is_only_sometimes_given():
    model = Switched()
    fast = octavo.quantize(model, keywords(offset=[None, torch.randn(16)] * 2))
    assert_near(fast, model, torch.randn(5, 16))
    assert_near(fast, model, torch.randn(5, 16), offset=torch.randn(16))


def test_each_side_of_a_branch_on_a_size_gets_a_graph():
    model = with_linear(by_length)
    fast = octavo.quantize(model, batches(4, 6, 16) + batches(4, 12, 16))
    assert len(fast.programs) == 2
    for length in 1, 10, 11, 40:
        assert_near(fast, model, torch.randn(3, length, 16))


def test_an_unseen_side_runs_in_float_and_a_saved_model_refuses_it(tmp_path):
    model, long = with_linear(by_length), torch.randn(3, 11, 16)
    fast = octavo.quantize(model, batches(4, 6, 16))
    with pytest.warns(UserWarning, match=r"ran in float.*x\.shape\[1\] is 11"):
        assert_near(fast, model, long)
    with pytest.raises(OctavoError, match=r"x is torch\.float32 of shape \(3, 4, 5\)"):
        fast(torch.randn(3, 4, 5))
    fast.save(tmp_path / "model.safetensors")
    engine = octavo.load(tmp_path / "model.safetensors")
    assert_near(engine, model, torch.randn(3, 10, 16))
    with pytest.raises(OctavoError, match="branches on this"):
        engine(long)


def test_a_loop_over_a_length_that_varies_runs_around_its_layer():
    def body(m, x):
        return torch.stack([m.first(step) for step in x])

    model = with_linear(body)
    fast = octavo.quantize(model, [torch.randn(length, 16, 16) for length in (3, 4, 5)])
    assert_near(fast, model, torch.randn(9, 2, 16))
    assert fast.report.int8_fraction == 1


def test_a_branch_on_data_deep_in_a_model(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Linear(16, 16), nn.Tanh()), with_linear(by_sign))
    data = [x * sign for x in batches(16, 16, count=6) for sign in (1, -1)]
    fast = octavo.quantize(model, data)
    assert len(fast.programs) == 3
    assert {"0.0", "1.first", "1.second"} <= {layer.name for layer in fast.report.layers}
    for other in fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        for x in data[:4]:
            assert_near(other, model, x)
            assert torch.equal(other(x), fast(x))
    with pytest.raises(OctavoError, match=r"1 \(Model\) runs in PyTorch"):
        fast.save(tmp_path / "model.safetensors")


def test_products_left_in_python_count_as_float():
    def body(m, x):
        return m.first(x) @ m.matrix * (1 if x.sum() > 0 else 2)

    fast = octavo.quantize(with_linear(body, matrix=torch.randn(16, 48)), batches(8, 16))
    assert fast.report.int8_fraction == pytest.approx(0.25)


def test_state_starts_where_the_callers_model_was():
    def body(m, x):
        m.total += m.first(x).mean(0)
        return m.second(x) + m.total

    model = with_linear(body)
    model.register_buffer("total", torch.ones(16))
    fast = octavo.quantize(model, batches(16, 16))
    assert torch.equal(model.total, torch.ones(16))
    for x in batches(4, 16, count=3):
        assert_near(fast, model, x)


def remembers(m, x):
    m.seen = m.first(x)
    return m.second(m.seen)


def reads_child(m, x):
    return m.child(x) + (m.child.seen if x.sum() > 0 else -m.child.seen)


def steers_child(m, x):
    m.child.gain = 1.0 if x.sum() > 0 else -1.0
    return m.child(x)


def overwrites(m, x):
    return x.add_(m.first(x))


def relies_on_write(m, x):
    m.child(x)
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("parent", "child"),
    [
        (reads_child, remembers),
        (steers_child, lambda m, x: m.first(x) * m.gain),
        (relies_on_write, overwrites),
    ],
)
def test_effects_between_a_parent_and_its_child_are_kept(parent, child):
    model = Model(parent, child=with_linear(child))
    data = [torch.randn(16, 16) + shift for shift in (0.5, -0.5) * 3]
    fast = octavo.quantize(model, data)
    assert fast.report.int8_fraction == 1
    for x in data[:2]:
        untouched = x.clone()
        assert_near(fast, on_a_copy(model), x)
        assert torch.equal(x, untouched)


def on_a_copy(model):
    return Model(lambda m, x: m.model(x.clone()), model=model)


def test_hooks_of_a_child_still_run_once():
    model = with_linear(by_sign)
    model.first.register_forward_hook(lambda module, args, output: output * 3)
    data = [x + 1 for x in batches(16, 16)]
    assert_near(octavo.quantize(model, data), model, data[0])
