"""The public stages in order, in one call."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from torch import nn

from octavo.accuracy.policy import BELOW_FLOOR, FLOOR_DB
from octavo.api.assembly import Assembly
from octavo.api.batches import Calibration
from octavo.api.distributed import Ranks, calibrate_together
from octavo.api.hosts import open_host
from octavo.api.quantized import QuantizedModel
from octavo.api.stages import Staged, calibrate, check_floor, convert, prepare, refine, takes
from octavo.config.backend import BackendConfig
from octavo.config.qconfig import QConfig, QConfigMapping
from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.subject import as_module

# What `refine` is asked for beyond the floor, each time that the lowered model falls short of it.
_MARGINS_DB = (1.0, 6.0, 15.0, 40.0)
_MOST_GAP_DB = 6.0


def quantize(
    model: Any,
    calibration: Any,
    *,
    qconfig: QConfig | QConfigMapping | None = None,
    backend: str | BackendConfig = "cpu",
    min_sqnr_db: float | None = None,
    distributed: Any = False,
) -> Any:
    """Turn `model` into a fast int8 module that is called like it.

    `calibration` is an iterable of typical batches: tensors, tuples of positional arguments or
    mappings of keyword arguments. `min_sqnr_db` is a floor for every float output. The model and
    the batches are left as they are.

    A Hugging Face pipeline or a model of sentence-transformers takes a list of its own inputs, such
    as sentences, and the result is of its class.

    With `distributed`, which is True or a process group, every rank calls this with its own shard
    of the batches, and all get the same model.
    """
    check_floor(min_sqnr_db)
    network, batches, install = open_host(model, calibration)
    network = as_module(network)

    def prepare_for(calls: Sequence[Call]) -> Staged:
        return prepare(network, calls[0], qconfig, backend, other_batches=calls[1:])

    with _progress() as progress:
        finish = partial(_finish, progress, min_sqnr_db, has_qconfig=bool(qconfig))
        if distributed is False or distributed is None:
            return install(finish(partial(_calibrated, progress, network, batches, prepare_for)))
        ranks = Ranks(None if distributed is True else distributed)
        calibrated = calibrate_together(ranks, network, batches, prepare_for)
        return install(ranks.from_the_first(lambda: finish(lambda: calibrated)))


def _calibrated(
    progress: Progress,
    model: nn.Module,
    batches: Any,
    prepare_for: Callable[[Sequence[Call]], Staged],
) -> tuple[Staged, Calibration]:
    task = progress.add_task("Reading batches", total=None)
    data = Calibration(Forward.of(model), batches)

    def start() -> Staged:
        progress.update(task, description="Capturing")
        prepared = prepare_for(data.kept)
        progress.update(task, description="Calibrating")
        calibrate(prepared, progress.track(data.kept, task_id=task))
        return prepared

    prepared = start()
    for call in data.rest:
        if takes(prepared, call):
            calibrate(prepared, [call])
        else:
            data.kept.append(call)
            prepared = start()
    progress.remove_task(task)
    return prepared, data


def _finish(
    progress: Progress,
    min_sqnr_db: float | None,
    calibrated: Callable[[], tuple[Staged, Calibration]],
    has_qconfig: bool,
) -> QuantizedModel:
    """Refine and compile, again with a higher floor if the compiled model falls short."""
    prepared, data = calibrated()
    task = progress.add_task("", total=None)
    # Each part is guarded alone, and their errors add up. Only the whole shows by how much.
    parts = len(prepared.paths) if isinstance(prepared, Assembly) else 1
    is_in_parts = isinstance(prepared, Assembly) and not prepared.is_whole
    wanted = FLOOR_DB if min_sqnr_db is None and not has_qconfig else min_sqnr_db
    floor, margins = min_sqnr_db, list(_MARGINS_DB)
    while True:
        progress.update(task, description="Refining")
        refined = refine(prepared, data, floor)
        if wanted is None:
            del prepared
        progress.update(task, description="Compiling")
        fast = convert(refined)
        reached = fast.report.sqnr_db
        if wanted is None or reached is None or reached >= wanted:
            return fast
        guard_gave_up = floor is None and any(BELOW_FLOOR in note for note in fast.report.notes)
        if (guard_gave_up and not is_in_parts) or (not margins and min_sqnr_db is None):
            return fast
        if not margins:
            raise OctavoError(
                f"The quantized model reaches {reached:.1f} dB, but min_sqnr_db is "
                f"{wanted:g}. Lower it, or leave more layers to Octavo in the qconfig."
            )
        # In a very sensitive model the guard's graph and the engine round differently enough to
        # differ by some dB, so the same request would give the same model.
        gap = 10 * math.log10(max(1, parts)) if is_in_parts else min(wanted - reached, _MOST_GAP_DB)
        floor = wanted + gap + margins.pop(0)
        del refined, fast


@contextmanager
def _progress() -> Iterator[Progress]:
    console = Console(file=sys.stderr)  # Not looked up later: capture silences stderr for a while.
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    shown = console.is_terminal and sys.stderr.isatty()
    with Progress(*columns, console=console, transient=True, disable=not shown) as progress:
        yield progress
