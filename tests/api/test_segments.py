"""Ops that the engines lack run in PyTorch between native segments."""

import copy
import pickle

import pytest
import torch
from small_models import Model, assert_near, batches, with_linear
from torch import nn

import octavo


@torch.library.custom_op("octavo_tests::halves", mutates_args=())
def halves(x: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return x / 2 + 1 / count, x.flip(-1) / 2


@halves.register_fake
def _(x, count):
    return torch.empty_like(x), torch.empty_like(x)


def sizes_cross_the_cut(m, x):
    batch, length, _ = x.shape
    a, b = halves(m.first(x).flatten(0, 1), batch * length)
    return m.second(a + b).reshape(batch, length, 4, 4).mean(1)


def rows_chosen_by_data(m, x):
    x = x.flatten(0, 1)
    return m.second(m.first(x)[x[:, 0] > 0].relu()) + 1


def number_read_from_data(m, x):
    return m.second(m.first(x) * (x > 0).sum().item()) / x.numel()


BODIES = {
    "sizes and several results": sizes_cross_the_cut,
    "data-dependent shape": rows_chosen_by_data,
    "data-dependent number": number_read_from_data,
    "complex values": lambda m, x: m.second(torch.fft.fft(m.first(x)).abs()),
    "at both ends": lambda m, x: halves(m.second(m.first(halves(x, 1)[0])), 2)[1],
    "skip connection": lambda m, x: m.second(halves(y := m.first(x), 1)[1]) + m.second(y),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_segments_are_right_at_other_sizes(body):
    model = with_linear(body)
    fast = octavo.quantize(model, batches(4, 6, 16))
    assert any("runs in PyTorch" in note for note in fast.report.notes)
    assert fast.program is None
    products = [x for program in fast.programs for x in program.steps if x.kind == "product"]
    assert len(products) >= 2
    assert all(step.input.dtype != "float32" for step in products)
    for shape in (4, 6, 16), (3, 11, 16), (1, 9, 16):
        assert_near(fast, model, torch.randn(shape))


@pytest.fixture(scope="module")
def split():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), with_linear(sizes_cross_the_cut))
    return octavo.quantize(model, [torch.randint(50, (4, 6)) for _ in range(4)])


def test_save_names_the_step_and_writes_nothing(split, tmp_path):
    with pytest.raises(octavo.OctavoError, match=r"octavo_tests\.halves in 1 runs in PyTorch"):
        split.save(tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_copies_give_the_same_bits(split):
    ids = torch.randint(50, (2, 5))
    for other in copy.deepcopy(split), pickle.loads(pickle.dumps(split)):
        assert torch.equal(other(ids), split(ids))


def test_bad_inputs_are_named(split):
    with pytest.raises(octavo.OctavoError, match="input holds 50"):
        split(torch.full((2, 5), 50))
    with pytest.raises(octavo.OctavoError, match="input has shape"):
        split(torch.zeros(5, dtype=torch.int64))


def test_complex_inputs_constants_and_outputs():
    def body(m, x):
        return torch.fft.fft(m.layer((x * m.phase).real))

    model = Model(body, layer=nn.Linear(16, 16), phase=torch.randn(16, dtype=torch.complex64))
    data = [torch.randn(8, 16, dtype=torch.complex64) for _ in range(5)]
    assert_near(octavo.quantize(model, data[1:]), model, data[0])
