"""One damped Newton step, kept within limits."""

from collections.abc import Callable

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from statefit.numerics.arrays import Array

Limits = Callable[[Array], tuple[Array, Array]]
"""Values that must not exceed zero, and their gradients as rows. Distant ones may be left out."""

_MARGIN = 1e-10


class Damped:
    """The quadratic model with this curvature, plus `damping` times a diagonal metric.

    With `directions`, orthonormal columns, both are in those coordinates and steps keep to them.
    """

    def __init__(
        self, curvature: Array, metric: Array, damping: float, directions: Array | None = None
    ) -> None:
        self.curvature, self._directions = curvature, directions
        matrix = curvature.copy()
        matrix.ravel()[:: len(matrix) + 1] += damping * metric
        self._factor, failed = dpotrf(matrix.T, lower=True, overwrite_a=True, clean=False)
        self.positive = not failed and np.isfinite(self._factor.diagonal()).all()

    def local(self, vectors: Array) -> Array:
        """A step or a gradient in the curvature's coordinates."""
        return vectors if self._directions is None else self._directions.T @ vectors

    def solve(self, right: Array) -> Array:
        found = dpotrs(self._factor, self.local(right), lower=True)[0]
        return found if self._directions is None else self._directions @ found

    def gain(self, gradient: Array, step: Array) -> float:
        local = self.local(step)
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

    def _retreat(self, excess: Array, rows: Array) -> Array:
        """The cheapest move d with excess + rows d <= 0, through its non-negative multipliers."""
        excess = excess + _MARGIN
        if (excess <= 0).all():
            return np.zeros(rows.shape[1])
        moves = self.solve(rows.T)
        coupling = rows @ moves
        active, weights = excess > 0, np.zeros(len(excess))
        for _ in range(4 * len(excess)):
            weights[:] = 0.0
            block = coupling[np.ix_(active, active)]
            block = block + np.diag(1e-13 * block.diagonal() + 1e-300)
            weights[active] = np.linalg.solve(block, excess[active])
            left = np.where(active, 0.0, excess - coupling @ weights)
            if weights.min() < 0:
                active[weights.argmin()] = False
            elif left.max() > 0:
                active[left.argmax()] = True
            else:
                break
        return -moves @ np.maximum(weights, 0)
