"""Object code on disk. The cache only saves time, so whatever goes wrong with it is a miss."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("OCTAVO_CACHE_DIR"):
        return Path(chosen) / "kernels"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "octavo" / "kernels"


def fetch(key: str) -> bytes | None:
    try:
        content = (_private_folder() / key).read_bytes()
    except (OSError, RuntimeError):
        return None
    digest, code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return code if digest == _digest(key, code) else None


def keep(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        folder = _private_folder()
        with tempfile.NamedTemporaryFile(dir=folder) as draft:
            draft.write(_digest(key, code) + code)
            draft.flush()
            os.replace(draft.name, folder / key)


def _private_folder() -> Path:
    """The cache holds code that will be run, so nobody else may be able to write to it."""
    folder = cache_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is not private")
    return folder


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
