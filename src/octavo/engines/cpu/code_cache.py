"""Object code on disk. The cache only saves time, so whatever goes wrong with it is a miss."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

MOST_ENTRIES = 20_000  # About 100 MB.
_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("OCTAVO_CACHE_DIR"):
        return Path(chosen) / "kernels"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "octavo" / "kernels"


def fetch(key: str) -> bytes | None:
    try:
        with _private_folder() as folder, open(os.open(key, os.O_RDONLY, dir_fd=folder), "rb") as f:
            content = f.read()
    except (OSError, RuntimeError):
        return None
    digest, code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return code if digest == _digest(key, code) else None


def keep(key: str, code: bytes) -> None:
    """An entry appears whole or not at all, so several processes may write it at once."""
    draft, flags = f"{os.urandom(16).hex()}.tmp", os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with contextlib.suppress(OSError, RuntimeError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with _private_folder() as folder:
            try:
                with open(os.open(draft, flags, 0o600, dir_fd=folder), "wb") as file:
                    file.write(_digest(key, code) + code)
                os.replace(draft, key, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                os.unlink(draft, dir_fd=folder)
            _trim_once(cache_folder())


@contextlib.contextmanager
def _private_folder() -> Iterator[int]:
    """The cache holds code that will be run, so nobody else may be able to write to it.

    It is used through the descriptor that was checked, since its path could be swapped.
    """
    folder = os.open(cache_folder(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        status = os.fstat(folder)
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError("the cache is not private")
        yield folder
    finally:
        os.close(folder)


@functools.cache
def _trim_once(folder: Path) -> None:
    """Drop the older half of a full cache. Only names that `keep` gives are touched."""
    if len(os.listdir(folder)) > MOST_ENTRIES:
        entries = sorted(folder.glob("[0-9a-f]" * 32 + "*"), key=lambda path: path.stat().st_mtime)
        for path in entries[: -MOST_ENTRIES // 2]:
            path.unlink(missing_ok=True)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
