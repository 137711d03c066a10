"""The gradient over one short batch, again and again, as an optimiser asks for it.

There, allocating and handing out blocks takes longer than the kernels. This runs the same kernels
as `adjoint.gradient` over a single block, in arrays that it keeps.
"""

import math

import numpy as np

from statefit.models.matrices import Matrices
from statefit.numerics.arrays import Array
from statefit.numerics.kalman_backward import (
    adjoint_covariance_pass,
    adjoint_mean_pass,
    prepare_pass,
)
from statefit.numerics.kalman_diffuse import start_pass
from statefit.numerics.kalman_forward import covariance_pass, mean_pass
from statefit.numerics.simd import padded, padded_width
from statefit.states.kalman.batches import Batch
from statefit.states.kalman.filter import Filter
from statefit.states.kalman.marginal import MarginalTerm

_NOTHING = np.zeros((0, 0, 0))


def _carved(*shapes: tuple[int, ...]) -> tuple[Array, list[Array]]:
    """Padded arrays whose rows start on cache lines, and the one array that holds them all."""
    shapes = tuple((*shape[:-1], padded_width(shape[-1])) for shape in shapes)
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    whole = padded(int(ends[-1]))
    return whole, [a.reshape(s) for a, s in zip(np.split(whole, ends[:-1]), shapes, strict=True)]


class Preallocated:
    """For a proper or diffuse start. Not for two threads at once."""

    def __init__(self, matrices: Matrices, batch: Batch, marginal: MarginalTerm | None) -> None:
        (count, k, q), (d, n) = matrices.theta.shape, matrices.start.unknown.shape
        rows, entries = len(batch.members) + d, batch.length + 1
        self._batch, self._marginal = batch, marginal
        self._index, self._regression = np.empty(batch.length, np.int64), np.empty((rows, d))
        self._tables = _carved(
            (entries, k, k), (rows, entries, k), (entries, k, k), (entries, k, n), (entries, n, n)
        )[1]
        self._cleared, self._work = _carved(
            *((k + 2, k), (rows, 2, n), (n, n), (32, k), (32, q), (n, n), (4, k, n), (k, k)),
            *((count, k, q), (count, k, k), (count, q, q), (count, k, n), (count, n, n)),
        )

    def __call__(self, matrices: Matrices) -> tuple[float, int, tuple[Array, ...]] | None:
        """The log-likelihood, the undetermined states, and gradients by theta, noise_cov, x0, P0.

        The next call overwrites them. None where the general filter's care is needed.
        """
        ready, index, window = Filter(matrices), self._index, self._batch.held
        system, which, (steps, means, lift, closed, cov) = ready.system, window.which, self._tables
        work, r, N, rho, z, next_cov, narrow, wide, by_theta, by_noise, gram, by_G, cov_sum = (
            self._work
        )
        n, k, records, D = system.n, system.k, len(window.y), ready.prior.directions
        if ready.initial.follows_dynamics:
            return None
        self._cleared.fill(0.0)
        means, r = means[: records + len(D)], r[: records + len(D)]
        steps[0, :n, :n], means[:records, 0, :n] = ready.prior.root, ready.x0
        _, _, constant, singular = covariance_pass(
            steps, index, n, system.design, system.noise, which, window.y[0], work
        )
        if singular:
            return None
        logliks, model = np.zeros(records), (n, system.design, which, steps, index)
        if len(D):
            means[records:, 0, :n] = D
            mean_pass(means, records, *model, window.y, window.u, 0, work, logliks)
            constant += start_pass(means, records, n, k, self._regression)
            if math.isnan(constant):
                return None
            logliks.fill(0.0)
        mean_pass(means, records, *model, window.y, window.u, 0, work, logliks)
        prepare_pass(lift, closed, cov, steps, index, system.G, which)
        table = (lift, closed, cov, index, which)
        sums = (by_theta, by_noise, gram)
        adjoint_mean_pass(r, *table, means, records, window.u, 0, rho, z, sums, _NOTHING, 0)
        sums = (by_G, by_noise, cov_sum)
        adjoint_covariance_pass(
            N, *table, float(records), next_cov, narrow, wide, sums, _NOTHING, _NOTHING
        )
        by_theta[:, :, :n] += by_G[:, :, :n]
        if self._marginal:
            term = self._marginal(matrices.theta, ready.initial.unknown, D)
            constant -= term.value
            by_theta[:, :, :n] += records * term.by_G
        by_theta, by_noise = by_theta[:, :, : system.theta.shape[2]], by_noise[:, :, :k]
        by_noise, first = 0.25 * (by_noise + by_noise.mT), r[:, 0, :n]
        if len(ready.initial.unknown) == n:
            by_x0, by_P0 = np.zeros(n), np.zeros((n, n))
        else:
            by_x0, by_P0 = first[:records].sum(0), 0.5 * (first.T @ first - records * N[:, :n])
            ready.pull_back_cov(matrices, by_P0, by_theta, by_noise)
        total = sum(logliks.tolist()) - records * constant
        total = -math.inf if math.isnan(total) else total
        undetermined = records * (len(ready.initial.unknown) - len(D))
        return total, undetermined, (by_theta, by_noise, by_x0, by_P0)
