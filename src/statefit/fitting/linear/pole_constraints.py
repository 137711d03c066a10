"""Keeping the poles of a model and of its predictor on or inside the unit circle."""

import numpy as np
from scipy.linalg.lapack import dgeev

from statefit.numerics.arrays import Array
from statefit.optimise.objective import Constraints
from statefit.states.kalman.predictor.innovations import EDGE, Innovations

_NEAR = 0.98
"""The modulus from which a pole's limit is watched."""

Limit = tuple[float, Array]
"""A value that must not exceed zero, and its gradient by the matrix."""


def pole_constraints(
    form: Innovations, free: Array, predictor: bool, plant: bool
) -> Constraints | None:
    """Limits on the poles of A - K C and of A, for an x that begins with theta's free entries."""
    if not predictor and not plant:
        return None
    n, count = len(form.A), int(free.sum())
    theta, driven, p = form.theta.copy(), np.arange(n) < form.order, len(form.cov)
    A, C, K = theta[:n, :n], theta[n:, :n], theta[:n, -p:]

    def limits(x: Array) -> tuple[Array, Array]:
        theta[free] = x[:count]
        near = [(*limit, True) for limit in _near_edge(A - K @ C)] if predictor else []
        # Drifts sit on the edge by design, so the plant's limit leaves them out.
        near += [(*limit, False) for limit in _near_edge(A * driven)] if plant else []
        rows = np.zeros((len(near), len(x)))
        for row, (_, slope, through_gain) in zip(rows, near, strict=True):
            by_theta = np.zeros_like(theta)
            by_theta[:n, :n] = slope
            if through_gain:
                by_theta[n:, :n], by_theta[:n, -p:] = -K.T @ slope, -slope @ C.T
            row[:count] = by_theta[free]
        return np.array([limit[0] for limit in near]), rows

    return limits


def _near_edge(F: Array) -> list[Limit]:
    """For the poles that are near or past the unit circle."""
    if not np.isfinite(F.sum()):
        return [(np.inf, F)]
    real, imaginary, left, right, _ = dgeev(F)
    poles = (real + 1j * imaginary).tolist()
    near = [i for i, pole in enumerate(poles) if abs(pole) > _NEAR and pole.imag >= 0]
    found: list[Limit] = []
    for side in (1, -1) if near else ():
        close = [i for i in range(len(F)) if abs(poles[i] - side) < 1 - _NEAR]
        group = sorted(close, key=lambda i: abs(poles[i] - side))[:3]
        group = group[:2] if sum(poles[i].imag for i in group) else group
        if len(group) > 1:
            limits = _group_limits(side * F, left[:, group], right[:, group])
            found += [(value, side * slope) for value, slope in limits]
            near = [i for i in near if i not in group]
    for i in near:
        pole, w, v = poles[i], left[:, i], right[:, i]
        if pole.imag:
            w, v = w - 1j * left[:, i + 1], v + 1j * right[:, i + 1]
        slope = w[:, None] * (v * (abs(pole) / (pole * (w @ v) or 1e-16)))
        found.append((abs(pole) - EDGE, slope.real))
    return found


def _group_limits(F: Array, left: Array, right: Array) -> list[Limit]:
    """Hurwitz's conditions on two or three poles near 1, given their eigenvectors.

    Where poles meet, their moduli have infinite slopes, but the coefficients of their polynomial
    stay smooth. It is taken in s = (z - EDGE) / (z + EDGE), by Faddeev and LeVerrier's recursion.
    """
    W, V = np.linalg.qr(np.array([left, right]))[0]
    W, identity = np.linalg.solve(W.T @ V, W.T), np.eye(V.shape[1])
    inverse = np.linalg.inv(W @ F @ V + EDGE * identity)
    S, W, V = identity - 2 * EDGE * inverse, 2 * EDGE * inverse @ W, V @ inverse
    limits, adjugate = [], identity
    for power in range(1, len(S) + 1):
        product = S @ adjugate
        limits.append((product.trace() / power, (V @ adjugate @ W).T))
        adjugate = product - limits[-1][0] * identity
    if len(S) == 3:
        (a, by_a), (b, by_b), (c, by_c) = limits
        limits.append((-a * b - c, -a * by_b - b * by_a - by_c))
    sizes = [np.linalg.norm(slope) + 1e-300 for _, slope in limits]
    return [
        (value / size, slope / size) for (value, slope), size in zip(limits, sizes, strict=True)
    ]
