import pytest
import torch
from small_models import Model, batches
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

import octavo

BATCH, STEPS, WIDTH = 4, 6, 16
ROWS = BATCH * STEPS


def packed(m, x):
    lengths = (x[..., 0] == x[..., 0]).sum(1)
    return m.other(pack_padded_sequence(x, lengths, batch_first=True))[0].data


def heads(x):
    return x.view(BATCH, STEPS, 2, -1).transpose(1, 2)


def with_state(layer):
    """Its parent cannot replace it, since it keeps state."""

    class Counting(type(layer)):
        def forward(self, *args, **kwargs):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(*args, **kwargs)

    layer.__class__ = Counting
    return layer


@pytest.mark.parametrize(
    ("rest", "other", "expected"),
    [
        (lambda m, x: x @ x.mT, None, ROWS * STEPS * WIDTH),
        (torch.inference_mode()(lambda m, x: x @ x.mT), None, ROWS * STEPS * WIDTH),
        (lambda m, x: torch.einsum("btc,btd->bcd", x, x), None, ROWS * WIDTH * WIDTH),
        (lambda m, x: x @ x[0, 0], None, ROWS * WIDTH),
        (
            lambda m, x: functional.scaled_dot_product_attention(*[heads(x)] * 3),
            None,
            2 * ROWS * STEPS * WIDTH,
        ),
        (lambda m, x: functional.conv1d(x, x[..., :3]), None, BATCH * BATCH * 14 * STEPS * 3),
        (lambda m, x: m.other(x)[0], with_state(nn.LSTM(WIDTH, 8)), ROWS * 4 * 8 * (WIDTH + 8)),
        (lambda m, x: m.other(x, x), with_state(nn.Bilinear(WIDTH, WIDTH, 3)), ROWS * 3 * WIDTH**2),
        (packed, nn.GRU(WIDTH, 8), ROWS * 3 * 8 * (WIDTH + 8)),
    ],
)
def test_the_work_of_python_code_counts_as_float(rest, other, expected):
    def body(m, x):
        return rest(m, m.first(x) if x.sum() < 1e9 else x)

    torch.manual_seed(0)
    model = Model(body, first=nn.Linear(WIDTH, WIDTH), other=other)
    (x,) = batches(BATCH, STEPS, WIDTH, count=1)
    prepared = octavo.prepare(model, x)
    prepared(x)
    linear = ROWS * WIDTH * WIDTH
    assert octavo.convert(prepared).report.int8_fraction == linear / (linear + expected)
