"""Getting near the maximum, with a curvature that comes free with each score."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from statefit.errors import NumericalError
from statefit.fitting.stochastic.sampling import Sample, Sampler, window_variance
from statefit.numerics.arrays import Array
from statefit.optimise.curvature import scales
from statefit.optimise.progress import Progress

LONGEST_LEAP = 1.0
"""Along a logarithmic coordinate, where a long step can land on a plateau."""
_MOST_STEPS, _MOST_RETREATS, _GROWTH = 12, 8, 2.0

Curvature = Callable[[Array], Array]


def outer_products(terms: Array) -> Array:
    """The estimate of Kok et al., which takes the terms of the score as uncorrelated."""
    centred = terms - terms.mean(axis=0)
    return centred.T @ centred


def long_run(terms: Array) -> Array:
    """The variance of the terms' sum, allowing for their correlation."""
    return window_variance(terms - terms.mean(axis=0) * (len(terms) > 4 * terms.shape[1]))


@dataclass
class Trail:
    """The iterates and their log-likelihoods."""

    progress: Progress
    max_iter: int
    points: list[Array] = field(default_factory=list)
    logliks: list[float] = field(default_factory=list)

    def add(self, z: Array, loglik: float) -> None:
        self.points.append(z)
        self.logliks.append(loglik)
        self.progress.step(f"log-likelihood {loglik:.2f}")

    @property
    def full(self) -> bool:
        return len(self.points) > self.max_iter


def newton_step(z: Array, sample: Sample, curvature: Curvature) -> Array:
    """It leaves out coordinates so far along a plateau that nothing is left to gain."""
    spent = (np.abs(z) > 1) & (np.abs(sample.terms).sum(axis=0) * np.abs(z) < 1)
    matrix = curvature(sample.terms * ~spent)
    scale = scales(matrix)
    inverse = np.linalg.pinv(matrix * np.outer(scale, scale), rcond=1e-11, hermitian=True)
    return ~spent * scale * (inverse @ (scale * sample.gradient))


def shortened(step: Array, logarithmic: Array) -> Array:
    return step / max(1.0, np.abs(step[logarithmic]).max(initial=0.0) / LONGEST_LEAP)


def _visit(sampler: Sampler, z: Array) -> Sample | None:
    try:
        sampler.replan(z)
        return sampler.sample(z)
    except NumericalError:
        return None


def approach(sampler: Sampler, here: Sample, curvature: Curvature, trail: Trail) -> None:
    """Damped steps, until they promise little. If they crawl, a measured curvature does better."""
    taken: Array | None = None
    length, logarithmic = 1.0, sampler.parameters.logarithmic
    for _ in range(_MOST_STEPS):
        z, direction = trail.points[-1], newton_step(trail.points[-1], here, curvature)
        if trail.full or max(length, 1.0) * (here.gradient @ direction) < 1 + 0.5 * len(z):
            return
        # Where the likelihood levels off, as for a silent channel, the curvature vanishes faster
        # than the slope, and a step would have no end.
        reach = np.inf if taken is None else _GROWTH * np.maximum(np.abs(z), taken)
        step = shortened(np.clip(length * direction, -reach, reach), logarithmic)
        for _ in range(_MOST_RETREATS):
            new = _visit(sampler, z + step)
            # A leap that gains little of what it promised may have landed on another hill.
            due = max(0.2 * float(here.gradient @ step) - 1, 0.0)
            if new is not None and new.loglik > here.loglik + due:
                break
            step = step / 4
            if here.gradient @ step < 0.25:
                return
        else:
            return
        # The slopes at the two ends say how long the step should have been.
        before, after = here.gradient @ step, new.gradient @ step
        ideal = before / (before - after) if after < 0.75 * before else 4.0
        length = max(ideal, 0.25) * np.abs(step / np.where(direction, direction, np.inf)).max()
        taken = np.maximum(np.abs(step), scales(curvature(new.terms)) if taken is None else taken)
        trail.add(z + step, new.loglik)
        if new.loglik < here.loglik + 0.25:
            return
        here = new


def follow_schedule(
    sampler: Sampler,
    here: Sample,
    curvature: Curvature,
    schedule: Callable[[int], float],
    trail: Trail,
) -> None:
    """The paper's iteration. A step is cut only if the model does not exist at its end."""
    while not trail.full:
        z = trail.points[-1]
        step = schedule(len(trail.points)) * newton_step(z, here, curvature)
        step = shortened(step, sampler.parameters.logarithmic)
        for _ in range(_MOST_RETREATS):
            if (new := _visit(sampler, z + step)) is not None:
                break
            step = step / 4
        else:
            return
        here = new
        trail.add(z + step, new.loglik)
