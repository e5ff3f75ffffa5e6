"""Results go to standard output, and progress and errors to standard error."""

import sys

from rich.console import Console, RenderableType

from octavo.program.plain_text import printable


def show(*results: RenderableType) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for result in results:
        console.print(result)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)
