"""Keeping the poles of a model and of its predictor on or inside the unit circle."""

import numpy as np
from scipy.linalg.lapack import dgeev

from statefit.estimation.linear.innovations import EDGE, Innovations
from statefit.estimation.steps import Limits
from statefit.numerics.arrays import Array

_NEAR = 0.98
"""The modulus from which a pole's limit is watched."""

Limit = tuple[float, Array]
"""A value that must not exceed zero, and its gradient by the matrix."""


def pole_limits(form: Innovations, free: Array, predictor: bool, plant: bool) -> Limits | None:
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
        twins = sorted(range(len(F)), key=lambda i: abs(poles[i] - side))[:2]
        a, b = poles[twins[0]], poles[twins[-1]]
        if len(twins) == 2 and abs(b - side) < 1 - _NEAR and a.imag == -b.imag:
            found += _twin_limits(F, left[:, twins], right[:, twins], side * EDGE)
            near = [i for i in near if i not in twins]
    for i in near:
        pole, w, v = poles[i], left[:, i], right[:, i]
        if pole.imag:
            w, v = w - 1j * left[:, i + 1], v + 1j * right[:, i + 1]
        slope = w[:, None] * (v * (abs(pole) / (pole * (w @ v) or 1e-16)))
        found.append((abs(pole) - EDGE, slope.real))
    return found


def _twin_limits(F: Array, left: Array, right: Array, edge: float) -> list[Limit]:
    """Jury's conditions on two poles near 1 or -1, given their eigenvectors.

    Where two poles meet, their moduli have infinite slopes. The determinants of the 2 x 2 block
    that holds them, and of that block less `edge`, stay smooth.
    """
    W, V = np.linalg.qr(left)[0].T, np.linalg.qr(right)[0]
    W = np.linalg.solve(W @ V, W)
    limits = []
    for shift, sign, bound in ((0.0, 1.0, edge**2), (edge, -1.0, 0.0)):
        (a, b), (c, d) = (W @ F @ V).tolist()
        a, d = a - shift, d - shift
        slope = sign * W.T @ np.array([[d, -c], [-b, a]]) @ V.T
        size = np.linalg.norm(slope) + 1e-300
        limits.append(((sign * (a * d - b * c) - bound) / size, slope / size))
    return limits
