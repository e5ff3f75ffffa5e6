import numpy as np
import pytest
import torch
import torch.nn.functional as F

import octavo
from octavo import OctavoError, qint8, qint32, quint8

DEVICES = pytest.mark.parametrize("device", ["cpu", "reference"])


def random_tensor(rng, shape, dtype, scale, zero_point, **options):
    integers = rng.integers(dtype.min, dtype.max + 1, shape)
    return octavo.from_integers(integers, scale, zero_point, dtype, **options)


@DEVICES
@pytest.mark.parametrize("dtype", [quint8, qint8, qint32])
@pytest.mark.parametrize(
    ("name", "op"),
    [("add", np.add), ("sub", np.subtract), ("mul", np.multiply), ("div", np.divide)],
)
def test_arithmetic_is_dequantize_compute_quantize(name, op, dtype, device):
    every_byte = np.arange(-128, 128) if dtype.min else np.arange(256)
    a = octavo.from_integers(every_byte[:, None], 0.037, 100, dtype, device=device)
    b = octavo.from_integers(np.arange(256), 0.05, 31, quint8)
    with np.errstate(all="ignore"):
        expected = octavo.quantize_per_tensor(op(a.dequantize(), b.dequantize()), 0.1, 9, dtype)
    result = getattr(octavo, name)(a, b, 0.1, 9)
    np.testing.assert_array_equal(result.int_repr(), expected.int_repr(), strict=True)


def test_arithmetic_on_0_d_and_empty_tensors():
    one, none = (octavo.quantize_per_tensor(torch.ones(shape), 0.5, 0) for shape in ((), (0, 2)))
    assert torch.equal(octavo.add(one, one, 0.5, 0).dequantize(), torch.tensor(2.0))
    assert octavo.mul(one, none, 0.5, 0).shape == (0, 2)


def requantized(sums, bias, multipliers, zero_point, dtype):
    steps = np.rint((sums + bias).astype(np.float32) * multipliers)
    return np.clip(steps + zero_point, dtype.min, dtype.max)


@DEVICES
@pytest.mark.parametrize("dtype", [quint8, qint8])
def test_linear_equals_int64_sums(dtype, device):
    rng = np.random.default_rng(0)
    x = random_tensor(rng, (2, 5, 70), dtype, 0.02, 100, device=device)
    scales, points = np.float32(rng.uniform(0.01, 0.02, 19)), rng.integers(-3, 4, 19)
    weight = random_tensor(rng, (19, 70), qint8, scales, points, axis=0)
    multipliers = np.float32(0.02) * scales
    bias = octavo.from_integers(
        rng.integers(-9999, 9999, 19), multipliers, [0] * 19, qint32, axis=0
    )
    sums = (x.int_repr().astype(np.int64) - 100) @ (weight.int_repr() - points[:, None]).T
    result = octavo.linear(x, weight, bias, 0.5, 3)
    expected = requantized(sums, bias.int_repr(), multipliers / np.float32(0.5), 3, dtype)
    np.testing.assert_array_equal(result.int_repr(), expected)
    np.testing.assert_array_equal(octavo.linear(x, weight), sums.astype(np.float32) * multipliers)
    assert octavo.linear(x[:0], weight).shape == (0, 5, 19)


