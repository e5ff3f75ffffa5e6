"""The options with which `octavo profile` and `octavo bench` choose a model's inputs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from octavo.cli.terminal import say
from octavo.engines.engine import Engine
from octavo.errors import OctavoError
from octavo.profiling.inputs import invent_inputs, read_inputs

InputOption = Annotated[
    Path | None,
    typer.Option(
        "--input", metavar="FILE", help="An .npz or .npy file with the inputs of one call."
    ),
]


def choose_inputs(engine: Engine, file: Path | None, shapes: Sequence[str]) -> list[np.ndarray]:
    if file and shapes:
        raise OctavoError("--input and --shape both set the inputs' shapes. Give one of them.")
    if file:
        return read_inputs(file, engine.program.interface.inputs)
    named = (text.rpartition("=") for text in shapes)
    inputs = invent_inputs(engine, [(name.strip(), parse_sizes(sizes)) for name, _, sizes in named])
    say("Timing made-up inputs. Give real ones with --input, or other sizes with --shape.")
    return inputs


def parse_sizes(text: str) -> tuple[int, ...]:
    parts = re.split(r"\s*[,xX]\s*|\s+", text.strip("()[], "))
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", part) for part in parts):
        raise OctavoError(f"{text!r} is not a shape. Give sizes of 1 or more, such as 8,128.")
    return tuple(map(int, parts))


def check_seconds(seconds: float) -> float:
    if not 0 < seconds < float("inf"):
        raise OctavoError(f"--seconds is {seconds}. Give a time above 0.")
    return seconds
