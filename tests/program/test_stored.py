"""A loaded model holds each weight once, and outlives its file."""

import copy
import os
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from small_programs import everything, linear_program

import octavo
from octavo.engines.loading import create_engine
from octavo.program.encoding import encode
from octavo.program.file import write_program

X = np.arange(2048).astype(np.uint8).reshape(2, 1024)


@pytest.fixture
def saved(tmp_path):
    write_program(linear_program(2048, 1024), tmp_path / "model")
    return tmp_path / "model"


def test_plain_weights_leave_memory_and_the_file_is_closed_with_the_engine(saved):
    octavo.load(saved)
    descriptors = len(os.listdir("/dev/fd"))
    tracemalloc.start()
    engine = octavo.load(saved)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < saved.stat().st_size / 2
    del engine
    assert len(os.listdir("/dev/fd")) == descriptors


@pytest.mark.parametrize("change", [os.unlink, lambda x: write_program(linear_program(9, 9), x)])
def test_an_engine_can_be_pickled_after_its_file_is_deleted_or_saved_over(saved, change):
    engine = octavo.load(saved)
    change(saved)
    expected = create_engine(linear_program(2048, 1024), "reference")(X)
    for twin in (engine, pickle.loads(pickle.dumps(engine))):
        np.testing.assert_array_equal(twin(X), expected)


@pytest.mark.parametrize("change", [lambda data: b"", lambda data: data[:-9] + bytes(9)])
def test_overwriting_the_file_changes_no_answer(saved, change):
    engine = octavo.load(saved)
    expected = engine(X)
    saved.write_bytes(change(saved.read_bytes()))
    for twin in (engine, copy.deepcopy(engine)):
        np.testing.assert_array_equal(twin(X), expected)
    with pytest.raises(octavo.OctavoError, match="was overwritten"):
        pickle.dumps(engine)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_program_is_copied_whole_however_long_its_expressions(clone):
    program = linear_program(3, 4)
    (step,) = program.steps
    value = step.store.value
    for _ in range(2000):
        value = value + 1
    long = replace(program, steps=(replace(step, store=replace(step.store, value=value)),))
    for original in (long, everything()):
        assert encode(clone(original)) == encode(original)
