"""The gradient of the log-likelihood by every matrix of a linear model."""

from copy import copy
from dataclasses import dataclass

import numpy as np

from statefit.data.records import Data
from statefit.models.matrices import Matrices
from statefit.numerics.arrays import Array
from statefit.numerics.recursions import lyapunov
from statefit.states.kalman.backward import Sums, Wanted, run_backward, run_forward
from statefit.states.kalman.batches import Batch
from statefit.states.kalman.fast.collapsing import Collapse, CollapsedBatch
from statefit.states.kalman.fast.concatenation import Joined
from statefit.states.kalman.fast.decorrelation import Decorrelated, centred_rows
from statefit.states.kalman.fast.vectorised import TrialFilter
from statefit.states.kalman.plan import (
    Filter,
    as_one_record,
    filter_of,
    prepare,
    trial_filter,
)


@dataclass(frozen=True)
class Gradient:
    """Derivatives by the fields of `Matrices`; symmetric matrices count each entry as free."""

    loglik: float
    theta: Array
    noise_cov: Array
    x0: Array
    P0: Array
    """Already folded into `theta` and `noise_cov` where P0 follows from those."""
    gram: Array
    """The sum of E[z z'] given all the data, for z = [x; u; 1]."""
    initial_states: Array
    """Each record's smoothed first state."""


def gradient(matrices: Matrices, data: Data, independent: bool = False) -> Gradient:
    """The log-likelihood with its gradient, from one pass forward and one back.

    `independent` promises that S and the off-diagonal of R stay zero, so that their derivatives
    may be left out. That makes many outputs cheap.
    """
    if many := trial_filter(matrices, data):
        return _trials_gradient(matrices, *many)
    ready, groups = prepare(matrices, data, independent)
    if one := as_one_record(matrices, data, independent):
        return _joined_gradient(ready, matrices, *one)
    original, plain = ready, None if ready.collapse else Decorrelated.of(matrices, data)
    if plain:
        ready, (rows, known) = copy(ready), centred_rows(data, groups)
        ready.system, groups = plain.system, list(map(plain.stand_in, groups, rows))
        cross = np.zeros((plain.system.k, len(known)))
    system, P0 = ready.system, ready.prior.cov
    n, sums, total = system.n, Sums(system), 0.0
    by_x0, by_P0, states = np.zeros(n), np.zeros((n, n)), np.empty((len(data.records), n))
    wide = _WideRows(matrices, ready.collapse) if ready.collapse else None
    for number, batch in enumerate(groups):
        start = ready.start(batch)
        filtered = run_forward(system, batch, start.mark, batch.length)
        total += (start.loglik + filtered.logliks).sum()
        wanted = wide.wanted(batch, sums) if wide else Wanted(sums)
        if plain:
            wanted.means = np.empty((len(batch.members), batch.length, 2 * n))
        r, N = run_backward(filtered, wanted)
        if plain and wanted.means is not None:
            cross += wanted.means.reshape(-1, 2 * n).T @ rows[number]
        states[batch.members] = start.mark.means[:, :n] + r @ P0
        spread = None
        if start.diffuse:
            Z = start.diffuse.inverse * np.sqrt(len(r))
            spread = np.empty((len(Z), start.diffuse.head, n)) if wide else None
            run_backward(ready.uncertain_start(batch, start.diffuse, Z), Wanted(sums, spread))
        else:
            by_x0 += r.sum(0)
            by_P0 += 0.5 * (r.T @ r - len(r) * N)
        if wide:
            wide.add(batch, wanted, spread)
    by_theta, by_noise, gram = sums.totals()
    if wide:
        by_theta, by_noise = wide.joined(by_theta[0], by_noise[0])
    if plain:
        by_theta, by_noise, gram = plain.restore(by_theta, by_noise, gram, cross, known)
        total += plain.remainder(known)
    total = -np.inf if np.isnan(total) else float(total)
    follow_prior(original, matrices, by_P0, by_theta, by_noise)
    return Gradient(total, by_theta, by_noise, by_x0, by_P0, gram, states)


