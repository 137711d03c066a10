"""The square-root form of `FilterSmoother`, for any size.

It carries Cholesky factors of the covariances. The smoother is that of Durbin and Koopman, Time
Series Analysis by State Space Methods (2012), section 4.4: mean = m + P r, cov = P - P N P.
"""

from dataclasses import dataclass

import numpy as np

from statefit.numerics.arrays import Array, frozen
from statefit.numerics.factors import symmetric, triangular_roots
from statefit.numerics.simd import padded
from statefit.states.gaussian import square_root_kernels as kernels
from statefit.states.gaussian.linearisation import TRANSITION, Stages
from statefit.states.gaussian.stacked_records import Batch
from statefit.states.gaussian.workspace import workspace
from statefit.states.results import Deferred, Once

SHRUNK = 1e-4
"""Smoothing a variance down to this share costs half its digits, if that is done by subtraction."""
_NONE = np.zeros((0, 0, 0))


def _track(slots: int, n: int, k: int) -> kernels.Track:
    return padded(slots, 2, k), padded(slots, n, n), padded(slots, k, k)


@dataclass(frozen=True, eq=False)
class Smoothed:
    mean: Array
    cov: Array
    _lag_cov: Deferred

    def lag_cov(self, start: int = 0, stop: int | None = None) -> Array:
        """Of each row with the next."""
        return frozen((self._lag_cov() if callable(self._lag_cov) else self._lag_cov)[start:stop])


def semidefinite(covs: Array) -> Array:
    """Rounding can take a difference of covariances below zero, but not a product of factors."""
    try:
        np.linalg.cholesky(covs)
    except np.linalg.LinAlgError:
        factor = np.tril(triangular_roots(covs)[:, :, : covs.shape[1]])
        return factor.mT @ factor
    return covs


def _lag_cov(
    filtered: Array, predicted_factor: Array, designs: Array, Ns: Array, mended: dict[int, Array]
) -> Array:
    moved = designs.mT @ filtered
    found = moved - predicted_factor.mT @ (predicted_factor @ (Ns @ moved))
    for t, lag_cov in mended.items():
        found[t] = lag_cov
    return found


def _regressed(
    factor: Array, design: Array, next_factor: Array, next_cov: Array
) -> tuple[Array, Array]:
    """A smoothed covariance, and that with the next state, by Rauch, Tung and Striebel's step.

    It needs an inverse, but keeps its digits after a wide initial distribution or a long gap.
    """
    deviations = np.linalg.norm(next_factor, axis=0)
    scale = 1 / np.where(deviations > 0, deviations, np.inf)
    inverse = scale[:, None] * np.linalg.pinv(next_factor * scale, rcond=1e-12)
    explained = factor.T @ (factor @ design @ inverse)
    gain = explained @ inverse.T
    return factor.T @ factor - explained @ explained.T + gain @ next_cov @ gain.T, next_cov @ gain.T


class SquareRootFilter:
    def __init__(self, stages: Stages, batch: Batch, keep: bool) -> None:
        self._stages, self._batch = stages, batch
        self._y = frozen(batch.y.view())  # one type for the kernels
        self._n, self._k = stages.traced.n_states, stages.traced.n_states + batch.y.shape[1]
        self._work = workspace(stages, np.zeros(stages.traced.n_theta))
        self._track = _track(len(batch.y) if keep else 1, self._n, self._k)
        self._points, self._logliks = np.zeros((1, self._n)), np.empty(len(batch.y))

    def forward(self, theta: Array, points: Array | None) -> float:
        self._work.theta[:] = theta
        self._points = self._points if points is None else np.array(points, order="C")
        failed = kernels.forward(self._work, self._y, *self._arrays, self._logliks)
        if failed >= 0:
            self._work = workspace(self._stages, theta)  # NaN would linger in the old one
            raise self._batch.breakdown(failed)
        return float(self._logliks[self._batch.last_rows].sum())

    @property
    def _arrays(self) -> tuple[Array, Array, Array, kernels.Track]:
        return self._batch.known, self._batch.ages, self._points, self._track

    def running_logliks(self) -> Array:
        return self._logliks

    def gradient_terms(self, rows: int) -> Array:
        terms = np.zeros((rows, len(self._work.theta)))
        kernels.backward(self._work, *self._arrays, terms, (_NONE, _NONE, _NONE))
        return terms

    def filtered_mean(self) -> Array:
        return self._track[0][:, 1, : self._n].copy()

    def filtered_cov(self) -> Array:
        factor = self._factor(filtered=True)
        return factor.mT @ factor

    def _factor(self, filtered: bool) -> Array:
        factor = self._track[1 + filtered][:, : self._n, : self._n]
        return factor if filtered and not self._stages.rules[TRANSITION, 0] else np.tril(factor)

    def smoothed_mean(self, Ns: Array = _NONE, designs: Array = _NONE) -> tuple[Array, Array]:
        n, rho, factor = self._n, np.zeros((len(self._y), 2, self._k)), self._factor(filtered=True)
        kernels.backward(self._work, *self._arrays, np.zeros((0, 0)), (rho, Ns, designs))
        white = np.einsum("tij,tj->ti", factor, rho[:, 1, :n])
        mean = self.filtered_mean() + np.einsum("tij,ti->tj", factor, white)
        return mean, np.hstack([rho[:, 0, :n], rho[:, 1, n:]])

    def smoothed(self) -> Smoothed:
        samples, n = len(self._y), self._n
        Ns, designs = np.empty((2 * samples, n, n)), np.empty((samples, n, n))
        mean, _ = self.smoothed_mean(Ns, designs)
        factor, next_factor = self._factor(filtered=True), self._factor(filtered=False)[1:]
        P, mended = factor.mT @ factor, {}
        cov = P - P @ Ns[1::2] @ P
        shrunk = (cov.diagonal(0, 1, 2) < SHRUNK * P.diagonal(0, 1, 2)).any(axis=1)
        for t in np.flatnonzero(shrunk)[::-1].tolist():
            cov[t], mended[t] = _regressed(factor[t], designs[t + 1], next_factor[t], cov[t + 1])
        lag_cov = Once(_lag_cov, P[:-1], next_factor, designs[1:], Ns[2::2], mended)
        return Smoothed(mean, semidefinite(symmetric(cov)), lag_cov)

    def look_ahead(self, steps: int) -> tuple[Array, Array]:
        y, batch, spare = self._y, self._batch, _track(1, self._n, self._k)
        mean, cov = np.empty(y.shape), np.empty((*y.shape, y.shape[1]))
        given = y, batch.known, batch.ages, self._track
        kernels.look_ahead(self._work, steps, *given, spare, mean, cov)
        failed = np.flatnonzero(~np.isfinite(mean).all(axis=1))
        if len(failed):
            raise batch.breakdown(failed[0], f"{steps}-step prediction")
        return mean, cov
