"""One damped Newton step, kept within limits."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from statefit.numerics.arrays import Array

Limits = Callable[[Array], tuple[Array, Array]]
"""Values that must not exceed zero, and their gradients as rows. Distant ones may be left out."""

_MARGIN = 1e-10
REACHED = 1e-6
"""How close to zero the value of a limit must be for it to count as reached."""


class Coordinates(Protocol):
    """Orthonormal directions in the space of x. Both maps take a vector, or rows of them."""

    def local(self, vectors: Array) -> Array:
        """The components along the directions."""

    def whole(self, components: Array) -> Array:
        """The vectors that have these components."""


class _Entries:
    def local(self, vectors: Array) -> Array:
        return vectors

    def whole(self, components: Array) -> Array:
        return components


ENTRIES: Coordinates = _Entries()
"""Each entry of x is a coordinate."""


class Damped:
    """The quadratic model with this curvature, plus `damping` times a diagonal metric.

    Both are in the given `coordinates`, to which steps keep.
    """

    def __init__(
        self, curvature: Array, metric: Array, damping: float, coordinates: Coordinates = ENTRIES
    ) -> None:
        self.curvature, self.coordinates = curvature, coordinates
        matrix = curvature.copy()
        matrix.ravel()[:: len(matrix) + 1] += damping * metric
        self._factor, failed = dpotrf(matrix.T, lower=True, overwrite_a=True, clean=False)
        self.positive = not failed and np.isfinite(self._factor.diagonal()).all()

    def solve(self, slopes: Array) -> Array:
        """The step for a gradient, or for each row of them."""
        found = dpotrs(self._factor, self.coordinates.local(slopes).T, lower=True)[0]
        return self.coordinates.whole(found.T)

    def gain(self, gradient: Array, step: Array) -> float:
        local = self.coordinates.local(step)
        return float(step @ gradient - 0.5 * (local @ self.curvature @ local))

    def step(self, gradient: Array, limits: tuple[Array, Array] | None) -> Array:
        """The model's maximum within the linearised limits."""
        step = self.solve(gradient)
        if limits is None or not len(limits[0]):
            return step
        return step + self._retreat(limits[0] + limits[1] @ step, limits[1])

    def within(self, x: Array, limits: Limits) -> Array | None:
        """A nearby point that meets the limits, which are curved; None if there is none close."""
        for _ in range(8):
            values, rows = limits(x)
            if (values <= 0).all():
                return x
            if not np.isfinite(values).all() or not np.isfinite(rows).all():
                break
            x = x + self._retreat(values, rows)
        return None

    def pressed(self, gradient: Array, values: Array, rows: Array) -> Array:
        """The gradients, in the coordinates, of the reached limits that hold a step back."""
        rows = rows[values > -REACHED]
        moves = self.solve(rows)
        return self.coordinates.local(rows[_multipliers(moves @ gradient, rows @ moves.T) > 0])

    def _retreat(self, excess: Array, rows: Array) -> Array:
        """The cheapest move d with excess + rows d <= 0."""
        excess = excess + _MARGIN
        if excess.max() <= 0:
            return np.zeros(rows.shape[1])
        moves = self.solve(rows)
        return -_multipliers(excess, rows @ moves.T) @ moves


def _multipliers(excess: Array, coupling: Array) -> Array:
    """Weights >= 0 with coupling @ weights >= excess, and equality where they are positive."""
    if len(excess) == 1:
        return np.maximum(excess, 0) / (coupling[0] + 1e-300)
    coupling = coupling + np.diag(1e-13 * coupling.diagonal() + 1e-300)
    active, weights = excess > 0, np.zeros(len(excess))
    for _ in range(4 * len(excess)):
        weights[:] = 0.0
        weights[active] = np.linalg.solve(coupling[active][:, active], excess[active])
        left = np.where(active, 0.0, excess - coupling @ weights)
        if weights.min() < 0:
            active[weights.argmin()] = False
        elif left.max() > 0:
            active[left.argmax()] = True
        else:
            break
    return np.maximum(weights, 0)
