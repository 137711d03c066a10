"""Passes over narrow (samples, channels) arrays, where NumPy's column reductions are slow."""

import math

from statefit.numerics.arrays import Array
from statefit.numerics.jit import kernel
from statefit.numerics.simd import read


@kernel
def column_moments(out: Array, y: Array, u: Array) -> None:
    """The rows of `out` receive each column's count, mean and variance. NaN is skipped.

    A fourth row is work space.
    """
    samples, p = y.shape
    channels = out.shape[1]
    for j in range(channels):
        block, column = (y, j) if j < p else (u, j - p)
        # Sums are taken about the first value, so that a large offset costs no accuracy.
        t = 0
        while t < samples - 1 and math.isnan(read(block, t, column)):
            t += 1
        out[0, j], out[1, j], out[2, j], out[3, j] = 0.0, 0.0, 0.0, read(block, t, column)
    for first in range(0, samples, 512):
        for j in range(channels):
            block, column = (y, j) if j < p else (u, j - p)
            origin, count, total, squares = out[3, j], 0, 0.0, 0.0
            for t in range(first, min(first + 512, samples)):
                value = read(block, t, column) - origin
                if not math.isnan(value):
                    count += 1
                    total += value
                    squares += value * value
            out[0, j] += count
            out[1, j] += total
            out[2, j] += squares
    for j in range(channels):
        shift = out[1, j] / max(out[0, j], 1.0)
        out[1, j] = out[3, j] + shift if out[0, j] else 0.0
        out[2, j] = max(out[2, j] / max(out[0, j], 1.0) - shift * shift, 0.0)


@kernel
def standardise_into(out: Array, u: Array, y: Array, centre: Array, scale: Array) -> None:
    """The leading columns of out = ([u, y] - centre) / scale."""
    m = u.shape[1]
    for start in range(0, len(out), 256):
        for j in range(len(centre)):
            middle, factor, column = centre[j], 1.0 / scale[j], out[start : start + 256, j]
            source = u[start:, j] if j < m else y[start:, j - m]
            for t in range(len(column)):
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
