"""Small Programs for the tests of files and engines: one of many kinds of step, and a Linear."""

import functools
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import octavo
from octavo.graph.layers import activation_observers
from octavo.graph.watches import ClippingWatch
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import maximum, symbol, symbol_name
from octavo.program.expr import apply, const, load, total
from octavo.program.functions import clamp
from octavo.program.interface import Input
from octavo.program.program import Recomputation
from octavo.program.quantization import quantize_rows
from octavo.program.steps import Loop, Product, Store
from octavo.program.tallies import Tally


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


def clipping_program(floor, ceiling, allowance):
    """It clamps rows of integers to bytes, and gives 0 for a row that it recomputes."""
    shape = rows, length = symbol("rows"), symbol("length")
    builder = ProgramBuilder([Input("x", "int32", shape)])
    result = builder.temporary("uint8", shape)
    tally = Tally(builder.slots(rows), maximum(length, 1), allowance, floor, ceiling)
    clamped = clamp(load(builder.inputs[0]), 0, 255).to("uint8")
    builder.steps.append(Loop("layer", shape, (Store(result, clamped, tally),)))
    program = builder.finish([result])
    zeros = (Loop("layer", shape, (Store(result, const(0, "uint8")),)),)
    again = Recomputation(builder.specs, program.temporaries, zeros, program.outputs, (), "rows")
    return replace(program, recomputation=again)


def with_tallies(model, shape):
    """The model's Program, with narrow ranges and tallies that never fill."""
    prepared = octavo.prepare(model, x := 0.4 * torch.randn(2, *shape))
    prepared(x)
    prepared.meta["sample_size"] = symbol_name(prepared.interface.inputs[0].shape[0])
    for observer in activation_observers(prepared):
        observer.pin(observer.low / 2, observer.high / 2)
    for node in prepared.graph.nodes:
        node.meta["clipping"] = ClippingWatch(1e30, 1)
    return octavo.convert(prepared).program
