"""Match the columns that a user asked for to the names in a file."""

import functools
import textwrap
from collections.abc import Sequence

from octavo.errors import OctavoError

USUAL_NAMES = ("text", "sentence")


def find_columns(names: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where the wanted columns are, or a usual one if none is wanted. Exact matches come first."""
    if not wanted:
        return next(filter(None, (find_columns(names, [name]) for name in USUAL_NAMES)), None)
    folded = [_fold(name) for name in names]
    if not all(_fold(name) in folded for name in wanted):
        return None
    return [names.index(name) if name in names else folded.index(_fold(name)) for name in wanted]


def no_such_column(
    place: object, names: Sequence[str], wanted: Sequence[str], hint: str = ""
) -> OctavoError:
    missing = [name for name in wanted if find_columns(names, [name]) is None] or USUAL_NAMES
    listing = ", ".join(repr(textwrap.shorten(name, 40, placeholder="...")) for name in names[:20])
    return OctavoError(
        f"{place} has no column named {' or '.join(map(repr, missing))}. "
        f"It has {listing or 'none'}. Choose one with --column NAME{hint}."
    )


@functools.lru_cache(maxsize=1024)  # Each record of a file repeats its names.
def _fold(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()
