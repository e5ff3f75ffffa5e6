"""Inputs for timing a saved model: read from a NumPy file, or made up to fit."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from octavo.engines.engine import Engine
from octavo.errors import OctavoError
from octavo.program.dims import evaluate, symbol_name
from octavo.program.interface import Input
from octavo.program.views import FLOATS

_USUAL_PIXELS, _USUAL_LENGTH = 224, 128
_OTHER_SIZES = (128, 64, 32, 16, 8, 4, 2, 1, 256, 512, 1024, 4096, 16384)
_BATCHES = (1, 2, 4, 8)
_MOST_ELEMENTS = 2**31
_GAINS = (1.0, 0.7, 0.5, 0.35, 0.25, 0.12)


def read_inputs(path: Path, specs: Sequence[Input]) -> list[np.ndarray]:
    """Arrays go to the inputs of their names. Unnamed arrays, or a lone one, go in order."""
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            stored = {"arr_0": content} if isinstance(content, np.ndarray) else content
            names = _match([*stored], specs, path)
            arrays = [np.asarray(stored[name]) for name in names]
    except OSError as error:
        raise OctavoError(f"Cannot read {path}: {error.strerror}. Name an .npz file.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise OctavoError(
            f"{path} is not a NumPy file of numbers. Write the inputs of one call with numpy.savez."
        ) from error
    return [_converted(array, spec) for array, spec in zip(arrays, specs, strict=True)]


def _match(names: list[str], specs: Sequence[Input], path: Path) -> list[str]:
    by_case = {name.casefold(): name for name in names}
    found = [x.name if x.name in names else by_case.get(x.name.casefold(), "") for x in specs]
    if all(found):
        return found
    if names == [f"arr_{i}" for i in range(len(specs))] or len(names) == len(specs) == 1:
        return names
    raise OctavoError(
        f"{path} holds {', '.join(names) or 'no arrays'}, but the model takes "
        f"{', '.join(x.name for x in specs)}. Save an array under each of those names."
    )


def _converted(array: np.ndarray, spec: Input) -> np.ndarray:
    """An array that would lose its meaning is left for the engine to refuse."""
    if array.dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype, copy=False)
    return converted if spec.dtype in FLOATS or np.array_equal(converted, array) else array


def invent_inputs(
    engine: Engine, shapes: Sequence[tuple[str, tuple[int, ...]]]
) -> list[np.ndarray]:
    """Floats are normal, about as large as in calibration, and all else is 1.

    The name "" stands for the first input. Sizes that `shapes` leaves open are the usual ones, or
    else the first that the model takes.
    """
    specs = engine.program.interface.inputs
    given = {name or specs[0].name: shape for name, shape in shapes}
    if len(given) < len(shapes):
        raise OctavoError(
            "--shape gives one input two shapes. Run the command once for each, or name "
            "different inputs, as NAME=8,128."
        )
    if unknown := given.keys() - {spec.name for spec in specs}:
        raise OctavoError(
            f"The model has no input named {min(unknown)}. "
            f"Use one of {', '.join(spec.name for spec in specs)}."
        )
    refusals = []
    for candidate in _candidates(specs, given):
        try:
            engine.sizes(candidate)
        except OctavoError as error:
            refusals.append(error)
        else:
            return _in_range(engine, candidate)
    raise OctavoError(f"{refusals[0]} Give a shape that the model takes with --shape.")


def _candidates(
    specs: Sequence[Input], given: Mapping[str, tuple[int, ...]]
) -> Iterator[list[tuple[int, ...]]]:
    axes = [(x, axis, symbol_name(dim)) for x in specs for axis, dim in enumerate(x.shape)]
    free = [(spec, axis, name) for spec, axis, name in reversed(axes) if name]
    fixed = {name: given[x.name][axis] for x, axis, name in free if given.get(x.name, ())[axis:]}
    for batch in _BATCHES:
        for other in (0, *_OTHER_SIZES):
            sizes = {
                name: (other or _usual(x)) if axis else batch for x, axis, name in free
            } | fixed
            yield [given.get(x.name, tuple(evaluate(dim, sizes) for dim in x.shape)) for x in specs]


def _usual(spec: Input) -> int:
    return {4: _USUAL_PIXELS, 5: 32}.get(len(spec.shape), _USUAL_LENGTH)


def _in_range(engine: Engine, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Noise has sharper edges than a photo. What left a range would time the recomputation."""
    specs = engine.program.interface.inputs
    tried = ([*map(partial(_invent, gain), specs, shapes)] for gain in _GAINS)
    return next(filter(engine.stays_in_range, tried), [*map(partial(_invent, 1), specs, shapes)])


def _invent(gain: float, spec: Input, shape: tuple[int, ...]) -> np.ndarray:
    if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
        raise OctavoError(f"{spec.name} of shape {shape} is too large to time. Use a smaller one.")
    if spec.dtype not in FLOATS:
        return np.ones(shape, spec.dtype)
    values = gain * np.random.default_rng(0).standard_normal(shape, np.float32)
    low, high = spec.lowest, spec.highest
    if math.isfinite(high - low):  # The model refuses what lies outside, or is far smaller.
        return np.asarray((low + high) / 2 + (high - low) / 10 * values.clip(-4.5, 4.5), spec.dtype)
    return np.asarray(spec.mean + spec.deviation * values.astype(spec.dtype), spec.dtype)


def describe_inputs(specs: Sequence[Input], arrays: Sequence[np.ndarray]) -> str:
    pairs = zip(specs, arrays, strict=True)
    return ", ".join(f"{spec.name} {list(array.shape)}" for spec, array in pairs)