@DEVICES
@pytest.mark.parametrize(
    "window", [{}, {"stride": 2, "padding": (1, 2)}, {"dilation": 2, "groups": 2, "padding": 1}]
)
def test_conv2d_equals_exact_sums(window, device):
    rng = np.random.default_rng(1)
    weight = random_tensor(rng, (8, 6 // window.get("groups", 1), 3, 3), qint8, 2**-6, 0)
    for shape in ((2, 6, 9, 7), (1, 6, 5, 12)):
        x = random_tensor(rng, shape, quint8, 2**-5, 77, device=device)
        operands = torch.tensor(x.int_repr() - 77.0), torch.tensor(weight.int_repr()).double()
        sums = F.conv2d(*operands, **window).numpy()
        result = octavo.conv2d(x, weight, np.full(8, 0.5), 0.5, 128, **window)
        expected = requantized(sums, 1024, np.float32(2**-10), 128, quint8)
        np.testing.assert_array_equal(result.int_repr(), expected)


def test_a_weight_can_meet_other_parameters_and_biases():
    weight = octavo.from_integers([[1, 2]], 1.0, 0, qint8)
    for scale, bias in ((1.0, 0.0), (0.5, 0.0), (0.5, 3.0)):
        x = octavo.quantize_per_tensor(torch.tensor([2.0, 3.0]), scale, 0)
        assert torch.equal(octavo.linear(x, weight, [bias]), torch.tensor([8 + bias]))


def test_bad_operands():
    x = octavo.quantize_per_tensor(np.ones((1, 2, 2, 2)), 0.1, 0)
    weight = octavo.quantize_per_tensor(np.ones((4, 2, 3, 3)), 0.1, 0, qint8)
    matrix = weight[:, :, 0, 0]
    for call, message in [
        (lambda: octavo.add(x, np.ones(2), 0.1, 0), "b is ndarray"),
        (lambda: octavo.add(x, weight, 0.1, 0), "do not broadcast"),
        (lambda: octavo.add(x, x, 0.0, 0), "scale is 0"),
        (lambda: octavo.linear(x, matrix.T), "last axis must be 4"),
        (lambda: octavo.linear(x, matrix, np.ones(3)), "bias has shape"),
        (lambda: octavo.linear(x, matrix, scale=0.1), "both scale and zero_point"),
        (lambda: octavo.conv2d(x, weight, groups=2), r"must be \(batch, 4"),
        (lambda: octavo.conv2d(x, weight, stride=0), "stride is 0"),
        (lambda: octavo.conv2d(x, weight), r"x\.shape\[2\]"),
    ]:
        with pytest.raises(OctavoError, match=message):
            call()


@pytest.mark.parametrize(
    "window",
    [{}, {"stride": (2, 3), "padding": 1, "output_padding": (1, 2)}, {"dilation": 2, "groups": 2}],
)
def test_conv_transpose2d_equals_exact_sums(window):
    rng = np.random.default_rng(2)
    x = random_tensor(rng, (2, 6, 5, 4), quint8, 2**-4, 31)
    weight = random_tensor(rng, (6, 3, 3, 2), qint8, [2**-6, 2**-7, 2**-5], [0] * 3, axis=1)
    bias = np.float32(rng.integers(-9, 9, 3 * window.get("groups", 1)))
    floats = (torch.tensor(each).double() for each in (x.dequantize(), weight.dequantize(), bias))
    expected = F.conv_transpose2d(*floats, **window).numpy()
    np.testing.assert_array_equal(octavo.conv_transpose2d(x, weight, bias, **window), expected)


@pytest.mark.parametrize(
    "options",
    [{"scale_factor": factor} for factor in (2, (1.7, 0.4), (1.05, 2.1), (8, 2.1))]
    + [{"size": (41, 3)}, {"size": 23}],
)
def test_upsampling_picks_pytorchs_pixels(options):
    x = random_tensor(np.random.default_rng(3), (2, 3, 14, 9), qint8, [1, 2, 3], [0, 1, 2], axis=1)
    expected = F.interpolate(torch.tensor(x.dequantize()), **options).numpy()
    np.testing.assert_array_equal(octavo.upsample_nearest2d(x, **options).dequantize(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: octavo.upsample_nearest2d(x), "either size or scale_factor"),
        (lambda x: octavo.upsample_nearest2d(x, scale_factor=float("nan")), "scale_factor is nan"),
        (lambda x: octavo.upsample_nearest2d(x, (1, 2, 3)), "one or two"),
        (lambda x: octavo.upsample_nearest2d(x[0], 2), "x is of shape"),
        (lambda x: octavo.conv_transpose2d(x, x, output_padding=1), "output_padding is 1"),
        (lambda x: octavo.conv_transpose2d(x[:, :1], x), r"must be \(batch, 2,"),
        (lambda x: x.to("cuda"), "no device 'cuda'"),
    ],
)
def test_bad_settings_of_resizing_are_named(call, message):
    with pytest.raises(OctavoError, match=message):
        call(octavo.from_integers(np.ones((2, 2, 2, 2), np.int8), 1, 0))
