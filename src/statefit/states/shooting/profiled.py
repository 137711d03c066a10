"""The likelihood as a function of the parameters alone, with the starts fitted at each value."""

from dataclasses import dataclass, replace

import numpy as np

from statefit.errors import NumericalError
from statefit.models.parameters import Parameters
from statefit.numerics.arrays import Array
from statefit.optimise.objective import Evaluated, Objective, Point
from statefit.states.shooting.segments import (
    Segments,
    Shots,
    density_has_kinks,
    solved,
    uncertain_states,
)

EXACT = 1e-11
"""The gain below which a start has settled."""


def diverges() -> NumericalError:
    return NumericalError(
        "the simulation overflows or leaves the domain of the model's functions, or it cannot give"
        " these outputs. Start with parameters and a first state closer to the data; an unstable"
        " or chaotic system needs process noise"
    )


def first_starts(whole: Segments, theta: Array) -> Array:
    """Each record's start, fitted over ever longer heads: a long one has many local maxima."""
    guesses, length = [np.zeros((len(whole.spans), whole.size))], 2 * whole.size
    if not whole.traced.program(uncertain_states):
        return guesses[0]
    while length < whole.longest:
        guesses.append(whole.heads(length).fit_starts(theta, guesses[-1:] + guesses[:1], 1e-7)[0])
        length *= 4
    # A head may be too short to judge a start, so the prior's own centre competes to the end.
    rivals = [whole.fit_starts(theta, some, 1e-3)[0] for some in (guesses, guesses[:1])]
    return whole.fit_starts(theta, rivals, EXACT)[0]


def log_volumes(shots: Shots, size: int) -> Array:
    """Laplace's approximation: what integrating over each start adds to the value at its mode."""
    return -0.5 * np.linalg.slogdet(shots.information[:, :size, :size])[1]


@dataclass(frozen=True, eq=False)
class Profile:
    theta: Array
    starts: Array
    shots: Shots
    value: float
    gradient: Array
    information: Array
    """Like the gradient, over the free entries of `theta`."""
    slopes: Array
    """How the best starts move with those entries."""


class Profiled:
    """The starts are found from those at the best parameters so far, which `best` holds."""

    def __init__(
        self, segments: Segments, parameters: Parameters, guesses: list[Array], tol: float = EXACT
    ) -> None:
        self.segments, self._guesses, self._tol = segments, guesses, tol
        self.free = np.flatnonzero(~parameters.fixed)
        self.best: Profile | None = None

    def at(self, theta: Array) -> Profile:
        guesses, r = self._guesses, self.segments.size
        if (best := self.best) is not None:
            guesses = [best.starts + best.slopes @ (theta - best.theta)[self.free], best.starts]
        v, _ = self.segments.fit_starts(theta, guesses, self._tol)
        shots = self.segments.shoot(theta, v, tuple(self.free.tolist()))
        if not np.isfinite(value := float(shots.value.sum())):
            raise diverges()
        g, H = shots.gradient, shots.information
        slopes = -solved(H[:, :r, :r], H[:, :r, r:])
        gradient = g[:, r:].sum(axis=0) + np.einsum("ki,kij->j", g[:, :r], slopes)
        information = (H[:, r:, r:] + H[:, r:, :r] @ slopes).sum(axis=0)
        found = Profile(theta, v, shots, value, gradient, information, slopes)
        if best is None or value > best.value:
            self.best = found
        return found

    def __call__(self, theta: Array) -> Point:
        return self.point(self.at(theta), informed=True)

    def point(self, found: Profile, informed: bool) -> Point:
        """Over all of `theta`; if `informed`, with Fisher's information."""
        size = len(found.theta)
        gradient, information = np.zeros(size), np.zeros((size, size))
        gradient[self.free] = found.gradient
        information[np.ix_(self.free, self.free)] = found.information
        return Evaluated(found.value, gradient, information if informed else None)

    def volume_gradient(self, at: Profile) -> Array:
        """Of the sum of `log_volumes`, by central differences, as the modes move with theta."""
        r, theta, free = self.segments.size, at.theta, self.free
        sizes = np.abs(np.column_stack([at.starts, np.tile(theta[free], (len(at.starts), 1))]))
        diagonal = np.array(at.shots.information.diagonal(0, 1, 2))
        diagonal[:, r:] = diagonal[:, r:].sum(axis=0)
        sizes[:, :r] = np.maximum(sizes[:, :r], 1.0)
        sizes[sizes == 0] = 1.0
        steps = np.clip(1e-2 / np.sqrt(diagonal), 1e-10 * sizes, 1e-4 * sizes)
        changes = np.empty((len(steps), 1 + r, steps.shape[1]))
        for j, unit in enumerate(np.eye(steps.shape[1])):
            ends = []
            for move in (steps * unit, -steps * unit):
                moved = np.array(theta)
                moved[free] += move[0, r:]
                shots = self.segments.shoot(moved, at.starts + move[:, :r], brief=True)
                ends.append(np.column_stack([log_volumes(shots, r), shots.gradient]))
            changes[:, :, j] = (ends[0] - ends[1]) / (2 * steps[:, j, None])
        changes[~np.isfinite(changes).all(axis=(1, 2))] = 0.0
        smooth = not self.segments.traced.program(density_has_kinks)
        slopes = solved(-changes[:, 1:, :r], changes[:, 1:, r:]) if smooth else at.slopes
        return changes[:, 0, r:].sum(axis=0) + np.einsum("ki,kij->j", changes[:, 0, :r], slopes)


def likelihood(profiled: Profiled, integrated: bool, kinked: bool) -> Objective:
    """`integrated` adds `log_volumes`. If `kinked`, differences of the gradient are useless."""

    def at(theta: Array) -> Point:
        with np.errstate(all="ignore"):
            found = profiled.at(theta)
            if integrated:
                value = found.value + log_volumes(found.shots, profiled.segments.size).sum()
                gradient = found.gradient + profiled.volume_gradient(found)
                found = replace(found, value=float(value), gradient=gradient)
        return profiled.point(found, kinked)

    return at
