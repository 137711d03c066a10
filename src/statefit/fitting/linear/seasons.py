"""A fixed seasonal pattern in series without inputs.

A black box needs about three parameters for each sample of the period, which a few years of data
cannot pay for. As states that no noise moves, the pattern needs one (Harvey 1989, section 2.3.4).
"""

import math

import numpy as np
from scipy.special import fdtrc

from statefit.data.records import Data
from statefit.fitting.linear.gaps import has_gaps, interpolated, with_outputs
from statefit.models.transitions import dummy_seasonal
from statefit.numerics.arrays import Array

MOST_SEASONAL_STATES = 60
_FALSE_ALARM = 0.01
_SAMPLES = 20_000


def likely_season(data: Data) -> int | None:
    """The period of lowest BIC, among those whose dummies pass an F test beside a short AR model.

    The test's level is shared among the periods and outputs.
    """
    longest = max(data.each(), key=len)[:_SAMPLES]
    y = (interpolated(longest) if has_gaps(longest) else longest).records[0].read()[0]
    depth, p = min(len(y) // 12, 6) + 1, y.shape[1]
    periods = range(2, min((len(y) - depth) // 2, MOST_SEASONAL_STATES // p + 1) + 1)
    scores: dict[int, float] = {}
    for series in y.T if periods else ():
        lagged = np.lib.stride_tricks.sliding_window_view(series - series.mean(), depth + 1)
        count, gram = len(lagged), lagged.T @ lagged
        sums = lagged.sum(0)
        plain = _residual_square(gram - np.outer(sums, sums) / count)
        # An autoregression that fits exactly leaves only rounding to explain.
        for period in periods if plain > 1e-10 * gram[-1, -1] else ():
            folded = np.pad(lagged, ((0, -count % period), (0, 0))).reshape(-1, period, depth + 1)
            sizes = np.bincount(np.arange(count) % period)[:, None]
            left = _residual_square(gram - (sums := folded.sum(0)).T @ (sums / sizes))
            left, spare = max(left, 1e-12 * plain), count - depth - period
            ratio = (plain / left - 1) * spare / (period - 1)
            if spare > 0 and fdtrc(period - 1, spare, ratio) * len(periods) * p < _FALSE_ALARM:
                score = count * math.log(left / plain) + (period - 1) * math.log(count)
                scores[period] = min(score, scores.get(period, math.inf))
    return min(scores, key=scores.__getitem__, default=None)


def _residual_square(gram: Array) -> float:
    """Of the regression of the last column on the others."""
    return float(gram[-1, -1] - gram[-1, :-1] @ np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1])[0])


def deseasonalised(data: Data, period: int) -> Data:
    """Less each record's pattern. Taken from the mean changes, that is free of any trend."""
    outputs = []
    for record in data.records:
        y = record.read()[0]
        changes = np.diff(y, axis=0, prepend=np.nan)
        changes = np.pad(changes, ((0, -len(y) % period), (0, 0)), constant_values=np.nan)
        folded = changes.reshape(-1, period, y.shape[1])
        mean = np.nansum(folded, 0) / np.maximum(np.isfinite(folded).sum(0), 1)
        pattern = (mean - mean.mean(0)).cumsum(0)
        outputs.append(y - (pattern - pattern.mean(0))[np.arange(len(y)) % period])
    return with_outputs(data, outputs)


def seasonal_states(period: int, outputs: int) -> tuple[Array, Array]:
    """A and C, for each output, of a pattern that sums to zero over its period."""
    return np.kron(np.eye(outputs), dummy_seasonal(period)), np.kron(
        np.eye(outputs), np.eye(1, period - 1)
    )
