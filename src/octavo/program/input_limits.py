"""Refusing a float input so far from the calibrated range that the answer would be wrong."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from octavo.errors import OctavoError
from octavo.program.interface import Input

_WAY_OUT = "Scale it as the calibration data was scaled, or calibrate with inputs like it."
_waived: ContextVar[list[str] | None] = ContextVar("waived", default=None)


def has_limits(spec: Input) -> bool:
    return (spec.lowest, spec.highest, spec.faintest) != (-math.inf, math.inf, 0)


def is_within(spec: Input, low: float, high: float) -> bool:
    return not (low < spec.lowest or high > spec.highest or 0 < max(-low, high) < spec.faintest)


def check_limits(spec: Input, values: np.ndarray) -> None:
    """A NaN passes, since the step that meets it has its own message."""
    if not values.size:
        return
    low, high = float(values.min()), float(values.max())
    if is_within(spec, low, high):
        return
    if low < spec.lowest or high > spec.highest:
        problem = (
            f"far outside the calibrated range. Beyond {spec.lowest:.3g} to {spec.highest:.3g} "
            "the model would clip it"
        )
    else:
        problem = (
            f"far smaller than in calibration. With no value beyond {spec.faintest:.3g} "
            "the model would round it away"
        )
    message = f"{spec.name} holds {low:.3g} to {high:.3g}, {problem} and answer wrongly. {_WAY_OUT}"
    if (messages := _waived.get()) is None:
        raise OctavoError(message)
    messages.append(message)


@contextmanager
def limits_waived() -> Iterator[list[str]]:
    """Run such inputs all the same, and collect the messages: for measuring what they do."""
    messages: list[str] = []
    token = _waived.set(messages)
    try:
        yield messages
    finally:
        _waived.reset(token)
