"""What a model takes: its flat inputs, the sizes that it accepts, and its Python signature."""

from dataclasses import dataclass

from octavo.program.dims import Condition, Shape
from octavo.program.signature import Signature


@dataclass(frozen=True)
class Input:
    """One input tensor. A free axis is a bare symbol where it first appears."""

    name: str
    dtype: str
    shape: Shape


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Input, ...]
    conditions: tuple[Condition, ...]
    signature: Signature
