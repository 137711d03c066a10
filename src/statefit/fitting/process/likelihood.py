"""The marginal likelihood of one output of a process model, in time that is free of the delay.

With the paths' response s from rest, the free responses and the level as the columns of X, and the
noise's covariance V, which a Kalman filter of three states whitens,

    -2 log L = log|V| + r' inv(V) r + log|X' inv(V) X| - log|X' X|

where r is the generalised least-squares residual of y - s on X (Francke, Koopman and de Vos, 2010).
The grey box's own filter gives the same value, many times more slowly. Time counts in samples here,
and signals in their own deviations.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from statefit.models.dead_time import whole_and_fraction
from statefit.models.process import DISTURBANCE, Form, disturbance_dynamics
from statefit.numerics.arrays import Array
from statefit.numerics.process_kernels import (
    exponential,
    noise_gains,
    orthogonalise,
    path_response,
    whiten,
)
from statefit.optimise.objective import Curvature, Point

NOISE = ("noise", "drift", *DISTURBANCE)
SIGNED = ("gain", "zero", "dead_time")
"""The other parameters are positive, and move by their logarithms."""
_STEP = 1e-6
_RIDGE = 1e-7
"""Two paths with one time constant have the same free response; this keeps X of full rank."""


class Signals(NamedTuple):
    """One record of one output."""

    y: Array
    u: Array
    """(inputs, samples), less their first values."""


@dataclass(frozen=True)
class Values:
    """A row of `Form.names` for each input, and `NOISE`. What is zero is left out of a fit."""

    paths: Array
    noise: Array

    @property
    def vector(self) -> Array:
        return np.append(self.paths, self.noise)

    def like(self, vector: Array) -> "Values":
        return Values(
            vector[: self.paths.size].reshape(self.paths.shape), vector[self.paths.size :]
        )

    def with_path(self, j: int, row: Array) -> "Values":
        paths = self.paths.copy()
        paths[j] = row
        return Values(paths, self.noise)

    def with_noise(self, *noise: float) -> "Values":
        return Values(self.paths, np.array(noise + (0.0,) * (len(NOISE) - len(noise))))

    @property
    def colour(self) -> int:
        return int(np.count_nonzero(self.noise[3:]))


def _exponential(A: Array, time: float) -> Array:
    exponential(A, time, work := np.empty((2, *A.shape)))
    return work[0]


def sampled_path(form: Form, row: tuple[float, ...]) -> tuple[Array, int]:
    """The arguments `taps` and `late` of `path_response`."""
    values, n = dict(zip(form.names, row, strict=True)), form.order
    late, fraction = whole_and_fraction(max(values.get("dead_time", 0.0), 0.0))
    system, taps = np.array(form.realised(values)), np.zeros((n + 1, n + 2))
    taps[n, :n], taps[n, n + bool(fraction)] = system[n, :n], system[n, n]
    # The exponential is of a unit gain, so that its accuracy does not depend on that.
    size = np.abs(system[:n, n]).max() or 1.0
    system[n], system[:n, n] = 0.0, system[:n, n] / size
    whole, newer = _exponential(system, 1.0), _exponential(system, 1.0 - fraction)[:n, n]
    taps[:n, :n], taps[:n, n], taps[:n, n + 1] = (
        whole[:n, :n],
        size * newer,
        size * (whole[:n, n] - newer),
    )
    return taps, late


def responses(form: Form, row: tuple[float, ...], inputs: list[Array]) -> list[Array]:
    """For each record, the forced response and then the free ones that die away, as rows."""
    (taps, late), found = sampled_path(form, row), []
    work = np.empty((2, 1 + form.poles, form.order))
    for u in inputs:
        path_response(taps, late, u, work, rows := np.empty((1 + form.poles, len(u))))
        found.append(rows)
    return found


class Whitener:
    """Turns rows into standardised innovations, for the values of `NOISE` and one record's gaps."""

    def __init__(self, noise: tuple[float, ...], y: Array) -> None:
        self._A, self._gains = np.zeros((2, 2)), np.empty((len(y), 4))
        if order := bool(noise[3]) + bool(noise[4]):
            rates = np.array(disturbance_dynamics(order, noise[2:])[0])
            self._A[:order, :order] = _exponential(rates, 1.0)
        noise_gains(self._A, np.square(noise[:3]), y, self._gains)
        self.seen = self._gains[:, 3] > 0
        self.log_deviations = -np.log(np.where(self.seen, self._gains[:, 3], 1.0))

    def __call__(self, rows: Array) -> Array:
        whiten(self._A, self._gains, rows, out := np.empty(rows.shape))
        return out


