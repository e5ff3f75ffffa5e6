import subprocess
import sys

import numpy as np
import pytest
import torch

import octavo
from octavo import OctavoError, qint8, qint16, qint32, quint8
from octavo.graph import ops
from octavo.tensor.arithmetic import LARGE

# NumPy serves small tensors, and the engines the rest.
PATHS = [(600, "cpu"), (LARGE + 37, "cpu"), (600, "reference")]


def awkward_values(rng, count, scale, dtype):
    """Ties and their neighbours over the whole range, values far outside it, and plain ones."""
    span = dtype.max - dtype.min
    ties = ((rng.integers(-span - 2, span + 2, count) + 0.5) * scale).astype(np.float32)
    choices = [
        ties,
        np.nextafter(ties, np.float32(np.inf)),
        np.nextafter(ties, np.float32(-np.inf)),
        rng.normal(0, span * scale / 4, count),
        rng.choice([0.0, -0.0, 3e38, -3e38, 1e-40, 1e12, -1e12], count),
    ]
    return np.choose(rng.integers(len(choices), size=count), choices).astype(np.float32)


def random_params(rng, dtype):
    scale = 2.0 ** rng.integers(-20, 10) * rng.choice([1, rng.uniform(1, 2)])
    return float(scale), int(rng.integers(dtype.min, dtype.max + 1))


def pytorch_values(x, scale, zero_point, dtype):
    x = torch.from_numpy(np.ascontiguousarray(x))
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, dtype.min, dtype.max).numpy()


@pytest.mark.parametrize("dtype", [quint8, qint8, qint16])
@pytest.mark.parametrize(("count", "device"), PATHS)
def test_per_tensor_equals_pytorch(dtype, count, device):
    rng = np.random.default_rng(0)
    for _ in range(20):
        scale, zero_point = random_params(rng, dtype)
        x = awkward_values(rng, count, scale, dtype)
        q = octavo.quantize_per_tensor(x, scale, zero_point, dtype, device)
        expected = pytorch_values(x, scale, zero_point, dtype)
        np.testing.assert_array_equal(q.dequantize(), expected)
        np.testing.assert_array_equal(q.int_repr(), np.rint(expected / scale) + zero_point)
        in_graph = ops.quantize_per_tensor(torch.tensor(x), *ops.per_tensor_arguments(q.params))
        np.testing.assert_array_equal(in_graph, q.int_repr())


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("count", "device"), PATHS)
def test_per_channel_equals_pytorch_channel_by_channel(axis, count, device):
    rng = np.random.default_rng(1)
    params = [random_params(rng, qint8) for _ in range(19)]
    length = count // 19 // 3 + 1
    channels = [awkward_values(rng, 3 * length, s, qint8).reshape(3, -1) for s, _ in params]
    scales, zero_points = zip(*params, strict=True)
    q = octavo.quantize_per_channel(
        np.stack(channels, axis), scales, zero_points, axis, qint8, device
    )
    expected = [pytorch_values(x, *each, qint8) for x, each in zip(channels, params, strict=True)]
    np.testing.assert_array_equal(q.dequantize(), np.stack(expected, axis))


@pytest.mark.parametrize(("count", "device"), PATHS)
@pytest.mark.parametrize("zero_point", [0, 2**24 + 1, qint32.min, qint32.max])
def test_qint32_is_exact_above_2_to_the_24_and_saturates(count, device, zero_point):
    values = [0, 3, 2**24 + 2, -(2**30) - 128, 2**31 - 128, 2**31, -(2**31), 2**32 - 256, 1e30]
    x = np.resize(np.float32([*values, -1e30]), count)
    exact = [min(max(int(value) + zero_point, qint32.min), qint32.max) for value in x]
    q = octavo.quantize_per_tensor(x, 1.0, zero_point, qint32, device)
    assert q.int_repr().tolist() == exact
    np.testing.assert_array_equal(q.dequantize(), np.float32(np.int64(exact) - zero_point))
    in_graph = ops.quantize_per_tensor(torch.tensor(x), *ops.per_tensor_arguments(q.params))
    assert in_graph.tolist() == exact


@pytest.mark.parametrize("dtype", list(octavo.QDType))
@pytest.mark.parametrize(("count", "device"), PATHS)
@pytest.mark.filterwarnings("error")
def test_infinities_saturate_and_nan_gives_the_zero_point(dtype, count, device):
    x = np.resize([np.inf, -np.inf, np.nan, 1e300], count)
    q = octavo.quantize_per_tensor(x, 0.1, 7, dtype, device)
    assert q.int_repr()[:4].tolist() == [dtype.max, dtype.min, 7, dtype.max]


@pytest.mark.parametrize("scale", [2.0**-126, 3e38])
def test_paths_agree_at_the_extreme_scales(scale):
    x = np.resize(np.float32([1e-38, -9e-39, 3e38, -2e38, 1e-45]), LARGE)
    small, large = (octavo.quantize_per_tensor(each, scale, 0, qint8) for each in (x[:5], x))
    np.testing.assert_array_equal(large.int_repr()[:5], small.int_repr())
    np.testing.assert_array_equal(large.dequantize()[:5], small.dequantize())


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    "x",
    [
        torch.empty(0, 3),
        torch.tensor(1.26),
        torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[::2],
        torch.arange(3.0).expand(LARGE, 3),
        torch.arange(5.0, requires_grad=True),
        torch.arange(5.0).bfloat16(),
    ],
    ids=["empty", "0-d", "strided", "expanded", "requires grad", "bfloat16"],
)
def test_any_layout_works(x, device):
    q = octavo.quantize_per_tensor(x, 0.25, 3, quint8, device)
    assert q.shape == x.shape
    assert torch.equal(q.dequantize(), (x.detach().float() * 4).round() / 4)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("shape", [(0, 2), (2, 0)])
