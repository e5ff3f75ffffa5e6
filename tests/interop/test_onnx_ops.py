"""Ops that torch.onnx or ONNX Runtime would get wrong, and the check that finds any others."""

import math
import os

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from profiled import converted
from small_models import Model, with_linear

import octavo
from octavo.interop.onnx.mends.table import MENDS

aten = torch.ops.aten


def windows(x):
    return [
        F.avg_pool2d(x, 3, 2, divisor_override=4),
        F.avg_pool2d(x, 3, 3, 1, ceil_mode=True, divisor_override=2),
        F.avg_pool3d(x[:, None], 2, divisor_override=1),
        F.max_pool1d(x[:, 0], 3, 2, 1),
        F.adaptive_avg_pool2d(x, (3, 4)),
        F.adaptive_avg_pool2d(x, (None, 1)),
        F.interpolate(x, scale_factor=2.05),
        F.interpolate(x, (7, 22)),
        F.interpolate(x, scale_factor=1.7, mode="nearest-exact"),
    ]


def arithmetic(x):
    n, other, flag = (5 * x).long(), x.flip(-1).round(), x > 0
    return [
        (n + 2**40) // -7,
        (n + 2**40).div(7, rounding_mode="trunc"),
        (n + 2**55).sum(1),
        n.mean(1, dtype=torch.float32),
        n % x.shape[2],
        n.floor(),
        -n.to(torch.uint8),
        (x * 1e8) % -3,
        x.round() // 0.1,
        flag + (x < -1),
        torch.where(flag, x > 1, x < -1),
        x.round().atan2(other),
        x.log().sign(),
        (x * 1e-8).expm1() * 1e8 + (x * 1e-8).log1p() * 1e8,
        (x * 5).sigmoid().log(),
        x + (-x.shape[2]) // 3,
        torch.arange(0, x.shape[2], 0.7),
    ]


def wide_floats(x):
    time, near_one = x.double() + 1700000000.123, 1 - x.double().abs() * 1e-9
    return [
        (time * 0.1) % 1,
        time.clamp(max=1700000000.5) - 1.7e9,
        (1700000000.123 - time).add(time, alpha=0.1) % 1,
        time > 1700000000.5,
        (near_one.atan() - math.pi / 4) * 1e9,
        (near_one.tan() - math.tan(1)) * 1e9,
        near_one.acos() * 1e5,
    ]


def indexing(x):
    places, filled = (5 * x).long() % 4, x.clone()
    filled[:, 0] = 1
    return [
        filled,
        x.scatter(1, places[:, :1], x),
        x.scatter_reduce(1, places, x, "mean", include_self=False),
        x.round().sort(dim=1, descending=True, stable=True).indices,
        x.index_put((places[0, 0, 0].int() * 0,), x[0], accumulate=True),
        x.amax(),
        x.min(),
        x.log().amin(1),
        *x.log().max(1),
        x.argmax(keepdim=True),
        torch.linalg.vector_norm(x, keepdim=True),
    ]


def missing_values(x):
    x = torch.where(x < -3, math.nan, x)
    return [
        F.max_pool1d(x[:, 0], 3, 2, 1),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool3d(x[:, None], 2),
        x.argmax(),
        x.argmax(-1),
        torch.linalg.vector_norm(x, math.inf, -1),
        x.argmin(1, keepdim=True),
    ]


def attention(x):
    attend, keep = F.scaled_dot_product_attention, (x[..., :1] > 0) & (x[..., :1].mT > 0)
    return [
        attend(x, x, x, keep),
        attend(x, x, x, torch.where(keep, 0.0, -math.inf), scale=-0.5),
        attend(x[0, 0], x[0, 1], x[0, 2]),
        attend(x[:, :, None], x[0, :, None], x[0, :, None], keep[0, 0]),
    ]