class Terms(NamedTuple):
    """The log-likelihood is `rest` - sum(log_deviations) - sum(residuals^2) / 2."""

    residuals: Array
    log_deviations: Array
    rest: float
    levels: Array
    """In the first record, the estimates of the level and of any slope."""

    @property
    def value(self) -> float:
        return self.rest - self.log_deviations.sum() - 0.5 * self.residuals @ self.residuals


class Likelihood:
    """Differences change one path or the noise at a time, so each part is remembered."""

    def __init__(self, form: Form, records: list[Signals]) -> None:
        self.form, self.records = form, records
        self.observed = sum(int(np.isfinite(one.y).sum()) for one in records)
        self.longest = max(len(one.y) for one in records)
        self.trends = [
            np.vander(np.arange(len(one.y)) / self.longest, 1 + form.integrator, True).T
            for one in records
        ]
        self.path = lru_cache(len(records[0].u) + 2)(self._path)
        self.whiteners = lru_cache(2)(self._whiteners)

    def _path(self, j: int, row: tuple[float, ...]) -> list[Array]:
        return responses(self.form, row, [one.u[j] for one in self.records])

    def _whiteners(self, noise: tuple[float, ...]) -> list[Whitener]:
        return [Whitener(noise, one.y) for one in self.records]

    def __call__(self, values: Values) -> Terms:
        paths = [self.path(j, tuple(row)) for j, row in enumerate(values.paths.tolist())]
        whiteners = self.whiteners(tuple(values.noise.tolist()))
        scale, residuals, rest, levels = math.hypot(*values.noise[:3]), [], 0.0, []
        for record, trend, white, *own in zip(
            self.records, self.trends, whiteners, *paths, strict=True
        ):
            rows = np.concatenate([*(one[1:] for one in own), trend, record.y[None]])
            for one in own:
                rows[-1] -= one[0]
            whitened, k = white(rows), len(rows) - 1
            orthogonalise(whitened, _RIDGE / scale, R := np.empty((2, k + 1, k + 1)))
            orthogonalise(rows[:k] * white.seen, _RIDGE, plain := np.empty((2, k, k)))
            ratios, ridge = plain[0].diagonal() / R[0].diagonal()[:k], R[1, k, :k]
            rest += 0.5 * (np.log(2 * math.pi * ratios).sum() - ridge @ ridge)
            residuals.append(whitened[k])
            levels.append(ridge[-len(trend) :] * (-scale / _RIDGE))
        deviations = np.concatenate([white.log_deviations for white in whiteners])
        rest -= 0.5 * self.observed * math.log(2 * math.pi)
        return Terms(np.concatenate(residuals), deviations, rest, levels[0])


class Coordinates:
    """The `free` entries of some values as a vector x, and the likelihood as its objective."""

    def __init__(self, likelihood: Likelihood, values: Values, free: Array) -> None:
        self.likelihood, self._values, self.free = likelihood, values, free
        self.names = np.array(likelihood.form.names * len(values.paths) + NOISE)[free]
        self.logarithmic = np.array([name not in SIGNED for name in self.names], bool)
        self._vector = values.vector
        start = self._vector[free]
        self.start = np.log(start, out=start, where=self.logarithmic)

    def values(self, x: Array) -> Values:
        vector = self._vector.copy()
        vector[self.free] = np.exp(x, out=x.copy(), where=self.logarithmic)
        return self._values.like(vector)

    def __call__(self, x: Array) -> "ProcessPoint":
        return ProcessPoint(self, x)


class ProcessPoint(Point):
    """Its gradient and Fisher's information come from forward differences of the terms."""

    def __init__(self, coordinates: Coordinates, x: Array) -> None:
        self._coordinates, self._x = coordinates, x
        self.parts = coordinates.likelihood(coordinates.values(x))
        self.value = self.parts.value

    @cached_property
    def _slopes(self) -> tuple[Array, Array, Array]:
        own = self._coordinates
        moved = [own.likelihood(own.values(x)) for x in self._x + _STEP * np.eye(len(self._x))]
        r, logs, rest = ((np.array([one[k] for one in moved]) - self.parts[k]) for k in range(3))
        return r / _STEP, logs / _STEP, rest / _STEP

    @cached_property
    def gradient(self) -> Array:  # type: ignore[override]
        r, logs, rest = self._slopes
        return rest - logs.sum(1) - r @ self.parts.residuals

    @cached_property
    def information(self) -> Array:
        r, logs, _ = self._slopes
        means = r + logs * self.parts.residuals
        return means @ means.T + 2 * logs @ logs.T

    def curvature(self, exact: bool = False, redundant: bool = False) -> Curvature:
        return Curvature(self.information)
