"""Putting samples with any stamps on a grid t_k = t_0 + k dt.

    u_k = (1 / dt) * integral of u(t) from t_k to t_k + dt, each value holding until the next
    y_k = the mean of the measurements within dt / 2 of t_k, and a gap if there is none

The input is then the zero-order hold with the same area in every step, and the output has no lag.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from statefit.data import timing
from statefit.data.grid import Grid, grid_with_step
from statefit.data.preparation import in_form_of
from statefit.data.records import Data, Record, as_data
from statefit.data.units import time_ratio
from statefit.errors import DataError
from statefit.numerics.arrays import Array, frozen

MOST_POINTS_PER_ROW = 20
_MOST_POINTS = 10_000_000
"""A grid that exceeds both comes from a wrong unit or a wrong stamp."""


def resample(data: Any, dt: Any) -> Any:
    """Put records with any stamps on a grid of step `dt`, which starts at the first of each.

    An input holds until its next sample, and is averaged over each step. An output is the mean of
    the measurements within half a step, and a gap where there is none. For dates, `dt` is in
    seconds or a `timedelta`, and whole days follow the local clock.
    """
    whole = as_data(data)
    dt = timing.checked_dt(dt) * time_ratio(
        "s" if timing.is_duration(dt) else None, whole.time_unit
    )
    if not whole.timed:
        raise DataError("resample needs the times of the samples; give them as Data(y, u, time=t)")
    records = [_resampled(whole, record, dt) for record in whole.records]
    return in_form_of(data, whole.with_records(records, dt=dt))


def _resampled(data: Data, record: Record, dt: float) -> Record:
    times, dates = data.times(record), timing.as_dates(record.index)
    dated = data.dated and timing.is_dated(dates)
    grid = grid_with_step(dates if dated else times, dt)
    y, u = map(frozen, on_grid(grid, *record.read()))
    time, index = times[0] + dt * np.arange(len(grid)), None
    if dated:
        index = type(dates)(grid.stamps(dates), name=dates.name)
        time = times[0] + timing.as_times(index, len(index))
    return replace(record, y=y, u=u, time=frozen(time), index=index)


def on_grid(grid: Grid, y: Array, u: Array, held: bool = True) -> tuple[Array, Array]:
    """Outputs and inputs at every point. NaN marks the rows in which a channel was not sampled.

    An input is NaN before the step of its first sample and, unless it is `held`, between samples.
    """
    size = len(grid)
    if size > (most := max(MOST_POINTS_PER_ROW * len(y), _MOST_POINTS)):
        raise DataError(
            f"a step of {grid.step:g} would spread {len(y):,} samples over more than {most:,};"
            " check its unit (for dates, seconds) and the outer stamps, or choose a longer one"
        )
    outputs, inputs = np.empty((size, y.shape[1])), np.empty((size, u.shape[1]))
    for channel, values in enumerate(y.T):
        outputs[:, channel] = means = _cell_means(*_sampled(grid.positions, values), size)
        if len(grid.extra):  # An extra sample counts only where it is the only one.
            own = _sampled(np.delete(grid.positions, grid.extra), np.delete(values, grid.extra))
            own_means = _cell_means(*own, size)
            outputs[:, channel] = np.where(np.isnan(own_means), means, own_means)
    mean = _held_means if held else _cell_means
    for channel, values in enumerate(u.T):
        inputs[:, channel] = mean(*_sampled(grid.positions, values), size)
    return outputs, inputs


def _sampled(positions: Array, values: Array) -> tuple[Array, Array]:
    rows = np.flatnonzero(~np.isnan(values))
    return (positions, values) if len(rows) == len(values) else (positions[rows], values[rows])


def _cell_means(positions: Array, values: Array, size: int) -> Array:
    cells = np.ceil(positions - 0.5).astype(int)
    sums = np.bincount(cells, values, size + 1).astype(float)
    counts = np.bincount(cells, minlength=size + 1).astype(float)
    # A sample midway between two points is shared, or the mean would lead by half a sample.
    midway = np.flatnonzero(positions - cells == 0.5)
    midway = midway[counts[cells[midway] + 1] > 0]
    for shift, weight in ((0, -0.5), (1, 0.5)):
        np.add.at(sums, cells[midway] + shift, weight * values[midway])
        np.add.at(counts, cells[midway] + shift, weight)
    return np.divide(sums, counts, out=np.full(size + 1, np.nan), where=counts > 0)[:size]


def _held_means(positions: Array, values: Array, size: int) -> Array:
    """The value at each point, plus every change within the step for the share that it lasts.

    Unlike differences of a running integral, this leaves a constant input exactly constant.
    """
    if not len(values):
        return np.full(size, np.nan)
    following = np.ceil(positions).astype(int)
    latest = np.cumsum(np.bincount(following, minlength=size)[:size]) - 1
    changes = np.diff(values, prepend=values[0]) * (following - positions)
    means = values[np.maximum(latest, 0)] + np.bincount(following, changes, size + 1)[1 : size + 1]
    means[: int(positions[0])] = np.nan
    return means
