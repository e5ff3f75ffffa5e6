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
