"""Derivatives by named parameters of a function that can only be evaluated.

df / dtheta[i] = (f(theta + h e[i]) - f(theta - h e[i])) / 2h

with h near the cube root of the rounding unit (Nocedal and Wright, Numerical Optimization, 8.1).
"""

from collections.abc import Callable

import numpy as np

from statefit.models.parameters import Parameters
from statefit.numerics.arrays import Array

_STEP = 6e-6
"""Balances truncation against rounding: both are about 1e-10 of the derivative."""


def sizes(parameters: Parameters) -> Array:
    """A magnitude for each entry: its own, or where it is zero that of its neighbours, or one."""
    return parameters.pack(
        np.where(one.value != 0, np.abs(one.value), np.abs(one.value).max(initial=0) or 1.0)
        for one in parameters.values()
    )


def differentiate(
    function: Callable[[Array], Array], parameters: Parameters, theta: Array, typical: Array
) -> Array:
    """A row for each entry of `theta`, by central differences that stay within the bounds.

    Rows of fixed parameters are zero. `typical` keeps the step large where an entry nears zero.
    """
    low, high = parameters.bounds
    room = np.maximum(np.minimum(theta - low, high - theta), 1e-3 * np.abs(theta))
    scale = np.minimum(np.maximum(np.abs(theta), typical), np.where(room, room, np.inf))
    below, above = np.maximum(theta - _STEP * scale, low), np.minimum(theta + _STEP * scale, high)
    rows = {}
    for i in np.flatnonzero(~parameters.fixed).tolist():
        here = np.arange(len(theta)) == i
        change = function(np.where(here, above, theta)) - function(np.where(here, below, theta))
        rows[i] = change / (above[i] - below[i])
    zero = np.zeros_like(next(iter(rows.values())) if rows else function(theta))
    return np.array([rows.get(i, zero) for i in range(len(theta))]).reshape(len(theta), *zero.shape)
