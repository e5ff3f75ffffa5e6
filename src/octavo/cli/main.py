"""The `octavo` command. Each subcommand has a file, and imports torch only once it needs it."""

import io
import sys
from typing import Annotated

import typer

import octavo
from octavo.cli.bench import bench
from octavo.cli.compare import compare
from octavo.cli.devices import devices
from octavo.cli.export import export
from octavo.cli.inspect import inspect
from octavo.cli.profile import profile
from octavo.cli.quantize import quantize
from octavo.cli.terminal import say
from octavo.errors import OctavoError

app = typer.Typer(
    help="Turn a PyTorch model into a fast int8 model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(quantize)
app.command()(inspect)
app.command()(compare)
app.command()(profile)
app.command()(export)
app.command()(bench)
app.command()(devices)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"octavo {octavo.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="octavo")
    except OctavoError as error:
        say(f"Error: {error}")
        sys.exit(1)
