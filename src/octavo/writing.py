"""How every file for the user is written: in one step, and over nothing but its own kind."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from octavo.errors import OctavoError

_START_BYTES = 4096
_STEM_LENGTH = 48  # Leaves room for endings within a name's 255 bytes.


class FileKind(NamedTuple):
    """`name` completes "it is not ...". `recognizes` tells whether Octavo wrote a file as one."""

    name: str
    recognizes: Callable[[Path], bool]


def starts_like(pattern: bytes) -> Callable[[Path], bool]:
    """Recognizes a file by its start, so that one which was cut short can be written again."""

    def recognizes(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(_START_BYTES), re.DOTALL))

    return recognizes


def check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise OctavoError(
            f"The path is of type {type(path).__name__}. Name the file by a str or a Path."
        )


def check_writable(path: str | os.PathLike[str], kind: FileKind) -> None:
    """Raise now what `replacing` would raise after slow work."""
    with _draft_folder(path, kind):
        pass


def write_file(path: str | os.PathLike[str], content: bytes, kind: FileKind) -> None:
    with replacing(path, kind) as draft:
        draft.write_bytes(content)


@contextmanager
def replacing(path: str | os.PathLike[str], kind: FileKind) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` if the block ends without an error.

    Files that are written beside the draft, and named after it, go along first. Its name is new
    each time, so they replace nothing that the old file needs.
    """
    with _draft_folder(path, kind) as (folder, target):
        draft = folder / f"{target.name[:_STEM_LENGTH]}.{os.urandom(4).hex()}"
        yield draft
        _check_replaceable(path, target, kind)  # Writing the draft may have taken minutes.
        for file in folder.iterdir():
            with file.open("rb") as written:
                if target.exists():
                    _copy_permissions(target, file)
                os.fsync(written.fileno())
        for companion in set(folder.iterdir()) - {draft}:
            companion.replace(target.with_name(companion.name))
        draft.replace(target)
    with suppress(OSError):  # So that the new name outlasts a loss of power.
        parent = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)


def remove_companions(path: str | os.PathLike[str], names: set[str]) -> None:
    """Remove those of the named files that `replacing` once put beside `path`."""
    target = Path(os.path.realpath(path))
    for name in names:
        if name.startswith(f"{target.name[:_STEM_LENGTH]}.") and Path(name).name == name:
            with suppress(OSError):
                target.with_name(name).unlink()


@contextmanager
def _draft_folder(path: str | os.PathLike[str], kind: FileKind) -> Iterator[tuple[Path, Path]]:
    """A private folder beside the file that `path` names or links to, and that file."""
    check_path(path)
    if "\0" in os.fspath(path):
        raise OctavoError(f"The path {os.fspath(path)!r} holds a NUL character. Choose another.")
    try:
        target = Path(os.path.realpath(path))
        _check_replaceable(path, target, kind)
        with tempfile.TemporaryDirectory(".tmp", ".", target.parent) as folder:
            yield Path(folder), target
    except OSError as error:
        raise OctavoError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Choose a folder that exists, is writable and has free space."
        ) from error


def _check_replaceable(path: str | os.PathLike[str], target: Path, kind: FileKind) -> None:
    if os.fspath(path).endswith(os.sep) or (os.path.exists(path) and not target.is_file()):
        raise OctavoError(f"Cannot write {path}: it is not a file. Name one.")
    if target.exists() and target.stat().st_size and not kind.recognizes(target):
        raise OctavoError(
            f"{path} exists and is not {kind.name}, so it will not be overwritten. "
            "Choose another name, or delete it first."
        )


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    for owners in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # Only root may give a file away.
            os.chown(new, *owners)
    shutil.copystat(old, new)  # The mode, and the extended attributes that hold an access list.
    os.utime(new)
