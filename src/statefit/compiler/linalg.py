"""Small dense linear algebra on object arrays of expressions, without branches.

Cholesky's factorisation A = L L', and Gaussian elimination P A = L U with its row exchanges as
selections (Golub and Van Loan, Matrix Computations, sections 4.2 and 3.4).
"""

import math

import numpy as np

from statefit.compiler.graph import Expr, Value, apply, select
from statefit.compiler.scalars import divide, less, sqrt
from statefit.numerics.arrays import Array

# A pivot this small beside its diagonal entry is rounding error.
_NEGLIGIBLE = 1e-13


def _nonzero(row: Array) -> dict[int, Value]:
    return {k: entry for k, entry in enumerate(row) if type(entry) is Expr or entry}


def _dot(a: dict[int, Value], b: dict[int, Value]) -> Value:
    """Of two rows from `_nonzero`. Most matrices of a model are sparse."""
    return sum((a[k] * b[k] for k in min(a, b, key=len) if k in a and k in b), 0.0)


def product(a: Array, b: Array) -> Array:
    """a @ b for two matrices."""
    columns = [_nonzero(column) for column in b.T]
    entries = [_dot(row, column) for row in map(_nonzero, a) for column in columns]
    return np.fromiter(entries, object, len(entries)).reshape(len(a), len(columns))


def gram(factor: Array) -> Array:
    """factor @ factor.T, with one expression for each symmetric pair."""
    rows, result = [_nonzero(row) for row in factor], np.empty((len(factor), len(factor)), object)
    for i, row in enumerate(rows):
        result[i, : i + 1] = result[: i + 1, i] = [_dot(other, row) for other in rows[: i + 1]]
    return result


def cholesky(matrix: Array, negative: float = math.nan) -> Array:
    """The lower Cholesky factor of a positive semidefinite matrix; NaN for any other matrix.

    With `negative=0.0`, a negative pivot is put down to rounding.
    """
    n = _side(matrix)
    chol = np.full((n, n), 0.0, dtype=object)
    rows: list[dict[int, Value]] = [{} for _ in range(n)]
    for j in range(n):
        pivot = matrix[j, j] - _dot(rows[j], rows[j])
        if pivot is not matrix[j, j]:
            # Rounding in earlier, nearly singular pivots can push this one further below zero.
            positive = select(less(pivot, -1e-7 * matrix[j, j]), negative, 0.0)
            pivot = select(less(_NEGLIGIBLE * matrix[j, j], pivot), pivot, positive)
        chol[j, j] = sqrt(pivot)
        inverse = apply("inverse", chol[j, j])
        for i in range(j + 1, n):
            rest = matrix[i, j] - _dot(rows[i], rows[j])
            if type(rest) is Expr or rest:
                chol[i, j] = rows[i][j] = rest * inverse
    return chol


def gram_factor(rows: Array) -> Array:
    """An upper triangular matrix with the Gram matrix of `rows`, whatever their rank."""
    return cholesky(gram(rows.T), negative=0.0).T


def solve_lower(chol: Array, b: Array) -> Array:
    """Forward substitution for a vector `b`."""
    x = np.empty(len(b), dtype=object)
    for i in range(len(b)):
        x[i] = divide(
            b[i] - sum((a * x[k] for k, a in _nonzero(chol[i, :i]).items()), 0.0), chol[i, i]
        )
    return x


def solve(matrix: Array, b: Array) -> Array:
    n = _side(matrix)
    if len(b) != n:
        raise ValueError(f"cannot solve with shapes {matrix.shape} and {b.shape}")
    rows, _ = _eliminated(np.column_stack([matrix, b]))
    flipped = rows[::-1, :n][:, ::-1]
    columns = [solve_lower(flipped, column[::-1])[::-1] for column in rows[:, n:].T]
    return np.column_stack(columns).reshape(b.shape)


def determinant(matrix: Array) -> Value:
    _side(matrix)
    rows, sign = _eliminated(matrix.copy())
    return math.prod(np.diag(rows), start=sign)


def _eliminated(rows: Array) -> tuple[Array, Value]:
    """Gaussian elimination in place, with partial pivoting; also the sign of the permutation."""
    sign: Value = 1.0
    for j in range(len(rows)):
        for i in range(j + 1, len(rows)):
            if type(rows[i, j]) is float and rows[i, j] == 0:
                continue
            swap = less(abs(rows[j, j]), abs(rows[i, j]))
            sign = select(swap, -sign, sign)
            pairs = list(zip(rows[j], rows[i], strict=True))
            top = [select(swap, b, a) for a, b in pairs]
            low = [select(swap, a, b) for a, b in pairs]
            ratio = low[j] * apply("inverse", top[j])
            rows[j], rows[i] = top, [b - ratio * a for a, b in zip(top, low, strict=True)]
    return rows, sign


def _side(matrix: Array) -> int:
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"expected a square matrix, not shape {matrix.shape}")
    return len(matrix)
