"""Which input sizes a captured graph takes."""

import math

import pytest
import torch
from small_models import Model, assert_same, with_linear
from torch import nn
from torch.nn import functional

from octavo import OctavoError, capture
from octavo.graph.capture import export

FREE = {
    "len": lambda m, x: m.first(x).view(len(x), -1),
    "square root": lambda m, x: m.first(x) / math.sqrt(x.shape[1]),
    "rounded fraction": lambda m, x: m.first(x)[:, : math.ceil(x.shape[1] / 3)],
    "pool as long as the input": lambda m, x: functional.max_pool1d(x.mT, x.size(1)),
    "max pool": lambda m, x: functional.max_pool1d(m.first(x).mT, 3, 2, 1),
    "linspace": lambda m, x: x + torch.linspace(-1, 1, x.shape[1])[:, None],
    "harmless test for 1": lambda m, x: m.first(x if x.shape[1] > 1 else x[:, :1]),
}


@pytest.mark.parametrize("body", FREE.values(), ids=FREE)
def test_sizes_stay_free_from_an_example_of_ones(body):
    model = with_linear(body)
    graph = capture(model, torch.randn(1, 1, 16))
    assert not graph.interface.conditions
    assert not graph.meta["notes"]
    for batch, length in (1, 1), (5, 1), (1, 8), (3, 41):
        assert_same(graph, model, torch.randn(batch, length, 16))


def test_a_recurrent_layer_stays_whole_and_its_state_follows_the_batch():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 6, batch_first=True)

        def forward(self, x, state):
            return self.lstm(x, state)

    def draw(batch, length):
        return torch.randn(batch, length, 4), (torch.randn(1, batch, 6), torch.randn(1, batch, 6))

    graph = capture(model := Stream(), draw(1, 1))
    assert graph.graph.find_nodes(op="call_function", target=torch.ops.aten.lstm.input)
    assert_same(graph, model, *draw(3, 7))
    with pytest.raises(OctavoError, match=r"state\[0\] has shape \(1, 2, 6\)"):
        graph(draw(3, 7)[0], draw(2, 7)[1])


def test_kernel_guards_are_dropped_and_channels_stay_fixed():
    layers = [nn.Conv2d(4, 4, 3, stride=2, padding=1) for _ in range(2)]
    graph = capture(
        model := nn.Sequential(nn.PixelUnshuffle(2), *layers), torch.randn(1, 1, 32, 32)
    )
    assert repr(graph.interface.inputs[0].shape) == (
        "(input.shape[0], 1, input.shape[2], input.shape[3])"
    )
    assert_same(graph, model, torch.randn(2, 1, 2, 6))


@pytest.mark.parametrize(
    ("body", "taken", "refused"),
    [
        (lambda m, x: m.first(x) if x.shape[1] > 10 else x, (1, 300), (4, 10)),
        (lambda m, x: x if x.shape[1] % 2 else m.first(x), (1, 2), (4, 13)),
        (lambda m, x: x if x.shape[0] == 1 else m.first(x), (2, 1), (1, 12)),
        (lambda m, x: m.first(x).mean(1).squeeze(), (2, 1), (1, 12)),
        (lambda m, x: (y := x[:, :8]).sum(1) / y.shape[1], (1, 8), (4, 7)),
        (lambda m, x: x[:, :20] if x.shape[1] - 10 > 1 else x, (1, 30), (4, 5)),
    ],
    ids=["threshold", "parity", "batch of 1", "squeeze", "slice", "same at the boundary"],
)
def test_a_real_branch_becomes_a_condition(body, taken, refused):
    graph = capture(model := with_linear(body), torch.randn(4, 12, 16))
    assert graph.meta["notes"]
    assert_same(graph, model, torch.randn(*taken, 16))
    with pytest.raises(OctavoError, match=r"x\.shape\[\d\] is \d+, but the model needs"):
        graph(torch.randn(*refused, 16))


