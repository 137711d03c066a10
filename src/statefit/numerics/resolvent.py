"""The resolvent of a matrix at many points, from one Schur form."""

import numpy as np

from statefit.numerics.arrays import Array

_DIRECT = 10_000
"""Entries of resolvents below which inverting each beats one Schur form."""


def resolved(A: Array, B: Array, C: Array, points: Array) -> tuple[Array, Array]:
    """inv(s I - A) B and C inv(s I - A) at each point s; LinAlgError if one is a pole."""
    if len(points) * A.size < _DIRECT:
        resolvent = np.linalg.inv(points[:, None, None] * np.eye(len(A)) - A)
        return resolvent @ B, C @ resolvent
    from scipy.linalg import matrix_balance, schur

    A, (scale, _) = matrix_balance(A, permute=False, separate=True)
    T, U = schur(A, "complex")
    if (points[:, None] == T.diagonal()).any():
        raise np.linalg.LinAlgError
    basis, inverse = scale[:, None] * U, U.conj().T / scale
    reached = _substituted(T, points, inverse @ B)
    seen = _substituted(T.T[::-1, ::-1], points, (C @ basis).T[::-1])[::-1]
    reached, seen = np.tensordot(basis, reached, 1), np.tensordot(inverse.T, seen, 1)
    return reached.transpose(1, 0, 2), seen.transpose(1, 2, 0)


def _substituted(T: Array, points: Array, right: Array) -> Array:
    """inv(s I - T) right for an upper-triangular T, with the shape (states, points, columns)."""
    x = np.empty((len(T), len(points), right.shape[1]), complex)
    rows, T = x.reshape(len(T), x[0].size), np.ascontiguousarray(T)
    for i in reversed(range(len(T))):
        known = (T[i, i + 1 :] @ rows[i + 1 :]).reshape(x.shape[1:])
        x[i] = (right[i] + known) / (points - T[i, i])[:, None]
    return x
