"""Time zones: which clock a grid follows, and which zone written offsets come from."""

import datetime
import zoneinfo
from typing import Any

import numpy as np

from statefit.numerics.arrays import Array

_DAY = np.timedelta64(86400, "s")


def goes_by_local_days(stamps: Any, step: float | None = None) -> bool:
    """Whether a grid for these stamps follows the wall clock, on which every day has 24 hours."""
    if getattr(stamps, "tz", None) is None or len(stamps) < 2:
        return False
    local, utc = (np.diff(without_zone(stamps, local)) for local in (True, False))
    daily = np.median(local) >= _DAY if step is None else step % 86400 == 0
    return bool(daily and np.count_nonzero(local % _DAY) <= np.count_nonzero(utc % _DAY))


def without_zone(stamps: Any, local: bool = False) -> Array:
    """A NumPy array. Dates with a zone come on their wall clock, or else in UTC."""
    if getattr(stamps, "tz", None) is not None:
        stamps = stamps.tz_localize(None) if local else stamps.tz_convert(None)
    return np.asarray(stamps)


def with_zone(dates: Array, zone: Any, local: bool = False) -> Any:
    """The inverse of `without_zone`."""
    if zone is None:
        return dates
    import pandas

    index = pandas.DatetimeIndex(dates)
    if not local:
        return index.tz_localize("UTC").tz_convert(zone)
    return index.tz_localize(zone, np.ones(len(index), bool), nonexistent="shift_forward")


def zone_of_offsets(utc: Array, offsets: Array) -> Any:
    """A zone whose clock is these many seconds ahead at these instants; UTC if there is none.

    Text gives offsets, but never the zone. All zones that agree with every offset have the same
    days and hours within the record, so the one with the plainest name stands for them.
    """
    changes = np.flatnonzero(np.diff(offsets))
    if not len(changes):
        return datetime.timezone(datetime.timedelta(seconds=int(offsets[0])))
    samples = [(utc[n].astype("M8[s]").astype(int), offsets[n]) for n in changes[0] + np.arange(2)]
    for name in sorted(
        zoneinfo.available_timezones(), key=lambda n: ("/" in n, not n.isupper(), n)
    ):
        zone = zoneinfo.ZoneInfo(name)
        ahead = (
            datetime.datetime.fromtimestamp(instant, zone).utcoffset() for instant, _ in samples
        )
        if list(ahead) == [datetime.timedelta(seconds=int(offset)) for _, offset in samples]:
            local = without_zone(with_zone(utc, zone), local=True)
            if ((local - utc) / np.timedelta64(1, "s") == offsets).all():
                return zone
    return datetime.UTC
