"""Maximising a noisy objective: scoring far off, then averaged Newton steps.

Near the maximum the curvature is measured by a `ResponseSurface`, and Newton steps within a trust
region are averaged until their Monte Carlo error is small beside the standard errors (Polyak and
Juditsky 1992).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from statefit.numerics.arrays import Array
from statefit.optimise.curvature import scales
from statefit.optimise.levenberg_marquardt import Stopping, check_stopping
from statefit.optimise.objective import Point
from statefit.optimise.result import INTERRUPTED, Interruption, Optimum, Status
from statefit.optimise.stochastic.active_set import LONGEST_LOG_STEP, ActiveSet, Trial
from statefit.optimise.stochastic.objective import NoisyObjective, long_run_variance
from statefit.optimise.stochastic.response_surface import OutsideDomain, ResponseSurface
from statefit.optimise.stochastic.scoring import (
    Iterates,
    Variance,
    bounded,
    information,
    scoring_steps,
)

MOST_RUNS = 3000
_MOST_SURFACES = 60
# In standard errors: how far the centre runs, the axial runs and the origin may lie from the root.
_NEAR, _SAME_CURVATURE, _SAME_SURFACE = 0.3, 0.15, 0.8
_MOST_EASE = 3.0

Ending = tuple[Status, str]


@dataclass(frozen=True, eq=False, kw_only=True)
class NoisyOptimum(Optimum):
    """`curvature` is the measured one, and `point` the last run that has its terms."""

    error_cov: Array
    """The Monte Carlo covariance of x."""
    shortfall: float
    """The Monte Carlo error reached, as a multiple of that aimed for."""


def maximise_noisy(
    objective: NoisyObjective,
    start: Array,
    logarithmic: Array,
    stopping: Stopping,
    *,
    curvature_error: float,
    variance: Variance = long_run_variance,
    schedule: Callable[[int], float] | None = None,
    budget: float = math.inf,
) -> NoisyOptimum:
    """`stopping.tol` is the value that Monte Carlo error may cost; infinite, it only gets near.

    After a `schedule` of scoring steps, the rest is only measured. Past a `budget` of runs, the
    errors allowed grow with the runs, to at most three times. Ctrl-C returns the last iterate.
    """
    check_stopping(stopping.max_iter, stopping.tol)
    status, message = Status.INTERRUPTED, INTERRUPTED
    errors = np.array([math.sqrt(2 * stopping.tol), curvature_error])
    with np.errstate(all="ignore"):
        run = _Run(objective, start, logarithmic, stopping, errors, budget, schedule is None)
        with Interruption():
            status, message = run.iterate(variance, schedule)
    return NoisyOptimum(
        status=status,
        message=message,
        point=run.point,
        path=run.iterates.path,
        values=run.iterates.values,
        curvature=run.curvature,
        on_bound=run.active.held != 0,
        error_cov=run.error_cov,
        shortfall=run.shortfall,
    )


class _Run:
    """`errors` are those allowed in the root, in standard errors, and in the curvature."""

    def __init__(
        self,
        objective: NoisyObjective,
        x: Array,
        logarithmic: Array,
        stopping: Stopping,
        errors: Array,
        budget: float,
        moves: bool,
    ) -> None:
        self.objective, self.logarithmic = objective, logarithmic
        self.errors, self.budget, self.moves = errors, budget, moves
        self.most_runs = min(MOST_RUNS, (_MOST_EASE + 1) * budget)
        self.iterates = Iterates(stopping.progress, stopping.max_iter)
        self.active = ActiveSet(objective, logarithmic)
        self.ridges, self.trust_radius, self.shortfall = np.zeros((0, len(x))), 0.0, 0.0
        self.metric: Array | None = None
        self.curvature: Array | None = None
        self.error_cov = np.full((len(x), len(x)), np.nan)
        objective.adapt(x)
        self.point: Point = objective(x)
        self.iterates.add(x, self.point.value)

    @property
    def x(self) -> Array:
        return self.iterates.path[-1]

    def iterate(self, variance: Variance, schedule: Callable[[int], float] | None) -> Ending:
        if not len(self.x):
            return Status.CONVERGED, "nothing is free to change"
        # From a start very near a bound, the gradient cannot tell the way.
        units = LONGEST_LOG_STEP * self.logarithmic
        if self.may_move and self.jump(self.active.update(self.x, self.point.value, units, False)):
            self.objective.adapt(self.x)
            self.point = self.objective(self.x)
        scoring_steps(
            self.objective, self.point, self.iterates, self.logarithmic, variance, schedule
        )
        for _ in range(_MOST_SURFACES):
            if self.objective.runs > self.most_runs:
                return Status.IMPRECISE, (
                    f"the steps have not settled in {self.objective.runs} runs, as when the data"
                    " say little about a parameter; fix that one, or name a particle method"
                )
            surface = self.new_surface()
            if not surface.size:
                self.record(surface)
                return Status.CONVERGED, "no parameter is left that the data determine"
            try:
                if ending := self.average(surface):
                    return ending
            except OutsideDomain:
                assert self.metric is not None
                self.metric = self.metric * 16
        return Status.STALLED, "the steps do not settle; use more particles, or try other starts"

    @property
    def may_move(self) -> bool:
        return self.moves and not self.iterates.exhausted

    def jump(self, trial: Trial | None) -> bool:
        if trial is not None:
            self.iterates.add(trial[0], trial[1].value)
        return trial is not None

    def new_surface(self) -> ResponseSurface:
        x = self.x
        self.objective.adapt(x)
        self.point, noise = self.objective.calibrate(x)
        scoring = information(self.point)
        self.metric = scoring if self.metric is None else self.metric
        # Without bounds, only the path so far and the gradient's own size say what a long step is.
        travelled = np.ptp(self.iterates.path, axis=0)
        far = np.where(self.logarithmic, LONGEST_LOG_STEP, np.abs(x) + travelled)
        units = np.minimum(scales(self.metric), far)
        if self.may_move and self.jump(self.active.update(x, self.point.value, units)):
            self.metric, self.ridges = None, self.ridges[:0]
            return self.new_surface()
        free = self.free_directions(np.diag(scales(self.metric)))
        self.collinear, vectors = np.linalg.eigh(free @ self.metric @ free.T)
        basis = vectors.T @ free / np.sqrt(np.maximum(self.collinear, 1e-14))[:, None]
        size = np.abs(x) + np.maximum(travelled, scales(scoring))
        self.longest = np.where(self.logarithmic, LONGEST_LOG_STEP, 100 * size)
        excess = np.abs(basis / self.longest).max(axis=1, initial=0.0)
        self.capped = excess > 1
        return ResponseSurface(self.objective, x, basis / np.maximum(excess, 1.0)[:, None], noise)

    def free_directions(self, axes: Array) -> Array:
        """Rows that complete those in which nothing is to be found, which go to `frozen`."""
        assert self.point.terms is not None
        gram = information(self.point, lambda terms: terms.T @ terms)
        moving = (self.active.held == 0) & (gram.diagonal() > 0)
        gram = gram[np.ix_(moving, moving)]
        # Where no term of the gradient has a component, the likelihood is exactly flat.
        values, vectors = np.linalg.eigh(gram * np.outer(scales(gram), scales(gram)))
        flat = vectors.T[(values < 1e-13) & (len(self.point.terms) > len(gram))] * scales(gram)
        flat = np.vstack([flat, self.ridges[:, moving]]) / axes.diagonal()[moving]
        _, weights, rows = np.linalg.svd(flat)
        rank = int((weights > 1e-9 * weights.max(initial=0.0)).sum())
        self.frozen = np.vstack([rows[:rank] @ axes[moving], axes[~moving]])
        return rows[rank:] @ axes[moving]

    def average(self, surface: ResponseSurface) -> Ending | None:
        """Add runs until the root is precise, or (giving None) until a new surface is needed."""
        offset, runs, sets = np.zeros(surface.size), 2, 1
        while True:
            if runs:
                surface.add_centres(offset, runs)
            if sets:
                surface.add_axial_runs(offset, sets)
            self.record(surface)
            if self.moves and self.iterates.exhausted:
                return Status.MAX_ITER, f"stopped at max_iter={self.iterates.max_iter}"
            target, errors = surface.target()[0], np.array(surface.relative_errors())
            blur = errors[0] * math.sqrt(surface.size)
            if self.moves and self.left(surface, target, blur):
                return None
            if self.errors[0] == math.inf:
                return Status.IMPRECISE, "it only got near"
            if self.is_badly_scaled(surface):
                return None
            lag = surface.distance(target - surface.centre)
            centred = not self.moves or lag < min(_NEAR, 3 * surface.radius) + blur / 2
            drift = surface.distance(target - surface.axial_centre)
            stale = self.moves and drift > _SAME_CURVATURE + blur
            excess = errors / self.errors
            self.shortfall = float(excess.max())
            excess /= np.clip(self.objective.runs / self.budget, 1, _MOST_EASE)
            if centred and not stale and (excess < 1).all():
                return self.finish(surface, offset, target)
            if self.moves:
                offset = target
                self.iterates.add(surface.origin + offset @ surface.basis, surface.value)
            have = np.array(surface.counts)
            wanted = have * excess**2
            hopeless = ((have > 30) & (wanted > MOST_RUNS)).any()
            if hopeless or self.objective.runs > self.most_runs:
                return Status.IMPRECISE, (
                    f"after {self.objective.runs} runs, Monte Carlo error is {errors[0]:.2g} of"
                    f" a standard error and {errors[1]:.0%} of the curvature; use more particles"
                    " or fewer free parameters"
                )
            most = np.minimum(3 * have, self.budget / 4 / np.array([1, surface.size]))
            runs, sets = np.ceil(np.clip(1.1 * wanted - have, 0, most)).astype(int)
            runs = max(runs, 2 if centred else have[0])
            if stale:
                surface.forget_axial_runs()
                sets += have[1]

    def record(self, surface: ResponseSurface) -> None:
        dual = np.linalg.inv(np.vstack([surface.basis, self.frozen]))
        moving, frozen = dual[:, : surface.size], dual[:, surface.size :]
        if not surface.size:
            self.curvature = self.error_cov = moving @ moving.T
            return
        self.curvature = moving @ surface.curvature @ moving.T
        self.error_cov = surface.basis.T @ surface.target()[1] @ surface.basis
        root = moving @ np.linalg.inv(surface.root())
        self.metric = root @ root.T + frozen @ frozen.T

    def left(self, surface: ResponseSurface, target: Array, blur: float) -> bool:
        """From a saddle, or for a distant root, step within a trust region; True if so."""
        values, errors, vectors = surface.eigen()
        if values[0] < -3 * errors[0] - 0.05:
            target = target + np.copysign(2.0, target @ vectors[0]) * vectors[0]
        elif not surface.distance(target) > _SAME_SURFACE + blur:
            return False
        distance, slack = surface.distance(target), 3 * surface.value_error + 1e-9
        # Far off, a standard error means little, so the first step is tried in full.
        self.trust_radius, whole = self.trust_radius or distance, target @ surface.basis
        for _ in range(10):
            share = min(1.0, self.trust_radius / distance)
            step = bounded(share * whole, self.logarithmic)
            self.objective.adapt(x := surface.origin + step)
            value = self.objective.values([x])[0].value
            predicted = distance**2 * np.linalg.norm(step) / np.linalg.norm(whole)
            if value > surface.value - slack + max(0.1 * predicted - 1, 0):
                self.trust_radius *= 4 if share < 1 else 1
                self.iterates.add(x, value)
                if value > surface.value + slack + 2:  # what was flat there may not be here
                    self.ridges = self.ridges[:0]
                return True
            self.trust_radius = share * distance / 3
        self.trust_radius = 1.0
        return True

    def is_badly_scaled(self, surface: ResponseSurface) -> bool:
        """Whether the basis is far from standard errors. A level direction counts as a ridge."""
        values, errors, vectors = surface.eigen()
        weak, capped = values + 2 * errors < 0.3, np.abs(vectors @ self.capped) > 0.7
        if len(level := np.flatnonzero(capped & (np.abs(values) + 2 * errors < 0.08))):
            self.add_ridge(vectors[level[0]] @ surface.basis)
            return True
        return bool((weak & ~capped).any() or (values - 2 * errors > 3).any())

    def add_ridge(self, direction: Array) -> None:
        """Noise tilts the direction a little, which must not implicate the other parameters."""
        assert self.curvature is not None
        in_errors = np.abs(direction) / scales(self.curvature)
        in_steps = np.abs(direction) / self.longest
        involved = (in_errors > 1) | (in_steps > 0.5 * in_steps.max())
        self.ridges = np.vstack([self.ridges, np.where(involved, direction, 0.0)])

    def found_curved_ridge(self, surface: ResponseSurface, offset: Array) -> bool:
        """A line leaves a curved ridge: twice as far, it finds four times the curvature."""
        for k in np.flatnonzero(self.collinear < 0.1):
            move = 2 * surface.radius * np.eye(surface.size)[k : k + 1]
            try:
                falls = surface.falls(offset, np.repeat(move, surface.counts[1], axis=0))
            except OutsideDomain:
                continue
            if falls[:, k].mean() / (2 * surface.radius) > 2.8 * surface.curvature[k, k]:
                self.add_ridge(surface.basis[k])
                return True
        return False

    def finish(self, surface: ResponseSurface, offset: Array, target: Array) -> Ending | None:
        miss, distance = target @ surface.basis, surface.distance(target)
        if self.found_curved_ridge(surface, offset):
            return None
        if self.jump(self.active.release(surface.origin + miss)):
            return None
        if self.moves:
            self.iterates.add(self.active.on_bounds(surface.origin + miss), surface.value)
            error = self.errors[0] * max(1.0, self.shortfall)
            return Status.CONVERGED, f"Monte Carlo error is below {error:.2g} standard errors"
        self.error_cov = self.error_cov + np.outer(miss, miss)
        message = f"the schedule ended {distance:.2g} standard errors from the maximum"
        return Status.CONVERGED if distance < _NEAR else Status.MAX_ITER, message
