"""A progress line on stderr, for work that turns out to be long."""

import sys
import time
from typing import Any

_PATIENCE = 2.0
_LOG_INTERVAL = 5.0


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
        elif sys.stderr.isatty() or "ipykernel" in sys.modules:
            from tqdm import tqdm

            self._bar = tqdm(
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
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()


SILENT = Progress("", show=False)