@pytest.mark.parametrize(
    "function", [windows, arithmetic, wide_floats, indexing, missing_values, attention]
)
def test_edge_arguments_give_pytorchs_results_at_any_size(function, tmp_path):
    torch.manual_seed(0)
    inputs = [2 * torch.randn(shape) for shape in [(2, 4, 10, 12), (3, 4, 13, 9), (1, 4, 7, 26)]]
    octavo.export_onnx(converted(Model(lambda _, x: function(x)), inputs[0]), tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for x in inputs:
        pairs = zip(function(x), session.run(None, {"x": x.numpy()}), strict=True)
        for index, (expected, actual) in enumerate(pairs):
            options = {"err_msg": f"output {index}", "strict": True}
            if expected.is_floating_point():
                np.testing.assert_allclose(actual, expected.numpy(), 1e-4, 1e-4, **options)
            else:
                np.testing.assert_array_equal(actual, expected.numpy(), **options)


def test_recurrent_layers_keep_their_sizes_free(tmp_path):
    def body(m, x):
        return [m.gru(x), m.lstm(x), m.rnn(x), F.pixel_unshuffle(x[:, None], 2) * torch.ones(2)]

    torch.manual_seed(0)
    model = Model(
        body,
        gru=torch.nn.GRU(4, 5),
        lstm=torch.nn.LSTM(4, 3, num_layers=2, bidirectional=True, batch_first=True),
        rnn=torch.nn.RNN(4, 6, nonlinearity="relu", bias=False, bidirectional=True),
    ).requires_grad_(False)
    octavo.export_onnx(converted(model, torch.randn(5, 6, 4)), tmp_path / "m.onnx")
    x = torch.randn(9, 2, 4)
    outputs = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.numpy()})
    for expected, actual in zip(torch.utils._pytree.tree_leaves(model(x)), outputs, strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), atol=0.02, strict=True)


@pytest.mark.parametrize(
    ("body", "op", "fault", "message"),
    [
        (lambda x: x.tanh(), aten.tanh.default, lambda x: 0.8 * x.tanh(), "output holds"),
        (lambda x: x.argmax(1), aten.argmax.default, lambda x, *_: x.argmin(1), "output holds"),
        (lambda x: x.flip(0), aten.flip.default, lambda x, _: x[:, :3], "has the shape"),
        (
            lambda x: x.tanh(),
            aten.tanh.default,
            lambda x: x.tanh() + (torch.full((), x.shape[0]) == 1),
            r"\[1, 16",
        ),
    ],
)
def test_a_wrong_export_is_not_written(body, op, fault, message, tmp_path, monkeypatch):
    torch.manual_seed(0)
    fast = converted(with_linear(lambda m, x: body(m.first(x))), torch.randn(8, 16))
    fast.save(saved := tmp_path / "saved")
    monkeypatch.setitem(MENDS, op, fault)
    with pytest.raises(octavo.OctavoError, match=f"wrong in ONNX Runtime.*{message}"):
        octavo.export_onnx(saved, tmp_path / "m.onnx")
    assert os.listdir(tmp_path) == ["saved"]


def test_a_hook_on_the_result_is_not_left_out(tmp_path):
    fast = converted(torch.nn.Linear(4, 4), torch.randn(2, 4))
    fast.register_forward_hook(lambda _module, _args, result: 2 * result)
    with pytest.raises(octavo.OctavoError, match="has a hook"):
        octavo.export_onnx(fast, tmp_path / "m.onnx")


def test_what_onnx_runtime_cannot_run_is_written_only_on_request(tmp_path):
    layer = torch.nn.ConvTranspose2d(2, 2, 3, output_padding=1, dilation=2)
    fast = converted(layer, torch.randn(2, 2, 5, 5))
    with pytest.raises(octavo.OctavoError, match=r"cannot run the export.*verify=False"):
        octavo.export_onnx(fast, tmp_path / "m.onnx")
    octavo.export_onnx(fast, tmp_path / "m.onnx", verify=False)
    assert os.listdir(tmp_path) == ["m.onnx"]
