"""The tensor functions on an adapter have the CPU's bits."""

import pickle

import numpy as np
import pytest
import torch
from engine_checks import bits
from vulkan_checks import BOTH, run_on_vulkan

import octavo
from octavo import OctavoError, qint8, qint32, quint8
from octavo.engines.vulkan.arrays import DeviceArray
from octavo.tensor.kernels import quantizer

DTYPES = pytest.mark.parametrize("dtype", [quint8, qint8, qint32], ids=str)
SHAPES = [(), (0,), (3, 0, 2), (1,), (2,), (3,), (5, 7), (3, 5, 1), (2, 3, 1031)]


def assert_same(ours, theirs):
    if isinstance(theirs, octavo.QTensor):
        assert isinstance(ours.data, DeviceArray)
        np.testing.assert_equal(ours.params, theirs.params)
        ours, theirs = ours.int_repr(), theirs.int_repr()
    np.testing.assert_array_equal(bits(ours), bits(theirs), strict=True)


def hard_floats(rng, shape, scale):
    """Ties and their neighbours at every size, any bits at all, and the special values."""
    ties = np.float32((rng.integers(-(2**33), 2**33, shape) >> rng.integers(0, 34, shape)) + 0.5)
    beside = np.float32(ties * scale).view(np.int32) + rng.integers(-1, 2, shape, np.int32)
    special = np.float32([np.nan, np.inf, -np.inf, -0.0, 1e-45, 3e38]).view(np.int32)
    anything = rng.integers(-(2**31), 2**31, shape, np.int32)
    choices = beside, beside, anything, rng.choice(special, shape)
    return np.asarray(np.choose(rng.integers(0, 4, shape), choices)).view(np.float32)


def random_pair(rng, shape, dtype, axis=None, scale=None):
    """Equal tensors on the adapter and on the CPU."""
    count = () if axis is None else shape[axis]
    integers = rng.integers(dtype.min, dtype.max + 1, shape) >> rng.integers(0, dtype.bits, shape)
    scales = scale or 2 ** rng.uniform(-9, -5, count)
    points = rng.integers(dtype.min, dtype.max + 1, count) // 2
    on_cpu = octavo.from_integers(integers, scales, points, dtype, axis=axis)
    return on_cpu.to("vulkan"), on_cpu


@DTYPES
@np.errstate(all="ignore")
def test_quantize_and_dequantize_per_tensor(dtype):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        for scale in (0.25, 2 ** rng.uniform(-20, 4), 1.2e-38, 3e38):
            x, point = hard_floats(rng, shape, scale), int(rng.integers(dtype.min, dtype.max + 1))
            ours, theirs = (
                octavo.quantize_per_tensor(x, scale, point, dtype, device)
                for device in ("vulkan", "cpu")
            )
            assert_same(ours, theirs)
            assert_same(ours.dequantize(), theirs.dequantize())


@pytest.mark.parametrize("dtype", [qint8, qint32], ids=str)
@np.errstate(all="ignore")
def test_quantize_and_dequantize_per_channel(dtype):
    rng = np.random.default_rng(1)
    for shape, axis in [(each, i) for each in SHAPES for i in range(len(each))]:
        scales = 2 ** rng.uniform(-20, 4, shape[axis])
        points = rng.integers(dtype.min, dtype.max + 1, shape[axis])
        x = hard_floats(rng, shape, scales.reshape(-1, *[1] * (len(shape) - 1 - axis)))
        ours, theirs = (
            octavo.quantize_per_channel(x, scales, points, axis, dtype, device)
            for device in ("vulkan", "cpu")
        )
        assert_same(ours, theirs)
        assert_same(ours.dequantize(), theirs.dequantize())


@np.errstate(all="ignore")
def test_quantizing_as_a_gpu_does_it_estimates_first():
    program, rng = quantizer(qint8, (False,), "reference").program, np.random.default_rng(8)
    calls = [
        [hard_floats(rng, 9999, scale), 1 / np.float32([scale]), *np.int32([[3], [-128], [127]])]
        for scale in (0.1, 0.25, 1.2e-38, 3e38)
    ]
    run_on_vulkan(program, *calls, tunings=BOTH[1:], exact=True)


