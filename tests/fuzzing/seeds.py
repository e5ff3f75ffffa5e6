"""Tiny saved models that between them use every kind of step, each with a call that it takes."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from small_models import Model
from small_programs import rotating_program
from torch import nn

import octavo
from octavo.program.file import write_program
from octavo.program.steps import Attention, Product

# Fields to change after lowering, to reach the kernels that they select.
_HINTS = {"sparse": (Product, {"density": 0.05}), "float_scores": (Attention, {"integer": False})}


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(10, 16), nn.Linear(16, 8)

    def forward(self, ids, mask):
        x = self.table(ids)[:, None]
        x = F.scaled_dot_product_attention(x, x, x, mask[:, None, None])
        return self.mix(x[:, 0])[:, 0]


def _models():
    def scattered(_, x):
        return x.index_put(((x[:, 0] > 0).long(),), x, accumulate=True), (x @ x.T).cumsum(1)

    def conv(*args, **options):
        return nn.Conv2d(*args, **options, bias=False)

    ids = torch.randint(0, 10, (2, 5))
    yield "linear", nn.Sequential(nn.Linear(40, 17), nn.ReLU()), (torch.randn(7, 40),)
    yield "pool", nn.Sequential(conv(3, 8, 3), nn.MaxPool2d(2)), (torch.randn(2, 3, 7, 8),)
    yield "depthwise", conv(8, 8, 3, padding=1, groups=8), (torch.randn(2, 8, 5, 6),)
    yield "winograd", conv(32, 32, 3, padding=1), (torch.randn(2, 32, 5, 6),)
    yield "stem", conv(3, 8, 7, 2, 3), (torch.randn(2, 3, 9, 14),)
    yield "sparse", conv(128, 128, 1), (torch.rand(2, 128, 2, 3),)
    yield "transposed", nn.ConvTranspose1d(4, 6, 3, 2, groups=2), (torch.randn(2, 4, 9),)
    yield "tokens", Tokens(), (ids, torch.arange(5) < torch.tensor([[3], [5]]))
    yield "float_scores", Tokens(), (ids, ids > 2)
    yield "recurrent", nn.RNN(4, 5, nonlinearity="relu"), (torch.randn(3, 2, 4),)
    yield "scatter", Model(scattered), (torch.randn(3, 4),)


def write_seeds(folder):
    """NAME.safetensors and NAME.npz, which holds the inputs in order."""
    torch.manual_seed(0)
    for name, model, inputs in _models():
        prepared = octavo.prepare(model, inputs)
        prepared(*inputs)
        program = replace(octavo.convert(prepared).program, metadata={})
        kind, hints = _HINTS.get(name, (None, {}))
        steps = (replace(x, **hints) if type(x) is kind else x for x in program.steps)
        write_program(replace(program, steps=tuple(steps)), folder / f"{name}.safetensors")
        np.savez(folder / f"{name}.npz", *inputs)
    watched = nn.Sequential(
        nn.Conv1d(2, 4, 3, bias=False), nn.ReLU(), nn.Conv1d(4, 2, 3, bias=False)
    )
    program = octavo.quantize(watched, torch.randn(8, 2, 12)).program
    write_program(replace(program, metadata={}), folder / "watched.safetensors")
    np.savez(
        folder / "watched.npz", torch.randn(3, 2, 9) * torch.tensor([1, 5, 0.01])[:, None, None]
    )
    write_program(rotating_program(48), folder / "rotating.safetensors")
    np.savez(folder / "rotating.npz", torch.randn(3, 48))
    oldest = Path(__file__).parents[1] / "program" / "version_1.safetensors"
    kept = np.load(oldest.with_suffix(".npz"))
    shutil.copy(oldest, folder)
    np.savez(folder / "version_1.npz", kept["ids"], kept["image"])
