"""Tokens are skipped only where no output depends on them. The reference engine skips nothing."""

import contextlib
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine_checks import FASTEST, run_everywhere
from random_graphs import RandomGraph, Rejected, aten
from torch import nn

import octavo
from octavo.engines.loading import create_engine
from octavo.engines.reference import engine as reference
from octavo.lowering.lower import lower
from octavo.program.steps import Product, writes

HEADS = {
    "first token": lambda x, mask: x[:, 0],
    "last token": lambda x, mask: x[:, -1],
    "one token of one sequence": lambda x, mask: x[-1, 1],
    "masked mean": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "zeroed padding": lambda x, mask: torch.where(mask.bool()[..., None], x, 0.0),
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


class RandomEncoder(RandomGraph):
    """Masked attention among other ops, many of which move values between tokens."""

    def input_shape(self):
        return [self.pick("a", "a", 1, 2, 4), self.pick("b", "b", "a", 2, 4), self.pick(2, 4)]

    def build(self):
        x = self.values[0]
        masks = [
            self.call(aten.gt.Scalar, self.call(aten.select.int, x, -1, n), -1) for n in (0, 1)
        ]
        others = [
            *(self.add_linear, self.add_row_function, self.add_binary, self.add_overwrite),
            *(self.add_permutation, self.add_view, self.add_join, self.add_reduction),
        ]
        for _ in range(8):
            with contextlib.suppress(Rejected):
                if self.rng.random() < 0.3:
                    y = self.attend(x, self.pick(x, *self.values), self.pick(*masks))
                else:
                    y = self.pick(self.add_linear, *others)(x)
                if [t.shape[:2] for t in y.results] != [t.shape[:2] for t in x.results]:
                    y = self.call(aten.add.Tensor, x, y)
                self.need(y.rank == 3 and y.shape[:2] == x.shape[:2])
                x = y._replace(is_exact=True)  # Nothing here is compared with PyTorch.
                self.values.append(x)
        x = self.attend(x, x, masks[0]) if self.pick(True, False) else x
        return [self.head(self.floats(x), self.pick(*masks)) for _ in range(self.pick(1, 1, 2))]

    def attend(self, x, other, mask):
        def heads(y):
            split = [self.size(y, 0), self.size(y, 1), count, -1]
            y = self.call(aten.reshape.default, self.floats(y), split)
            return self.call(aten.transpose.int, y, 1, 2)

        count = 1 if x.shape[2] is None or x.shape[2] % 2 else self.pick(1, 2)
        for _ in range(2):
            mask = self.call(aten.unsqueeze.default, mask, 1)
        operands = heads(x), heads(other), heads(other), mask
        y = self.call(aten.scaled_dot_product_attention.default, *operands)
        y = self.call(aten.transpose.int, y, 1, 2)
        return self.call(aten.reshape.default, y, [self.size(x, axis) for axis in range(3)])

    def head(self, x, mask):
        if self.pick(True, False):
            return self.call(aten.select.int, x, self.pick(1, 1, 1, 0), self.pick(0, -1))
        x = self.call(aten.mul.Tensor, x, self.call(aten.unsqueeze.default, mask, -1))
        return self.call(aten.sum.dim_IntList, x, [self.pick(1, 1, 0, 2)])


class Skipping(reference._Run):
    """Takes the licence of each `live` in full: zeros from a loop, and junk from other steps."""

    def spoil(self, step, live, junk):
        for view in writes(step):
            np.copyto(self.array(view), junk, "unsafe", ~live[..., None])

    def loop(self, step):
        super().loop(step)
        if step.live:
            self.spoil(step, self.array(step.live)[..., 0], 0)

    def product(self, step):
        super().product(step)
        if step.live:
            self.spoil(step, np.diff(self.array(step.live), prepend=0) > 0, 99)

    def attention(self, step):
        super().attention(step)
        if step.live:
            self.spoil(step, self.array(step.live), 99)


def test_no_output_of_a_random_encoder_reads_a_skipped_token(monkeypatch):
    marked = 0
    for seed in range(int(os.environ.get("OCTAVO_TEST_GRAPHS", "50"))):
        try:
            graph = RandomEncoder(seed)
        except Rejected:
            continue
        engine = create_engine(lower(graph.module), "reference")
        marked += any(getattr(step, "live", None) for step in engine.program.steps)
        for inputs in graph.calls:
            with monkeypatch.context() as patch:
                patch.setattr(reference, "_Run", Skipping)
                skipped = engine.run(inputs)
            for got, want in zip(skipped, engine.run(inputs), strict=True):
                np.testing.assert_array_equal(got, want, f"seed {seed}")
    assert marked >= 15
