"""Entries along which a noisy objective levels off: a variance that vanishes, a silent channel.

There the gradient drowns in noise, so values along each axis decide, as in `optimise.boundary`.
"""

from collections.abc import Iterable

import numpy as np

from statefit.numerics.arrays import Array
from statefit.optimise.stochastic.objective import Estimate, NoisyObjective

LONGEST_LOG_STEP = 1.0
"""Along a logarithmic coordinate, where a longer step can land on a level part."""
_TO_BOUND, _FURTHEST = 8, 24
_LEVEL = 0.02
"""Values that differ by less, beyond their Monte Carlo error, count as equal."""

Trial = tuple[Array, Estimate]


class ActiveSet:
    def __init__(self, objective: NoisyObjective, logarithmic: Array) -> None:
        self._objective, self._logarithmic = objective, logarithmic
        self.held = np.zeros(len(logarithmic))
        """For each entry, a step towards the bound on which it lies, or zero."""

    def on_bounds(self, x: Array) -> Array:
        """While the others are fitted, a held entry stays where their gradients are not noise."""
        return x + self.held * np.where(self._logarithmic, _TO_BOUND, 2)

    def update(self, x: Array, value: float, units: Array, hold: bool = True) -> Trial | None:
        """A better point along an axis; or else None, and the entries that level off are held.

        `units` are about a standard error of each entry, with the others fixed. Those with a unit
        of zero are left alone; without `hold`, so are those that fall off on one side.
        """
        axes, tried = np.diag(units), np.flatnonzero((self.held == 0) & (units > 0))
        found = self._objective.values([x + way * axes[i] for i in tried for way in (-4, 4)])
        drops = np.reshape([value - one.value for one in found], (-1, 2))
        better, held = [], self.held.copy()
        for i, pair in zip(tried, drops, strict=True):
            low, high = np.sort(pair)
            if hold and low < 0.5 and high > 2 + 4 * abs(low):
                moves, end = [axes[i] * (-1, 1)[pair.argmin()]], _TO_BOUND
            elif self._logarithmic[i] and units[i] == LONGEST_LOG_STEP and high < 2:
                moves, end = [-axes[i], axes[i]], _FURTHEST
            else:
                continue
            lines = [self._line(x, move, (0, 1, *range(2, end + 1, 2))) for move in moves]
            top = max(level for line in lines for _, level in line)
            enough = top.value - _LEVEL - 3 * top.error
            ends = [min(level.value for _, level in line[-2:]) > enough for line in lines]
            if hold and sum(ends) == 1 and top.error < 0.2:
                held[i] = moves[ends.index(True)][i]
            if lines[0][0][1].value <= enough:
                better += [one for line in lines for one in line if one[1].value > enough][:1]
        if better:
            return max(better, key=lambda trial: trial[1])
        self.held = held
        return None

    def release(self, x: Array) -> Trial | None:
        """Now that the others have converged, a held entry may do better further in.

        Where they can stand in for it, the rise is low and narrow, so no step is skipped.
        """
        for i in np.flatnonzero(self.held):
            line = self._line(x, -np.diag(self.held)[i], range(_FURTHEST + 1))
            point, top = max(line, key=lambda trial: trial[1])
            if top.value > line[0][1].value + _LEVEL + 4 * top.error:
                self.held[i] = 0.0
                return point, top
        return None

    def _line(self, x: Array, move: Array, multiples: Iterable[int]) -> list[Trial]:
        """Points at growing multiples of a move and their values, until those fall."""
        line = []
        for far in multiples:
            self._objective.adapt(x + far * move, gradients=False)
            line.append((x + far * move, self._objective.values([x + far * move], 4)[0]))
            if line[-1][1].value < max(level.value for _, level in line) - 10:
                break
        self._objective.adapt(x, gradients=False)
        return line
