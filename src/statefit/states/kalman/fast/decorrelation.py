"""The gradient for many outputs with correlated noise, on complete records.

Taking from the state noise what the output noise explains leaves independent noises, with the
outputs as further inputs. The outputs then matter to the filter only through 2 n combinations, and
to the gradient through their products with the states and with themselves.
"""

import numpy as np

from statefit.data.records import Data
from statefit.data.summary import summarise
from statefit.models.matrices import Matrices
from statefit.numerics.arrays import FIXED, Array, frozen
from statefit.numerics.factors import inverse_root, symmetric
from statefit.numerics.lapack import solve_upper, upper_root
from statefit.states.kalman.batches import Batch, Window
from statefit.states.kalman.system import System

_SHARPEST = 1e5
"""The signal-to-noise ratio up to which sums of products keep enough digits."""


def centred_rows(data: Data, groups: list[Batch]) -> tuple[list[Array], Array]:
    """Each batch's [y - its mean; u; 1], a row to a sample, and the Gram matrix of them all."""
    level, found = summarise(data).mean[: data.n_outputs], []
    for y, u in ((batch.held.y, batch.held.u) for batch in groups):
        rows = np.concatenate([y - level, u, np.ones_like(y[:, :, :1])], axis=2)
        found.append(rows.reshape(-1, rows.shape[2]))
    return found, np.sum([rows.T @ rows for rows in found], axis=0)


class Decorrelated:
    """A reduced `system` with n outputs, and the way back from its gradient.

    Its [y; u; 1] is `mix` times the data's [y - its mean; u; 1].
    """

    @classmethod
    def of(cls, matrices: Matrices, data: Data) -> "Decorrelated | None":
        """None where its sums of products would lose too many digits."""
        n, _, p = matrices.sizes
        summary, R = summarise(data), matrices.noise_cov[0, n:, n:]
        if (root_R := upper_root(R)) is None:
            return None
        if len(white := inverse_root(R)) < p:
            return None
        weight, C = white.T @ white, matrices.theta[0, n:, :n]
        root = upper_root(C.T @ weight @ C)
        sharp = (weight.diagonal() * summary.std[:p] ** 2).max() > _SHARPEST
        far = (summary.mean[p:] ** 2 > _SHARPEST * summary.std[p:] ** 2).any()
        if root is None or sharp or far or (root.diagonal() ** 2 < 1e-8 * (root**2).sum(0)).any():
            return None
        return cls(matrices, summary.mean[:p], weight, root, 2 * np.log(root_R.diagonal()).sum())

    def __init__(
        self, matrices: Matrices, level: Array, weight: Array, root: Array, logdet_R: float
    ) -> None:
        (n, m, p), W = matrices.sizes, matrices.noise_cov[0]
        self._n, self._weight = n, weight
        self._constant = (p - n) * np.log(2 * np.pi) + logdet_R
        self._rows = rows = matrices.theta[0, n:].copy()
        rows[:, -1] -= level
        self._gain = gain = W[:n, n:] @ weight
        self._collapse = solve_upper(root, rows[:, :n].T @ weight, transposed=True)
        theta = np.vstack([matrices.theta[0, :n] - gain @ rows, self._collapse @ rows])
        theta = np.hstack([theta[:, :-1], np.eye(2 * n, n), theta[:, -1:]])
        noise = np.eye(2 * n)
        noise[:n, :n] = symmetric(W[:n, :n] - gain @ W[n:, :n])
        self.system = System(theta[None], noise[None], n, n)
        self.mix = mix = np.zeros((2 * n + m + 1, p + m + 1))
        mix[:n, :p], mix[n + m : -1, :p] = self._collapse, gain
        mix[n : n + m, p:-1], mix[-1, -1] = np.eye(m), 1.0

    def reduced(self, batch: Batch, rows: Array) -> Batch:
        mixed = (rows @ self.mix[:-1].T).reshape(len(batch.members), batch.length, -1)
        y, u = (frozen(part.copy()) for part in np.split(mixed, [self._n], axis=2))
        return Batch(batch.members, batch.length, FIXED, Window(y, u, 0, FIXED))

    def remainder(self, known: Array) -> float:
        """The log-likelihood that the reduced model leaves out, from the data's Gram matrix."""
        p, rest = len(self._rows), self._rows[:, self._n :]
        half = (known[:p, p:] - 0.5 * rest @ known[p:, p:]) @ rest.T
        unseen = self._weight - self._collapse.T @ self._collapse
        squares = np.vdot(unseen, known[:p, :p]) - 2 * np.vdot(unseen, half)
        return -0.5 * float(squares + known[-1, -1] * self._constant)

    def restore(
        self, by_theta: Array, by_noise: Array, gram: Array, cross: Array, known: Array
    ) -> tuple[Array, Array, Array]:
        """The model's own gradients and Gram matrix, from the reduced model's.

        `cross` is the sum of products of the smoothed states and the adjoint r with the data.
        """
        n, rows, gain, weight = self._n, self._rows, self._gain, self._weight
        p, count = len(rows), known[-1, -1]
        kept = [*range(rows.shape[1] - 1), len(gram[0]) - 1]
        by_states, by_Q = by_theta[0][:n, kept], by_noise[0, :n, :n]
        zz = gram[0][np.ix_(kept, kept)]
        yz = np.hstack([cross[:n, :p].T, known[:p, p:]])
        vz = yz - rows @ zz
        vv = known[:p, :p] - rows @ yz.T - vz @ rows.T
        by_gain = (cross[n:, :p] - by_states @ rows.T) @ weight
        by_W = np.empty((n + p, n + p))
        by_W[:n, :n], by_W[:n, n:] = by_Q, 0.5 * by_gain - by_Q @ gain
        by_W[n:, :n] = by_W[:n, n:].T
        by_R = 0.5 * (weight @ vv @ weight - count * weight) + gain.T @ (by_Q @ gain - by_gain)
        by_W[n:, n:] = symmetric(by_R)
        by_rows = weight @ vz - gain.T @ by_states
        return np.vstack([by_states, by_rows])[None], by_W[None], zz[None]
