"""Size, shrinkage and stopping of a nonlinear black box, from its training data alone.

A fifth of the outputs is held out, in blocks that the simulation runs through. Steps come in
rounds. After each, the precision of each group of weights is set by the evidence (MacKay 1992),
and the held-out error says whether to go on. When it stops falling the model grows, until that
fails too.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from statefit.fitting.nonlinear.linear_start import Start
from statefit.fitting.nonlinear.simulation_error import (
    Segments,
    Simulated,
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
MOST_WORK = 2.5e11
"""A few minutes of one core."""
CHEAP = 1.5e10
"""Further random starts are tried while the work is below this."""
_BLOCKS, _ROUND = 25, 15
_GROW, _GO_ON = 0.03, 0.003
"""Falls of the held-out RMS error in a round: below one the model grows, below the other it ends."""
_MOST_PRECISION = np.array([1.0, 1.0, 1e8, 1e8])
"""By `Group`. Scaled signals make weights of order one."""


@dataclass(frozen=True, eq=False)
class Candidate:
    wiring: Wiring
    size: int
    x: Array
    """The weights, and then the first states."""
    centre: Array
    precisions: Array = field(default_factory=lambda: np.ones(len(Group)))
    error: float = math.inf
    """The geometric mean of the outputs' held-out RMS errors."""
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


