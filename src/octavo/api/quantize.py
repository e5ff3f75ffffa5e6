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

from octavo.accuracy.policy import WORST_BELOW_DB, Goal
from octavo.api.assembly import Assembly
from octavo.api.batches import Calibration
from octavo.api.distributed import Ranks, calibrate_together
from octavo.api.hosts import open_host
from octavo.api.quantized import QuantizedModel
from octavo.api.reporting import Measurement
from octavo.api.stages import (
    Staged,
    calibrate,
    check_floor,
    convert,
    convert_and_measure,
    graphs_of,
    prepare,
    refine_for,
    takes,
)
from octavo.config.backend import BackendConfig
from octavo.config.qconfig import QConfig, QConfigMapping
from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.subject import as_module

# What the guard aims for beyond its floors, each time that the compiled model falls short of them.
_MARGINS_DB = (1.0, 6.0, 15.0, math.inf)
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
        finish = partial(_finish, progress, network, Goal(min_sqnr_db), has_qconfig=bool(qconfig))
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
            if len(graphs_of(prepared)) == 1:  # Or a graph might lose all of its batches.
                data.offer(call)
        else:
            data.kept.append(call)
            prepared = start()
    progress.remove_task(task)
    return prepared, data


def _finish(
    progress: Progress,
    model: nn.Module,
    goal: Goal,
    calibrated: Callable[[], tuple[Staged, Calibration]],
    has_qconfig: bool,
) -> QuantizedModel:
    """Refine and compile, again with a higher aim while the compiled model is below a floor."""
    prepared, data = calibrated()
    task = progress.add_task("", total=None)
    # Each part is guarded alone, and their errors add up. Only the whole shows by how much.
    parts = len(prepared.paths) if isinstance(prepared, Assembly) else 1
    may_give_up, first = has_qconfig and goal.min_sqnr_db is None, None
    for margin_db in (*_MARGINS_DB, None):
        progress.update(task, description="Refining")
        refined = refine_for(goal, prepared, data, model)
        progress.update(task, description="Compiling")
        fast, measured = convert_and_measure(refined)
        if measured is None or (lack_db := measured.lack_db(goal.floor_db)) <= 0:
            return fast
        if may_give_up and first is None:
            first = refined
            if any(graph.meta.get("is_held_back") for graph in graphs_of(refined)):
                return fast
        is_all_float = all(x.precision == "float" for x in fast.report.layers)
        if margin_db is None or is_all_float:
            break
        # In a very sensitive model the guard's graph and the engine round differently enough to
        # differ by some dB, so the same request would give the same model.
        gap_db = max(10 * math.log10(max(1, parts)), min(lack_db, _MOST_GAP_DB))
        goal = goal._replace(extra_db=gap_db + margin_db)
        del refined, fast
    assert measured is not None
    if first is None or is_all_float:
        raise _out_of_reach(measured, goal, is_all_float)
    for graph in graphs_of(first):
        graph.meta["is_held_back"] = True
    return convert(first)


def _out_of_reach(measured: Measurement, goal: Goal, is_all_float: bool) -> OctavoError:
    asked = "the floor" if goal.min_sqnr_db is None else "min_sqnr_db"
    figures = (
        f"The quantized model reaches {measured.sqnr_db:.1f} dB, and {measured.worst_db:.1f} in "
        f"its worst sample or part, but {asked} is {goal.floor_db:g}, and "
        f"{goal.floor_db - WORST_BELOW_DB:g} for the worst."
    )
    if not is_all_float:
        return OctavoError(f"{figures} Lower it, or leave more layers to Octavo in the qconfig.")
    return OctavoError(
        f"{figures} All its layers are in float32, so the model itself magnifies the last bits of "
        "its floats. If it is in half precision, give model.float(). Otherwise lower min_sqnr_db."
    )


@contextmanager
def _progress() -> Iterator[Progress]:
    console = Console(file=sys.stderr)
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    shown = console.is_terminal and sys.stderr.isatty()
    settings = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, disable=not shown, **settings) as progress:  # type: ignore[arg-type]
        yield progress
