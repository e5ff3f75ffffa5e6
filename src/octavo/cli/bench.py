"""`octavo bench`"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from octavo.bench.latency import measure_latency
from octavo.bench.results import latency_table, layer_tables
from octavo.bench.shapes import FBGEMM_SHAPES, Shape
from octavo.cli.terminal import say, show
from octavo.cli.timed_inputs import InputOption, check_seconds, choose_inputs, parse_sizes
from octavo.engines.cpu.host import cpu_name
from octavo.engines.cpu.isa import choose_isa
from octavo.engines.cpu.pool import choose_threads
from octavo.engines.loading import load
from octavo.errors import OctavoError
from octavo.profiling.inputs import describe_inputs
from octavo.program.plain_text import printable
from octavo.report.tables import Table

_LAYER_SECONDS, _MODEL_SECONDS = 0.06, 3.0
_LARGEST_MATRIX = 2**28


def bench(
    target: Annotated[
        str,
        typer.Argument(
            metavar="fc|FILE", help="fc for the fully connected layer, or a saved Octavo model."
        ),
    ],
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZES",
            help="For fc, M,N,K in place of FBGEMM's shapes. For a model, an input's shape, as "
            "8,128 or NAME=8,128. May be repeated.",
        ),
    ] = None,
    input_file: InputOption = None,
    threads: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="May be repeated. Default: 1, and all."),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help=f"The time for each figure. Default: {_LAYER_SECONDS} for fc, "
            f"{_MODEL_SECONDS:g} for a model.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Time a saved model, or the int8 fully connected layer."""
    counts = list(dict.fromkeys(map(choose_threads, threads or [1, choose_threads(None)])))
    usual = _LAYER_SECONDS if target == "fc" else _MODEL_SECONDS
    seconds = check_seconds(usual if seconds is None else seconds)
    machine = {"cpu": cpu_name(), "isa": choose_isa().name}
    if target != "fc":
        data, parts = _bench_model(Path(target), input_file, shape or (), counts, seconds)
    elif input_file:
        raise OctavoError("`octavo bench fc` makes its own inputs. Use --shape M,N,K, not --input.")
    else:
        data, parts = _bench_layers([*map(_layer_shape, shape or ())], counts, seconds)
    if as_json:
        print(json.dumps(machine | data, indent=1))
    else:
        show(", ".join(machine.values()), *parts)


def _layer_shape(text: str) -> Shape:
    sizes = parse_sizes(text)
    if len(sizes) != 3:
        raise OctavoError(f"{text!r} is not a layer's shape. Give M,N,K: rows, outputs, inputs.")
    m, n, k = sizes
    if max(m * n, m * k, n * k) > _LARGEST_MATRIX:
        raise OctavoError(f"{text} has a matrix of over 2^28 elements. Use a smaller shape.")
    return Shape(m, n, k)


def _bench_layers(
    shapes: Sequence[Shape], counts: Sequence[int], seconds: float
) -> tuple[dict[str, Any], list[str | Table]]:
    # These import torch, which takes seconds.
    from octavo.bench.fully_connected import race
    from octavo.bench.layers import installed_runtimes

    shapes, runtimes = shapes or FBGEMM_SHAPES, installed_runtimes()

    def announced(number: int, shape: Shape) -> Shape:
        say(f"Shape {number + 1} of {len(shapes)}: {shape.m},{shape.n},{shape.k}")
        return shape

    results = list(race((announced(*x) for x in enumerate(shapes)), counts, runtimes, seconds))
    rows = [asdict(x) | {"gops": x.gops, "speedup": x.speedup} for x in results]
    return {"results": rows}, layer_tables(results, list(runtimes))


def _bench_model(
    file: Path,
    input_file: Path | None,
    shapes: Sequence[str],
    counts: Sequence[int],
    seconds: float,
) -> tuple[dict[str, Any], list[str | Table]]:
    checker = load(file, "reference")  # Compiles nothing, so the first load is timed in full.
    inputs = choose_inputs(checker, input_file, shapes)
    described = describe_inputs(checker.program.interface.inputs, inputs)
    results = [measure_latency(file, inputs, threads, seconds) for threads in counts]
    data = {"inputs": described, "results": [*map(asdict, results)]}
    return data, [printable(described), "", latency_table(results)]
