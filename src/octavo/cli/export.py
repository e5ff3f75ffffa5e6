"""`octavo export`"""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

import octavo
from octavo.cli.output import check_writable
from octavo.cli.terminal import say
from octavo.errors import OctavoError
from octavo.program.file import read_program


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A saved Octavo model.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")
    ],
    plain: Annotated[
        bool,
        typer.Option(
            "--plain", help="Keep each layer a bare Q/DQ pattern. Wrong on x86 without VNNI."
        ),
    ] = False,
) -> None:
    """Write a saved model as ONNX."""
    check_writable(output, "model.onnx")
    if output.suffix.lower() != ".onnx":  # So that it cannot be the model, or other weights.
        raise OctavoError(f"The name {output} does not end in .onnx. Choose one that does.")
    read_program(file)  # A bad file is refused before torch is imported, which takes seconds.
    say(f"Exporting {file}")
    octavo.export_onnx(file, output, plain=plain)
    say(f"Wrote {output} ({decimal(output.stat().st_size)})")
