"""The errors and warnings that statefit raises. Each message names the cause and the repair."""

import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_PACKAGE = os.path.dirname(__file__)
_silenced = ContextVar("silenced", default=False)


class StatefitError(Exception):
    """Base of every error that a change to the data, the model or the call can repair."""


class DataError(StatefitError, ValueError):
    """The data cannot be used as given."""


class ModelError(StatefitError, ValueError):
    """The model or an option cannot be used as given."""


class NumericalError(StatefitError, ArithmeticError):
    """A computation broke down for this model on these data."""


class StatefitWarning(UserWarning):
    """A result was produced, but there is reason to doubt it."""


def warn(message: str) -> None:
    """Warn, pointing at the first line outside statefit."""
    if _silenced.get():
        return
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StatefitWarning, stacklevel=level)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop statefit's own warnings, in this thread only."""
    token = _silenced.set(True)
    try:
        yield
    finally:
        _silenced.reset(token)


class _InOneThread:
    """Stands for a warning filter's pattern, and matches only in the thread that made it."""

    def __init__(self, pattern: str) -> None:
        self.pattern, self.thread = pattern, threading.get_ident()

    def match(self, text: str) -> bool:
        return self.thread == threading.get_ident() and bool(re.match(self.pattern, text))


@contextmanager
def ignoring(category: type[Warning] = Warning, message: str = "") -> Iterator[None]:
    """Drop other code's warnings whose start matches `message`, in this thread only.

    `warnings.catch_warnings` acts on every thread, and restores a copy of all filters, so two
    threads that overlap leave one's filter in place for good.
    """
    pattern, filters = _InOneThread(message), warnings.filters
    entry: Any = ("ignore", pattern, category, None, 0)
    filters.insert(0, entry)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        pattern.thread = 0  # for any copy of the list that was taken meanwhile
        with suppress(ValueError):
            filters.remove(entry)  # type: ignore[attr-defined]


def say(line: str) -> None:
    """Write a line of status to stderr, if there is one: a windowed program has none."""
    if sys.stderr is not None:
        with suppress(OSError, ValueError):  # full or closed
            print(line, file=sys.stderr, flush=True)
