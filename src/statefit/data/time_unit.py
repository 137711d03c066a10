"""The unit in which durations and frequencies are shown."""

from typing import Any, NamedTuple

import numpy as np

from statefit.data.metadata import HasMetadata, Metadata
from statefit.data.records import Data
from statefit.data.units import TIME_UNITS

_HERTZ = {"second": "Hz", "millisecond": "kHz", "microsecond": "MHz", "nanosecond": "GHz"}
_CALENDAR = [TIME_UNITS[symbol] for symbol in ("year", "month", "d", "h", "min")]


class TimeUnit(NamedTuple):
    name: str
    size: float = 1.0
    """In the model's own unit."""

    @classmethod
    def of(cls, data: Data | None, model: HasMetadata | None = None) -> "TimeUnit":
        """The stated unit. Dates count in seconds, which would hide that a lag is three days."""
        known = Metadata() if model is None else model.metadata
        if data is not None:
            known = known.fitted_to(data)
        if known.origin is not None and known.time_unit == "s":
            step = known.dt or 1.0
            if data is not None and data.dt is None:
                step = float(np.ptp(data.times(data.records[0]))) / len(data.records[0])
            return next((cls(*unit) for unit in _CALENDAR if unit[1] <= 2.5 * step), cls("second"))
        if known.time_unit is not None:
            return cls(TIME_UNITS[known.time_unit][0])
        counted = data is not None and not data.timed and known.dt is None
        return cls("sample" if counted else "time unit")

    @property
    def stated(self) -> bool:
        return self.name not in ("sample", "time unit")

    @property
    def frequency(self) -> str:
        """The unit of a frequency: "Hz", or as in "cycles per day"."""
        return _HERTZ.get(self.name, f"cycles per {self.name}")

    def duration(self, time: float) -> str:
        number = f"{time / self.size:.4g}"
        return f"{number} {self.name}{'' if number == '1' else 's'}"

    def times(self, heading: str, values: Any) -> dict[str, Any]:
        """A column of a table. Its heading names the unit, if one is stated."""
        return {heading + f" ({self.name}s)" * self.stated: values / self.size}

    def rates(self, heading: str, values: Any) -> dict[str, Any]:
        """Like `times`, for values per unit time."""
        return {heading + f" (per {self.name})" * self.stated: values * self.size}

    def frequencies(self, heading: str, values: Any) -> dict[str, Any]:
        """Like `rates`, for cycles per unit time."""
        if self.name in _HERTZ:
            return {f"{heading} ({self.frequency})": values * self.size}
        return self.rates(heading, values)


def dates_of(index: Any) -> Any:
    """A pandas index as dates, or None if it holds none."""
    index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
    return index if hasattr(index, "tz") else None
