"""Noisy values of the likelihood and the score, over the unconstrained coordinates `z`."""

import contextlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.errors import NumericalError
from statefit.numerics.arrays import Array, Seed
from statefit.numerics.seeds import generator_of
from statefit.numerics.threads import thread_count
from statefit.states.particle.control_variates import with_controls
from statefit.states.particle.filter import ParticleFilter
from statefit.states.particle.fixed_lag import FixedLag
from statefit.states.particle.forward_pass import MOST_BYTES
from statefit.states.particle.particle_method import Loglik, ParticleMethod
from statefit.states.particle.plans import blind_plans
from statefit.states.particle.proposal_selection import LONGEST_LAG
from statefit.states.particle.score_terms import Varied
from statefit.states.verbs import check_count

_MOST_THREADS = 8
_WORTHWHILE = 0.5
"""The share of a score's noise that controls must remove to be used."""
_NOISY, _DEARER = 0.1, 3.0
"""The share of noise in a score's variance from which a fixed lag is tried; and its extra cost."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One run of the smoother over all records."""

    loglik: float
    gradient: Array
    terms: Array
    """The gradient, sample by sample."""


def window_variance(terms: Array) -> Array:
    """The covariance of the sum of correlated terms with mean zero, by Bartlett's window."""
    width = max(1, round(math.sqrt(len(terms))))
    sums = np.cumsum(np.pad(terms, ((width, width - 1), (0, 0))), axis=0)
    windows = sums[width:] - sums[:-width]
    return windows.T @ windows / width


