"""The linearisation method of Kok, Dahlin, Schön and Wills (2015).

The smoothed states are those that maximise log p(x[0], ..., x[N], y), with the covariances of the
model linearised along them (`map_trajectory`). The score is the mean of the gradient of that
log-density by the parameters, under this Gaussian (`fisher_identity`).
"""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from statefit.compiler.dependence import depends_on
from statefit.data.records import Data
from statefit.errors import ModelError, warn
from statefit.models.distributions.distribution import at_zero_noise
from statefit.models.nonlinear import NonlinearModel
from statefit.models.traced import TracedModel
from statefit.numerics.arrays import Array, Seed
from statefit.states.arguments import check_count
from statefit.states.gaussian.ekf import EKF
from statefit.states.gaussian.fisher_identity import FisherTerms
from statefit.states.gaussian.gaussian_method import smoothed_states, traced_for
from statefit.states.gaussian.map_trajectory import Trajectory
from statefit.states.results import States


@dataclass(frozen=True, eq=False)
class Scored:
    """What the smoother finds at one `theta`."""

    loglik: float
    terms: Array
    """G[t] for all records, one after another; their sum is the score by `theta`."""
    converged: bool
    """Whether the smoother did."""


def _seen_only_in_noise(traced: TracedModel) -> list[int]:
    (following, Q), (outputs, R) = map(at_zero_noise, traced.distributions[1:])
    seen = np.zeros(traced.n_states, bool)
    for _ in range(traced.n_states):
        grown = np.array([depends_on([*outputs, *following[seen]], x) for x in traced.x])
        if (grown == seen).all():
            break
        seen = grown
    noise = [*R.flat, *Q[np.ix_(seen, seen)].flat]
    return [i for i, x in enumerate(traced.x) if not seen[i] and depends_on(noise, x)]


@dataclass(frozen=True)
class GaussNewton(EKF):
    """Smooth by damped Gauss-Newton steps on the whole trajectory; filter as the EKF does.

    The score comes from Fisher's identity, and is not the gradient of the EKF's likelihood. The
    smoother stops when no state would move by `tol` deviations, or after `max_iter` steps.
    """

    max_iter: int = 500
    tol: float = 1e-9

    def __post_init__(self) -> None:
        check_count(self.max_iter, "max_iter")
        if not isinstance(self.tol, Real) or not self.tol > 0:
            raise ModelError(f"tol must be a small positive number, such as 1e-9, not {self.tol!r}")

    def smooth(self, model: NonlinearModel, data: Data, rng: Seed = None) -> list[States]:
        traced, found = traced_for(model, data), []
        for record in data.records:
            path = Trajectory(traced, False, *model.rows(data, record))
            loglik = path.solve(model.parameters.theta, self.max_iter, self.tol)
            self.check(path.converged)
            report = {"iterations": path.iterations, "converged": path.converged}
            found.append(
                smoothed_states(path.smoothed(), slice(0, len(path.x)), loglik, record, **report)
            )
        return found

    def score_terms(self, model: NonlinearModel, data: Data) -> Callable[[Array], Scored]:
        """The terms of the score as a function of `theta`, prepared for many calls."""
        traced = traced_for(model, data)
        if hidden := traced.program(_seen_only_in_noise):
            raise ModelError(
                f"x[{hidden[0]}] reaches the outputs only through the size of the noise, so a"
                " Gaussian smoother learns nothing about it, and its score says nothing; use a"
                " particle method, or leave out method="
            )
        fisher = traced.program(FisherTerms)
        paths = [Trajectory(traced, True, *model.rows(data, r)) for r in data.records]
        free = model.parameters.entries

        def at(theta: Array) -> Scored:
            loglik, parts = 0.0, []
            for path in paths:
                loglik += path.solve(theta, self.max_iter, self.tol)
                y, known = path.sweep.batch.y, path.sweep.batch.known
                terms = fisher.possible and fisher(path.smoothed(), y, known, theta)
                if terms is False or not np.isfinite(terms[:, free]).all():
                    # Without a density, the identity still holds as a limit in the linearised
                    # model, where it is that model's exact gradient.
                    terms = path.sweep.gradient_terms(len(y))
                parts.append(terms)
            return Scored(loglik, np.vstack(parts), all(path.converged for path in paths))

        return at

    def loglik_and_score(
        self, model: NonlinearModel, data: Data, rng: Seed = None
    ) -> tuple[float, dict[str, Any]]:
        found = self.score_terms(model, data)(model.parameters.theta)
        self.check(found.converged)
        return found.loglik, model.parameters.named_gradient(found.terms.sum(axis=0))

    def check(self, converged: bool) -> None:
        if not converged:
            warn(self.unconverged)

    @property
    def unconverged(self) -> str:
        return (
            f"the Gauss-Newton smoother did not converge within max_iter={self.max_iter} steps;"
            " raise that, or use UKF() or a particle method if the model has kinks"
        )
