"""Tokens are skipped only where no output depends on them. The reference engine skips nothing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine_checks import FASTEST, run_everywhere
from torch import nn

import octavo
from octavo.engines.loading import create_engine
from octavo.program.steps import Product

HEADS = {
    "first token": lambda x, mask: x[:, 0],
    "last token": lambda x, mask: x[:, -1],
    "one token of one sequence": lambda x, mask: x[-1, 1],
    "masked mean": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "plain mean": lambda x, mask: x.mean(1),
    "every token": lambda x, mask: x,
}


class Encoder(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.Linear(32, 96), nn.Linear(32, 32), nn.LayerNorm(32)])
            for _ in range(2)
        )

    def forward(self, x, mask):
        for project, mix, norm in self.layers:
            q, k, v = project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool())
            x = norm(x + mix(mixed.transpose(1, 2).flatten(2)))
        return self.head(x, mask)


def batch(size, length):
    mask = (torch.rand(size, length) < 0.6).long()
    mask[0, length // 2 :], mask[-1, : length // 2] = 0, 0
    mask[:, length // 2] = 1
    return torch.randn(size, length, 32), mask


@pytest.mark.parametrize("head", HEADS)
def test_skipping_changes_no_bit(head):
    torch.manual_seed(0)
    prepared = octavo.prepare(Encoder(HEADS[head]), batch(3, 9))
    prepared(*batch(3, 9))
    program = octavo.convert(prepared).program
    skipping = [step.live is not None for step in program.steps if isinstance(step, Product)]
    assert skipping == [head not in ("plain mean", "every token")] * 4

    calls = [[x.numpy() for x in batch(*size)] for size in [(1, 2), (4, 21), (9, 70)]]
    expected = run_everywhere(program, *calls, isas=FASTEST)

    # Skipped rows keep what an earlier call left in the arena, which must reach nothing.
    engine = create_engine(program)
    engine.run(calls[-1])
    engine._idle[0].memory[:] = 255
    np.testing.assert_array_equal(engine.run(calls[-1])[0], expected[-1][0])