class Sampler:
    """Runs a particle method at any `z`, with the proposal that was last planned.

    Runs are seeded by their number, so threads change nothing but the time.
    """

    def __init__(
        self, model: Any, data: Data, method: ParticleMethod, rng: Seed, threads: int | None = None
    ) -> None:
        self.parameters, self.given, self.runs = model.parameters, method, 0
        self.plans = blind_plans(model, data, method.particles)
        self._varied = Varied.of(model.parameters)
        self.method: Any = method
        """The smoother, once `replan` has chosen it."""
        self._entropy = int(generator_of(rng).integers(2**63))
        self._compiled: set[Any] = set()
        self._plain, self._weights = self._varied, np.zeros(0)
        if threads is None:
            history = 8 * max(map(len, self.plans)) * method.particles * (model.n_states + 1.5)
            threads = min(thread_count(), _MOST_THREADS, int(MOST_BYTES // history) or 1)
        self._threads = check_count(threads, "threads")

    def theta(self, z: Array) -> Array:
        return self.parameters.constrain(z)[0]

    def replan(self, z: Array, scores: bool = True) -> None:
        theta = self.theta(z)
        self.plans = self.given.replanned(self.plans, theta)
        if scores:
            self.method = self.given.smoother(self.plans, self.parameters.with_theta(theta), True)
            self._varied = self._plain

    def _generator(self) -> np.random.Generator:
        self.runs += 1
        return np.random.default_rng([self._entropy, self.runs])

    def _terms(self, z: Array, rng: np.random.Generator, varied: Varied) -> tuple[float, Array]:
        """The log-likelihood, and a row for each sample with its score and then its controls."""
        theta, size, loglik, terms = self.theta(z), len(varied.free), 0.0, []
        for plan in self.plans:
            found = self.method.run(plan, theta, varied, rng)
            loglik += found.sweep.loglik
            terms.append(found.terms)
            if found.sweep.undefined:  # at the edge of the model's domain, controls are biased
                found.terms[:, size:] = np.nan
        stacked = np.concatenate(terms)
        if varied.pathwise:
            stacked[:, size : 2 * size] -= stacked[:, :size]
        return loglik, stacked

    def _reduced(self, z: Array, loglik: float, columns: Array) -> tuple[Sample, Array]:
        """A sample; and the terms of its gradient, from which the controls have taken noise."""
        jacobian = self.parameters.constrain(z)[1][list(self._plain.free)]
        terms, controls = np.split(columns, [len(jacobian)], axis=1)
        if not np.isfinite(terms).all():
            raise NumericalError(
                "the score is not finite; start closer to the data, and keep spreads above zero"
            )
        quiet = terms
        if controls.size:
            usable = np.isfinite(controls).all(axis=0)
            quiet = terms - np.where(usable, controls, 0.0) @ self._weights
        return Sample(loglik, quiet.sum(axis=0) @ jacobian, terms @ jacobian), quiet @ jacobian

    def sample(self, z: Array, rng: np.random.Generator | None = None) -> Sample:
        """Raises `NumericalError` where the model does not exist."""
        return self._reduced(z, *self._terms(z, rng or self._generator(), self._varied))[0]

    def calibrate(self, z: Array) -> tuple[Sample, Array]:
        """Prepare scores with the least noise; gives a sample and its gradient's covariance.

        Where the outputs say little about the states, backward paths give mostly noise. A filter
        that may choose its smoother then tries a fixed lag, which can hold the process noise.
        """
        here, noise = self._controlled(z)
        spread = window_variance(here.terms - here.terms.mean(axis=0)).diagonal() + 1e-300
        share = (noise.diagonal() / spread).max()
        if share > _NOISY and (forward := self._forward_smoother(z)):
            kept, self.method = (self.method, self._varied, self._weights), forward
            with contextlib.suppress(NumericalError):
                other, quieter = self._controlled(z)
                if (quieter.diagonal() / spread).max() < share / _DEARER:
                    return replace(other, terms=here.terms), quieter
            self.method, self._varied, self._weights = kept
        return here, noise

    def _forward_smoother(self, z: Array) -> ParticleMethod | None:
        """A fixed lag in place of backward paths, if it is long enough and fits in memory."""
        given, traced = self.given, self.plans[0].traced
        if not isinstance(given, ParticleFilter) or isinstance(self.method, FixedLag):
            return None
        if not traced.program(with_controls, self._plain, True).pathwise:
            return None
        method: Any = FixedLag(given.particles, None, given.proposal, given.resample_below)
        method = method.smoother(self.plans, self.parameters.with_theta(self.theta(z)), True)
        lag = min(method.lag, max(plan.longest for plan in self.plans))
        size = 8 * lag * given.particles * traced.n_states * (len(z) + 4) * self._threads
        return method if lag < LONGEST_LAG and size < MOST_BYTES / 4 else None

    def _controlled(self, z: Array) -> tuple[Sample, Array]:
        """Weigh the controls of the present smoother.

        The terms of two runs differ by noise alone, so their differences measure it.
        """
        forward, size = isinstance(self.method, FixedLag), len(self._plain.free)
        varied = self.plans[0].traced.program(with_controls, self._plain, forward)
        runs = [self._terms(z, self._generator(), varied) for _ in range(2)]
        noise = runs[0][1] - runs[1][1]
        cov = window_variance(np.where(np.abs(noise).max(axis=0) < 1e100, noise, 0.0))
        self._weights = np.zeros((varied.n_terms - size, size))
        for k in range(size):
            own = [size + k] * varied.pathwise + list(range(size * (1 + varied.pathwise), len(cov)))
            own = [j for j in own if cov[j, j] > 1e-12 * cov[k, k]]
            block, scale = cov[np.ix_(own, own)], cov.diagonal()[own] ** -0.5
            inverse = np.linalg.pinv(block * np.outer(scale, scale), rcond=1e-10, hermitian=True)
            weights = scale * (inverse @ (scale * cov[own, k]))
            if weights @ cov[own, k] > _WORTHWHILE * cov[k, k]:
                self._weights[np.array(own) - size, k] = weights
        self._varied = varied if self._weights.any() else self._plain
        (first, one), (_, other) = (self._reduced(z, *run) for run in runs)
        return first, window_variance(one - other) / 2

    def samples(self, points: Sequence[Array]) -> list[Sample | None]:
        """Without their terms, which would fill the memory."""

        def total(z: Array, rng: np.random.Generator) -> Sample:
            return replace(self.sample(z, rng), terms=np.empty(0))

        return self._map(total, points)

    def likelihoods(self, points: Sequence[Array]) -> list[tuple[Loglik, list[str]] | None]:
        def likelihood(z: Array, rng: np.random.Generator) -> tuple[Loglik, list[str]]:
            return self.method.likelihood(self.plans, self.theta(z), rng)

        return self._map(likelihood, points)

    def loglik(self, z: Array, runs: int = 1) -> tuple[Loglik, list[str]]:
        """From the mean likelihood of several runs, with the first one's doubts."""
        found = self.likelihoods([z] * runs)
        values = np.array([one[0] if one else -math.inf for one in found])
        if not (first := next(filter(None, found), None)):
            return Loglik(-math.inf, self.method, math.inf), []
        mean = float(np.logaddexp.reduce(values)) - math.log(runs)
        return Loglik(mean, self.method, first[0].error / math.sqrt(runs)), first[1]

    def _map(self, job: Callable[..., Any], points: Sequence[Array]) -> list[Any]:
        """None stands for a point at which the model does not exist."""

        def attempt(task: tuple[Array, np.random.Generator]) -> Any:
            try:
                with np.errstate(all="ignore"):
                    return job(*task)
            except NumericalError:
                return None

        tasks, found = [(z, self._generator()) for z in points], []
        kind = job.__name__, frozenset(plan.proposal for plan in self.plans)
        if kind not in self._compiled:  # so that the threads do not all compile it
            self._compiled.add(kind)
            found, tasks = [attempt(task) for task in tasks[:1]], tasks[1:]
        if self._threads == 1 or len(tasks) < 2:
            return found + [attempt(task) for task in tasks]
        pool = ThreadPoolExecutor(self._threads)
        try:
            return found + list(pool.map(attempt, tasks))
        finally:
            pool.shutdown(cancel_futures=True)
