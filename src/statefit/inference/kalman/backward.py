"""The adjoint of the filter, run block by block. It gives the smoother, the score and EM's sums."""

from dataclasses import dataclass

import numpy as np

from statefit.inference.kalman.batches import Batch
from statefit.inference.kalman.forward import Block, Mark, advance, blocks
from statefit.inference.kalman.halves import over_blocks
from statefit.inference.kalman.system import System
from statefit.numerics.arrays import FIXED, Array
from statefit.numerics.kalman_backward import (
    adjoint_covariance_pass,
    adjoint_mean_pass,
    prepare_pass,
)
from statefit.numerics.simd import padded
from statefit.numerics.threads import one_ahead

_NOTHING = np.zeros((0, 0, 0))
_NO_SUMS = (_NOTHING, _NOTHING, _NOTHING)
_KEPT_BYTES = 1 << 23
"""Blocks past this much memory are computed again on the way back, which is as fast."""

Stretch = tuple[Mark, int, Block | None]
"""Where a block starts and stops, and the block if it was kept."""
Table = tuple[Array, Array, Array, Array, Array]
"""`lift`, `closed` and the prior covariance of each entry; then `index` and `which`."""


class Sums:
    """Running totals of `kalman_backward`, one set for each of the system's matrices."""

    def __init__(self, system: System) -> None:
        count, k, q = system.theta.shape
        n, by_noise = system.n, padded(count, k, k)
        self._sizes = n, k, q
        self.of_means = (padded(count, k, q), by_noise, padded(count, q, q))
        self.of_covariances = (padded(count, k, n), by_noise, np.zeros((count, n, n)))

    def totals(self) -> tuple[Array, Array, Array]:
        """The gradients by theta and by the noise covariance, and the sum of E[z z']. Call once."""
        n, k, q = self._sizes
        by_theta, by_noise, gram = self.of_means
        by_G, _, spread = self.of_covariances
        by_theta[:, :, :n] += by_G[:, :, :n]
        gram[:, :n, :n] += spread
        by_noise = by_noise[:, :, :k]
        return by_theta[:, :, :q], 0.25 * (by_noise + by_noise.transpose(0, 2, 1)), gram[:, :, :q]


@dataclass(slots=True)
class Wanted:
    """Where a backward run puts its results; each is optional."""

    sums: Sums | None = None
    means: Array | None = None
    """(records, N, n) for smoothed states, or (records, N, n + k) to have rho beside them."""
    cov: Array | None = None
    lag_cov: Array | None = None
    """(N, n, n); the last row concerns the state after the record."""


@dataclass(slots=True)
class Filtered:
    """A forward run that can be undone."""

    system: System
    batch: Batch
    real: bool
    stretches: list[Stretch]
    logliks: Array

    def recall(self, stretch: Stretch) -> tuple[Block, Table]:
        mark, stop, block = stretch
        block = block or advance(self.system, self.batch, mark, stop, self.real)
        return block, adjoint_table(self.system, block)

    def without_records(self) -> "Filtered":
        """Enough to undo the covariances, in little memory."""
        marks = [(Mark(m.t, m.step, m.means[:0]), stop, None) for m, stop, _ in self.stretches]
        return Filtered(self.system, self.batch, self.real, list(marks), self.logliks)


def run_forward(system: System, batch: Batch, mark: Mark, stop: int, real: bool = True) -> Filtered:
    sizes: list[int] = []

    def visit(begun: Mark, block: Block) -> tuple[Stretch, Array]:
        sizes.append(block.means.nbytes + block.steps.nbytes)
        keep = len(sizes) == 1 or (len(sizes) < 256 and sum(sizes) < _KEPT_BYTES)
        return (begun, block.stop, block if keep else None), block.logliks

    if real and stop == batch.length:
        parts = over_blocks(system, batch, mark, visit)
    else:
        parts = [visit(*each) for each in blocks(system, batch, mark, stop, real)]
    logliks = sum((part[1] for part in parts[1:]), parts[0][1])
    return Filtered(system, batch, real, [part[0] for part in parts], logliks)


def run_backward(filtered: Filtered, wanted: Wanted) -> tuple[Array, Array]:
    """Returns r (records, n) and N (n, n) at the first sample; N only where it was needed."""
    system, sums = filtered.system, wanted.sums
    n, k, q = system.n, system.k, system.theta.shape[2]
    records = len(filtered.stretches[0][0].means)
    real = records if filtered.real else 0
    r, N, next_cov = padded(records, 2, n), padded(n, n), padded(n, n)
    rho, z = padded(32, k), padded(32, q)
    covariances = filtered.real and any(x is not None for x in (sums, wanted.cov, wanted.lag_cov))
    long = filtered.batch.whole and len(filtered.stretches) > 3
    for block, table in one_ahead(filtered.recall, filtered.stretches[::-1], long):
        window, span = block.window, slice(block.start, block.stop)
        if sums is not None or wanted.means is not None:
            adjoint_mean_pass(
                *(r, *table, block.means, real, window.u, span.start - window.first, rho, z),
                _NO_SUMS if sums is None else sums.of_means,
                _NOTHING if wanted.means is None else wanted.means,
                span.start,
            )
        if covariances:
            carry_covariances(N, table, records, next_cov, wanted, span)
        next_cov = table[2][1]
    return r[:, 0, :n], N[:, :n]


def adjoint_table(system: System, block: Block) -> Table:
    n, k, entries, local = system.n, system.k, len(block.steps), block.window.system
    lift = padded(entries, k, k, make=np.empty)
    closed, cov = padded(entries, k, n, make=np.empty), padded(entries, n, n, make=np.empty)
    prepare_pass(lift, closed, cov, block.steps, block.index, (local or system).G, block.which)
    return lift, closed, cov, block.index, FIXED if local else block.which


def carry_covariances(
    N: Array, table: Table, records: int, next_cov: Array, wanted: Wanted, span: slice
) -> None:
    """Carry N back over the samples in `span`, which the table describes."""
    n, k = len(N), table[0].shape[1]
    adjoint_covariance_pass(
        *(N, *table, float(records), next_cov, padded(4, k, n), padded(k, k)),
        _NO_SUMS if wanted.sums is None else wanted.sums.of_covariances,
        _NOTHING if wanted.cov is None else wanted.cov[span],
        _NOTHING if wanted.lag_cov is None else wanted.lag_cov[span],
    )