def held_out(segments: Segments) -> Array:
    """(samples, 1). The start of a segment is never held out, since it sets the first state."""
    held = np.arange(len(segments.y)) * _BLOCKS // len(segments.y) % 5 == 3
    for part in segments.slices:
        held[part][: min(segments.memory, (part.stop - part.start) // 4)] = False
    return held[:, None]


def correlation_time(errors: Array) -> float:
    """Samples for each independent one: the sum of squared autocorrelations (Bartlett 1935)."""
    spectrum = np.abs(np.fft.rfft(errors[: 2**15], axis=0)) ** 2
    r = np.fft.irfft(spectrum, axis=0)
    lags = max(len(r) // 10, 1)
    total = 1 + 2 * ((r[1:lags] / np.maximum(r[0], 1e-300)) ** 2).sum(0)
    # Sampling error adds the true sum over the length to each square.
    return max(float(total.mean()) / (1 + 2 * lags / len(r)), 1.0)


class Training:
    """One search. `best` is always usable, so Ctrl-C may end it anywhere."""

    best: Candidate

    def __init__(
        self, segments: Segments, direct: bool, stopping: Stopping, rng: np.random.Generator
    ) -> None:
        self.segments, self._direct, self._stopping, self.rng = segments, direct, stopping, rng
        self.seen, held = ~np.isnan(segments.y), held_out(segments)
        self.fitted, self.held = self.seen & ~held, self.seen & held
        self.work, self.status = Work(), Status.CONVERGED

    def wired(self, structure: Structure, start: Start, size: int) -> Candidate:
        wiring = Wiring(start.plants, self._direct, self.rng)
        structure.wire(wiring, size)
        weights, groups = np.array(list(wiring.edges.values())).T
        x = np.append(weights, start.states)
        return Candidate(wiring, size, x, np.append(weights * (groups == Group.LINEAR), start.states))

    def errors(self, one: Candidate, scored: Array) -> Array:
        return self.segments.errors(self.segments.simulate(one.graph, one.x), scored)

    def judged(self, one: Candidate) -> Candidate:
        errors = self.errors(one, self.seen)
        return self._judged(one, errors)

    def _judged(self, one: Candidate, errors: Array) -> Candidate:
        squares = mean_squares(np.where(self.held, errors, 0.0), self.held)[self.held.any(0)]
        error = float(np.exp(np.log(squares).mean() / 2))
        worth = 1 / correlation_time(errors / np.sqrt(mean_squares(errors, self.seen)))
        return replace(one, error=error if error < math.inf else math.inf, worth=worth)

    def stepped(self, one: Candidate, scored: Array, steps: int) -> Candidate:
        """After one round."""
        groups = one.groups
        objective = SimulationError(
            self.segments, one.graph, scored, one.centre, one.precisions[groups], one.worth, self.work
        )
        cost = objective.sample_cost * len(scored) / objective.stride + 8 * objective.pass_cost
        steps = min(steps, max(int(MOST_WORK / 8 / cost), 3))
        _, tol, progress = self._stopping
        found = maximise(
            objective, one.x, max_iter=steps, tol=tol, damping=one.damping, progress=progress
        )
        if found.interrupted:
            raise KeyboardInterrupt
        assert isinstance(found.point, Simulated) and found.curvature is not None
        one = replace(
            one,
            x=found.x,
            precisions=_by_evidence(found.curvature, found.x, groups, one.precisions),
            damping=min(found.damping, 1e-3),
            values=(*one.values, *found.values[1:]),
        )
        return self._judged(one, self.segments.errors(found.point.nodes, self.seen))

    def _may_step(self, spent: int = 0) -> int:
        steps = min(self._stopping.max_iter - spent, _ROUND)
        return max(steps, 0) if self.work.done < MOST_WORK else 0

    def trained(self, one: Candidate, fall: float = _GROW, patience: int = 2) -> Candidate:
        """At the round with the least held-out error."""
        best, idle, before = one, 0, len(one.values)
        while idle < patience and (steps := self._may_step(len(one.values) - before)):
            one = self.stepped(one, self.fitted, steps)
            idle = 0 if one.error < (1 - fall) * best.error else idle + 1
            best = one if one.error < best.error else best
            self.best = one if one.error < self.best.error else self.best
            import os, time
            if os.environ.get("NET"): print(one.size, len(one.values), f"{one.error:.5g} worth {one.worth:.2g} damp {one.damping:.1g} work {self.work.done:.3g} cpu {time.process_time():.1f}", one.precisions.round(2).tolist(), flush=True)
        if self.best is best:
            self.status = Status.CONVERGED if idle else Status.MAX_ITER
        return best

    def finished(self, one: Candidate) -> Candidate:
        """With the held-out blocks fitted too, under the shrinkage that was found without them."""
        return self.stepped(one, self.seen, min(self._stopping.max_iter, _ROUND))

    def grown(self, structure: Structure, start: Start) -> Candidate:
        """Through the structure's sizes."""
        best = self.judged(self.wired(structure, start, 0))
        most = min(MOST_WEIGHTS, self.fitted.sum() // 2)
        variables = len(best.wiring.states + best.wiring.inputs)
        for size in structure.sizes:
            if not structure.random and math.comb(variables + size, size) > MOST_WEIGHTS:
                break
            larger = self.wired(structure, start, size)
            if len(larger.weights) > (most if best.size else MOST_WEIGHTS):
                break
            if not self._may_step():
                break
            learned = dict(zip(best.wiring.edges, best.weights, strict=True))
            weights = map(learned.get, larger.wiring.edges, larger.weights)
            larger = replace(
                best,
                wiring=larger.wiring,
                size=size,
                x=np.append(list(weights), best.states),
                centre=larger.centre,
            )
            before, found = best, self.trained(larger)
            best = found if found.error < best.error else best
            # An odd nonlinearity gains nothing from terms of even degree.
            idle = found.error > (1 - _GROW) * before.error
            if idle and (structure.random or size % 2):
                break
        return self.trained(best, _GO_ON) if best.size else best


def _by_evidence(information: Array, x: Array, groups: Array, precisions: Array) -> Array:
    """The number of weights that the data determine, over the sum of the weights' squares."""
    root, failed = lapack.dpotrf(information, lower=True)
    if failed:
        return precisions
    determined = 1 - precisions[groups] * lapack.dpotri(root, lower=True)[0].diagonal()
    counts, squares = (np.bincount(groups, one, len(Group)) for one in (determined, x**2))
    found = np.clip(counts / np.maximum(squares, 1e-300), 1e-2, _MOST_PRECISION)
    return np.where((squares > 0) & (np.arange(len(Group)) != Group.LINEAR), found, precisions)
