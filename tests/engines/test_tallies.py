"""Tallies of clipping in every kernel: against the reference engine, and that against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from engine_checks import run_everywhere
from small_programs import clipping_program, with_tallies
from tallied_models import KERNELS, calls_of

import octavo
from octavo.engines.reference.engine import ReferenceEngine
from octavo.program.tallies import FULL
from octavo.program.verify import verify


@pytest.mark.parametrize(("floor", "ceiling"), [(-1000, 1000), (0, 1000), (-1000, 255), (-3, 260)])
def test_a_tally_sums_what_each_sample_loses_within_its_limits(floor, ceiling):
    program, rng = clipping_program(floor, ceiling, allowance=3000), np.random.default_rng(0)
    calls = [[rng.integers(-20, 280, (3, n), np.int32)] for n in (1, 15, 64, 100, 2500)]
    calls += [[np.array([[2**31 - 1, -(2**31)], [0, 255]], np.int32)]]
    for (x,) in calls:
        lost = np.abs(x.clip(floor, ceiling) - x.clip(0, 255)).sum(1)
        sums = ReferenceEngine(program)._execute([x])[-1]
        np.testing.assert_array_equal(sums, np.where(lost > 3000, FULL, lost))
    run_everywhere(program, *calls)


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_counts_each_clipped_value_once(name):
    torch.manual_seed(0)
    program, calls = with_tallies(*KERNELS[name]()), calls_of(name)
    sums = ReferenceEngine(program)._execute(calls[0])[-1]
    assert (sums > 0).sum() >= len(calls[0][0]) and sums.max() < FULL
    run_everywhere(program, *calls)


def test_a_program_that_cannot_recompute_refuses():
    engine = ReferenceEngine(replace(clipping_program(0, 999, 10), recomputation=None))
    assert engine(np.array([[265]], np.int32)) == 255
    with pytest.raises(octavo.OctavoError, match="layer are outside their calibrated range"):
        engine(np.array([[266]], np.int32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"period": 0}, "less than 1"),
        (lambda x: {"allowance": 2**30}, "less than"),
        (lambda x: {"floor": -(2**31)}, "limits do not fit"),
        (lambda x: {"slots": replace(x.slots, buffer="input.0")}, "no buffer"),
        (lambda x: {"slots": replace(x.slots, offset=1)}, "less than"),
    ],
)
def test_a_malformed_tally_is_refused(change, message):
    program = clipping_program(0, 999, 10)
    ((store,),) = (step.stores for step in program.steps)
    store = replace(store, tally=replace(store.tally, **change(store.tally)))
    with pytest.raises(octavo.OctavoError, match=message):
        verify(replace(program, steps=(replace(program.steps[0], stores=(store,)),)))


def test_tallies_must_match_their_buffer():
    program = clipping_program(0, 999, 10)
    with pytest.raises(octavo.OctavoError, match="tallies do not match"):
        verify(replace(program, tallies=replace(program.tallies, shape=(1,))))
