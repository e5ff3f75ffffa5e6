"""A saved model's constants, which may leave memory and be read from the file again."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from safetensors import SafetensorError

from octavo.errors import OctavoError

_SMALLEST_RELEASED = 1 << 14


class StoredConstants(Mapping[str, np.ndarray]):
    """An engine that has packed a weight `release`s the plain one, which only a profile, a
    pickle or the first recomputed sample needs again.

    `read` holds the file open, so it may be renamed, replaced or deleted meanwhile. `checksums`
    has the file's running checksum before and after each constant, to notice it being overwritten.
    """

    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        checksums: dict[str, tuple[int, int]],
        read: Callable[[str], np.ndarray],
        path: object,
    ) -> None:
        self._held, self._checksums, self._read, self._path = arrays, checksums, read, path

    def __getitem__(self, name: str) -> np.ndarray:
        if (array := self._held.get(name)) is None:
            before, after = self._checksums[name]
            try:
                array = self._read(name)
                if zlib.crc32(array.data, before) != after:
                    raise OSError("its checksum has changed")
            except (SafetensorError, OSError) as error:
                raise OctavoError(
                    f"{self._path} was overwritten after it was loaded. This needs its plain "
                    "weights, which are gone. Load the model again, and next time replace its "
                    "file by renaming, as `save` does."
                ) from error
            self._held[name] = array
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._checksums

    def __iter__(self) -> Iterator[str]:
        return iter(self._checksums)

    def __len__(self) -> int:
        return len(self._checksums)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            if (array := self._held.get(name)) is not None and array.nbytes >= _SMALLEST_RELEASED:
                self._held.pop(name, None)
