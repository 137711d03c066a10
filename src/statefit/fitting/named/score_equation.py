"""Solving score = 0, for a method whose score is not the gradient of its likelihood.

Kok, Dahlin, Schön and Wills (2015) step along the smoother's score, and let the EKF's likelihood
judge each step. Far off, that score may not point uphill, so the likelihood's own gradient follows.
At the end the score is integrated along each step, to a value that is greatest at its root.
"""

from dataclasses import replace

import numpy as np

from statefit.data.records import Data
from statefit.fitting.named.parametrisation import NamedParameters
from statefit.numerics.arrays import Array
from statefit.optimise.boundary import maximise_to_bounds
from statefit.optimise.levenberg_marquardt import Stopping, maximise
from statefit.optimise.objective import Evaluated, Objective, Point, point_at
from statefit.optimise.result import Optimum, Status
from statefit.optimise.stochastic.objective import outer_products
from statefit.states.gaussian.gauss_newton import GaussNewton

_FAR_OFF = 0.5  # a predicted gain above which the score is not trusted
_MOST_LIKELIHOOD_STEPS = 20


class ScoreEquation:
    """As an objective, it is the integral of the score from the best point so far."""

    def __init__(self, named: NamedParameters, method: GaussNewton, data: Data) -> None:
        self._named, self._method = named, method
        self._terms = method.score_terms(named.starting_model, data)
        self._scored, self._smoother_converged = named.objective(self._score), True
        self._likelihoods: dict[bytes, float] = {}
        self._best: tuple[Array, Point] | None = None

    def _score(self, theta: Array) -> Point:
        found = self._terms(theta)
        self._smoother_converged = found.converged
        # Smoothed terms are correlated, so this is no real curvature.
        point = Evaluated(found.loglik, found.terms.sum(axis=0), outer_products(found.terms))
        point.secant_steps = 3
        return point

    def __call__(self, z: Array) -> Point:
        scored, value = self._scored(z), 0.0
        self._likelihoods[z.tobytes()] = scored.value
        if self._best is not None:
            origin, before = self._best
            gain = 0.5 * (before.gradient + scored.gradient) @ (z - origin)
            change = scored.value - self._likelihoods[origin.tobytes()]
            # Over a long step the trapezoid rule misleads, and the likelihood knows better.
            long = np.abs(z - origin)[self._named.logarithmic].max(initial=0) > 1 or change < -10
            value = before.value + (change if long else gain)
        point = Evaluated(value, scored.gradient)
        if self._best is None or value > self._best[1].value:
            self._best = z, point
        return point

    def solve(self, likelihood: Objective, stopping: Stopping) -> Optimum:
        named = self._named
        rough = stopping._replace(tol=max(stopping.tol, _FAR_OFF))._asdict()
        found = maximise(self._scored, named.start, step_bound=named.step_bound, **rough)
        if not found.interrupted:
            rough["max_iter"] = min(stopping.max_iter - found.iterations, _MOST_LIKELIHOOD_STEPS)
            found = maximise(likelihood, found.x, step_bound=named.step_bound, **rough).after(found)
        self._likelihoods |= {z.tobytes(): v for z, v in zip(found.path, found.values, strict=True)}
        if found.interrupted:
            return found
        return maximise_to_bounds(
            self, found.x, named.logarithmic, named.step_bound, stopping, found.iterations
        ).after(found)

    def with_likelihoods(self, found: Optimum) -> Optimum:
        """With those as its values; and not converged, unless the smoother has at its end."""
        if found.converged and point_at(self, found.x) and not self._smoother_converged:
            found = found.stopped(Status.IMPRECISE, self._method.unconverged)
        return replace(found, values=[self._likelihoods[z.tobytes()] for z in found.path])
