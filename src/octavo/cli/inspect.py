"""`octavo inspect`"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.table import Table

from octavo.cli.terminal import show
from octavo.program.dims import Shape
from octavo.program.file import read_program
from octavo.program.plain_text import printable
from octavo.program.program import Program
from octavo.report.decisions import Report
from octavo.report.text import rich_details

LABELS_SHOWN = 4


def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A saved Octavo model.")],
    details: Annotated[
        bool, typer.Option("--details", help="Show every layer, and the reason for its precision.")
    ] = False,
    steps: Annotated[
        bool, typer.Option("--steps", help="List the steps with their expressions instead.")
    ] = False,
) -> None:
    """Show a saved model's source, inputs, outputs and report."""
    program = read_program(file)
    if steps:
        print(program)  # As it is: wrapped lines would be harder to read and to search.
    if steps and not details:
        return
    report = [Report.from_data(program.metadata["report"])] if "report" in program.metadata else []
    show(_overview(program, file), "", *(map(rich_details, report) if details else report))


def _overview(program: Program, file: Path) -> Table:
    interface, metadata = program.interface, program.metadata
    outputs = zip(interface.signature.output_names, program.outputs, strict=False)
    facts: dict[str, Iterable[object]] = {
        "File": [f"{file} ({decimal(file.stat().st_size)}, {len(program.steps)} steps)"],
        "Source": [metadata.get("source", "")],
        "Calibration": [metadata.get("calibration", "")],
        "Text": _settings(metadata.get("text")),
        "Inputs": (_tensor(x.name, x.dtype, x.shape) for x in interface.inputs),
        "Outputs": (_tensor(name, x.dtype, x.shape) for name, x in outputs),
        "Labels": [_labels(metadata.get("labels"))],
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for heading, lines in facts.items():
        if text := "\n".join(printable(str(line)) for line in lines):
            table.add_row(heading, text)
    return table


def _tensor(name: str, dtype: str, shape: Shape) -> str:
    sizes = (
        "any" if str(size) == f"{name}.shape[{axis}]" else str(size)
        for axis, size in enumerate(shape)
    )
    return f"{name}: {dtype} [{', '.join(sizes)}]"


def _settings(settings: object) -> list[str]:
    return [f"{name}: {x!r}" for name, x in settings.items()] if isinstance(settings, dict) else []


def _labels(labels: object) -> str:
    if not isinstance(labels, list):
        return ""
    rest = f"; ... ({len(labels)} in all)" if len(labels) > LABELS_SHOWN else ""
    return "; ".join(map(str, labels[:LABELS_SHOWN])) + rest
