"""`octavo profile`"""

import os
from pathlib import Path
from typing import Annotated

import typer

from octavo.cli.terminal import say, show
from octavo.cli.timed_inputs import InputOption, check_seconds, choose_inputs
from octavo.engines.loading import load
from octavo.errors import OctavoError
from octavo.profiling.assembly import kernel_assembly
from octavo.profiling.measure import SECONDS, profile_call
from octavo.report.profile_files import PROFILE_FILE, view_for
from octavo.writing import FileKind, check_writable, starts_like, write_file

_ASSEMBLY_ENDINGS = (".s", ".asm")
_ASSEMBLY_FILE = FileKind("assembly by Octavo", starts_like(rb"# \w+, for \w+\n#   "))


def profile(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A saved Octavo model.")],
    input_file: InputOption = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZES",
            help="The shape of a made-up input, as 8,128 or NAME=8,128. May be repeated.",
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="cpu, vulkan, or an adapter from `octavo devices`.")
    ] = "cpu",
    threads: Annotated[int | None, typer.Option(metavar="N", help="Default: all.")] = None,
    seconds: Annotated[
        float, typer.Option(metavar="S", help="How long to time calls, with timers and without.")
    ] = SECONDS,
    output: Annotated[
        list[Path] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Also write a view: .html, .csv, .json or .trace.json. May be repeated.",
        ),
    ] = None,
    assembly: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the kernels' assembly to this .s file."),
    ] = None,
) -> None:
    """Show where a saved model's time goes, layer by layer."""
    check_seconds(seconds)
    outputs = output or []
    for path in outputs:
        view_for(path)
    if assembly and assembly.suffix.lower() not in _ASSEMBLY_ENDINGS:
        raise OctavoError(f"{assembly} is not a name for assembly. End it with .s or .asm.")
    if assembly and device != "cpu":
        raise OctavoError("Only CPU kernels have assembly. Leave out --assembly or --device.")
    sources = [file, *filter(None, [input_file])]
    for path in outputs:
        _check_output(path, PROFILE_FILE, sources)
    if assembly:
        _check_output(assembly, _ASSEMBLY_FILE, sources)

    engine = load(file, device, threads)
    inputs = choose_inputs(engine, input_file, shape or ())
    result = profile_call(engine, lambda: engine.run(inputs), seconds, file.name)
    show(result)
    for path in outputs:
        result.save(path)
        say(f"Wrote {path}")
    if assembly:
        write_file(assembly, kernel_assembly(engine).encode(), _ASSEMBLY_FILE)
        say(f"Wrote {assembly}")


def _check_output(path: Path, kind: FileKind, sources: list[Path]) -> None:
    if os.path.exists(path) and any(os.path.exists(x) and path.samefile(x) for x in sources):
        raise OctavoError(f"{path} is an input of this command. Choose another name.")
    check_writable(path, kind)
