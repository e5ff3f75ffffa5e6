"""Models that compute in float64: what keeps its digits, and what is still quantized."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import octavo
from octavo.graph.capture import capture
from octavo.graph.nodes import is_layout


class Model(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            self.add_module(name, part)
        self.eval()

    def forward(self, x):
        return self.body(self, x)


def times(rows=16, columns=32):
    return 1.7e9 + (40 * torch.rand(rows, columns, dtype=torch.float64)).cumsum(1)


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def relative_error(actual, expected):
    assert actual.dtype == expected.dtype
    return float((actual - expected).norm() / expected.norm())


def float64_ops(graph):
    doubles = (x for x in graph.graph.nodes if x.meta.get("dtype") is torch.float64)
    return [x.target for x in doubles if x.op == "call_function" and not is_layout(x)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_gaps_between_times_reach_an_int8_layer_in_a_saved_file(tmp_path):
    model = Model(lambda m, t: m.layer(t.diff() / 20 - 1), layer=nn.Linear(31, 48).double())
    fast, x = octavo.quantize(model, [times() for _ in range(4)]), times(5)
    assert fast.report.int8_fraction == 1
    assert relative_error(fast(x), model(x)) < 0.03
    assert torch.equal(fast(x.float()), fast(x.float().double()))
    fast.save(tmp_path / "gaps.safetensors")
    for device in ("cpu", "reference"):
        loaded = octavo.load(tmp_path / "gaps.safetensors", device)
        np.testing.assert_array_equal(loaded(x.numpy()), fast(x).numpy(), strict=True)


def test_integers_are_subtracted_in_the_float64_that_a_float32_model_asks_for():
    def body(m, t):
        return m.layer((t.double() - t.double().mean(1, keepdim=True)).float() / 300)

    model, x = Model(body, layer=nn.Linear(32, 8)), times().long()
    fast = octavo.quantize(model, [times().long() for _ in range(4)])
    assert relative_error(fast(x), model(x)) < 0.03


BESIDE_A_LAYER = {
    "an input is added": lambda t, y: t + y,
    "a number is added": lambda t, y: y + 1.7e9,
    "an input is joined": lambda t, y: torch.cat([t - 1.7e9, y], 1),
    "an input is chosen": lambda t, y: t.where(y > 0, y),
    "an input is the larger": lambda t, y: t.maximum(y),
    "a probability is near 1": lambda t, y: (1 - (y + 25).sigmoid()).log(),
    "a product leaves float32": lambda t, y: (y * 20 - 200).exp(),
}


@pytest.mark.parametrize("case", BESIDE_A_LAYER)
def test_only_the_layer_is_narrowed_where(case):
    layer, after = nn.Linear(32, 32).double(), BESIDE_A_LAYER[case]
    model, x = Model(lambda m, t: after(t, m.layer(t % 2)), layer=layer), times()
    y = F.linear((x % 2).float(), layer.weight.float(), layer.bias.float()).double()
    torch.testing.assert_close(capture(model, times())(x), after(x, y), rtol=1e-14, atol=0)


def test_times_that_a_layer_weighs_keep_their_digits():
    def body(m, t):
        share = m.layer(t % 2).sigmoid()
        return share * t + (1 - share) * (t + 5)

    model, x = Model(body, layer=nn.Linear(32, 32).double()), times() + 1e7 * noise(16, 32)
    torch.testing.assert_close(capture(model, x)(x), model(x), rtol=0, atol=1e-4)


def test_a_layer_that_cancels_an_offset_stays_in_float64_and_says_so():
    model = Model(
        lambda m, t: m.head(m.gaps(t[:, None])[:, 0] / 20 - 1),
        gaps=nn.Conv1d(1, 1, 2, bias=False),
        head=nn.Linear(31, 48),
    ).double()
    model.gaps.weight[:] = torch.tensor([-1, 1])
    fast, x = octavo.quantize(model, [times() for _ in range(4)]), times(3)
    assert relative_error(fast(x), model(x)) < 0.03
    assert fast.report.int8_fraction > 0.9
    assert any("gaps (Conv1d) runs in float64" in note for note in fast.report.notes)


def masked_attention(m, x):
    scores = m.query(x) @ m.key(x).mT / 4
    hidden = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
    return scores.masked_fill(hidden, torch.finfo(x.dtype).min).softmax(-1) @ m.value(x)


ORDINARY = {
    "mlp": lambda: (nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)), (8, 16)),
    "cnn": lambda: (
        nn.Sequential(
            *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4), nn.Softmax(1)),
        ),
        (2, 3, 12, 12),
    ),
    "transformer": lambda: (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 5, 16)),
    "attention": lambda: (
        Model(masked_attention, **{x: nn.Linear(16, 16) for x in ("query", "key", "value")}),
        (2, 5, 16),
    ),
    "norm in float32": lambda: (
        Model(
            lambda m, x: F.rms_norm(m.layer(x).float(), [8]).double() * m.layer.bias,
            layer=nn.Linear(16, 8),
        ),
        (5, 16),
    ),
    "lstm": lambda: (Model(lambda m, x: m.rnn(x)[0].tanh(), rnn=nn.LSTM(16, 8)), (5, 2, 16)),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_double_model_computes_in_float32(kind):
    model, shape = ORDINARY[kind]()
    graph, x = capture(model.double().eval(), noise(*shape)), noise(*shape)
    assert not float64_ops(graph)
    assert relative_error(graph(x), model(x)) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_default_epsilon_is_that_of_the_models_dtype(dtype):
    layer = nn.Linear(16, 16, bias=False)
    model = Model(lambda m, x: F.rms_norm(m.layer(x), [16]), layer=layer).to(dtype)
    x = (noise(4, 16) * 5e-4).to(dtype)
    assert relative_error(capture(model, x)(x), model(x)) < 0.02


def test_a_mask_of_the_lowest_double_stays_finite():
    model = Model(lambda m, x: (m.layer(x[0]) + x[1]).softmax(-1), layer=nn.Linear(8, 8).double())
    x = [noise(3, 8), torch.zeros(3, 8, dtype=torch.float64)]
    graph = capture(model, (x,))
    x[1][0], x[1][1, 2:] = torch.finfo(torch.float64).min, -torch.inf
    torch.testing.assert_close(graph(x), model(x), rtol=1e-5, atol=0)


def test_activations_in_float64_are_exported(tmp_path):
    def body(m, t):
        x = t.diff() / 10 - 2
        activations = F.gelu, F.elu, F.softplus, F.mish, F.leaky_relu, F.hardswish, torch.sinh
        return [F.gelu(x, approximate="tanh"), x.cosh(), *(each(x) for each in activations)]

    model, x = Model(body), times(3)
    octavo.export_onnx(octavo.quantize(model, [times(), times()]), path := tmp_path / "m.onnx")
    outputs = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(outputs, torch.stack(model(x)), atol=1e-6)
