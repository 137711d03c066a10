"""Size, shrinkage and stopping of a nonlinear black box, from its training data alone.

Each member of a committee holds out a fifth of the outputs, which its simulation runs through. A
long record has one member. Steps come in rounds. After each, the precision of each group of weights
is set by the evidence (MacKay 1992), and the committee's held-out error says whether to go on.
When that falls slowly the model grows, until growing fails too.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from statefit.fitting.nonlinear.linear_start import Start
from statefit.fitting.nonlinear.simulation_error import (
    Segments,
    SimulationError,
    Work,
    mean_squares,
)
from statefit.fitting.nonlinear.structures import Group, Structure, Wiring
from statefit.models.black_box import Graph
from statefit.numerics.arrays import Array
from statefit.optimise.levenberg_marquardt import FIRST_DAMPING, Stopping, maximise
from statefit.optimise.result import Status

MOST_WEIGHTS = 4000
FOLDS, _ROUND = 5, 15
_GROW, _GO_ON = 0.03, 0.003
"""A round's fall in held-out RMS error below which the model grows, and below which it ends."""
_MOST_PRECISION = np.array([1.0, 1.0, 1.0, 1e8, 1e8])
"""By `Group`. Scaled signals make weights of order one."""
_HELD = 1e16


@dataclass(frozen=True, eq=False)
class Member:
    wiring: Wiring
    size: int
    x: Array
    """The weights, and then the first states."""
    centre: Array
    precisions: Array
    worth: float = 1.0
    damping: float = FIRST_DAMPING
    values: tuple[float, ...] = ()
    """What was maximised, at each step that led here."""

    @cached_property
    def graph(self) -> Graph:
        return self.wiring.graph

    @property
    def weights(self) -> Array:
        return self.x[: len(self.wiring.edges)]

    @property
    def states(self) -> Array:
        return self.x[len(self.weights) :].reshape(-1, len(self.wiring.states))

    @property
    def groups(self) -> Array:
        groups = [group for _, group in self.wiring.edges.values()]
        return np.array(groups + [Group.LINEAR] * self.states.size)


class Committee(NamedTuple):
    members: list[Member]
    squares: Array
    """Each output's mean square error, from the median of the members that held a sample out."""
    worth: float
    """Of each of those errors, in independent values."""

    @property
    def error(self) -> float:
        """The geometric mean of the RMS errors."""
        return float(
            np.nan_to_num(np.exp(np.log(self.squares).mean() / 2), nan=np.inf, posinf=np.inf)
        )

    @property
    def size(self) -> int:
        return self.members[0].size

    @property
    def steps(self) -> int:
        return max(len(one.values) for one in self.members)


