"""Structural rules against PyTorch, on edge arguments and at sizes that lowering never saw.

Set OCTAVO_TEST_EDGES to try more calls of each kind.
"""

import inspect
import os

import numpy as np
import pytest
import torch
from edge_cases import CASES, Case, aten
from engine_checks import FASTEST, run_everywhere

from octavo import OctavoError
from octavo.engines.reference.engine import ReferenceEngine
from octavo.lowering.context import RULES, Unsupported
from octavo.lowering.lower import lower

COUNT = int(os.environ.get("OCTAVO_TEST_EDGES", "40"))
FAMILIES = "attention indexing layout pooling products recurrent resizing scattering sorting"


def check(case, on_the_cpu):
    """The number of calls that were compared. Only those on empty tensors may be refused."""
    calls = [case.draw_inputs() for _ in range(5)]
    calls = [(x, want) for sizes, x in calls if (want := case.in_pytorch(sizes, x)) is not None]
    if not calls:
        return 0
    try:
        program = lower(case.graph(calls[0][1]))
    except Unsupported:
        return 0
    engine, taken = ReferenceEngine(program), []
    for inputs, expected in calls:
        arrays = [x.numpy() for x in inputs]
        try:
            outputs = engine.run(arrays)
        except OctavoError:
            if all(x.numel() for x in (*inputs, *expected)):
                raise
            continue
        taken.append(arrays)
        if case.op is aten.topk.default:  # PyTorch leaves the order of ties open.
            places = torch.from_numpy(outputs[1])
            assert places.sort(case.args[2]).values.diff(dim=case.args[2]).all()
            outputs = outputs[0], inputs[0].gather(case.args[2], places).numpy()
            expected = expected[:1] * 2
        for got, want in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(got, want.numpy(), 1e-4, 1e-4, strict=True)
    if on_the_cpu:
        run_everywhere(program, *taken, isas=FASTEST)
    return len(taken)


@pytest.mark.parametrize("kind", CASES)
def test_a_rule_gives_what_pytorch_gives(kind):
    compared = 0
    for seed in range(COUNT):
        case = Case(CASES[kind], seed)
        try:
            compared += check(case, on_the_cpu=seed % 20 == 0)
        except Exception as error:
            error.add_note(f"Seed {seed}: {case.op} of {case.args} and {case.options}")
            raise
    assert compared >= COUNT


def test_every_structural_rule_is_drawn():
    def function(rule):
        return getattr(rule := inspect.unwrap(rule), "func", rule)

    def family(rule):
        return function(rule).__module__.rpartition(".")[2]

    ops = {Case(draw_call, seed).op for draw_call in CASES.values() for seed in range(40)}
    drawn = {function(RULES.get(op) or RULES[op.overloadpacket]) for op in ops}
    rules = {function(rule) for rule in RULES.values() if family(rule) in FAMILIES.split()}
    assert not rules - drawn
