"""Models and a made-up machine for the profiler's tests."""

from collections import OrderedDict

import torch
from torch import nn

import octavo
from octavo.engines.cpu.limits import Level

PEAKS = {"int8": 300.0, "int16": 150.0, "float": 100.0}
LEVELS = (Level("L2", 1 << 19, 80.0), Level("L3", 1 << 21, 40.0), Level("memory", None, 20.0))


def use_fixed_machine(monkeypatch):
    """So that which limit binds a layer does not depend on a timing."""
    monkeypatch.setattr("octavo.profiling.roofline.measure_limits", lambda *_: (PEAKS, LEVELS))


def named(**parts):
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(parts))


def converted(model, *inputs, **options):
    """Without `refine`, so that each layer's precision is the one asked for."""
    prepared = octavo.prepare(model, inputs, **options)
    prepared(*inputs)
    return octavo.convert(prepared)


def by_name(profile):
    return {layer.name: layer for layer in profile.layers}
