"""What capture rewrites lowers to one Program, which gives PyTorch's results at other sizes."""

import math

import numpy as np
import pytest
import torch
from small_models import Model, assert_near
from torch import nn
from torch.nn import functional

import octavo
from octavo.engines.reference.engine import ReferenceEngine
from octavo.lowering.lower import lower
from octavo.program.dims import evaluate, symbol
from octavo.program.scaled_sizes import scaled_down


def check(function, example, *shapes, tolerance=0):
    graph = octavo.capture(Model(lambda m, x: function(x)), torch.randn(example))
    assert not graph.meta["notes"]
    engine = ReferenceEngine(lower(graph))
    for shape in shapes:
        x = torch.randn(shape)
        for index, pair in enumerate(zip(engine.run([x.numpy()]), function(x), strict=True)):
            got, want = pair[0], pair[1].numpy(force=True)
            where = f"output {index} for {shape}"
            np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=where, strict=True)


def test_a_scaled_size_is_rounded_as_python_rounds_it():
    generator = np.random.default_rng(0)
    for factor in *(n / 100 for n in range(1, 300, 7)), 0.7, 2.3, 1 / 49, 2**0.5, -0.07, -1.1:
        size = scaled_down(symbol("n"), factor)
        far = generator.integers(10**5, size=100) * generator.choice([1, 49, 100], size=100)
        for n in *range(0, 3000, 10), *range(0, 3000, 49), *far.tolist():
            assert evaluate(size, {"n": n}) == math.floor(n * factor), (n, factor)


def test_sizes_from_floats():
    def function(x):
        n = x.shape[1]
        ends = math.floor(n * 0.7), math.ceil(n * 0.07), round(n / 4), math.ceil((n - 1) / 3 + 1)
        return [torch.arange(end) for end in ends]

    check(function, (2, 40), *((1, n) for n in (2, 6, 10, 14, 90, 100, 170, 200)))


def test_evenly_spaced_indices():
    def function(x):
        n = x.shape[1]
        spans = torch.linspace(0, n - 1, n), torch.linspace(0, n - 1, 16), torch.linspace(0, 42, n)
        others = torch.linspace(3, n, 7, dtype=torch.int64), torch.linspace(0, 14, 43)
        return [span.long() for span in (*spans, *others)]

    check(function, (2, 12), *((1, n) for n in range(1, 200)))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_resizing_follows_the_kernel_that_the_float_model_uses(mode):
    def function(x):
        packed = x.permute(0, 3, 1, 2)
        images = packed, packed.contiguous(), packed[:, :3]
        return [functional.interpolate(y, scale_factor=(2.1, 1.05), mode=mode) for y in images]

    check(function, (2, 20, 30, 4), (1, 8, 9, 4), (2, 8, 107, 4), (1, 8, 108, 4), (1, 70, 10, 4))


def test_resizing_by_a_factor_that_is_computed_again():
    def function(x):
        resize = functional.interpolate
        return [
            resize(x, scale_factor=0.7, mode="linear", recompute_scale_factor=True),
            resize(x, scale_factor=0.6, mode="area"),
            resize(x[:, None], scale_factor=(1, 2.3), mode="area"),
        ]

    check(function, (2, 3, 20), (1, 3, 2), (1, 3, 50), (2, 3, 90), tolerance=1e-5)


def test_strides_mean_what_they_did_in_the_float_model():
    def function(x):
        batch, channels, length = x.shape
        frames = x.as_strided((batch, channels, length - 2, 3), (*x.stride()[:2], 1, 1))
        turned = x.mT * 2, x.mT.contiguous()
        return [frames, *(y.as_strided((batch, length), (y.stride(0), 2)) for y in turned)]

    check(function, (2, 3, 8), (1, 2, 3), (4, 5, 11))


def test_strides_into_a_part_of_a_tensor_are_left_to_pytorch():
    model = Model(lambda m, x: x[:, ::2].as_strided((2, 2), (1, 1)))
    with pytest.raises(octavo.OctavoError, match="as_strided"):
        octavo.capture(model, torch.randn(3, 8))


class Hourglass(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(8, 16, 3, (2, 3), 1), nn.ConvTranspose2d(16, 8, 3, (2, 3), 1)

    def forward(self, x):
        return self.up(self.down(x).relu(), output_size=x.shape) - x.mean()


@pytest.mark.parametrize("example", [(12, 12), (9, 10)])
def test_a_transposed_convolution_takes_its_output_size_from_the_input(example, tmp_path):
    model = Hourglass()
    fast = octavo.quantize(model, [torch.randn(2, 8, *example) for _ in range(8)])
    assert fast.report.int8_fraction == 1
    fast.save(tmp_path / "model.safetensors")
    engine = octavo.load(tmp_path / "model.safetensors")
    for sides in (12, 12), (7, 8), (6, 13), (1, 21):
        assert_near(lambda x: torch.as_tensor(engine(x)), model, torch.randn(3, 8, *sides))


def test_an_output_size_that_does_not_suit_the_input_is_refused():
    model = Model(lambda m, x: m.up(x, output_size=[24]), up=nn.ConvTranspose1d(2, 2, 3, 2, 1))
    graph = octavo.capture(model, torch.randn(2, 2, 12))
    for length in 11, 13:
        with pytest.raises(octavo.OctavoError, match=rf"x has shape \(2, 2, {length}\)"):
            graph(torch.randn(2, 2, length))
