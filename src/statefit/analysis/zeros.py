"""The zeros of a linear model: where its transfer matrix loses rank."""

from typing import Any

import numpy as np

from statefit.analysis.linear_system import system_matrix, system_of
from statefit.numerics.arrays import Array, frozen


def zeros(fit: Any) -> Array:
    """The finite invariant zeros of a linear fit or model, in the same plane as its `poles`.

    A fitted model with unequal numbers of inputs and outputs seldom has any. A subspace fit is
    first refined to maximum likelihood.
    """
    from scipy.linalg import eigvals, matrix_balance

    system = system_of(fit)
    n, (p, m) = len(system.A), system.D.shape
    if not m:
        return frozen(np.zeros(0, complex))
    whole = system_matrix(vars(system))
    for part in (whole[n:], whole[:, n:].T):  # the channels' units must not matter
        sizes = np.linalg.norm(part, axis=1, keepdims=True)
        part /= np.where(sizes > 0, sizes, 1.0)
    rng, size = np.random.default_rng(0), min(p, m)

    def of_squared() -> Array:
        """Random sums of channels keep the true zeros, and add some that differ every time."""
        rows = np.vstack([whole[:n], rng.standard_normal((size, p)) @ whole[n:]])
        square = np.hstack([rows[:, :n], rows[:, n:] @ rng.standard_normal((m, size))])
        square = matrix_balance(square, permute=False)[0]
        states = np.diag(1.0 * (np.arange(n + size) < n))
        top, bottom = eigvals(square, states, homogeneous_eigvals=True)
        finite = np.abs(bottom) * 1e7 * (np.abs(square[:n, :n]).max() or 1.0) > np.abs(top)
        return top[finite] / bottom[finite]

    found = of_squared()
    if p != m:
        distance = np.abs(found[:, None] - of_squared()).min(1, initial=np.inf)
        found = found[distance <= 1e-6 * np.abs(found) + 1e-10]
    return frozen(np.sort_complex(found))
