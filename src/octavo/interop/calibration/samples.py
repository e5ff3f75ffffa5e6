"""Read a calibration path, whatever its kind. Needs neither torch nor the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from octavo.errors import OctavoError
from octavo.interop.calibration.arrays import read_arrays
from octavo.interop.calibration.images import IMAGE_SUFFIXES, find_images
from octavo.interop.calibration.texts import read_texts


@dataclass(frozen=True)
class Texts:
    """Each row is one text or a pair."""

    rows: list[tuple[str, ...]]

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Images:
    files: list[Path]

    def __len__(self) -> int:
        return len(self.files)


@dataclass(frozen=True)
class Arrays:
    """The first axis of each array counts the samples."""

    named: dict[str, np.ndarray]
    is_chosen: bool = False
    """Whether the user chose them, and their order."""

    def __len__(self) -> int:
        return len(next(iter(self.named.values())))


Samples: TypeAlias = Texts | Images | Arrays


def read_samples(path: Path, columns: Sequence[str] = (), limit: int | None = None) -> Samples:
    """At most `limit` samples, at even steps: files are often sorted by class or by topic."""
    try:
        if path.is_dir():
            if columns:
                raise OctavoError(f"{path} is a folder, which has no columns. Leave out --column.")
            files = find_images(path)
            return Images([files[i] for i in _spread(len(files), limit)])
        if path.suffix.lower() in IMAGE_SUFFIXES:
            raise OctavoError(f"{path} is a single image. Give a folder of images.")
        if path.suffix.lower() in (".npz", ".npy"):
            whole = Arrays(read_arrays(path, columns))
            chosen = _spread(len(whole), limit)
            return Arrays({name: x[chosen] for name, x in whole.named.items()}, bool(columns))
        rows = read_texts(path, columns)
        return Texts([rows[i] for i in _spread(len(rows), limit)])
    except OSError as error:
        raise OctavoError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. "
            "Give a text file, a table, a folder of images or an .npz file."
        ) from error


def _spread(count: int, limit: int | None) -> list[int]:
    taken = min(count, limit or count)
    return [i * count // taken for i in range(taken)]
