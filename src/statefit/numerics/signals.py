"""Passes over narrow (samples, channels) arrays, where NumPy's column reductions are slow."""

import math

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.jit import kernel
from statefit.numerics.simd import read

_RUN = 96
"""Values that are taken at a time. Each place in a run always holds the same column."""


def column_moments(y: Array, u: Array) -> Array:
    """The count, mean and variance of each column of [y, u], as rows. NaN is skipped."""
    p, m = y.shape[1], u.shape[1]
    out, work = np.empty((3, p + m)), np.empty((4, _RUN + max(p, m)))
    _moments(out, 0, p, y.reshape(-1), work)
    if m:
        _moments(out, p, m, u.reshape(-1), work)
    return out


@kernel
def _moments(out: Array, first: int, columns: int, values: Array, work: Array) -> None:
    run = min(-(-_RUN // columns) * columns, len(values))
    origin, count, total, squares = work[0], work[1], work[2], work[3]
    for j in range(columns):
        # Sums are taken about the first value, so that a large offset costs no accuracy.
        at = j
        while at < len(values) - columns and math.isnan(values[at]):
            at += columns
        for i in range(j, run, columns):
            origin[i], count[i], total[i], squares[i] = values[at], 0.0, 0.0, 0.0
    for start in range(0, len(values), run):
        part = values[start : start + run]
        for i in range(len(part)):
            value = part[i] - origin[i]
            count[i] += 0.0 if math.isnan(value) else 1.0
            value = 0.0 if math.isnan(value) else value
            total[i] += value
            squares[i] += value * value
    for j in range(columns):
        for i in range(j + columns, run, columns):
            count[j] += count[i]
            total[j] += total[i]
            squares[j] += squares[i]
        shift = total[j] / max(count[j], 1.0)
        out[0, first + j], out[1, first + j] = count[j], origin[j] + shift if count[j] else 0.0
        out[2, first + j] = max(squares[j] / max(count[j], 1.0) - shift * shift, 0.0)


@kernel
def standardise_into(out: Array, u: Array, y: Array, centre: Array, scale: Array) -> None:
    """The leading columns of out = ([u, y] - centre) / scale."""
    m = u.shape[1]
    for start in range(0, len(out), 256):
        for j in range(len(centre)):
            middle, factor, column = centre[j], 1.0 / scale[j], out[start : start + 256, j]
            source = u[start:, j] if j < m else y[start:, j - m]
            # Four reads before their writes, each of which would hold up the next read.
            for t in range(len(column) % 4, len(column), 4):
                four = source[t], source[t + 1], source[t + 2], source[t + 3]
                for i in range(4):
                    column[t + i] = (four[i] - middle) * factor
            for t in range(len(column) % 4):
                column[t] = (source[t] - middle) * factor


@kernel
def bridge_gaps(values: Array, times: Array) -> int:
    """Fill NaN in place, by lines in `times`, or with the last value if that is empty.

    Past the known values, the nearest is used. Returns the last column that has none, or -1.
    """
    empty = -1
    for j in range(values.shape[1]):
        last, level = -1, math.nan
        for t in range(len(values)):
            value = read(values, t, j)
            if math.isnan(value):
                values[t, j] = level
                continue
            if last < 0:
                values[:t, j] = value
            elif len(times) and last < t - 1:
                slope = (value - level) / (times[t] - times[last])
                for s in range(last + 1, t):
                    values[s, j] = level + slope * (times[s] - times[last])
            last, level = t, value
        empty = j if last < 0 else empty
    return empty
