"""The unit in which durations and frequencies are shown."""

from typing import Any, NamedTuple

import numpy as np

from statefit.data.records import Data
from statefit.data.timing import MONTH

_CALENDAR = {"year": 12 * MONTH, "month": MONTH, "day": 86400.0, "hour": 3600.0, "minute": 60.0}


class TimeUnit(NamedTuple):
    name: str
    size: float = 1.0
    """In the model's own unit."""

    @classmethod
    def of(cls, data: Data | None, model: Any = None) -> "TimeUnit":
        """Dates count in seconds, which would hide that a time constant is three days."""
        if data is None:
            return cls("time unit")
        if not data.timed:
            return cls("sample" if getattr(model, "dt", 1) == 1 else "time unit")
        first = data.records[0]
        if first.time is None or dates_of(first.index) is None:
            return cls("time unit")
        step = data.dt or float(np.ptp(first.time)) / len(first)
        fitting = (cls(name, size) for name, size in _CALENDAR.items() if size <= 2.5 * step)
        return next(fitting, cls("second"))

    def duration(self, time: float) -> str:
        number = f"{time / self.size:.4g}"
        return f"{number} {self.name}{'' if number == '1' else 's'}"

    def times(self, heading: str, values: Any) -> dict[str, Any]:
        """A column of a table. Its heading names the unit, unless that is the model's own."""
        return {heading + f" ({self.name}s)" * (self.size != 1): values / self.size}

    def rates(self, heading: str, values: Any) -> dict[str, Any]:
        """Like `times`, for values per unit time."""
        return {heading + f" (per {self.name})" * (self.size != 1): values * self.size}


def dates_of(index: Any) -> Any:
    """A pandas index as dates, or None if it holds none."""
    index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
    return index if hasattr(index, "tz") else None
