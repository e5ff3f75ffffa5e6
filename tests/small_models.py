"""Building and judging the small models of the capture and API tests."""

import torch
from torch import nn


class Model(nn.Module):
    """Named parts, and a function `body(self, x)` as forward."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.body(self, x)


def with_linear(body, **parts):
    return Model(body, first=nn.Linear(16, 16), second=nn.Linear(16, 16), **parts)


def batches(*shape, count=4):
    return [torch.randn(shape) for _ in range(count)]


def assert_same(graph, model, *args, **kwargs):
    with torch.no_grad():
        torch.testing.assert_close(
            graph(*args, **kwargs), model.eval()(*args, **kwargs), rtol=1e-4, atol=1e-5
        )


def assert_near(fast, model, *args, **kwargs):
    with torch.no_grad():
        assert_within_25_db(fast(*args, **kwargs), model.eval()(*args, **kwargs))


def assert_within_25_db(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).norm() <= 10 ** (-25 / 20) * expected.norm()


def with_spikes(width=64):
    """A block with a shared norm, and batches in which each row has a few loud channels."""

    def forward(m, x):
        normed = m.norm(x)
        return m.down(nn.functional.gelu(m.up(normed))) + 0.01 * normed

    torch.manual_seed(0)
    layers = {"up": nn.Linear(width, 2 * width), "down": nn.Linear(2 * width, width)}
    data = [x**5 for x in batches(4, 8, width, count=8)]
    return Model(forward, norm=nn.LayerNorm(width), **layers), data


def sqnr_by_sample(expected, actual):
    signal, noise = (
        x.detach().double().flatten(1).norm(dim=1) for x in (expected, expected - actual)
    )
    return 20 * (signal / noise).log10()