def test_empty_per_channel(shape, device):
    ones = np.ones(shape[0], int)
    q = octavo.quantize_per_channel(np.empty(shape), ones, ones, 0, device=device)
    assert q.dequantize().shape == shape


@pytest.mark.parametrize("scale", [0, -1.0, float("nan"), float("inf"), 1e-50, 1e39, "1", None])
def test_bad_scale(scale):
    with pytest.raises(OctavoError, match="scale"):
        octavo.quantize_per_tensor([1.0], scale, 0, quint8)
    with pytest.raises(OctavoError, match="scales"):
        octavo.quantize_per_channel([1.0, 2.0, 3.0], [1.0, scale, 2.0], [0, 0, 0], 0)


@pytest.mark.parametrize(
    ("zero_point", "dtype"),
    [(-1, quint8), (256, quint8), (128, qint8), (2**31, qint32), (0.5, qint8), (np.nan, qint8)],
)
def test_bad_zero_point(zero_point, dtype):
    with pytest.raises(OctavoError, match="zero_point is"):
        octavo.quantize_per_tensor([1.0], 1.0, zero_point, dtype)
    with pytest.raises(OctavoError, match=r"zero_points\[1\] is"):
        octavo.quantize_per_channel([1.0, 2.0, 3.0], [1, 1, 1], [0, zero_point, 1], 0, dtype)


@pytest.mark.parametrize(
    ("scales", "zero_points", "axis", "message"),
    [
        ([1, 1], [0, 0], 2, "axis 2 does not exist"),
        ([1, 1], [0, 0], 0.0, "axis must be an integer"),
        ([1, 1], [0, 0], 1, "scales has shape"),
        ([1, 1], [0], 0, "zero_points has shape"),
    ],
)
def test_bad_axis_or_length(scales, zero_points, axis, message):
    with pytest.raises(OctavoError, match=message):
        octavo.quantize_per_channel(torch.ones(2, 3), scales, zero_points, axis)


def test_bad_dtype_device_or_values():
    with pytest.raises(OctavoError, match="not a quantized dtype"):
        octavo.quantize_per_tensor([1.0], 1.0, 0, torch.float16)
    with pytest.raises(OctavoError, match="no device"):
        octavo.quantize_per_tensor([1.0], 1.0, 0, device="abacus")
    with pytest.raises(OctavoError, match="real numbers"):
        octavo.quantize_per_tensor([1j], 1.0, 0)


def test_dynamic_parameters_cover_the_finite_values():
    x = torch.tensor([[-1.0, 0.5, np.inf], [0.25, 4.1, np.nan]])
    q = octavo.quantize_per_tensor_dynamic(x)
    assert (q.q_scale(), q.q_zero_point()) == (pytest.approx(0.02), 50)
    scales, zero_points = octavo.choose_qparams(x, qint8, axis=0, symmetric=True, quant_min=-127)
    torch.testing.assert_close(scales, torch.tensor([1.0, 4.1]) / 127)
    assert zero_points.tolist() == [0, 0]
    assert octavo.quantize_per_tensor_dynamic(np.zeros(0)).q_scale() > 0


def test_fake_quantize_equals_pytorch_in_value_and_gradient():
    rng = np.random.default_rng(2)
    x = torch.tensor(awkward_values(rng, 600, 0.1, quint8).clip(-99, 99), requires_grad=True)
    scales, points = torch.tensor([0.1, 0.05, 0.3]), torch.tensor([-5, 0, 9], dtype=torch.int32)
    rows, upstream = x.view(3, -1), torch.tensor(rng.normal(size=600))
    for ours, theirs in [
        (
            octavo.fake_quantize_per_tensor(x, 0.1, 30, quint8, quant_max=127),
            torch.fake_quantize_per_tensor_affine(x, 0.1, 30, 0, 127),
        ),
        (
            octavo.fake_quantize_per_channel(rows, scales, points, 0, qint8),
            torch.fake_quantize_per_channel_affine(rows, scales, points, 0, -128, 127),
        ),
    ]:
        assert torch.equal(ours, theirs)
        gradients = [torch.autograd.grad(y.flatten(), x, upstream)[0] for y in (ours, theirs)]
        assert torch.equal(*gradients)
        assert 0 < gradients[0].count_nonzero() < 600


def test_fake_quantize_keeps_the_kind_and_dtype():
    assert octavo.fake_quantize_per_tensor(np.float64([0.3]), 0.25, 0).dtype == np.float64
    x = torch.tensor(np.inf, dtype=torch.bfloat16, requires_grad=True)
    y = octavo.fake_quantize_per_tensor(x, 0.5, 0)
    assert (y.item(), y.dtype) == (127.5, torch.bfloat16)


def test_tensors_need_no_torch():
    script = f"""
import sys; sys.modules["torch"] = None
import numpy, octavo
q = octavo.quantize_per_tensor(numpy.ones({LARGE}), 0.5, 1)
assert octavo.add(q, q, 0.25, 0).dequantize()[-1] == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)
