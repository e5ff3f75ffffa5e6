"""What a well-formed file may not ask for."""

from dataclasses import replace

import numpy as np
import pytest
from small_programs import linear_program, partly_filled_program

import octavo
from octavo.engines.loading import create_engine
from octavo.program import limits
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import product, symbol
from octavo.program.expr import apply, const, load
from octavo.program.file import write_program
from octavo.program.interface import Input
from octavo.program.steps import Loop, Store
from octavo.program.verify import verify
from octavo.program.views import positions


def sum_of_range(length):
    builder = ProgramBuilder([])
    value = apply("sum", load(positions((length,), 0)))
    builder.steps.append(
        Loop("", (length,), (Store(view := builder.temporary("int64", (1,)), value),))
    )
    return builder.finish([view])


def ones(size, written):
    builder = ProgramBuilder([])
    view = builder.temporary("uint8", (size,))
    store = Store(view.narrow(0, 0, written), const(1, "uint8"))
    builder.steps.append(Loop("", (written,), (store,)))
    return builder.finish([view])


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_small_model_cannot_ask_for_endless_time_or_memory(device):
    with pytest.raises(octavo.OctavoError, match=r"1\.1e\+12 operations.*OCTAVO_MAX_OPERATIONS"):
        create_engine(sum_of_range(2**39), device)()
    with pytest.raises(octavo.OctavoError, match=r"bytes of memory.*OCTAVO_MAX_MEMORY"):
        create_engine(ones(2**31, 1), device)()


@pytest.mark.parametrize("setting", ["OCTAVO_MAX_OPERATIONS", "OCTAVO_MAX_MEMORY"])
def test_a_server_can_set_the_caps(setting, monkeypatch):
    monkeypatch.setenv(setting, "1e6")
    engine = create_engine(linear_program(30, 40), threads=1)
    with pytest.raises(octavo.OctavoError, match=rf"x \(10000, 40\).*{setting}"):
        engine(np.zeros((10_000, 40), np.uint8))
    assert engine(np.zeros((2, 40), np.uint8)).shape == (2, 30)
    monkeypatch.setenv(setting, "lots")
    with pytest.raises(octavo.OctavoError, match=f"{setting} is 'lots'"):
        create_engine(linear_program(30, 40))


def test_an_output_that_is_not_filled_shows_nothing_of_the_heap():
    engine = create_engine(ones(200, 3))
    for _ in range(5):
        np.full(200, 77, np.uint8)  # NumPy hands this block out again.
        assert engine().sum() == 3


def test_a_temporary_that_is_not_filled_shows_nothing_of_an_earlier_call():
    engine = create_engine(partly_filled_program())
    assert [engine(np.ones(count, np.uint8)).sum() for count in (9, 2, 0)] == [9, 2, 0]


def test_each_size_limit_is_named():
    def refused(message, *steps):
        with pytest.raises(octavo.OctavoError, match=f"too large.*{message}"):
            verify(replace(program, steps=steps))

    def chain(length):
        value = store.value
        for _ in range(length - 1):
            value = apply("add", value, value)
        return replace(step, stores=(replace(store, value=value),))

    program = ones(1, 1)
    (step,) = program.steps
    (store,) = step.stores
    refused("50,001 steps", *[step] * (limits.MOST_STEPS + 1))
    refused("results in a step", replace(step, stores=(store,) * (limits.MOST_STORES + 1)))
    refused("nodes in an expression", chain(limits.MOST_NODES + 1))
    refused("nodes or more", *[chain(limits.MOST_NODES)] * 300)
    refused("axes", replace(step, shape=(1,) * 17))
    with pytest.raises(octavo.OctavoError, match="elements in a tensor"):
        verify(ones(limits.MOST_ELEMENTS + 1, 1))


def test_a_product_of_long_formulas_is_refused_before_it_is_expanded():
    sizes = [sum(symbol(f"{axis}.{term}") for term in range(30)) for axis in range(16)]
    with pytest.raises(octavo.OctavoError, match="too long a formula"):
        ProgramBuilder([Input("x", "uint8", (product(sizes),))])


def test_a_header_beyond_the_limit_is_neither_read_nor_written(tmp_path):
    path = tmp_path / "model"
    with pytest.raises(octavo.OctavoError, match=r"Cannot save.*header of"):
        write_program(replace(ones(1, 1), metadata={"x": "x" * limits.MOST_HEADER_BYTES}), path)
    path.write_bytes((limits.MOST_HEADER_BYTES + 1).to_bytes(8, "little") + b"{")
    with pytest.raises(octavo.OctavoError, match="header of 33,554,433 bytes"):
        octavo.load(path)
