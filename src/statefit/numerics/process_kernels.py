"""The loops over time of a process model's likelihood."""

import math

from statefit.numerics.arrays import Array
from statefit.numerics.jit import kernel

_TINY = 1e-40
"""Keeps what decays from becoming subnormal, which is a hundred times slower."""


@kernel
def path_response(taps: Array, late: int, u: Array, x: Array, rows: Array) -> None:
    """`taps` is [[A, newer, older], [C, newer, older]], for u[t - late] and the one before it.

    Row 0 gets the response from rest. Each further row k gets the free response from state k - 1.
    `x` is (2, rows, states), for work.
    """
    n = len(taps) - 1
    x[:] = 0.0
    for k in range(1, len(rows)):
        x[0, k, k - 1] = 1.0
    for t in range(len(u)):
        now, then = t & 1, 1 - (t & 1)
        newer, older = u[max(t - late, 0)], u[max(t - late - 1, 0)]
        for k in range(len(rows)):
            for i in range(n + 1):
                total = taps[i, n] * newer + taps[i, n + 1] * older if k == 0 else 0.0
                for j in range(n):
                    total += taps[i, j] * x[now, k, j]
                if i < n:
                    x[then, k, i] = total if abs(total) > _TINY else 0.0
                else:
                    rows[k, t] = total


@kernel
def noise_gains(A: Array, noise: Array, y: Array, gains: Array) -> None:
    """The Kalman filter of a level and two states with the transition A, seen as level + first.

    `noise` has the variances of the white noise, the drift and the stationary states. Each row of
    `gains` gets three gains, and one over the innovation's deviation; all zero where y is missing.
    """
    white, drift, var = noise[0], noise[1], noise[2]
    a, b, c, d = A[0, 0], A[0, 1], A[1, 0], A[1, 1]
    p00, p01, p02, p11, p12, p22 = 0.0, 0.0, 0.0, var, 0.0, var
    for t in range(len(y)):
        if math.isnan(y[t]):
            gains[t] = 0.0
        else:
            s0, s1, s2 = p00 + p01, p01 + p11, p02 + p12
            inverse = 1 / (s0 + s1 + white)
            k0, k1, k2 = s0 * inverse, s1 * inverse, s2 * inverse
            gains[t, 0], gains[t, 1], gains[t, 2], gains[t, 3] = k0, k1, k2, math.sqrt(inverse)
            p00, p01, p02 = p00 - k0 * s0, p01 - k0 * s1, p02 - k0 * s2
            p11, p12, p22 = p11 - k1 * s1, p12 - k1 * s2, p22 - k2 * s2
        # The stationary covariance is var I, so only the shortfall from it moves.
        p11, p22 = p11 - var, p22 - var
        r0, r1, r2, r3 = a * p11 + b * p12, a * p12 + b * p22, c * p11 + d * p12, c * p12 + d * p22
        p11, p12, p22 = r0 * a + r1 * b + var, r0 * c + r1 * d, r2 * c + r3 * d + var
        p00, p01, p02 = p00 + drift, a * p01 + b * p02, c * p01 + d * p02


@kernel
def whiten(A: Array, gains: Array, rows: Array, out: Array) -> None:
    """The standardised innovations of each row, by the filter of `noise_gains`."""
    a, b, c, d = A[0, 0], A[0, 1], A[1, 0], A[1, 1]
    for k in range(len(rows)):
        level, first, second = 0.0, 0.0, 0.0
        for t in range(len(gains)):
            e = rows[k, t] - level - first if gains[t, 3] else 0.0
            e = e if abs(e) > _TINY else _TINY
            out[k, t] = e * gains[t, 3]
            level += gains[t, 0] * e
            first, second = first + gains[t, 1] * e, second + gains[t, 2] * e
            first, second = a * first + b * second, c * first + d * second


@kernel
def exponential(A: Array, time: float, work: Array) -> None:
    """work[0] = exp(A time), by scaling, Taylor's series and squaring; `work` holds two matrices.

    For four states or fewer, the call of a library would cost fifty times the arithmetic.
    """
    n, norm = len(A), 0.0
    for i in range(n):
        for j in range(n):
            norm += abs(A[i, j]) * time
    halvings = int(math.log2(norm)) + 2 if 0.5 < norm < 1e300 else 0
    step = time / 2.0**halvings
    work[0] = 0.0
    for stage in range(-15, halvings):
        for i in range(n):
            for j in range(n):
                total = 0.0
                for k in range(n):
                    total += (A[i, k] if stage < 0 else work[0, i, k]) * work[0, k, j]
                work[1, i, j] = (i == j) - total * step / stage if stage < 0 else total
        for i in range(n):
            for j in range(n):
                work[0, i, j] = work[1, i, j]


@kernel
def orthogonalise(rows: Array, ridge: float, R: Array) -> None:
    """Modified Gram-Schmidt in place, on rows that `ridge` times the identity extends.

    `R` is (2, rows, rows). The diagonal of R[0] gets the squared lengths, and R[1] the extensions:
    the last is `ridge` times minus the last row's least-squares coefficients on the others.
    """
    R[:] = 0.0
    for i in range(len(rows)):
        R[1, i, i] = ridge
    for i in range(len(rows)):
        for j in range(i, len(rows)):
            total = 0.0
            for t in range(rows.shape[1]):
                total += rows[i, t] * rows[j, t]
            for t in range(len(rows)):
                total += R[1, i, t] * R[1, j, t]
            R[0, i, j] = share = total if i == j else total / R[0, i, i]
            if j > i:
                for t in range(rows.shape[1]):
                    rows[j, t] -= share * rows[i, t]
                for t in range(len(rows)):
                    R[1, j, t] -= share * R[1, i, t]
