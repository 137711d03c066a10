"""`Kalman`: the exact method for linear models."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.errors import ModelError, NumericalError
from statefit.models.linear import LinearModel
from statefit.models.matrices import Matrices
from statefit.models.protocols import is_linear
from statefit.numerics.arrays import Array, Seed, frozen
from statefit.numerics.lapack import one_blas_thread
from statefit.optimise.objective import Evaluated, Objective, Point
from statefit.states.kalman import (
    adjoint,
    filtering,
    likelihood,
    plan,
    simulation,
    smoother,
)
from statefit.states.kalman.fast import preallocated
from statefit.states.results import Prediction, States


@dataclass(frozen=True)
class Kalman:
    """The square-root Kalman filter and smoother; the default for linear models."""

    def loglik(self, model: Any, data: Data, rng: Seed = None) -> float:
        with _calm_blas(data):
            return likelihood.loglik(_matrices(model, data), data)

    def score(self, model: Any, data: Data, rng: Seed = None) -> dict[str, Any]:
        return self.loglik_and_score(model, data, rng)[1]

    def loglik_and_score(
        self, model: Any, data: Data, rng: Seed = None
    ) -> tuple[float, dict[str, Any]]:
        """Both from one pass forward and one back."""
        if isinstance(model, LinearModel):
            with _calm_blas(data):
                found = adjoint.gradient(model.matrices(data), data)
            return found.loglik, _by_matrix(model, found)
        point = self.objective(model, data)(model.parameters.theta)
        return point.value, model.parameters.named_gradient(point.gradient)

    def objective(self, model: Any, data: Data) -> Objective:
        """For a model with named parameters: the log-likelihood and its gradient, from `theta`."""
        ready, groups = plan.prepare(_matrices(model, data), data, model.independent)
        again = preallocated.Rerun(ready, groups[0]) if preallocated.suits(ready, groups) else None

        def evaluate(theta: Array) -> Point:
            try:
                matrices, pull_back = model.matrices_at(theta, data)
                if again and (quick := again(matrices)):
                    return Evaluated(quick[0], pull_back(*quick[1:]))
                found = adjoint.gradient(matrices, data, model.independent)
                gradient = pull_back(found.theta, found.noise_cov, found.x0, found.P0)
                return Evaluated(found.loglik, gradient)
            except ModelError as error:
                # The start was checked above, so a step has left the region where the model exists.
                raise NumericalError(str(error)) from error

        return evaluate

    def initial_states(self, model: Any, data: Data) -> Array | None:
        """(records, n), where the model has each record's first state fitted."""
        matrices = _matrices(model, data)
        if matrices.law == "estimated":
            return frozen(simulation.fitted_starts(matrices, data))
        return None

    def filter(self, model: Any, data: Data, rng: Seed = None) -> list[States]:
        return _states(filtering.filter_states, _matrices(model, data), data)

    def smooth(self, model: Any, data: Data, rng: Seed = None) -> list[States]:
        return _states(smoother.smooth, _matrices(model, data), data)

    def predict(self, model: Any, data: Data, steps: int, rng: Seed = None) -> list[Prediction]:
        matrices = _matrices(model, data)
        if one := plan.as_one_record(matrices, data):
            varying, whole = one
            longest = max(map(len, data.records))
            ahead = filtering.predict(varying, whole.data, min(steps, longest))
            return whole.predictions(ahead[0], data)
        return filtering.predict(matrices, data, steps)


def _states(
    run: Callable[[Matrices, Data], list[States]], matrices: Matrices, data: Data
) -> list[States]:
    one = plan.as_one_record(matrices, data)
    # A vague prior needs care that only the first of the joined records would get.
    if one and not plan.filter_of(matrices).vague:
        (varying, whole), lagged = one, run is smoother.smooth
        if np.isfinite((found := run(varying, whole.data)[0]).loglik):
            return whole.states(found, likelihood.joined_logliks(varying, whole), data, lagged)
    return run(matrices, data)


def _calm_blas(data: Data) -> AbstractContextManager[None]:
    """Many outputs bring in products that are large enough for BLAS to start its threads."""
    return one_blas_thread() if data.n_outputs > 32 else nullcontext()


def _matrices(model: Any, data: Data) -> Matrices:
    if not is_linear(model):
        raise ModelError("Kalman() serves linear models only; use EKF() or a particle method")
    return model.matrices(data)


def _by_matrix(model: LinearModel, found: adjoint.Gradient) -> dict[str, Any]:
    n, by_theta, by_noise = model.order, found.theta[0], found.noise_cov[0]
    by_constant = by_theta[:, -1]
    by_inputs = by_theta[:, n:-1] - np.outer(by_constant, model.u_offset)
    score = {
        "A": by_theta[:n, :n],
        "B": by_inputs[:n],
        "C": by_theta[n:, :n],
        "D": by_inputs[n:],
        "Q": by_noise[:n, :n],
        "R": by_noise[n:, n:],
        "S": 2 * by_noise[:n, n:],
        "x0": found.x0,
        "u_offset": -by_constant @ np.vstack([model.B, model.D]),
        "y_offset": by_constant[n:],
    }
    return score if isinstance(model.P0, str) else score | {"P0": found.P0}