def test_a_tensor_over_128_mib():
    x = np.resize(hard_floats(np.random.default_rng(2), 10_007, 0.1), 2**25 + 4099)
    ours, theirs = (octavo.quantize_per_tensor(x, 0.1, 3, device=on) for on in ("vulkan", "cpu"))
    assert np.array_equal(ours.int_repr(), theirs.int_repr())
    assert np.array_equal(ours.dequantize(), theirs.dequantize())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("add", quint8),
        ("add", qint32),
        ("sub", qint8),
        ("mul", qint8),
        ("div", quint8),
        ("div", qint32),
    ],
    ids=str,
)
def test_arithmetic(name, dtype):
    rng, op = np.random.default_rng(3), getattr(octavo, name)
    broadcast = [((199, 1), (301,))] * (dtype is quint8)
    for shapes in [*zip(SHAPES, SHAPES, strict=True), *broadcast, ((59_999,), (59_999,))]:
        for scale in (None, 0.25):  # Powers of two make ties.
            pairs = [random_pair(rng, shape, dtype, scale=scale) for shape in shapes]
            assert_same(*(op(a, b, 2 * (scale or 0.01), 9) for a, b in zip(*pairs, strict=True)))


@pytest.mark.parametrize(("dtype", "output"), [(quint8, (0.7, 100)), (qint8, ())], ids=str)
def test_linear(dtype, output):
    rng = np.random.default_rng(4)
    weights, bias = random_pair(rng, (19, 70), qint8, axis=0), rng.standard_normal(19)
    xs = random_pair(rng, (2, 33, 70), dtype)
    for part in (slice(None), slice(0)):
        pairs = zip(xs, weights, strict=True)
        assert_same(*(octavo.linear(x[part], w, bias, *output) for x, w in pairs))


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("conv2d", (5, 6, 3, 2), {"stride": 2, "padding": (1, 2), "dilation": (2, 1)}),
        ("conv2d", (6, 1, 3, 3), {"groups": 6, "padding": 1}),
        ("conv2d", (9, 6, 1, 1), {}),
        ("conv_transpose2d", (6, 2, 3, 4), {"stride": (2, 3), "padding": 1, "output_padding": 1}),
        ("conv_transpose2d", (6, 1, 4, 4), {"stride": 2, "padding": 1, "groups": 6}),
    ],
)
def test_convolutions(name, shape, options):
    rng = np.random.default_rng(5)
    integers = rng.integers(-128, 128, shape)
    weight = octavo.from_integers(integers, 0.003, 0, qint8)
    xs = random_pair(rng, (2, 6, 9, 7), quint8)
    assert_same(*(getattr(octavo, name)(x, weight, None, 0.02, 128, **options) for x in xs))


@pytest.mark.parametrize("dtype", [qint8, qint32], ids=str)
def test_nearest_upsampling(dtype):
    rng = np.random.default_rng(6)
    for shape, options in [
        ((2, 3, 5, 7), {"scale_factor": 2}),
        ((1, 3, 7, 3), {"size": (9, 11)}),
        ((0, 3, 1, 1), {"size": 2}),
    ]:
        xs = random_pair(rng, shape, dtype, axis=1)
        assert_same(*(octavo.upsample_nearest2d(x, **options) for x in xs))


def test_results_stay_on_the_adapter_until_they_are_read(monkeypatch):
    weight = octavo.quantize_per_tensor(torch.ones(3, 4), 0.5, 0, qint8)
    with monkeypatch.context() as patch:
        patch.delattr(DeviceArray, "read")
        x = octavo.quantize_per_tensor(torch.ones(8), 0.5, 0, device="vulkan")
        y = octavo.linear(octavo.add(x, x, 0.5, 0).reshape(2, -1), weight, None, 0.5, 0)
        assert (y.device, y.shape, len(y), y.numel()) == ("vulkan", (2, 3), 2, 6)
    assert torch.equal(y.dequantize(), torch.full((2, 3), 8.0))
    assert pickle.loads(pickle.dumps(y)).T[1].int_repr().tolist() == [16, 16]
    assert "device='vulkan'" in repr(y)


def test_operands_do_not_change_device_unasked(adapter):
    ours, theirs = random_pair(np.random.default_rng(7), (2, 2), qint8)
    with pytest.raises(OctavoError, match=r'a is on "cpu", but b is on "vulkan".*b\.to\("cpu"\)'):
        octavo.add(theirs, ours, 1, 0)
    with pytest.raises(OctavoError, match='weight is on "vulkan", but x is on "cpu"'):
        octavo.linear(theirs, ours)
    assert octavo.add(ours, theirs.to(adapter.device), 1, 0).device == "vulkan"
