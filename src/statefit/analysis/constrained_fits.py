"""The best fit at a chosen value of one quantity: the step that a profile repeats."""

from collections.abc import Callable
from typing import Any

import numpy as np

from statefit.analysis.refitting import data_of, refit
from statefit.errors import ModelError, NumericalError
from statefit.fitting.delta_method import ParametricDistribution
from statefit.fitting.fit import Fit
from statefit.fitting.named.deterministic_fit import deterministic_fit
from statefit.fitting.named.given_method import on_suitable_steps
from statefit.fitting.named.problem import Problem
from statefit.fitting.parametric_fit import ParametricFit
from statefit.models.constraints import Bounded, Fixed
from statefit.models.differences import differentiate
from statefit.numerics.arrays import Array, Seed
from statefit.optimise.objective import Evaluated

_FAR = 20.0
"""On a logarithmic scale, a quantity that has moved this far has reached its bound."""


class Slice:
    """A quantity, moved along a coordinate (`place`) that removes its bounds."""

    def __init__(
        self, fit: ParametricFit, value: float, stderr: float, low: float, high: float
    ) -> None:
        self.fit, self.value, self._range = fit, value, Bounded(value, low, high)
        self.place = self.place_of(value)
        self._logarithmic = bool(np.isfinite([low, high]).any())
        self._size = 1.0 if self._logarithmic else abs(value) or 1.0
        self.stderr = stderr / self.slope(self.place) if stderr > 0 else self._size
        self.longest = 2.0 if self._logarithmic else np.inf

    def place_of(self, value: float) -> float:
        return float(self._range.with_value(value).coordinates()[0])

    def quantity(self, place: float) -> float:
        return float(self._range.constrain(np.array([place]))[0][0])

    def slope(self, place: float) -> float:
        return float(self._range.constrain(np.array([place]))[1][0, 0])

    def bound(self, sign: int) -> float:
        return float(self._range.high if sign > 0 else self._range.low)

    def is_beyond(self, place: float, sign: int) -> bool:
        """Whether a profile that is still level here should be taken to stay so."""
        moved = abs(place - self.place)
        if not self._logarithmic:
            return moved > 1e6 * max(self._size, self.stderr)
        # From an estimate on one bound, the way to the other is twice as long.
        return moved > _FAR and (sign * place > _FAR or moved > 3 * _FAR)

    def best_at(self, place: float, start: Any, step: float) -> tuple[float, float, Any]:
        """Where the fit from the model `start` ended, its log-likelihood, and its model."""
        raise NotImplementedError


def _check(found: Fit) -> None:
    if found.interrupted:
        raise KeyboardInterrupt
    if not found.converged:
        raise NumericalError(found.message)


class Held(Slice):
    """A scalar parameter, which any method can hold fixed."""

    def __init__(self, fit: ParametricFit, name: str, seed: Seed) -> None:
        declared = fit.model.parameters[name]
        super().__init__(fit, fit.params[name], fit.stderr[name], declared.low, declared.high)
        self._name, self._seed = name, seed

    def best_at(self, place: float, start: Any, step: float) -> tuple[float, float, Any]:
        held = start.with_params(**{self._name: Fixed(self.quantity(place))})
        found = refit(self.fit, held, data_of(self.fit), self._seed)
        _check(found)
        return place, found.maximum, found.model


class Penalised(Slice):
    """Any function of the parameters, drawn to a value by a quadratic penalty.

    The function stops a little short of that value. Where it stops, the fit is exactly a point of
    the profile, because nothing with the same function value has a higher likelihood.
    """

    def __init__(
        self,
        fit: ParametricFit,
        function: Callable[[Array], Array],
        low: float = -np.inf,
        high: float = np.inf,
    ) -> None:
        if not hasattr(fit.method, "objective"):
            raise ModelError(
                f"with {type(fit.method).__name__}, only scalar parameters have a profile; make the"
                " quantity a parameter of the model, or use bootstrap"
            )
        value = float(function(fit.model.parameters.theta))
        around = ParametricDistribution(fit)
        stderr = float(around.stderr(around.derivatives(function), value))
        super().__init__(fit, value, stderr, low, high)
        self._function, self._typical = function, around.typical

    @classmethod
    def entry(cls, fit: ParametricFit, index: int) -> "Penalised":
        low, high = (float(ends[index]) for ends in fit.model.parameters.bounds)
        return cls(fit, lambda theta: theta[index], low, high)

    def best_at(self, place: float, start: Any, step: float) -> tuple[float, float, Any]:
        parameters, data = start.parameters, data_of(self.fit)
        target, width = self.quantity(place), 0.2 * step * self.slope(place)

        def penalty(theta: Array) -> Evaluated:
            try:
                miss = (self._function(theta) - target) / width
                slopes = differentiate(self._function, parameters, theta, self._typical)
            except (ArithmeticError, ValueError) as error:
                raise NumericalError(f"the function failed: {error}") from error
            return Evaluated(-0.5 * miss**2, -miss / width * slopes)

        problem = Problem(
            data, penalty=penalty, max_iter=200, tol=1e-6, stderr=False, progress=False
        )
        found = on_suitable_steps(deterministic_fit, start, self.fit.method, problem)
        _check(found)
        reached = float(self._function(found.model.parameters.theta))
        return self.place_of(reached), found.maximum, found.model
