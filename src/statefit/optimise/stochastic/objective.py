"""An objective that gives other values on every run, and curvatures from its gradient's terms."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from statefit.numerics.arrays import Array
from statefit.optimise.objective import Point


class Estimate(NamedTuple):
    value: float
    error: float


class NoisyObjective(Protocol):
    """In its lists, None and minus infinity stand for an x at which it does not exist."""

    runs: int
    """How many it has made so far."""

    def __call__(self, x: Array, /) -> Point:
        """One run, with the gradient's `terms`."""

    def adapt(self, x: Array, gradients: bool = True) -> None:
        """Tune the runs that follow to the surroundings of x."""

    def calibrate(self, x: Array) -> tuple[Point, Array]:
        """Make gradients as precise as they can be near x; a run, and its gradient's covariance."""

    def gradients(self, points: Sequence[Array]) -> list[Point | None]:
        """A run at each x, perhaps in parallel, without terms."""

    def values(self, points: Sequence[Array], runs: int = 1) -> list[Estimate]:
        """The value alone at each x, from this many runs."""


def window_variance(terms: Array) -> Array:
    """The covariance of the sum of correlated terms with mean zero, by Bartlett's window."""
    width = max(1, round(math.sqrt(len(terms))))
    sums = np.cumsum(np.pad(terms, ((width, width - 1), (0, 0))), axis=0)
    windows = sums[width:] - sums[:-width]
    return windows.T @ windows / width


def long_run_variance(terms: Array) -> Array:
    """The information as the variance of the terms' sum (Newey and West 1987)."""
    return window_variance(terms - terms.mean(axis=0) * (len(terms) > 4 * terms.shape[1]))


def outer_products(terms: Array) -> Array:
    """The estimate of Kok et al. (2015), which takes the terms as uncorrelated."""
    centred = terms - terms.mean(axis=0)
    return centred.T @ centred
