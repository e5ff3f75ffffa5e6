from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from profiled import converted, named, use_fixed_machine
from torch import nn

import octavo

HOSTILE = ("<script>", "=1+1", "</title><img src=x onerror=alert(1)>", "[red]\x1b[2J'")


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    torch.manual_seed(0)
    use_fixed_machine(monkeypatch)


@pytest.fixture(scope="session")
def hostile():
    """A profile whose layers, from the smallest to the largest, are named like code."""
    widths = (8, 16, 64, 256, 1024)
    layers = (nn.Linear(*pair) for pair in pairwise(widths))
    x = torch.randn(48, 8)
    fast = converted(named(**dict(zip(HOSTILE, layers, strict=True))), x)
    errors = (41.5, 30.25, float("inf"), 35.0)
    rows = (replace(x, sqnr_db=y) for x, y in zip(fast.report.layers, errors, strict=True))
    fast.report = replace(fast.report, layers=tuple(rows), notes=("<b>note</b>",))
    with pytest.MonkeyPatch.context() as patch:
        use_fixed_machine(patch)
        return replace(octavo.profile(fast, x), model="</title><script>alert(1)</script>")


@pytest.fixture
def hostile_names():
    return list(HOSTILE)
