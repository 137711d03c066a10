"""A method's likelihood over the unconstrained coordinates of a model's named parameters."""

from collections.abc import Callable
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.errors import NumericalError
from statefit.models.parameters import Parameters
from statefit.numerics.arrays import Array
from statefit.optimise.objective import Curvature, Evaluated, Point

# Where the likelihood is flat, Newton's method leaps, often to where it is flatter yet. So a step
# changes a coordinate by at most this many times its size, which for a logarithm is a constant.
_LONGEST_LEAP = 8.0
_SIZE_OF_LOGARITHM = 0.2


class Informed(Evaluated):
    """A point that comes with Fisher's information."""

    def __init__(self, value: float, gradient: Array, information: Array) -> None:
        super().__init__(value, gradient)
        self._information = information


class Surface:
    """From `z` to the value and its gradient, through `method.objective(model, data)`."""

    def __init__(self, model: Any, data: Data, method: Any) -> None:
        self._prepare(model.parameters, method.objective(model, data))

    @staticmethod
    def of(parameters: Parameters, function: Callable[[Array], tuple[float, Array]]) -> "Surface":
        """For any function from `theta` to a value and its gradient."""
        surface = object.__new__(Surface)
        surface._prepare(parameters, function)
        return surface

    def _prepare(self, parameters: Parameters, function: Any) -> None:
        self._function = function
        self.parameters, logarithmic = parameters, parameters.logarithmic
        self.logarithmic = np.flatnonzero(logarithmic)
        self.visited: dict[bytes, tuple[Array, float]] = {}
        """The `theta` and the log-likelihood at each `z` so far."""
        start, self._sized = np.abs(parameters.coordinates()), ~logarithmic
        # A start at zero says nothing of a parameter's size.
        self._least_size = np.where(
            self._sized, np.where(start > 0, start, np.inf), _SIZE_OF_LOGARITHM
        )
        self._no_rows = np.zeros((0, len(start)))
        self._best: tuple[Array, Point] | None = None

    def _evaluate(self, z: Array) -> Point:
        theta, jacobian = self.parameters.constrain(z)
        value, gradient = self._function(theta)
        self.visited[z.tobytes()] = theta, value
        gradient = self._in_coordinates(gradient, jacobian)
        if (information := getattr(self._function, "information", None)) is None:
            return Evaluated(value, gradient)
        return Informed(value, gradient, jacobian.T @ information @ jacobian)

    def _in_coordinates(self, gradient: Array, jacobian: Array) -> Array:
        # It may be infinite there, as for a variance held at zero.
        gradient[..., self.parameters.fixed] = 0.0
        return gradient @ jacobian

    def limits(self, z: Array) -> tuple[Array, Array]:
        """The coordinates in which `z` is too long a leap from the best point, for `maximise`."""
        origin = z if self._best is None else self._best[0]
        leap = z - origin
        excess = np.abs(leap) / np.maximum(self._least_size, self._sized * np.abs(origin))
        (far,) = (excess > _LONGEST_LEAP).nonzero()
        if not len(far):
            return excess[:0], self._no_rows
        return excess[far] - _LONGEST_LEAP, np.diag(excess / leap)[far]

    def __call__(self, z: Array) -> Point:
        point = self._evaluate(z)
        if self._best is None or point.value > self._best[1].value:
            self._best = z, point
        return point

    def probe(self, z: Array) -> Point | None:
        """The point at `z`, or None where the model does not exist."""
        try:
            point = self._evaluate(z)
        except (NumericalError, np.linalg.LinAlgError):
            return None
        return point if np.isfinite(point.value) and np.isfinite(point.gradient).all() else None

    def gradient(self, z: Array) -> Array | None:
        point = self.probe(z)
        return None if point is None else point.gradient

    def restart(self) -> None:
        """Forget the best point; the next one evaluated takes its place."""
        self._best = None


class _Scored(Evaluated):
    secant_steps = 3

    def __init__(self, value: float, terms: Array) -> None:
        super().__init__(value, terms.sum(axis=0))
        self._terms = terms

    def curvature(self, exact: bool = False, redundant: bool = False) -> Curvature:
        """The estimate of Kok et al. Smoothed terms are correlated, so it is no real curvature."""
        centred = self._terms - self.gradient / len(self._terms)
        return Curvature(centred.T @ centred)


class ScoreSurface(Surface):
    """For a method whose score is not the gradient of its likelihood.

    It has three phases. With "score", the likelihood judges steps along the score. With
    "likelihood", it is climbed by its own gradient. With "root", the value is the score integrated
    along each step, so that its maximum lies where the score vanishes.
    """

    def __init__(self, model: Any, data: Data, method: Any) -> None:
        super().__init__(model, data, method)
        self._score_terms = method.score_terms(model, data)
        self.phase = "score"
        self.smoother_converged = True

    def _evaluate(self, z: Array) -> Point:
        if self.phase == "likelihood":
            return super()._evaluate(z)
        theta, jacobian = self.parameters.constrain(z)
        found = self._score_terms(theta)
        self.visited[z.tobytes()] = theta, found.loglik
        self.smoother_converged = found.converged
        point = _Scored(found.loglik, self._in_coordinates(found.terms, jacobian))
        if self.phase == "score":
            return point
        if self._best is None:
            return Evaluated(0.0, point.gradient)
        origin, before = self._best
        gain = 0.5 * (before.gradient + point.gradient) @ (z - origin)
        change = found.loglik - self.visited[origin.tobytes()][1]
        # Over a long step the trapezoid rule misleads, and the likelihood knows better.
        long = np.abs(z - origin)[self.logarithmic].max(initial=0) > 1 or change < -10
        return Evaluated(before.value + (change if long else gain), point.gradient)
