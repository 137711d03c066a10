"""Coordinates along which the likelihood levels off: a variance that vanishes, a silent channel.

There the score drowns in noise, so the likelihood itself is asked.
"""

import numpy as np

from statefit.fitting.stochastic.approach import LONGEST_LEAP, Trail
from statefit.fitting.stochastic.sampling import Sampler
from statefit.numerics.arrays import Array
from statefit.states.particle.particle_method import Loglik

_TO_BOUND, _FURTHEST = 8, 24


class Plateaus:
    def __init__(self, sampler: Sampler, trail: Trail) -> None:
        self.sampler, self.trail = sampler, trail
        self._logarithmic = sampler.parameters.logarithmic
        self.held = np.zeros(len(self._logarithmic))
        """For each coordinate, a step towards the bound on which it lies, or zero."""

    def to_bounds(self, z: Array) -> Array:
        """While the others are fitted, a held coordinate stays where their scores are not noise."""
        return z + self.held * np.where(self._logarithmic, _TO_BOUND, 2)

    def find(self, loglik: float, units: Array, edges: bool = True) -> bool:
        """Hold the coordinates that level off from the last iterate; True if that moved it.

        `units` are about a standard error of each coordinate, with the others fixed. Those with a
        unit of zero are left alone; without `edges`, so are those that fall off on one side.
        """
        z, axes = self.trail.points[-1], np.diag(units)
        tried = np.flatnonzero((self.held == 0) & (units > 0))
        found = self.sampler.likelihoods([z + way * axes[i] for i in tried for way in (-4, 4)])
        drops = np.reshape([loglik - one[0] if one else np.inf for one in found], (-1, 2))
        offers, held = [], self.held.copy()
        for i, pair in zip(tried, drops, strict=True):
            low, high = np.sort(pair)
            if edges and low < 0.5 and high > 2 + 4 * abs(low):
                moves, end = [axes[i] * (-1, 1)[pair.argmin()]], _TO_BOUND
            elif self._logarithmic[i] and units[i] == LONGEST_LEAP and high < 2:
                moves, end = [-axes[i], axes[i]], _FURTHEST
            else:
                continue
            walks = [self._walk(z, move, end) for move in moves]
            top = max(level for walk in walks for _, level in walk)
            enough = top - 0.02 - 3 * top.error
            ends = [min(level for _, level in walk[-2:]) > enough for walk in walks]
            if sum(ends) == 1 and top.error < 0.2:
                held[i] = moves[ends.index(True)][i]
            if walks[0][0][1] <= enough:
                offers += [stop for walk in walks for stop in walk if stop[1] > enough][:1]
        if offers:
            self.trail.add(*max(offers, key=lambda stop: stop[1]))
        else:
            self.held = held
        return bool(offers)

    def escape(self, loglik: float) -> bool:
        """Leave a start so near a bound that the score cannot tell the way; True if it moved."""
        moved = self.find(loglik, LONGEST_LEAP * self._logarithmic, edges=False)
        self.held[:] = 0.0
        return moved

    def release(self, z: Array) -> bool:
        """Now that the others have settled, a held coordinate may do better elsewhere."""
        for i in np.flatnonzero(self.held):
            for way in (-1, 1):
                walk = self._walk(z, way * np.diag(self.held)[i], _TO_BOUND)
                point, top = max(walk, key=lambda stop: stop[1])
                if top > walk[0][1] + 0.05 + 4 * top.error:
                    self.held[i] = 0.0
                    self.trail.add(point, top)
                    return True
        return False

    def _walk(self, z: Array, move: Array, end: int) -> list[tuple[Array, Loglik]]:
        """Points at growing multiples of a move and their log-likelihoods, until those fall."""
        stops = []
        for far in (0, 1, *range(2, end + 1, 2)):
            self.sampler.replan(z + far * move, scores=False)
            stops.append((z + far * move, self.sampler.loglik(z + far * move, 4)[0]))
            if stops[-1][1] < max(level for _, level in stops) - 10:
                break
        self.sampler.replan(z, scores=False)
        return stops