def held_out(segments: Segments, fold: int) -> Array:
    """Of the outputs that were measured, a fifth in up to five blocks.

    A model would interpolate across blocks that are not long beside its memory. The start of a
    segment is never held out, since it sets the first state.
    """
    seen = ~np.isnan(segments.y)
    blocks = FOLDS * int(np.clip(len(seen) // (10 * FOLDS * segments.memory), 1, 5))
    held = (seen.cumsum(0) - 1) * blocks // np.maximum(seen.sum(0), 1) % FOLDS == fold
    for part in segments.slices:
        held[part][: min(segments.memory // 5 + segments.order, len(held[part]) // 4)] = False
    return held & seen


def correlation_time(errors: Array) -> float:
    """Samples for each independent one: the sum of squared autocorrelations (Bartlett 1935)."""
    if len(errors) < 2:
        return 1.0
    spectrum = np.abs(np.fft.rfft(errors[: 2**15], axis=0)) ** 2
    r = np.fft.irfft(spectrum, axis=0)
    lags = max(len(r) // 10, 1)
    total = 1 + 2 * ((r[1:lags] / np.maximum(r[0], 1e-300)) ** 2).sum(0)
    # Sampling error adds the true sum over the length to each square.
    return max(float(total.mean()) / (1 + 2 * lags / len(r)), 1.0)


class Training:
    """One search, within `most_work`. `best` is always usable, so Ctrl-C may end it anywhere."""

    best: Committee
    holds_poles = False
    """Bounded units then keep a stable model's outputs bounded, wherever the data are silent."""

    def __init__(
        self,
        segments: Segments,
        members: int,
        most_work: float,
        direct: bool,
        stopping: Stopping,
        rng: np.random.Generator,
    ) -> None:
        self.segments, self.most_work = segments, most_work
        self.direct, self.stopping, self.rng = direct, stopping, rng
        self.seen = ~np.isnan(segments.y)
        self.folds = [held_out(segments, (k + 3) % FOLDS) for k in range(members)]
        self.work, self.status = Work(), Status.CONVERGED

    def wired(self, structure: Structure, start: Start, size: int) -> Member:
        wiring = Wiring(start.plants, self.direct, self.rng)
        structure.wire(wiring, size)
        weights, groups = np.array(list(wiring.edges.values())).T
        centre = np.append(weights * (groups <= Group.POLES), start.states)
        precisions = np.ones(len(Group))
        precisions[Group.POLES] = _HELD if self.holds_poles else 1.0
        return Member(wiring, size, np.append(weights, start.states), centre, precisions)

    def linear(self, structure: Structure, start: Start) -> Committee:
        return self._judged([self.wired(structure, start, 0)] * len(self.folds))

    def _judged(self, members: list[Member]) -> Committee:
        segments, held = self.segments, np.any(self.folds, axis=0)
        errors = [segments.errors(segments.simulate(m.graph, m.x), self.seen) for m in members]
        members = [
            replace(one, worth=1 / correlation_time(np.where(fold, 0.0, own)))
            for one, own, fold in zip(members, errors, self.folds, strict=True)
        ]
        pooled = np.zeros(held.shape)
        for k, fold in enumerate(self.folds[:FOLDS]):
            pooled[fold] = np.median(errors[k::FOLDS], axis=0)[fold]
        worth = 1 / correlation_time(pooled[held.any(1)])
        return Committee(members, mean_squares(pooled, held), worth)

    def _stepped(self, one: Member, scored: Array, steps: int) -> Member:
        """After one round."""
        groups, (_, tol, progress) = one.groups, self.stopping
        prior = one.centre, one.precisions[groups]
        objective = SimulationError(self.segments, one.graph, scored, *prior, one.worth, self.work)
        cost = objective.step_cost
        steps = min(steps, max(int(self.most_work / (8 * cost * len(self.folds))), 3))
        found = maximise(
            objective, one.x, max_iter=steps, tol=tol, damping=one.damping, progress=progress
        )
        if found.interrupted:
            raise KeyboardInterrupt
        assert found.curvature is not None
        return replace(
            one,
            x=found.x,
            precisions=_by_evidence(found.curvature, found.x, groups, one.precisions),
            damping=min(found.damping, 1e-3),
            values=(*one.values, *found.values[1:]),
        )

    def _may_step(self, spent: int = 0) -> int:
        steps = min(self.stopping.max_iter - spent, _ROUND)
        return max(steps, 0) if self.work.done < self.most_work else 0

    def trained(self, now: Committee, fall: float = _GROW) -> Committee:
        """At the round with the least held-out error."""
        best, idle, before = now, 0, now.steps
        while idle < 2 and (steps := self._may_step(now.steps - before)):
            now = self._round(now, steps)
            idle = 0 if now.error < (1 - fall) * best.error else idle + 1
            best = now if now.error < best.error else best
            if now.error < self.best.error:
                self.best = now
        if self.best is best:
            self.status = Status.CONVERGED if idle else Status.MAX_ITER
        return best

    def refitted(self, now: Committee) -> Committee:
        """After a round, whatever becomes of the held-out error; and more while it falls fast."""
        before, now = now, self._round(now, self._may_step())
        while now.error < (1 - _GROW) * before.error and self.work.done < self.most_work / 3:
            before, now = now, self._round(now, self._may_step())
        return now

    def _round(self, now: Committee, steps: int) -> Committee:
        pairs = zip(now.members, self.folds, strict=True)
        return self._judged([self._stepped(one, self.seen & ~held, steps) for one, held in pairs])

    def finished(self, members: list[Member]) -> list[Member]:
        """With the held-out blocks fitted too, under the shrinkage that was found without them."""
        steps = min(self.stopping.max_iter, _ROUND)
        return [self._stepped(one, self.seen, steps) for one in members]

    def grown(self, structure: Structure, start: Start) -> None:
        """Through the structure's sizes."""
        # The start has met the held-out blocks, so its error there is no measure for others.
        best = self.linear(structure, start)
        best = best._replace(squares=np.full_like(best.squares, np.inf))
        variables = self.segments.order + self.segments.u.shape[1]
        for size in structure.sizes:
            if not structure.random and math.comb(variables + size, size) > MOST_WEIGHTS:
                break
            larger = [_taking_over(self.wired(structure, start, size), old) for old in best.members]
            most = min(MOST_WEIGHTS, self.seen.sum() // 2) if best.size else MOST_WEIGHTS
            if len(larger[0].weights) > most or not self._may_step():
                break
            before, found = best, self.trained(best._replace(members=larger))
            best = found if found.error < best.error else best
            # An odd nonlinearity gains nothing from terms of even degree.
            if found.error > (1 - _GROW) * before.error and (structure.random or size % 2):
                break
        if best.size and self._may_step():
            self.trained(best, _GO_ON)


def _taking_over(new: Member, old: Member) -> Member:
    """The larger graph, with what the smaller has learned."""
    learned = dict(zip(old.wiring.edges, old.weights, strict=True))
    weights = [learned.get(*pair) for pair in zip(new.wiring.edges, new.weights, strict=True)]
    x = np.append(weights, old.states)
    return replace(old, wiring=new.wiring, size=new.size, x=x, centre=new.centre)


def _by_evidence(information: Array, x: Array, groups: Array, precisions: Array) -> Array:
    """The number of weights that the data determine, over the sum of the weights' squares."""
    root, failed = lapack.dpotrf(information, lower=True)
    if failed:
        return precisions
    determined = 1 - precisions[groups] * lapack.dpotri(root, lower=True)[0].diagonal()
    counts, squares = (np.bincount(groups, one, len(Group)) for one in (determined, x**2))
    found = np.clip(counts / np.maximum(squares, 1e-300), 1e-2, _MOST_PRECISION)
    return np.where((squares > 0) & (np.arange(len(Group)) > Group.POLES), found, precisions)
