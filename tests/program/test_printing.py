"""`str(program)`."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from small_programs import everything, linear_program

from octavo.program.builder import ProgramBuilder
from octavo.program.dims import symbol
from octavo.program.expr import apply, gather, load
from octavo.program.file import read_program
from octavo.program.interface import Input
from octavo.program.steps import Loop, Scatter, Step, Store, has_tally
from octavo.program.views import dense, positions

ROWS = symbol("x.shape[0]")
SHAPE = ROWS, 4
X = dense("input.0", "float32", SHAPE)
PINNED = sorted(Path(__file__).parent.glob("*.safetensors"))


def loop_of(value, name="layer"):
    builder = ProgramBuilder((Input("x", "float32", SHAPE),))
    output = builder.temporary(value.dtype, SHAPE)
    builder.steps.append(Loop(name, SHAPE, (Store(output, value),)))
    return builder.finish([output])


def test_shared_values_and_reductions_are_named():
    x = load(X)
    centred = x - apply("sum", x) / 4
    assert str(loop_of(centred * centred + 0.1)).splitlines() == [
        "size s0 = x.shape[0]",
        "input.0 = x: float32[s0, 4]",
        "",
        "step 0: loop layer",
        "  for i, j in [s0, 4]:",
        "    v0 = input.0[4*i + j]",
        "    v1 = sum(v0)",
        "    v2 = v0 - v1 / 4.0",
        "    temporary.0[4*i + j]: float32 = v2 * v2 + 0.1",
        "",
        "return output = temporary.0: float32[s0, 4]",
    ]


@pytest.mark.parametrize(
    "text",
    ["a - (b - c)", "a - b - c", "(a + b) * c", "a + (b + c)", "(a < b) & (b <= c)", "a / (b * c)"],
)
def test_brackets_are_those_that_python_needs(text):
    values = {name: load(dense(name, "float32", ()).expand(SHAPE)) for name in "abc"}
    *_, line = (x for x in str(loop_of(eval(text, values))).splitlines() if x.startswith("    "))
    assert line.partition(" = ")[2].replace("[0]", "").replace("v0", "b") == text


def test_a_gather_shows_its_index():
    table = replace(X, shape=(*SHAPE, 7), strides=(0, 1, 4), offset=2)
    value = gather(table, [load(positions(SHAPE, 0)) + 1])
    assert "= input.0[j + 4*(i + 1) + 2]" in str(loop_of(value))


def test_a_deep_and_much_shared_expression_stays_short():
    value = load(X)
    for _ in range(1500):
        value = value * value + 1
    for _ in range(1500):
        value = value + 1
    lines = str(loop_of(value)).splitlines()
    assert len(lines) < 1700
    assert max(map(len, lines)) < 120


def test_every_kind_of_step_is_listed_with_its_operands():
    scatter = Scatter("put", positions((ROWS,), 0), X, X, accumulate=True)
    program = replace(whole := everything(), steps=(*whole.steps, scatter))
    text = str(program)
    assert {type(step) for step in program.steps} == set(get_args(Step))
    for number, step in enumerate(program.steps):
        assert f"\nstep {number}: {step.kind}" in text
    assert all(name in text for name in (*program.constants, *program.temporaries))
    assert "weight constant.0: int8[3, 4]" in str(linear_program(3, 4))


@pytest.mark.parametrize("path", PINNED, ids=lambda path: path.stem)
def test_files_of_every_format_are_listed(path):
    program = read_program(path)
    first, _, second = str(program).partition("\nrecomputation, for each ")
    assert first.count("\nstep ") == len(program.steps)
    assert first.count("tally into") == sum(map(has_tally, program.steps))
    again = program.recomputation.steps if program.recomputation else ()
    assert second.count("\nstep ") == len(again)


def test_names_cannot_steer_the_terminal_or_forge_a_line():
    name = "a\x1b[2J\nstep 9: \u202e"
    value = load(replace(X, buffer=name, offset=symbol(name)))
    program = replace(loop_of(value, name), constants={name: np.zeros(4, "float32")})
    text = str(program)
    assert text.count(r"a\x1b[2J\nstep 9: \u202e") == 3
    assert all(line.isprintable() for line in text.split("\n"))
    assert "\nstep 9" not in text
