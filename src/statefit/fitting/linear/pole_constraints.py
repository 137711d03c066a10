"""Keeping the poles of a model and of its predictor on or inside the unit circle."""

import numpy as np
from scipy.linalg.lapack import dgeev

from statefit.numerics.arrays import Array
from statefit.optimise.objective import Constraints
from statefit.states.kalman.predictor.innovations import EDGE, Innovations

_NEAR = 0.98
"""The modulus from which a pole's constraint is watched."""

Constraint = tuple[float, Array]
"""A value that must not exceed zero, and its gradient by the matrix."""


def pole_constraints(
    form: Innovations, free: Array, predictor: bool, plant: bool
) -> Constraints | None:
    """On the poles of A - K C and of A, for an x that begins with theta's free entries."""
    if not predictor and not plant:
        return None
    count, order = int(free.sum()), form.order

    def constraints(x: Array) -> tuple[Array, Array]:
        moved = form.with_entries(free, x[:count])
        near = [(*one, True) for one in _near_edge(moved.moving_F)] if predictor else []
        near += [(*one, False) for one in _near_edge(moved.plant)] if plant else []
        rows = np.zeros((len(near), len(x)))
        for row, (_, slope, of_predictor) in zip(rows, near, strict=True):
            by_theta = np.zeros_like(moved.theta)
            if of_predictor:
                moved.add_slope_by_F(by_theta, slope)
            else:
                by_theta[:order, :order] = slope
            row[:count] = by_theta[free]
        return np.array([one[0] for one in near]), rows

    return constraints


def _near_edge(F: Array) -> list[Constraint]:
    """For the poles that are near or past the unit circle."""
    if not np.isfinite(F.sum()):
        return [(np.inf, F)]
    real, imaginary, left, right, _ = dgeev(F)
    poles = (real + 1j * imaginary).tolist()
    near = [i for i, pole in enumerate(poles) if abs(pole) > _NEAR and pole.imag >= 0]
    found: list[Constraint] = []
    for side in (1, -1) if near else ():
        close = [i for i in range(len(F)) if abs(poles[i] - side) < 1 - _NEAR]
        group = sorted(close, key=lambda i: abs(poles[i] - side))[:3]
        group = group[:2] if sum(poles[i].imag for i in group) else group
        if len(group) > 1:
            conditions = _hurwitz_conditions(side * F, left[:, group], right[:, group])
            found += [(value, side * slope) for value, slope in conditions]
            near = [i for i in near if i not in group]
    for i in near:
        pole, w, v = poles[i], left[:, i], right[:, i]
        if pole.imag:
            w, v = w - 1j * left[:, i + 1], v + 1j * right[:, i + 1]
        slope = w[:, None] * (v * (abs(pole) / (pole * (w @ v) or 1e-16)))
        found.append((abs(pole) - EDGE, slope.real))
    return found


def _hurwitz_conditions(F: Array, left: Array, right: Array) -> list[Constraint]:
    """Hurwitz's conditions on two or three poles near 1, given their eigenvectors.

    Where poles meet, their moduli have infinite slopes, but the coefficients of their polynomial
    stay smooth. It is taken in s = (z - EDGE) / (z + EDGE), by Faddeev and LeVerrier's recursion.
    """
    W, V = np.linalg.qr(np.array([left, right]))[0]
    W, identity = np.linalg.solve(W.T @ V, W.T), np.eye(V.shape[1])
    inverse = np.linalg.inv(W @ F @ V + EDGE * identity)
    S, W, V = identity - 2 * EDGE * inverse, 2 * EDGE * inverse @ W, V @ inverse
    conditions, adjugate = [], identity
    for power in range(1, len(S) + 1):
        product = S @ adjugate
        conditions.append((product.trace() / power, (V @ adjugate @ W).T))
        adjugate = product - conditions[-1][0] * identity
    if len(S) == 3:
        (a, by_a), (b, by_b), (c, by_c) = conditions
        conditions.append((-a * b - c, -a * by_b - b * by_a - by_c))
    sizes = [np.linalg.norm(slope) + 1e-300 for _, slope in conditions]
    return [
        (value / size, slope / size) for (value, slope), size in zip(conditions, sizes, strict=True)
    ]
