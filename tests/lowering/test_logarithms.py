import pytest
import torch
from small_models import Model, assert_near
from torch import nn

import octavo
from octavo.program import powers


@pytest.mark.parametrize("log", [torch.log, torch.log2, torch.log10])
@pytest.mark.parametrize(
    ("then", "is_exact"),
    [
        (lambda m, y: m.layer((torch.maximum(y, y.amax(1, keepdim=True) - 8) + 4) / 4), False),
        (lambda m, y: m.layer(y.floor()), True),
        (lambda m, y: m.layer(y // 0.5), True),
        (lambda m, y: m.layer(y.long().float()), True),
        (lambda m, y: m.layer(y) + y, True),
    ],
)
def test_only_a_logarithm_that_layers_alone_read_is_quick(log, then, is_exact, monkeypatch):
    def exact(x, base=None):
        calls.append(base)
        return logarithm(x, base)

    calls, logarithm = [], powers.logarithm
    monkeypatch.setattr(powers, "logarithm", exact)
    torch.manual_seed(0)
    model, x = Model(lambda m, x: then(m, log(x)), layer=nn.Linear(16, 16)), 99 * torch.rand(8, 16)
    (prepared := octavo.prepare(model, x))(x)
    assert_near(octavo.convert(prepared), model, x)
    assert bool(calls) == is_exact
