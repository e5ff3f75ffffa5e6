import onnxruntime
import pytest
import torch
from small_models import Model, assert_near, assert_within_25_db
from torch import nn

import octavo
from octavo.graph import ops


def bottleneck(convolution):
    def forward(m, x):
        return m.norm((m.shrink(nn.functional.silu(m.widen(x))) + x).relu().movedim(1, -1))

    torch.manual_seed(0)
    layers = {
        "widen": convolution(16, 64, 1, bias=False),
        "shrink": convolution(64, 16, 1, bias=False),
    }
    return Model(forward, norm=nn.RMSNorm(16, eps=1e-12), **layers)


def uneven(*size):
    """The pixels' levels span 40 dB."""
    return torch.randn(4, 16, *size) * 10 ** (-2 * torch.rand(4, 1, *size))


def scales_by_row(fast):
    return len(fast.reference.graph.find_nodes(op="call_function", target=ops.quantize_per_row))


@pytest.mark.parametrize(("convolution", "size"), [(nn.Conv1d, [30]), (nn.Conv2d, [5, 6])])
def test_pointwise_convolutions_stay_in_int8_on_uneven_pixels(convolution, size, tmp_path):
    model, x = bottleneck(convolution), uneven(*(side + 3 for side in size))
    fast = octavo.quantize(model, [uneven(*size) for _ in range(8)])
    assert fast.report.int8_fraction == 1 and scales_by_row(fast) == 2
    assert_near(fast, model, x)
    layers = octavo.compare(model, fast, [x]).layers
    assert {(x.name, x.op) for x in layers} == {
        (x, convolution.__name__) for x in ("widen", "shrink")
    }
    assert all(layer.sqnr_db > 30 for layer in layers)
    assert_near(
        octavo.prepare_qat(octavo.refine(octavo.prepare(model, x), [x, x / 2])).eval(), model, x
    )
    octavo.export_onnx(fast, path := tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_within_25_db(torch.from_numpy(exported), model(x))


def test_a_static_range_that_serves_is_kept():
    model = nn.Sequential(nn.Conv2d(16, 32, 1), nn.ReLU(), nn.Conv2d(32, 16, 1))
    assert not scales_by_row(octavo.quantize(model, torch.randn(32, 16, 6, 6)))
