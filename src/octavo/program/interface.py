"""What a model takes: its flat inputs, the sizes that it accepts, and its Python signature."""

import math
from dataclasses import dataclass

from octavo.program.dims import Condition, Shape
from octavo.program.signature import Signature


@dataclass(frozen=True)
class Input:
    """One input tensor. A free axis is a bare symbol where it first appears.

    It is refused if a value lies outside `lowest..highest`, or if none is as large as `faintest`.
    `mean` and `deviation` are those of calibration, for making up an input to time the model on.
    """

    name: str
    dtype: str
    shape: Shape
    lowest: float = -math.inf
    highest: float = math.inf
    faintest: float = 0.0
    mean: float = 0.0
    deviation: float = 1.0


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Input, ...]
    conditions: tuple[Condition, ...]
    signature: Signature
