"""The subspace method on spectra (McKelvey, Akcay and Ljung, 1996; Pintelon, 2002).

Stacked for i = 0 to q - 1, the signals w^i Y are the observability matrix times the states, plus a
combination of the w^i U. Those are projected out, the rest is whitened by the noise's covariance,
and its leading singular vectors give A and C by their shift structure.
"""

from contextlib import suppress

import numpy as np

from statefit.errors import NumericalError
from statefit.fitting.frequency.likelihood import BlackBox, BlackBoxPoint
from statefit.numerics.arrays import Array
from statefit.numerics.lapack import triangular_factor

UNSEEN_DAMPING = 0.03
"""The least distance of a pole from the unit circle, over its distance above the band."""
_MOST_COLUMNS = 8000
"""Lines times experiments. Of more, evenly spaced lines are used."""


class Projection:
    """For one horizon q."""

    def __init__(self, problem: BlackBox, q: int) -> None:
        lines = slice(None, None, -(-problem.Y[:, 0].size // _MOST_COLUMNS))
        variance, self.p = problem.weights[lines] ** -2.0, problem.p
        weights = (variance / np.median(variance, (0, 2))[:, None]).mean(1, keepdims=True) ** -0.5
        powers = problem.w[lines, None] ** np.arange(q)

        def stacked(signals: Array) -> Array:
            rows = np.einsum("ki,kcr->krci", powers, signals[lines] * weights).swapaxes(2, 3)
            rows = rows.reshape(-1, q * signals.shape[1])
            return np.concatenate([rows.real, rows.imag])

        U = stacked(problem.U)
        R = triangular_factor(np.hstack([U, stacked(problem.Y)]))[U.shape[1] :, U.shape[1] :]
        noise: Array = np.zeros((q, self.p, q, self.p))
        for i, share in enumerate((variance * weights**2).sum(2).T):
            noise[:, i, :, i] = ((powers.T * share) @ powers.conj()).real
        noise = noise.reshape(q * self.p, -1)
        root = np.linalg.cholesky(noise + 1e-12 * np.diag(noise.diagonal()))
        vectors, self.singular_values, _ = np.linalg.svd(np.linalg.solve(root, R.T))
        self._basis = root @ vectors

    def dynamics(self, n: int) -> tuple[Array, Array]:
        """A and C."""
        seen = np.linalg.qr(self._basis[:, :n])[0]
        return np.linalg.lstsq(seen[: -self.p], seen[self.p :])[0], seen[: self.p]


def reflected(problem: BlackBox, A: Array) -> Array:
    """With each unstable pole mirrored in the unit circle, which keeps the response's magnitude."""
    poles, vectors = np.linalg.eig(A)
    limits = 1 - 1e-6 - UNSEEN_DAMPING * problem.beyond_band(poles)
    if ((moduli := np.maximum(np.abs(poles), 1e-12)) < limits).all():
        return A
    inside = poles / moduli * np.minimum(np.minimum(moduli, 1 / moduli), limits)
    return (vectors * inside @ np.linalg.inv(vectors)).real


def subspace_starts(problem: BlackBox, n: int, stable: bool) -> list[BlackBoxPoint]:
    """From several horizons, likeliest first."""
    lines, inputs, experiments = problem.U.shape
    least, found = -(-n // problem.p) + 1, []
    most = max((2 * lines * experiments - n) // (inputs + problem.p), least)
    for q in sorted({min(factor * least, most) for factor in (1, 2, 4, 7)}):
        with suppress(np.linalg.LinAlgError):
            A, C = Projection(problem, q).dynamics(n)
            if np.isfinite(
                (point := problem.completed(reflected(problem, A) if stable else A, C)).value
            ):
                found.append(point)
    if not found:
        raise NumericalError(f"the response does not determine a model of order {n}; try fewer")
    return sorted(found, key=lambda point: -point.value)
