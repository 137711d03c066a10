"""The terms of Fisher's identity: the score is the smoothed mean of their sum.

A state with a density is held fixed while the parameters move. Any other is a function of the
parameters and of noise that is held fixed, so each particle carries its derivatives, the tangents.

d log p(y) = sum_t E[d log p(x[t] | x[t-1]) + d log p(y[t] | x[t]) | y]

See Poyiadjis, Doucet and Singh (2011).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.compiler.dependence import depends_on, is_smooth
from statefit.compiler.derivatives import gradient, jacobian
from statefit.compiler.graph import Value
from statefit.compiler.traced_arrays import substitute, traced_array
from statefit.compiler.tracing import map_arrays, symbols, values_of
from statefit.models.distributions import (
    CustomLaw,
    Distribution,
    Independent,
    Normal,
    Transformed,
    is_zero,
)
from statefit.models.parameters import Parameters
from statefit.models.traced import TracedModel
from statefit.states.particle.step import Step, has_density


@dataclass(frozen=True)
class Varied:
    """What a score is taken with respect to."""

    free: tuple[int, ...]
    """Positions in `theta`."""
    zeros: tuple[int, ...]
    """Positions of parameters that are fixed at zero, and so may switch noise off."""
    pathwise: bool = False
    """Whether the terms are followed by those with the noise held in place of the states."""
    shifted: int = 0
    """For how many states they are followed by `stein_terms`."""

    @property
    def n_terms(self) -> int:
        return len(self.free) * (1 + self.pathwise) + 2 * self.shifted

    @classmethod
    def of(cls, parameters: Parameters) -> "Varied":
        fixed = parameters.fixed
        zeros = fixed & (parameters.theta == 0)
        return cls(tuple(np.flatnonzero(~fixed).tolist()), tuple(np.flatnonzero(zeros).tolist()))

    def simplified(self, distribution: Distribution, theta: Any) -> Distribution:
        pair = theta[list(self.zeros)], np.zeros(len(self.zeros))
        return map_arrays(lambda part: substitute(part, pair), distribution)


def is_deterministic(traced: TracedModel, varied: Varied) -> bool:
    for step in (Step(traced, True), Step(traced, False)):
        distribution = varied.simplified(step.distribution, traced.theta)
        if depends_on(distribution.from_noise(step.noise), step.noise):
            return False
    return True


def _noisy_part(distribution: Normal) -> tuple[Any, Normal] | None:
    """The entries that have noise, and their distribution; None unless that has a density."""
    noisy = np.array([not all(map(is_zero, row)) for row in distribution.chol])
    factor = distribution.chol[noisy]
    if noisy.any() and has_density(part := Normal(distribution.mean[noisy], cov=factor @ factor.T)):
        return noisy, part
    return None


class _Held:
    """A step's `state` and `log_density`, in symbols for whatever is held fixed."""

    def __init__(self, step: Step, varied: Varied, pathwise: bool = False) -> None:
        self._pathwise = pathwise
        self.step, self.free, self.values = step, step.theta[list(varied.free)], list[Value]()
        state, self.log_density = self._split(
            varied.simplified(step.distribution, step.theta), step.noise
        )
        self.state = traced_array(state)
        keys = {symbol.key for symbol in symbols("held", len(self.values))}
        self.shown = np.array([getattr(entry, "key", None) in keys for entry in self.state])
        """Which states are themselves held."""

    def _hold(self, values: Any) -> Any:
        self.values.extend(values)
        return symbols("held", len(self.values))[len(self.values) - len(values) :]

    def _split(self, distribution: Distribution, noise: Any) -> tuple[Any, Value]:
        if isinstance(distribution, Independent):
            states, densities = zip(
                *(self._split(*p) for p in distribution.by_noise(noise)), strict=True
            )
            return np.concatenate(states), sum(densities)
        if self._pathwise and distribution.gaussian_noise:
            return distribution.from_noise(noise), 0.0
        if has_density(distribution):
            state = self._hold(distribution.from_noise(noise))
            return state, distribution.log_density(state)
        if isinstance(distribution, Transformed):
            draw, density = self._split(distribution.noise, noise)
            return distribution.from_draw(draw), density
        if isinstance(distribution, Normal) and (found := _noisy_part(distribution)):
            (noisy, part), state = found, distribution.mean.copy()
            state[noisy] = self._hold(distribution.from_noise(noise)[noisy])
            return state, part.log_density(state[noisy])
        if distribution.gaussian_noise:
            return distribution.from_noise(noise), 0.0
        if not depends_on(values_of(distribution), np.concatenate([self.free, self.step.before])):
            return self._hold(distribution.from_noise(noise)), 0.0
        assert isinstance(distribution, CustomLaw)  # a simulator: each of its draws has a density
        draws = self._hold(noise)
        return distribution.from_noise(draws), distribution.variates_log_density(draws)


class ScoreTerms:
    """For the first step and for later ones: the term of the score, and the new tangents."""

    def __init__(self, traced: TracedModel, varied: Varied, pathwise: bool = False) -> None:
        self._pathwise = pathwise
        self.varied, self._free = varied, traced.theta[list(varied.free)]
        held = [_Held(Step(traced, first), varied, pathwise) for first in (True, False)]
        moving = np.zeros(traced.n_states, bool)
        for _ in range(traced.n_states):
            sources = np.concatenate([self._free, held[1].step.before[moving]])
            pairs = zip(held[0].state, held[1].state, strict=True)
            grown = np.array([depends_on(pair, sources) for pair in pairs])
            if (grown == moving).all():
                break
            moving = grown
        self.moving = moving
        """Which states carry tangents."""
        first = held[0]
        unseen = substitute(symbols("held", len(first.values)), (first.state[first.shown], 0.0))
        self.reverse = not moving.any() and not depends_on(
            [*first.state[~first.shown], first.log_density],
            [*first.step.noise, *(symbol for symbol in unseen if not is_zero(symbol))],
        )
        """Whether the terms follow from the states alone, so that backward paths can give them."""
        step = held[1].step
        self.may_jump = not is_smooth(
            [*held[1].state[moving], held[1].log_density, step.log_likelihood],
            np.concatenate([step.before[moving], step.x[moving]]),
        )
        """Whether the tangents may miss a jump."""
        self.tangents = symbols(f"tangents{pathwise:d}", int(moving.sum()), len(self._free))

    def forward(self, step: Step, noise: Any) -> tuple[Any, Any]:
        """The term and the tangents for a particle that moves by `noise`."""
        held, sources = _Held(step, self.varied, self._pathwise), step.before[self.moving]
        state = held.state[self.moving]
        density = held.log_density + step.at(step.log_likelihood, held.state)
        term, tangents = gradient(density, self._free), jacobian(state, self._free)
        if self.moving.any() and not step.first:
            term = term + gradient(density, sources) @ self.tangents
            tangents = tangents + jacobian(state, sources) @ self.tangents
        values = substitute(held.values, (step.noise, noise))
        pairs = (symbols("held", len(values)), values), (step.noise, noise)
        return substitute(term, *pairs), substitute(tangents, *pairs)

    def backward(self, step: Step) -> Any:
        """The term as a function of `step.before` and `step.x`, for models that `reverse`."""
        held = _Held(step, self.varied)
        term = gradient(held.log_density + step.at(step.log_likelihood, held.state), self._free)
        return substitute(term, (held.state[held.shown], step.x[held.shown]))
