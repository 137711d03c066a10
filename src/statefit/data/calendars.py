"""Dates that step by the calendar: months, local days and working days."""

from typing import Any

import numpy as np

from statefit.data.timing import as_dates, is_dated, month_counts, seconds_between
from statefit.data.units import DAY, MONTH

WORKING_DAY = 7 * DAY / 5
"""Nominal, so that every part of a series has the same step."""

# Stock exchanges close on up to 20 of a year's 260 weekdays, and on up to 8 in a row.
_HOLIDAY_SHARE = 0.1
_LONGEST_HOLIDAY = 9


def calendar_step(index: Any) -> float | None:
    """Nominal seconds per sample of a pandas index that steps by the calendar, or None."""
    if getattr(getattr(index, "dtype", None), "kind", "") != "M" or len(index) < 2:
        return None
    first, second = index[:2].tz_localize(None).to_numpy()
    if second - first < np.timedelta64(1, "D"):
        return None
    local = index.tz_localize(None).to_numpy()
    months = month_counts(local)
    if months is not None and (np.diff(months) == months[1]).all():
        return float(months[1] * MONTH)
    intervals = np.diff(local) / np.timedelta64(1, "s")
    if (intervals == intervals[0]).all():
        return float(intervals[0])
    if (intervals % DAY).any() or intervals.min() <= 0:
        return None
    days = local.astype("datetime64[D]")
    weekends = (days[-1] - days[0]).astype(int) > np.busday_count(days[0], days[-1])
    return WORKING_DAY if weekends and are_working_days(index) else None


def are_working_days(index: Any) -> bool:
    """Whether these dates are successive weekdays, but for a few holidays."""
    index = as_dates(index)
    if getattr(getattr(index, "dtype", None), "kind", "") != "M":
        return False
    days = index.tz_localize(None).to_numpy().astype("datetime64[D]")
    holidays = np.busday_count(days[:-1], days[1:]) - 1
    few = holidays.sum() <= 1 + _HOLIDAY_SHARE * len(days)
    brief = ((holidays >= 0) & (holidays <= _LONGEST_HOLIDAY)).all()
    return bool(few and brief and np.is_busday(days).all())


def shared_step(indexes: list[Any]) -> float | None:
    """The calendar step of several records. Some may be too short to show their weekends."""
    dates = [as_dates(index) for index in indexes if index is None or len(index) > 1]
    steps = {calendar_step(one) for one in dates}
    if len(steps) > 1 and WORKING_DAY in steps and all(map(are_working_days, dates)):
        return WORKING_DAY
    return steps.pop() if len(steps) == 1 else None


def steps_between(start: Any, end: Any, step: float) -> float:
    """From one date to another, in samples of this nominal length."""
    if step == WORKING_DAY:
        return float(np.busday_count(start.date(), end.date()))
    steps = seconds_between(start, end) / step
    return float(round(steps)) if step >= DAY else steps


def following(index: Any, steps: int, dt: float | None = None) -> Any:
    """The `steps` labels after a pandas index, in its own calendar and zone; None if unknown.

    `dt` is the interval of the data. Future holidays are known only to an index whose `freq` has
    them.
    """
    if index is None:
        return None
    import pandas as pd

    ahead = np.arange(1, steps + 1)
    if isinstance(index, pd.PeriodIndex):
        strides = np.unique(np.diff(index.asi8))
        if len(strides) > 1:
            later = following(index.to_timestamp(), steps, dt)
            return None if later is None else later.to_period(index.freq)
        ordinals = index.asi8[-1] + ahead * (strides[0] if len(strides) else index.freq.n)
        return pd.PeriodIndex.from_ordinals(ordinals, freq=index.freq, name=index.name)
    if isinstance(index, pd.DatetimeIndex):
        if index.freq is not None and not isinstance(index.freq, pd.offsets.Tick | pd.offsets.Day):
            return pd.date_range(index[-1], periods=steps + 1, freq=index.freq, name=index.name)[1:]
        working = dt and dt % WORKING_DAY == 0 and index.day_of_week.max() < 5
        if step := dt if working else calendar_step(index):
            local = pd.DatetimeIndex(_calendar_dates(index, step, ahead), name=index.name)
            summer = np.ones(steps, bool)
            return local.tz_localize(index.tz, ambiguous=summer, nonexistent="shift_forward")
    if len(index) > 1 and index.dtype.kind in "iufMm":
        step = index[-1] - index[-2]
    elif is_dated(index) and index.freq is not None:
        step = pd.Timedelta(index.freq.nanos)
    else:
        return None
    return index[-1] + pd.Index(ahead, name=index.name) * step


def _calendar_dates(index: Any, step: float, ahead: Any) -> Any:
    """By the local clock."""
    local = index.tz_localize(None).to_numpy()
    days = local.astype("datetime64[D]")
    clock = local[-1] - days[-1]
    if step % WORKING_DAY == 0 and np.is_busday(days).all():
        return np.busday_offset(days[-1], ahead * round(step / WORKING_DAY)) + clock
    stride = round(step / MONTH)
    if step != stride * MONTH:
        return local[-1] + ahead * np.timedelta64(round(step), "s")
    months = days.astype("datetime64[M]")
    starts, ends = _month_limits(months)
    later = _month_limits(months[-1] + ahead * np.timedelta64(stride, "M"))
    if (days == ends).all():
        return later[1] + clock
    if (days != starts).any() and (days == np.busday_offset(starts, 0, "forward")).all():
        return np.busday_offset(later[0], 0, "forward") + clock
    usual = (days - starts).max()
    if (days != np.minimum(starts + usual, ends)).any() and np.is_busday(days).all():
        # The first or last trading day of each month, some of them moved by a holiday.
        if (ends - days).max() < np.timedelta64(7, "D"):
            return np.busday_offset(later[1], 0, "backward") + clock
        return np.busday_offset(later[0] + (days - starts).min(), 0, "forward") + clock
    return np.minimum(later[0] + usual, later[1]) + clock


def _month_limits(months: Any) -> tuple[Any, Any]:
    """The first and the last day of each month."""
    after = (months + np.timedelta64(1, "M")).astype("datetime64[D]")
    return months.astype("datetime64[D]"), after - np.timedelta64(1, "D")
