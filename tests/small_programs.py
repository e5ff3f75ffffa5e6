"""Small Programs for the tests of files and engines: one of many kinds of step, and a Linear."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import octavo
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import symbol
from octavo.program.expr import apply, load, total
from octavo.program.interface import Input
from octavo.program.quantization import quantize_rows
from octavo.program.steps import Loop, Product, Store


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(50, 16), nn.Conv2d(3, 16, 3, padding=1)
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.gru, self.norm, self.mix = (
            nn.GRU(16, 16, batch_first=True),
            nn.LayerNorm(16),
            nn.Linear(16, 16),
        )

    def forward(self, ids, image):
        pixels = self.depthwise(F.max_pool2d(self.conv(image).relu(), 2)).mean((2, 3))
        tokens = self.norm(self.gru(self.table(ids))[0] + pixels[:, None])
        heads = (tokens @ tokens.mT @ tokens)[:, None]
        mixed = F.scaled_dot_product_attention(heads, heads, heads, (ids > 0)[:, None, None])
        return {"scores": self.mix(mixed[:, 0])[:, 0], "pixels": pixels}


def sample(batch=2, length=5, size=8, seed=0):
    rng = np.random.default_rng(seed)
    return [
        rng.integers(1, 50, (batch, length)),
        rng.standard_normal((batch, 3, size, size), np.float32),
    ]


@functools.cache
def everything():
    torch.manual_seed(0)
    example = tuple(map(torch.from_numpy, sample()))
    prepared = octavo.prepare(Everything(), example)
    prepared(*example)
    return octavo.convert(prepared).program


def linear_program(columns, depth):
    builder = ProgramBuilder([Input("x", "uint8", (symbol("rows"), depth))])
    weight = builder.constant(np.random.default_rng(0).integers(-60, 60, (columns, depth), np.int8))
    store = Store(builder.temporary("int32", (symbol("rows"), columns)), total("int32"))
    builder.steps.append(Product("layer", builder.inputs[0], weight.buffer, store))
    return builder.finish([store.view])


def rotating_program(width):
    """It gives its rows rotated, and rotated again and quantized, with their scales."""
    shape = symbol("rows"), width
    builder = ProgramBuilder([Input("x", "float32", shape)])
    once = apply("hadamard", load(builder.inputs[0]))
    integers, scale = quantize_rows(apply("hadamard", abs(once)), 63, 0, 128, "layer")
    values = once, integers.to("uint8"), scale
    shapes = shape, shape, (shape[0], 1)
    results = [builder.temporary(x.dtype, size) for x, size in zip(values, shapes, strict=True)]
    builder.steps.append(Loop("layer", shape, tuple(map(Store, results, values))))
    return builder.finish(results)


def partly_filled_program():
    """It gives nine bytes of a temporary, whose first few it has copied from its input."""
    builder = ProgramBuilder([Input("x", "uint8", (length := symbol("n"),))])
    temporary, output = (builder.temporary("uint8", (9,)) for _ in range(2))
    part = Store(temporary.narrow(0, 0, length), load(builder.inputs[0]))
    builder.steps += [
        Loop("", (length,), (part,)),
        Loop("", (9,), (Store(output, load(temporary)),)),
    ]
    return builder.finish([output])
