"""The gradient over one short record, again and again, as an optimiser asks for it.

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
from statefit.numerics.kalman_forward import covariance_pass, mean_pass
from statefit.numerics.simd import padded, padded_width
from statefit.states.kalman.adjoint import follow_prior
from statefit.states.kalman.batches import Batch
from statefit.states.kalman.plan import Filter

_NOTHING = np.zeros((0, 0, 0))
_MOST_VALUES = 1 << 19


def suits(ready: Filter, groups: list[Batch]) -> bool:
    (batch, *others), k = groups, ready.system.k
    plain = ready.law in ("given", "stationary") and not ready.collapse
    short = batch.length * (k + len(batch.members)) * padded_width(k) <= _MOST_VALUES
    return plain and short and not others and batch.stored is None


def _carved(*shapes: tuple[int, ...]) -> tuple[Array, list[Array]]:
    """Padded arrays whose rows start on cache lines, and the one array that holds them all."""
    shapes = tuple((*shape[:-1], padded_width(shape[-1])) for shape in shapes)
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    whole = padded(int(ends[-1]))
    return whole, [a.reshape(s) for a, s in zip(np.split(whole, ends[:-1]), shapes, strict=True)]


class Rerun:
    """Not for two threads at once."""

    def __init__(self, ready: Filter, batch: Batch) -> None:
        (count, k, q), n = ready.system.theta.shape, ready.system.n
        records, entries = len(batch.members), batch.length + 1
        self._batch, self._index = batch, np.empty(batch.length, np.int64)
        self._tables = _carved(
            (entries, k, k),
            (records, entries, k),
            (entries, k, k),
            (entries, k, n),
            (entries, n, n),
        )[1]
        self._cleared, self._work = _carved(
            *((k + 2, k), (records, 2, n), (n, n), (32, k), (32, q), (n, n), (4, k, n), (k, k)),
            *((count, k, q), (count, k, k), (count, q, q), (count, k, n), (count, n, n)),
        )

    def __call__(self, matrices: Matrices) -> tuple[float, Array, Array, Array, Array] | None:
        """The log-likelihood and its gradients by theta, noise_cov, x0 and P0.

        The next call overwrites them. None if the model fixes an output exactly.
        """
        ready, index, window = Filter(matrices, collapse=False), self._index, self._batch.held
        system, which, (steps, means, lift, closed, cov) = ready.system, window.which, self._tables
        work, r, N, rho, z, next_cov, narrow, wide, by_theta, by_noise, gram, by_G, spread = (
            self._work
        )
        n, k, records = system.n, system.k, len(means)
        self._cleared.fill(0.0)
        steps[0, :n, :n], means[:, 0, :n] = ready.prior.root, matrices.x0
        _, _, constant, singular = covariance_pass(
            steps, index, n, system.design, system.noise, which, window.y[0], work
        )
        if singular:
            return None
        logliks, model = np.zeros(records), (n, system.design, which, steps, index)
        mean_pass(means, records, *model, window.y, window.u, 0, work, logliks)
        prepare_pass(lift, closed, cov, steps, index, system.G, which)
        table = (lift, closed, cov, index, which)
        sums = (by_theta, by_noise, gram)
        adjoint_mean_pass(r, *table, means, records, window.u, 0, rho, z, sums, _NOTHING, 0)
        sums = (by_G, by_noise, spread)
        adjoint_covariance_pass(
            N, *table, float(records), next_cov, narrow, wide, sums, _NOTHING, _NOTHING
        )
        by_theta[:, :, :n] += by_G[:, :, :n]
        by_theta, by_noise, first = (
            by_theta[:, :, : system.theta.shape[2]],
            by_noise[:, :, :k],
            r[:, 0, :n],
        )
        by_noise = 0.25 * (by_noise + by_noise.mT)
        by_P0 = 0.5 * (first.T @ first - records * N[:, :n])
        follow_prior(ready, matrices, by_P0, by_theta, by_noise)
        total = sum(logliks.tolist()) - records * constant
        return -math.inf if math.isnan(total) else total, by_theta, by_noise, first.sum(0), by_P0
