"""The exact log-likelihood of a linear model, and its gradient by every matrix."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from statefit.data.records import Data
from statefit.inference.kalman.backward import Filtered, Sums, Wanted, run_backward, run_forward
from statefit.inference.kalman.batches import Batch, alike_records, batches, check_sizes
from statefit.inference.kalman.decorrelated import Decorrelated, centred_rows
from statefit.inference.kalman.forward import Mark, first_mark
from statefit.inference.kalman.halves import over_blocks
from statefit.inference.kalman.joined import FEWEST, Joined, joined
from statefit.inference.kalman.start import FittedStart, Prior, fit_start, prior, split_vague
from statefit.inference.kalman.system import System
from statefit.inference.kalman.trials import TrialFilter, as_trials
from statefit.inference.kalman.wide import Collapse, CollapsedBatch, is_wide
from statefit.models.matrices import Matrices
from statefit.numerics.arrays import Array
from statefit.numerics.recursions import lyapunov


class Filter:
    """A model's matrices and start, ready to run on batches of records."""

    def __init__(self, matrices: Matrices, collapse: bool) -> None:
        n, _, p = matrices.sizes
        self.x0, self.law = matrices.x0, matrices.P0 if isinstance(matrices.P0, str) else "given"
        self.collapse = Collapse(matrices) if collapse and is_wide(matrices) else None
        if self.collapse:
            self.system = self.collapse.system
        else:
            self.system = System(matrices.theta, matrices.noise_cov, n, p)
        self.prior: Prior = prior(self.system, matrices.P0)

    @cached_property
    def vague(self) -> tuple[Array, Array] | None:
        return split_vague(self.system, self.prior.root) if self.law == "given" else None

    def view(self, batch: Batch) -> Batch:
        return CollapsedBatch(batch, self.collapse) if self.collapse else batch

    def start(self, batch: Batch) -> "Start":
        system, root = self.system, self.prior.root
        if self.law in ("given", "stationary"):
            return Start(first_mark(system, self.x0[None].repeat(len(batch.members), 0), root))
        fitted = fit_start(system, batch, self.x0, root)
        mark = first_mark(system, fitted.x0, root)
        if self.law != "diffuse":
            return Start(mark)
        return Start(mark, -fitted.half_logdet, fitted)

    def uncertain_start(self, batch: Batch, fitted: FittedStart, states: Array) -> Filtered:
        """The filter's response to these changes of x0, for as long as it lasts."""
        mark = first_mark(self.system, states, self.prior.root)
        return run_forward(self.system, batch, mark, fitted.head, real=False)


@dataclass(frozen=True, slots=True)
class Start:
    mark: Mark
    loglik: float = 0.0
    """What a diffuse start adds to each record's log-likelihood."""
    diffuse: FittedStart | None = None


def filter_of(matrices: Matrices, collapse: bool = True) -> Filter:
    ready: Filter | None = matrices.derived.get(collapse)
    if ready is None:
        ready = matrices.derived[collapse] = Filter(matrices, collapse)
    return ready


def prepare(matrices: Matrices, data: Data, collapse: bool = True) -> tuple[Filter, list[Batch]]:
    groups, ready = batches(data, matrices), filter_of(matrices, collapse)
    return ready, [ready.view(batch) for batch in groups]


def trial_filter(matrices: Matrices, data: Data) -> tuple[TrialFilter, Decorrelated | None] | None:
    """Where all records can run side by side, with the stand-in that runs for many outputs."""
    law = matrices.P0 if isinstance(matrices.P0, str) else "given"
    fixed = matrices.which is None and not matrices.lookahead
    if len(data.records) == 1 or not fixed or law not in ("given", "stationary"):
        return None
    # The stand-in takes the outputs' Gram matrix, whose cost is not linear in their number.
    p = data.n_outputs
    if (is_wide(matrices) and (p > 128 or p * p > data.n_samples)) or not (
        trials := as_trials(data)
    ):
        return None
    check_sizes(matrices, data)
    ready, plain = filter_of(matrices, collapse=False), Decorrelated.of(matrices, data)
    system, mix = (plain.system, plain.mix) if plain else (ready.system, trials.restoring)
    found = TrialFilter.of(system, ready.prior.root, trials, mix)
    return (found, plain) if found else None


def as_one_record(
    matrices: Matrices, data: Data, collapse: bool = True
) -> tuple[Matrices, Joined] | None:
    """Where that is possible, and faster."""
    if len(data.records) < FEWEST or matrices.which is not None or matrices.lookahead:
        return None
    check_sizes(matrices, data)
    ready, groups = filter_of(matrices, collapse), alike_records(data)
    plain = ready.law in ("given", "stationary") and not ready.collapse
    if not plain or len(groups) < max(FEWEST, len(data) / 500, len(data.records) / 10):
        return None
    if data.stored:
        return None
    return joined(data).matrices(matrices, ready.prior.root.T @ ready.prior.root), joined(data)


def batch_logliks(ready: Filter, batch: Batch) -> Array:
    start = ready.start(batch)
    parts = over_blocks(ready.system, batch, start.mark, lambda _, block: block.logliks)
    return sum(parts[1:], start.loglik + parts[0])


def joined_logliks(varying: Matrices, whole: Joined) -> Array:
    """Of each record, provided that none contradicts the model."""
    ready, (batch,) = prepare(varying, whole.data)
    n, mark = ready.system.n, ready.start(batch).mark
    parts = over_blocks(ready.system, batch, mark, lambda _, block: block.sample_logliks(n)[0])
    return np.add.reduceat(np.concatenate(parts), whole.firsts)


def loglik(matrices: Matrices, data: Data) -> float:
    if many := trial_filter(matrices, data):
        together, plain = many
        total = together.loglik(matrices.x0)
        total += plain.remainder(together.trials.gram) if plain else 0.0
    elif one := as_one_record(matrices, data):
        return loglik(one[0], one[1].data)
    else:
        ready, groups = prepare(matrices, data)
        total = sum(sum(batch_logliks(ready, batch).tolist()) for batch in groups)
    return -np.inf if np.isnan(total) else total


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
    system, P0 = ready.system, ready.prior.root.T @ ready.prior.root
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
    states = matrices.x0 + r @ (ready.prior.root.T @ ready.prior.root)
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
    n, P0 = ready.system.n, ready.prior.root.T @ ready.prior.root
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
