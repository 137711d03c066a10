"""The method of scoring for a noisy objective: steps by a curvature that comes with each gradient.

step = length * information^-1 gradient,    information = the variance of the gradient's terms
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from statefit.errors import NumericalError
from statefit.numerics.arrays import Array
from statefit.optimise.curvature import scales
from statefit.optimise.objective import Point
from statefit.optimise.penalty import PenalisedPoint
from statefit.optimise.progress import Progress
from statefit.optimise.stochastic.active_set import LONGEST_LOG_STEP
from statefit.optimise.stochastic.objective import NoisyObjective, long_run_variance

_MOST_STEPS, _MOST_BACKTRACKS, _GROWTH = 12, 8, 2.0

Variance = Callable[[Array], Array]
"""From a gradient's terms to the information."""


@dataclass
class Iterates:
    progress: Progress
    max_iter: int
    path: list[Array] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def add(self, x: Array, value: float) -> None:
        self.path.append(x)
        self.values.append(value)
        self.progress.step(f"log-likelihood {value:.2f}")

    @property
    def exhausted(self) -> bool:
        return len(self.path) > self.max_iter


def information(point: Point, variance: Variance = long_run_variance) -> Array:
    assert point.terms is not None
    penalty = point.added_curvature[0] if isinstance(point, PenalisedPoint) else 0.0
    return variance(point.terms) + penalty


def bounded(step: Array, logarithmic: Array) -> Array:
    return step / max(1.0, np.abs(step[logarithmic]).max(initial=0.0) / LONGEST_LOG_STEP)


def _direction(x: Array, point: Point, variance: Variance) -> Array:
    """It leaves out entries so far along a level part that nothing is left to gain."""
    assert point.terms is not None
    slopes = np.abs(point.terms).sum(axis=0)
    slopes += np.abs(point.added.gradient) if isinstance(point, PenalisedPoint) else 0.0
    moving = (np.abs(x) <= 1) | (slopes * np.abs(x) >= 1)
    matrix = information(point, variance) * np.outer(moving, moving)
    scale = scales(matrix)
    inverse = np.linalg.pinv(matrix * np.outer(scale, scale), rcond=1e-11, hermitian=True)
    return moving * scale * (inverse @ (scale * point.gradient))


def scoring_steps(
    objective: NoisyObjective,
    here: Point,
    iterates: Iterates,
    logarithmic: Array,
    variance: Variance,
    schedule: Callable[[int], float] | None,
) -> None:
    """With a backtracking line search, until steps promise little or gain little.

    A `schedule` gives the length of step k instead, which is cut only outside the domain.
    """
    taken: Array | None = None
    length, first = 1.0, len(iterates.path)
    while not iterates.exhausted and (schedule or len(iterates.path) < first + _MOST_STEPS):
        x, direction = iterates.path[-1], _direction(iterates.path[-1], here, variance)
        if schedule:
            length = schedule(len(iterates.path))
        elif max(length, 1.0) * (here.gradient @ direction) < 1 + 0.5 * len(x):
            return
        # Where the likelihood levels off, as for a silent channel, the curvature vanishes faster
        # than the slope, and a step would have no end.
        reach = np.inf if taken is None else _GROWTH * np.maximum(np.abs(x), taken)
        step = bounded(np.clip(length * direction, -reach, reach), logarithmic)
        if (found := _backtrack(objective, x, here, step, schedule is None)) is None:
            return
        step, new = found
        iterates.add(x + step, new.value)
        if not schedule:
            if new.value < here.value + 0.25:
                return
            # The slopes at the two ends say how long the step should have been.
            before, after = here.gradient @ step, new.gradient @ step
            ideal = before / (before - after) if after < 0.75 * before else 4.0
            length = max(ideal, 0.25) * np.abs(step / np.where(direction, direction, np.inf)).max()
            least = scales(information(new, variance)) if taken is None else taken
            taken = np.maximum(np.abs(step), least)
        here = new


def _backtrack(
    objective: NoisyObjective, x: Array, here: Point, step: Array, must_gain: bool
) -> tuple[Array, Point] | None:
    """Armijo's condition: a step that gains little of its promise may be on another hill."""
    for _ in range(_MOST_BACKTRACKS):
        try:
            objective.adapt(x + step)
            new = objective(x + step)
            due = max(0.2 * float(here.gradient @ step) - 1, 0.0)
            if not must_gain or new.value > here.value + due:
                return step, new
        except NumericalError:
            pass
        step = step / 4
        if must_gain and here.gradient @ step < 0.25:
            break
    return None
