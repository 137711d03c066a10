"""The directions of the first state that `P0="auto"` takes as diffuse.

A mode has a stationary distribution if it is stable, noise drives it, and no input does: what the
inputs did before the record began is not known. An orthogonal staircase form gives nested
invariant subspaces, as in Kalman's decomposition,

    reached by B  <  reached by B or by the noise  <  all states,

and the diffuse subspace is the first of them, the modes that are left in the last, and those in
between that do not decay. It is the same subspace in every basis.
"""

import numpy as np
from scipy.linalg import lapack, schur

from statefit.errors import ModelError
from statefit.numerics.arrays import Array, frozen
from statefit.numerics.decoupling import Part, schur_part, split
from statefit.numerics.observability import ROUNDING

_UNREACHED = 1e-9
"""A new direction of this relative size is the rounding of those before it."""
_MARGINAL = 1e-11
"""A pole this near the limit of stability lies on it."""


class Modes:
    """The staircase form of typical matrices. Others of their family keep its dimensions."""

    def __init__(self, A: Array, B: Array, Q: Array, continuous: bool = False) -> None:
        self._continuous, self._typical, n = continuous, (A, B, Q), len(A)
        rate = np.sqrt(abs(A * A.T).max()) or 1.0
        self._rate = rate if continuous else 1.0
        A = np.where(abs(A) > ROUNDING * rate, A / rate, 0.0)
        self._scale = _equilibration(A, np.where(abs(B) > ROUNDING * abs(B).max(0), B, 0.0), Q)
        A, B, Q = self._scaled(*self._typical)
        driven = _reached(A, B.T, np.zeros((0, n)))
        noisy = _reached(A, Q.T, driven)
        self._driven, self._noisy = len(driven), len(noisy)
        first, second = _axes(driven), _axes(noisy)
        self._along_axes = first is not None and second is not None
        if first is not None and second is not None:
            self._basis = np.eye(n)[np.lexsort((~second, ~first))]
        else:
            self._basis = _completed(noisy)
        idle = self._basis[self._noisy :]
        poles = np.linalg.eigvals(idle @ A @ idle.T)
        self._placeholders = 0 if continuous else int((abs(poles) <= _MARGINAL).sum())
        """States that nothing drives and that keep nothing, as in a model without dynamics."""
        self._typical_subspaces: dict[int, Array | None] = {}

    def _scaled(self, A: Array, B: Array, Q: Array) -> tuple[Array, Array, Array]:
        rows = self._scale[:, None]
        return A * self._scale / (rows * self._rate), B / rows, Q / rows

    def diffuse(
        self, A: Array, B: Array, Q: Array, lasting: int | None = None
    ) -> tuple[Array, int]:
        """Orthonormal rows, and how many modes that only noise drives are among them.

        Given that number, the slowest so many are taken, so that the rows change smoothly.
        """
        r, w, n, basis = self._driven, self._noisy, len(A), self._basis
        if r == w and not self._placeholders:
            return frozen(np.eye(n)), 0
        if (r, w) == (0, n) and not lasting and (lasting == 0 or self._decays(A / self._rate)):
            return basis[:0], 0
        A, B, Q = self._scaled(A, B, Q)
        if not self._along_axes:
            driven = _reached(A, B.T, basis[:0], basis[:r])
            basis = _completed(_reached(A, Q.T, driven, basis[r:w]))
        quotient = basis[r:] @ A @ basis[r:].T
        if lasting is None:
            lasting = self._count_lasting(quotient[: w - r, : w - r])
        rows = basis[:r]
        if lasting or w < n:
            rows = np.vstack([rows, self._invariant(quotient, w - r, lasting) @ basis[r:]])
        if (axes := _axes(rows)) is not None:
            return frozen(np.eye(n)[axes]), lasting
        return frozen(np.linalg.qr((rows * self._scale).T)[0].T.copy()), lasting

    def is_fixed(self, rows: Array, lasting: int) -> bool:
        """Whether the typical matrices have this diffuse subspace too."""
        if lasting not in self._typical_subspaces:
            try:
                self._typical_subspaces[lasting] = self.diffuse(*self._typical, lasting)[0]
            except ModelError:
                self._typical_subspaces[lasting] = None
        if (typical := self._typical_subspaces[lasting]) is None:
            return False
        return bool((abs(rows - rows @ typical.T @ typical) <= 1e-11 * abs(rows)).all())

    def _growth(self, poles: Array) -> Array:
        return poles.real if self._continuous else abs(poles) - 1

    def _decays(self, A: Array) -> bool:
        real, imaginary = lapack.dgeev(A, compute_vl=False, compute_vr=False)[:2]
        return bool(self._growth(real + 1j * imaginary).max() < -_MARGINAL)

    def _count_lasting(self, A: Array) -> int:
        if not len(A) or self._decays(A):
            return 0
        # Rounding scatters a repeated pole around its place; `split` keeps such a cluster whole.
        return len(split(schur_part(A), lambda poles: self._growth(poles) >= -_MARGINAL)[0].block)

    def _invariant(self, A: Array, noisy: int, lasting: int) -> Array:
        """Rows that span the slowest `lasting` of the first `noisy` modes, and the others."""
        form, turn, chosen = np.zeros(A.shape), np.zeros(A.shape), np.zeros(len(A), bool)
        idle = len(A) - noisy - self._placeholders
        for part, count in ((slice(noisy), lasting), (slice(noisy, None), idle)):
            if A[part, part].size:
                form[part, part], turn[part, part] = schur(A[part, part])
                poles = Part(form[part, part], turn[part, part]).eigenvalues
                chosen[part][np.argsort(-self._growth(poles))[:count]] = True
        form[:noisy, noisy:] = (turn.T @ A @ turn)[:noisy, noisy:]
        _, turn, _, _, count, _, _, failed = lapack.dtrsen(chosen, form, turn, job="N")
        if failed or count != chosen.sum():
            raise ModelError("a stationary mode has met a diffuse one; list the states as diffuse=")
        return turn[:, :count].T


