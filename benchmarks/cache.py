"""Files that are slow to make and never change: the peers' models, outputs and scores."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.machine import int8_saturates
from benchmarks.workloads import Workload

DEFAULT_FOLDER = Path.home() / ".cache" / "octavo-benchmarks"
RECIPE = 1  # Raise this after a change to the samples or to a peer's settings.


@dataclass(frozen=True)
class Cache:
    folder: Path
    workload: Workload

    def entry(self, name: str, packages: tuple[str, ...], make: Callable[[Path], object]) -> Path:
        """The folder that `make` filled, with these packages' versions and this data."""
        data = self.workload.task.data
        versions = [version(package) for package in ("torch", "transformers", *packages)]
        settings = (RECIPE, versions, data and str(data.resolve()), int8_saturates())
        key = hashlib.sha256(repr(settings).encode()).hexdigest()[:10]
        entry = self.folder / self.workload.name / f"{name}-{key}"
        if not entry.exists():
            entry.parent.mkdir(parents=True, exist_ok=True)
            unfinished = Path(tempfile.mkdtemp(prefix="unfinished-", dir=entry.parent))
            try:
                make(unfinished)
                if not entry.exists():  # Another race may have made it meanwhile.
                    unfinished.rename(entry)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
        return entry
