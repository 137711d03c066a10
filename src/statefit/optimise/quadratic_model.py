"""The damped quadratic model of an objective, and its maximum under linearised constraints.

    maximise g'd - d'(H + damping * diag(metric))d / 2  subject to  c + J d <= 0

In the metric of that matrix this is a least-distance problem, which nonnegative least squares
solves (Lawson and Hanson 1974, chapter 23).
"""

import math

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs, dtrtrs

from statefit.numerics.arrays import Array
from statefit.optimise.objective import ENTRIES, Constraints, Coordinates

_MARGIN = 1e-10
ACTIVE = 1e-6
"""How close to zero the value of a constraint must be for it to count as active."""


class QuadraticModel:
    """`curvature` and `metric` are in the given `coordinates`, to which steps keep."""

    def __init__(
        self, curvature: Array, metric: Array, damping: float, coordinates: Coordinates = ENTRIES
    ) -> None:
        self.curvature, self.coordinates = curvature, coordinates
        matrix = curvature.copy()
        matrix.ravel()[:: len(matrix) + 1] += damping * metric
        self._chol, failed = dpotrf(matrix.T, lower=True, overwrite_a=True, clean=False)
        self.positive = not failed and math.isfinite(self._chol.trace())

    def solve(self, gradient: Array) -> Array:
        """The unconstrained step."""
        found = dpotrs(self._chol, self.coordinates.local(gradient), lower=True)[0]
        return self.coordinates.whole(found)

    def gain(self, gradient: Array, step: Array) -> float:
        local = self.coordinates.local(step)
        return float(step @ gradient - 0.5 * (local @ self.curvature @ local))

    def step(self, gradient: Array, constraints: tuple[Array, Array] | None) -> Array:
        """The model's maximum within the linearised constraints."""
        step = self.solve(gradient)
        if constraints is None or not len(constraints[0]):
            return step
        return step + self._correction(constraints[0] + constraints[1] @ step, constraints[1])

    def feasible(self, x: Array, constraints: Constraints) -> Array | None:
        """A nearby point that meets the constraints, which are curved; None if none is close."""
        for _ in range(8):
            values, rows = constraints(x)
            if not len(values) or (values <= 0).all():
                return x
            if not np.isfinite(values).all() or not np.isfinite(rows).all():
                break
            x = x + self._correction(values, rows)
        return None

    def binding(self, gradient: Array, values: Array, rows: Array) -> Array:
        """The gradients, in the coordinates, of the active constraints that hold a step back."""
        rows = rows[values > -ACTIVE]
        return self.coordinates.local(
            rows[self._multipliers(rows @ self.solve(gradient), rows) > 0]
        )

    def _correction(self, excess: Array, rows: Array) -> Array:
        """The shortest move d with excess + rows d <= 0."""
        excess = excess + _MARGIN
        if excess.max() <= 0:
            return np.zeros(rows.shape[1])
        return -self.solve(self._multipliers(excess, rows) @ rows)

    def _multipliers(self, excess: Array, rows: Array) -> Array:
        """The Lagrange multipliers of that move; zero if there is no such move."""
        white = dtrtrs(self._chol, self.coordinates.local(rows).T, lower=True)[0]
        norms = np.linalg.norm(white, axis=0) + 1e-150
        distances = excess / norms
        if not 0 < (furthest := distances.max()) < np.inf or not np.isfinite(norms).all():
            return np.zeros(len(excess))
        if len(excess) == 1:
            return distances / norms
        from scipy.optimize import nnls  # slow to import, and most fits never come here

        system = np.vstack([white / norms, np.maximum(distances / furthest, -1e8)])
        weights, residual = nnls(system, np.eye(1, len(system), len(white))[0], maxiter=1000)
        return weights * furthest / norms / residual**2 if residual > 1e-12 else 0 * weights
