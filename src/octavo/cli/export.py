"""`octavo export`"""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

import octavo
from octavo.cli.terminal import say
from octavo.errors import OctavoError
from octavo.interop.onnx.file import ONNX_FILE
from octavo.program.file import read_program
from octavo.writing import check_writable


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
    verify: Annotated[
        bool, typer.Option(help="Run the file against the model, if ONNX Runtime is installed.")
    ] = True,
) -> None:
    """Write a saved model as ONNX."""
    if output.suffix.lower() != ".onnx":
        raise OctavoError(f"The name {output} does not end in .onnx. Choose one that does.")
    check_writable(output, ONNX_FILE)
    read_program(file)  # A bad file is refused before torch is imported, which takes seconds.
    say(f"Exporting {file}")
    octavo.export_onnx(file, output, plain=plain, verify=verify)
    say(f"Wrote {output} ({decimal(output.stat().st_size)})")
