"""`Kalman`: the exact method for linear models."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.errors import ModelError, NumericalError
from statefit.models.greybox import GreyBox
from statefit.models.linear import LinearModel
from statefit.models.matrices import Matrices
from statefit.models.nonlinear import parameter_points
from statefit.models.protocols import Linear, is_linear
from statefit.numerics.arrays import Array, Seed, frozen
from statefit.numerics.lapack import one_blas_thread
from statefit.optimise.objective import Evaluated, Objective, Point
from statefit.states.kalman import adjoint, filtering, likelihood, plan, simulation, smoother
from statefit.states.results import Prediction, States

_HIDDEN = 50.0
"""What a fit loses by hiding a diffuse state, as a coupling of exactly zero does.

The marginal likelihood jumps there, by the logarithm of the noise's deviation. It must jump down.
"""


@dataclass(frozen=True)
class Kalman:
    """The square-root Kalman filter and smoother; the default for linear models."""

    def loglik(self, model: Linear, data: Data, rng: Seed = None) -> float:
        with _calm_blas(data):
            return likelihood.loglik(_matrices(model, data), data)

    def score(self, model: LinearModel | GreyBox, data: Data, rng: Seed = None) -> dict[str, Any]:
        return self.loglik_and_score(model, data, rng)[1]

    def loglik_and_score(
        self, model: LinearModel | GreyBox, data: Data, rng: Seed = None
    ) -> tuple[float, dict[str, Any]]:
        """Both from one pass forward and one back."""
        if isinstance(model, LinearModel):
            with _calm_blas(data):
                found = adjoint.gradient(model.matrices(data), data)
            return found.loglik, _by_matrix(model, found)
        point = _Criterion(model, data, marginal=False)(model.parameters.theta)
        return point.value, model.parameters.named_gradient(point.gradient)

    def objective(self, model: GreyBox, data: Data) -> Objective:
        """Of `theta`: the log-likelihood, and with diffuse states the marginal one."""
        return _Criterion(model, data, marginal=True)

    def initial_states(self, model: Linear, data: Data) -> Array | None:
        """(records, n), where the model has each record's first state fitted."""
        matrices = _matrices(model, data)
        if matrices.start.is_fitted:
            return frozen(simulation.fitted_starts(matrices, data))
        return None

    def filter(self, model: Linear, data: Data, rng: Seed = None) -> list[States]:
        return filtering.filter_states(_matrices(model, data), data)

    def smooth(self, model: Linear, data: Data, rng: Seed = None) -> list[States]:
        return smoother.smooth(_matrices(model, data), data)

    def predict(self, model: Linear, data: Data, steps: int, rng: Seed = None) -> list[Prediction]:
        return filtering.predict(_matrices(model, data), data, steps)


class _Criterion:
    """A model's likelihood on some data, bound once. Not for two threads at once."""

    def __init__(self, model: GreyBox, data: Data, marginal: bool) -> None:
        self._model, self._data, self._options = model, data, (model.independent, marginal)
        first, self._marginal = _matrices(model, data), marginal
        self._again = plan.preallocated(first, data, *self._options)

    def __call__(self, theta: Array) -> Point:
        try:
            value, undetermined, gradient = self._evaluate(theta)
        except ModelError as error:
            # The start was checked, so a step has left the region where the model exists.
            raise NumericalError(str(error)) from error
        if undetermined and self._marginal and undetermined > self._always_undetermined:
            value -= _HIDDEN * (undetermined - self._always_undetermined)
        return Evaluated(value, gradient)

    def _evaluate(self, theta: Array) -> tuple[float, int, Array]:
        matrices, pull_back = self._model.matrices_at(theta, self._data)
        if self._again and (quick := self._again(matrices)):
            return quick[0], quick[1], pull_back(*quick[2])
        found = adjoint.gradient(matrices, self._data, *self._options)
        by_theta = pull_back(found.theta, found.noise_cov, found.x0, found.P0)
        return found.loglik, found.undetermined, by_theta

    @cached_property
    def _always_undetermined(self) -> float:
        """The diffuse states that the data leave open at typical parameters too."""
        try:
            return self._evaluate(parameter_points(self._model)[-1]["theta"])[1]
        except ModelError:
            return math.inf


def _calm_blas(data: Data) -> AbstractContextManager[None]:
    """Many outputs bring in products that are large enough for BLAS to start its threads."""
    return one_blas_thread() if data.n_outputs > 32 else nullcontext()


def _matrices(model: object, data: Data) -> Matrices:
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