def test_a_branch_for_batch_one_is_captured_from_such_an_example():
    model = with_linear(lambda m, x: m.first(x) if len(x) == 1 else m.second(x))
    graph = capture(model, torch.randn(1, 1, 16))
    assert_same(graph, model, torch.randn(1, 5, 16))
    assert "x.shape[0] is fixed at 1" in graph.meta["notes"][0]


def test_a_size_that_a_loop_fixes_is_reported():
    graph = capture(with_linear(lambda m, x: sum(map(m.first, x))), torch.randn(3, 4, 16))
    (note,) = graph.meta["notes"]
    assert "x.shape[0] is fixed at 3" in note


def test_sizes_too_intricate_to_trace_are_fixed_but_the_batch_is_not(monkeypatch):
    monkeypatch.setattr(export, "_MOST_TERMS", 2)
    graph = capture(model := nn.Conv1d(2, 2, 3, stride=2), torch.randn(1, 2, 9))
    assert "input.shape[2] is fixed at 9" in graph.meta["notes"][0]
    assert_same(graph, model, torch.randn(5, 2, 9))


class TwoInputs(Model):
    def forward(self, x, other):
        return self.body(x, other)


def test_an_input_that_is_only_indexed_shares_the_batch():
    model = TwoInputs(lambda x, mask: x * mask[torch.arange(x.shape[0])])
    graph = capture(model, (torch.randn(4, 4), torch.rand(4, 4)))
    assert_same(graph, model, torch.randn(2, 7), torch.rand(2, 7))
    with pytest.raises(OctavoError, match=r"other has shape \(3, 7\)"):
        graph(torch.randn(2, 7), torch.rand(3, 7))


def test_sizes_that_were_equal_by_chance_stay_apart():
    model = TwoInputs(lambda x, y: x @ y.mT)
    graph = capture(model, (torch.randn(4, 4), torch.randn(4, 4)))
    assert_same(graph, model, torch.randn(2, 7), torch.randn(5, 7))


def test_a_language_model_takes_any_padded_batch():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50)
    model = transformers.GPT2LMHeadModel(config).eval()

    def draw(batch, length):
        mask = torch.arange(length) <= torch.randint(length, (batch, 1))
        return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}

    graph = capture(model, draw(1, 1))
    for batch in draw(1, 1), draw(4, 1), draw(3, 17):
        expected = model(**batch, use_cache=False)
        actual = graph(**batch)
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual.logits, expected.logits)


def mean_of_first(count, x):
    return (part := x[:, :count]).sum(1) / part.shape[1]


HIDDEN = {
    "slice longer than the example": (lambda x: mean_of_first(20, x), (3, 23)),
    "slice of whole groups": (lambda x: mean_of_first(5, x.unflatten(1, (-1, 4)).sum(2)), (3, 28)),
    "pieces": (lambda x: torch.cat([y.softmax(1) for y in x.split(3000, 1)], 1), (1, 3001)),
    "whole number": (lambda x: x * (1 + int(x.shape[1] // 2000)), (1, 2000)),
    "faint nearby": (lambda x: x * (1 + int(x.shape[1] // 4) ** 2 / 40_000), (3, 400)),
    "type": (lambda x: x[:, :20] if isinstance(x.shape[1], int) else x, (3, 21)),
    "long and alone": (lambda x: -x if x.shape[0] == 1 and x.shape[1] > 50 else x, (1, 51)),
    "rounded twice": (lambda x: x[:, : math.ceil(x.shape[1] / 3 * 9) // 4], (3, 29)),
}


@pytest.mark.parametrize(("function", "other"), HIDDEN.values(), ids=HIDDEN)
def test_a_difference_that_nearby_sizes_hide_becomes_a_condition(function, other):
    model = Model(lambda m, x: function(x))
    graph = capture(model, torch.randn(4, 12, 16))
    assert graph.meta["gaps"]
    assert_same(graph, model, torch.randn(3, 12, 16))
    with pytest.raises(OctavoError, match=r"x\.shape\[\d\] is|x has shape"):
        graph(torch.randn(*other, 16))
