"""Recognising a regular grid in time stamps that jitter, are rounded or skip rows."""

from dataclasses import dataclass

import numpy as np

from statefit.data import timing
from statefit.data.units import MONTH
from statefit.numerics.arrays import Array

_JITTER_RMS = 0.05
_JITTER_PEAK = 0.25
"""How far intervals may stray, in steps, on average and at worst, and still count as regular."""


@dataclass(frozen=True)
class Grid:
    slots: Array
    """The place of each stamp on the grid, from 0."""
    step: float
    """In the stamps' units; for dates, in seconds."""
    months: int = 0
    """The months in a step, if it goes by the calendar."""
    exact: bool = False
    """Whether the stamps as written already fill the grid."""

    def stamps(self, written: Array) -> Array:
        """A stamp for every slot, the skipped ones too, of the same type as those `written`."""
        if self.exact:
            return written
        every = np.arange(self.slots[-1] + 1)
        if self.months:
            first = written[0].astype("datetime64[M]")
            starts = first + every * np.timedelta64(self.months, "M")
            ends = (starts + np.timedelta64(1, "M")).astype(written.dtype) - np.timedelta64(1, "D")
            stamps = np.minimum(starts + (written - written.astype(first.dtype)).max(), ends)
            stamps[self.slots] = written
            return stamps
        if not timing.is_dated(written):
            return written[0] + every * self.step
        unit = "us" if (self.step * 1e6).is_integer() else "ns"
        ticks = np.rint(every * (self.step * (1e6 if unit == "us" else 1e9)))
        return written[0] + ticks.astype(f"timedelta64[{unit}]")


def find_grid(stamps: Array, step: float | None = None) -> Grid | None:
    """The grid that increasing stamps lie on, or None if they are truly uneven.

    Given a `step`, each interval is rounded to it, and None means that two stamps share a slot.
    """
    if len(stamps) < 2:
        return Grid(np.zeros(1, int), step) if step else None
    if step is None and (months := timing.month_counts(stamps)) is not None:
        stride = int(np.diff(months).min())
        if not (months % stride).any():
            return Grid(months // stride, stride * MONTH, stride)
    times = timing.as_times(stamps, len(stamps))
    if step is None and (even := timing.common_step([times])):
        return Grid(np.arange(len(times)), even, exact=True)
    times = times - times[0]
    intervals = np.diff(times)
    if step is not None:
        # Counting from the start suits jitter; counting each interval suits a clock that drifts.
        for slots in (np.rint(times / step).astype(int), _slots(intervals, step)):
            if np.diff(slots).min() > 0:
                return Grid(slots, step)
        return None
    typical = np.quantile(intervals, 0.25, method="lower")
    single = intervals[intervals < 1.6 * typical]
    slots = _slots(intervals, single.mean())
    counts = np.diff(slots)
    if counts.min() < 1 or np.mean(counts == 1) < 0.5:
        return None
    slope, offset = np.polyfit(slots, times, 1)
    strays = intervals / slope - counts
    jitter = np.sqrt(np.mean(strays**2)) <= _JITTER_RMS and np.abs(strays).max() <= _JITTER_PEAK
    resolution = _resolution(intervals, slope)
    if not jitter and np.ptp(times - offset - slope * slots) > 1.1 * resolution:
        return None
    return Grid(slots, timing.simplest_step(slope, np.ptp(times - slope * slots) / slots[-1]))


def _slots(intervals: Array, step: float) -> Array:
    return np.concatenate([[0], np.cumsum(np.rint(intervals / step))]).astype(int)


def _resolution(intervals: Array, step: float) -> float:
    """The last decimal place of the stamps, if it is fine enough to leave the grid visible."""
    place = 10.0 ** np.floor(np.log10(step / 2))
    ticks = intervals / place
    return place if np.abs(ticks - np.rint(ticks)).max() < 1e-3 else 0.0
