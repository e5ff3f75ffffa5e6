"""GELU and attention that a model spells out become one node, and lookalikes do not."""

from dataclasses import replace

import pytest
import torch
from small_models import Model
from torch import nn

import octavo
from octavo.config.built_in import BUILT_IN

aten = torch.ops.aten
INF = float("inf")


def ops(graph):
    return {node.target for node in graph.graph.nodes}


def tanh_form(x, cubic=0.044715, half=0.5):
    return half * x * (1.0 + torch.tanh((2 / torch.pi) ** 0.5 * (x + cubic * x.pow(3.0))))


@pytest.mark.parametrize(
    ("body", "is_gelu"),
    [
        (tanh_form, True),
        (lambda x: tanh_form(x + x.flip(0)), True),
        (lambda x: x * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh()) * 0.5, True),
        (lambda x: tanh_form(x, cubic=0.0447), False),
        (lambda x: tanh_form(x, half=0.4), False),
        (lambda x: (x * True).tanh(), False),
        (lambda x: 0.5 * x.flip(0) * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh()), False),
    ],
)
def test_gelu(body, is_gelu):
    torch.manual_seed(0)
    prepared = octavo.prepare(Model(lambda _, x: body(x)), torch.randn(2, 8))
    assert aten.gelu.default in ops(prepared) if is_gelu else aten.tanh.default in ops(prepared)
    x = 2 * torch.randn(5, 8)
    torch.testing.assert_close(octavo.convert(prepared)(x), body(x))


def future(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)


# Each takes the scores and a mask of padding, and says whether it is attention.
WEIGHTS = {
    "plain": (lambda s, _: (s / 4 * 0.5).softmax(-1), True),
    "causal": (lambda s, _: (s * 0.25).masked_fill(future(s), -INF).softmax(3), True),
    "filled": (lambda s, pad: (9 * s).masked_fill(pad, -1e9).softmax(-1), True),
    "two terms": (lambda s, pad: (future(s) * 0.5 + s / 4 + pad * -3e38).softmax(-1), True),
    "bool term": (lambda s, pad: (s + pad).softmax(-1), False),
    "bias and fill": (
        lambda s, pad: (s + pad * 2.0).masked_fill(future(s), -INF).softmax(-1),
        True,
    ),
    "mild fill": (lambda s, pad: s.masked_fill(pad, -5).softmax(-1), False),
    "scaled term": (lambda s, pad: ((s + pad * 2.0) * 0.5).softmax(-1), False),
    "negative scale": (lambda s, _: (s * -1).softmax(-1), False),
    "over queries": (lambda s, _: s.softmax(-2), False),
    "read twice": (lambda s, _: (s + s.amax(-1, keepdim=True)).softmax(-1), False),
}


class Attending(nn.Module):
    def __init__(self, weigh):
        super().__init__()
        self.weigh = weigh

    def forward(self, x, padding):
        query, key, value = x.unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.weigh(query @ key.mT, padding[:, None, None]) @ value


def sample(batch, length):
    """The first sequence is all padding."""
    return torch.randn(batch, length, 96), torch.arange(length) >= 3 * torch.arange(batch)[:, None]


@pytest.mark.parametrize("name", WEIGHTS)
def test_attention(name):
    torch.manual_seed(0)
    weigh, is_attention = WEIGHTS[name]
    model = Attending(weigh)
    prepared = octavo.prepare(model, sample(3, 7))
    fast = octavo.convert(prepared)
    assert {x.kind for x in fast.program.steps} - {"loop"} == {
        "attention" if is_attention else "matmul"
    }
    for inputs in (sample(4, 37), sample(1, 1)):
        for run in (prepared, fast):
            torch.testing.assert_close(run(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fill", [-1e9, -INF])
def test_a_fill_hides_scores_that_are_nan(fill):
    def body(_, x):
        keys, padding = x / x.norm(dim=-1, keepdim=True), (x == 0).all(-1)[:, None]
        return (x @ keys.mT).masked_fill(padding, fill).softmax(-1) @ x

    x = nn.functional.pad(torch.randn(2, 3, 16), (0, 0, 0, 2))
    prepared = octavo.prepare(Model(body), x)
    for run in (prepared, octavo.convert(prepared)):
        torch.testing.assert_close(run(x), body(None, x), atol=1e-4, rtol=1e-4)


def test_another_back_end_sees_the_parts():
    model = nn.Sequential(Model(lambda _, x: tanh_form((x @ x.mT).softmax(-1) @ x)))
    theirs = replace(BUILT_IN["cpu"], name="theirs")
    prepared = octavo.prepare(model, torch.randn(2, 3, 8), backend=theirs)
    assert {aten.softmax.int, aten.tanh.default} <= ops(prepared)
