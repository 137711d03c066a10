"""Transition matrices that recur in models of time series. Entries may be traced expressions."""

from typing import Any

import numpy as np

from statefit.numerics.arrays import Array


def delay_line(samples: int) -> Array:
    """Each state takes the value of the one before it; the first is left to its input."""
    return np.eye(samples, k=-1)


def autoregression(coefficients: Any, size: int | None = None) -> Array:
    """For the states x[t], x[t-1], ..., of which there are `size`, or as many as coefficients."""
    coefficients = np.asarray(coefficients)
    A = delay_line(size or len(coefficients)).astype(np.result_type(coefficients, float))
    A[0, : len(coefficients)] = coefficients
    return A


def dummy_seasonal(period: int) -> Array:
    """The effects of the last `period` - 1 seasons; with the next one they sum to zero."""
    return autoregression(-np.ones(period - 1))


def rotation(angle: Any) -> Array:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, sin], [-sin, cos]])