def _trials_gradient(
    matrices: Matrices, together: TrialFilter, plain: Decorrelated | None
) -> Gradient:
    ready, system = filter_of(matrices, collapse=False), together.system
    found = together.smooth(matrices.x0, sums := Sums(system), system.n if plain else system.k)
    total, r, (by_theta, by_noise, gram) = found.loglik, found.r, sums.totals()
    if plain:
        known = together.trials.gram
        by_theta, by_noise, gram = plain.restore(by_theta, by_noise, gram, found.cross, known)
        total += plain.remainder(known)
    by_P0 = 0.5 * (r.T @ r - len(r) * found.N)
    follow_prior(ready, matrices, by_P0, by_theta, by_noise)
    states = matrices.x0 + r @ ready.prior.cov
    total = -np.inf if np.isnan(total) else total
    return Gradient(total, by_theta, by_noise, r.sum(0), by_P0, gram, states)


def _joined_gradient(
    ready: Filter, matrices: Matrices, varying: Matrices, whole: Joined
) -> Gradient:
    resetting, (batch,) = prepare(varying, whole.data)
    n, sums = ready.system.n, Sums(resetting.system)
    filtered = run_forward(resetting.system, batch, resetting.start(batch).mark, batch.length)
    r, N = run_backward(filtered, Wanted(sums, states := np.empty((1, batch.length, n))))
    by_theta, by_noise, gram = sums.totals()
    by_x0, by_P0 = r[0] + by_theta[1, :n, -1], 0.5 * (r.T @ r - N) + by_noise[1, :n, :n]
    by_theta[0, n:] += by_theta[1, n:]
    by_noise[0, n:, n:] += by_noise[1, n:, n:]
    follow_prior(ready, matrices, by_P0, by_theta, by_noise)
    total = float(np.nan_to_num(filtered.logliks[0], nan=-np.inf, neginf=-np.inf))
    return Gradient(
        total, by_theta[:1], by_noise[:1], by_x0, by_P0, gram.sum(0)[None], states[0, whole.firsts]
    )


def follow_prior(
    ready: Filter, matrices: Matrices, by_P0: Array, by_theta: Array, by_noise: Array
) -> None:
    """Where P0 = J (G P0 G' + W) J', with J = [I, -K], add its gradient to those by G and W."""
    if (gain := ready.prior.gain) is None:
        return
    n, P0 = ready.system.n, ready.prior.cov
    J = np.hstack([np.eye(n), -(gain @ ready.collapse.projection if ready.collapse else gain)])
    closed = J @ matrices.theta[0, :, :n]
    if (X := lyapunov(closed.T, by_P0)) is not None:
        by_theta[0, :, :n] += 2 * J.T @ (X @ closed @ P0)
        by_noise[0] += J.T @ X @ J


class _WideRows:
    """The gradient by the output equation, which collapsing hides from the adjoint."""

    def __init__(self, matrices: Matrices, collapse: Collapse) -> None:
        self._collapse, self._n = collapse, collapse.n
        self._theta = np.zeros_like(matrices.theta)
        self._noise = np.zeros_like(matrices.noise_cov)

    def wanted(self, batch: Batch, sums: Sums) -> Wanted:
        n = self._n
        means = np.empty((len(batch.members), batch.length, n))
        return Wanted(sums, means, np.empty((batch.length, n, n)))

    def add(self, batch: Batch, wanted: Wanted, responses: Array | None) -> None:
        assert isinstance(batch, CollapsedBatch)
        assert wanted.means is not None and wanted.cov is not None
        n, spread, t = self._n, wanted.cov * len(batch.members), 0
        if responses is not None:
            spread[: responses.shape[1]] += np.einsum("rti,rtj->tij", responses, responses)
        while t < batch.length:
            window = batch.source.window(t)
            span = slice(t, t := t + window.y.shape[1])
            part = spread[span] if np.isnan(window.y[0]).any() else spread[span].sum(0)
            by_rows, by_variances = self._collapse.output_gradient(
                window, wanted.means[:, span], part
            )
            self._theta[0, n:] += by_rows
            np.einsum("ii->i", self._noise[0])[n:] += by_variances

    def joined(self, by_theta: Array, by_noise: Array) -> tuple[Array, Array]:
        n = self._n
        self._theta[0, :n], self._noise[0, :n, :n] = by_theta[:n], by_noise[:n, :n]
        return self._theta, self._noise
