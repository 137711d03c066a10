"""The arithmetic of preparing a record: trends, and the anti-alias filter."""

from functools import cached_property, lru_cache

import numpy as np

from statefit.data.records import Record
from statefit.errors import DataError
from statefit.numerics.arrays import Array

_REACH = 16
"""Kept samples on each side that the anti-alias filter draws on."""
_CACHED_VALUES = 1 << 18


class Trend:
    """Least-squares polynomials, fitted at `times` and evaluated there or `at` other times."""

    def __init__(self, times: Array, degree: int, at: Array | None = None) -> None:
        self._times, self._degree, self._at = times, degree, at

    def removed(self, values: Array, fitted: Array) -> Array:
        """`values` less the trend of each channel of `fitted`, whose gaps are left out."""
        gaps = np.isnan(fitted)
        if not np.count_nonzero(gaps):
            trend = self._of(fitted)
            return np.subtract(values, trend, out=trend)
        trends, at = np.zeros(values.shape[::-1]), self._times if self._at is None else self._at
        for trend, channel, missing in zip(trends, fitted.T, gaps.T, strict=True):
            if len(known := np.flatnonzero(~missing)):
                trend[:] = Trend(self._times[known], self._degree, at)._of(channel[known])
        return np.subtract(values, trends.T, order="C")

    def _of(self, fitted: Array) -> Array:
        there, at = self._basis
        return at.T @ (there @ fitted)

    @cached_property
    def _basis(self) -> tuple[Array, Array]:
        """Polynomials that are orthonormal over the times, by Arnoldi's recurrence."""
        times, count = self._times, len(self._times)
        if count <= self._degree:
            raise DataError(
                f"a trend of degree {self._degree} needs {self._degree + 1} samples, but a channel"
                f" has only {count}; lower the degree"
            )
        x = (times if self._at is None else np.concatenate([times, self._at])) - times.mean()
        basis = np.empty((self._degree + 1, len(x)))
        basis[0] = count**-0.5
        for k, row in enumerate(basis[1:], 1):
            np.multiply(x, basis[k - 1], out=row)
            row -= basis[:k, :count] @ row[:count] @ basis[:k]
            row /= np.linalg.norm(row[:count])
        return basis[:, :count], basis if self._at is None else basis[:, count:]


def decimated(record: Record, factor: int) -> tuple[Array, Array]:
    """Every `factor`-th filtered sample of the outputs and the inputs, read in stretches."""
    p, channels = record.y.shape[1], record.y.shape[1] + record.u.shape[1]
    count = -(-len(record) // factor)
    y, u = np.empty((count, p)), np.empty((count, channels - p))
    size = max(_CACHED_VALUES // (channels * max(factor, 2 * _REACH)), 8 * _REACH)
    for first in range(0, count, size):
        kept = _filtered(record, first, min(size, count - first), factor).T
        y[first : first + size], u[first : first + size] = kept[:, :p], kept[:, p:]
    return y, u


def _filtered(record: Record, first: int, count: int, factor: int) -> Array:
    """(channels, count): the kept samples from number `first` on."""
    start, stop = (first - _REACH) * factor, (first + count + _REACH) * factor
    y, u = record.read(max(start, 0), stop)
    signals = np.empty((y.shape[1] + u.shape[1], stop - start))
    begin = max(-start, 0)
    known = signals[:, begin : begin + len(y)]
    known[: y.shape[1]], known[y.shape[1] :] = y.T, u.T
    gaps = np.isnan(known)
    if gaps.any():
        known[: y.shape[1]] = _bridged(record, y, max(start, 0)).T
    _reflect(signals, begin, begin + len(y))
    # Each row of taps meets each run of `factor` samples; the sums lie on diagonals.
    products = _taps(factor) @ signals.reshape(len(signals), -1, factor).mT
    each, tap, run = products.strides
    shape = (len(signals), 2 * _REACH + 1, count)
    kept = np.ndarray(shape, float, products, 0, (each, tap + run, run)).sum(1)
    kept[gaps[:, _REACH * factor - begin :: factor][:, :count]] = np.nan
    return kept


def _bridged(record: Record, y: Array, first: int) -> Array:
    """These outputs from sample `first` on, read further out where a gap crosses their ends."""
    from statefit.numerics.signals import bridge_gaps

    used, count, wider, start, reach = ~np.isnan(y).all(0), len(y), y, first, 64
    while (start and np.isnan(wider[: first - start + 1, used]).all(0).any()) or (
        start + len(wider) < len(record)
        and np.isnan(wider[first - start + count - 1 :, used]).all(0).any()
    ):
        start, reach = max(first - reach, 0), 4 * reach
        wider = record.read(start, first + count + reach // 4)[0]
    bridge_gaps(wider := np.array(wider), np.arange(float(len(wider))))
    return wider[first - start :][:count]


def _reflect(signals: Array, begin: int, end: int) -> None:
    """Fill rows around `begin:end`. Keeping the level and slope at each end stops it ringing."""
    if end - begin == 1:
        signals[:] = signals[:, begin:end]
        return
    while begin or end < signals.shape[1]:
        known = signals[:, begin:end]
        left, right = (min(room, end - begin - 1) for room in (begin, signals.shape[1] - end))
        signals[:, begin - left : begin] = 2 * known[:, :1] - known[:, left:0:-1]
        signals[:, end : end + right] = 2 * known[:, -1:] - known[:, -2 : -2 - right : -1]
        begin, end = begin - left, end + right


@lru_cache(4)
def _taps(factor: int) -> Array:
    """A sinc under a Kaiser window, in rows of `factor` taps."""
    lags = np.arange(-_REACH * factor, _REACH * factor + 1)
    taps = np.sinc(0.85 * lags / factor) * np.kaiser(len(lags), 7.4)
    return np.pad(taps / taps.sum(), (0, factor - 1)).reshape(-1, factor)
