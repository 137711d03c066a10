"""A progress line on stderr, for work that turns out to be long."""

import sys
import threading
import time
from functools import cache
from typing import Any

from statefit.errors import say

_PATIENCE = 2.0
_LOG_INTERVAL = 5.0


def _can_redraw() -> bool:
    try:
        return sys.stderr.isatty() or "ipykernel" in sys.modules
    except (AttributeError, ValueError):  # there is no stream, or it is closed
        return False


@cache
def _bar_type() -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        # By default tqdm leaves a thread running, and its lock fixes how processes are started.
        monitor_interval, _lock = 0, threading.RLock()

    return Bar


class Progress:
    """Counts steps. With `show=None`, nothing appears unless the work takes a few seconds."""

    def __init__(self, title: str, show: bool | None = None, total: int | None = None) -> None:
        self._title, self._total, self._count = title, total, 0
        self._due = time.monotonic() + {None: _PATIENCE, True: 0.0, False: float("inf")}[show]
        self._bar: Any = None

    def step(self, status: str = "") -> None:
        self._count += 1
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif time.monotonic() < self._due:
            return
        elif _can_redraw():
            self._bar = _bar_type()(
                desc=self._title,
                total=self._total,
                initial=self._count,
                postfix=status,
                leave=False,
            )
        else:
            # A log cannot redraw a line.
            self._due = time.monotonic() + _LOG_INTERVAL
            total = f" of {self._total}" if self._total else ""
            line = f"{self._title}: step {self._count}{total}, {status}".rstrip(", ")
            say(line)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()


SILENT = Progress("", show=False)
