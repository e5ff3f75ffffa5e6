"""Ready-made model inputs in a NumPy file."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from octavo.errors import OctavoError
from octavo.interop.calibration.columns import find_columns, no_such_column


def read_arrays(path: Path, columns: Sequence[str]) -> dict[str, np.ndarray]:
    """The arrays of an .npz file, or only those in `columns`. An .npy file gives `arr_0`."""
    try:
        with path.open("rb") as file:
            # A lone array is mapped, since only some of its rows are wanted.
            is_lone = file.peek().startswith(np.lib.format.MAGIC_PREFIX)
            content = np.load(path, mmap_mode="r") if is_lone else np.load(file, allow_pickle=False)
            stored = {"arr_0": content} if isinstance(content, np.ndarray) else content
            arrays = {name: np.asarray(stored[name]) for name in _choose([*stored], columns, path)}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise OctavoError(
            f"{path} is damaged, or holds something other than arrays of numbers. "
            "Write it with numpy.savez, padding the samples to one shape."
        ) from error
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or array.ndim == 0:
            raise OctavoError(
                f"{path}: {name} is {array.dtype} of shape {array.shape}, not numbers with one "
                "sample a row. Name the arrays to use with --column."
            )
    counts = {name: len(array) for name, array in arrays.items()}
    if not any(counts.values()):
        raise OctavoError(f"{path} holds no samples. Save some typical inputs of the model in it.")
    if len(set(counts.values())) > 1:
        listing = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise OctavoError(
            f"The arrays in {path} differ in their number of samples: {listing}. "
            "Put the samples on the first axis of each, or name the arrays to use with --column."
        )
    return arrays


def _choose(names: list[str], columns: Sequence[str], path: Path) -> list[str]:
    if not columns:
        return names
    indices = find_columns(names, columns)
    if indices is None:
        raise no_such_column(path, names, columns)
    return [names[index] for index in indices]