def _equilibration(A: Array, B: Array, Q: Array) -> Array:
    """Units for the states that bring the entries nearest to one, by least squares in logarithms.

    They follow any change of the user's units. Each column of B and Q has a free scale of its own,
    and Q only settles what A and B leave open, as a variance may be next to nothing.
    """
    n = len(A)
    entries = np.hstack([A - np.diag(A.diagonal()), B, np.sqrt(Q.diagonal().clip(0))[:, None]])
    size = entries.shape[1]
    weights, logs = np.zeros((2, size, size))
    weights[:n] = entries != 0
    weights[:, -1] *= 1e-6
    np.log(abs(entries), out=logs[:n], where=entries != 0)
    links, pulls = weights + weights.T, weights * logs
    laplacian = np.diag(links.sum(1)) - links
    return np.exp(np.linalg.lstsq(laplacian, pulls.sum(1) - pulls.sum(0), rcond=1e-12)[0][:n])


def _reached(A: Array, drives: Array, found: Array, spare: Array | None = None) -> Array:
    """The orthonormal rows `found`, and those that the rows `drives` reach through A.

    With `spare`, exactly as many rows are added as it has; its own fill up what is not reached.
    """
    sizes, rate = np.linalg.norm(drives, axis=1), abs(A).max() or 1.0
    left = drives[sizes > 0] / sizes[sizes > 0, None]
    if spare is not None:
        left = np.vstack([left, _UNREACHED * spare])
    for _ in range(len(A) - len(found) if spare is None else len(spare)):
        for _ in range(2):
            left = left - left @ found.T @ found
        sizes = np.linalg.norm(left, axis=1)
        if spare is None and sizes.max(initial=0) <= _UNREACHED:
            break
        row = left[sizes.argmax()] / sizes.max()
        found, left = np.vstack([found, row]), np.vstack([left, A @ row / rate])
    return found


def _completed(rows: Array) -> Array:
    return np.linalg.qr(rows.T, "complete")[0].T if len(rows) else np.eye(rows.shape[1])


def _axes(rows: Array) -> Array | None:
    """Which states these orthonormal rows span, if they span whole states."""
    touched = np.linalg.norm(rows, axis=0) > _UNREACHED
    return touched if touched.sum() == len(rows) else None
