"""Ignore the warnings of one thread. `warnings.catch_warnings` would ignore those of all."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from octavo.graph.capture.scopes import Scope, do_nothing


class _ByThread(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _silent.has_this_thread


class _FromSilentThread(Warning, metaclass=_ByThread):
    """To a silent thread, this is the base of every category."""


_FILTER = ("ignore", None, _FromSilentThread, None, 0)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Nor can the code inside change the filters."""
    with _silent:
        filters: Any = warnings.filters
        if filters[:1] != [_FILTER]:
            filters.insert(0, _FILTER)
        yield


@contextmanager
def _fixed_filters() -> Iterator[None]:
    first = warnings.filters
    try:
        with (
            _silent.override(warnings, "filterwarnings", do_nothing),
            _silent.override(warnings, "simplefilter", do_nothing),
            _silent.override(warnings.catch_warnings, "__enter__", lambda self: []),
            _silent.override(warnings.catch_warnings, "__exit__", do_nothing),
        ):
            yield
    finally:
        filters: Any
        for filters in (first, warnings.filters):  # Another thread may have put a copy in place.
            while _FILTER in filters:
                filters.remove(_FILTER)


_silent = Scope(_fixed_filters)
