"""From near the maximum to the maximum: Newton steps on measured curvature, with averaging."""

import math

import numpy as np

from statefit.fitting.stochastic.approach import LONGEST_LEAP, Trail, long_run, shortened
from statefit.fitting.stochastic.plateaus import Plateaus
from statefit.fitting.stochastic.sampling import Sampler
from statefit.fitting.stochastic.stencil import Stencil, Unreachable
from statefit.numerics.arrays import Array
from statefit.optimise.curvature import scales

MOST_RUNS = 3000
_MOST_STENCILS = 60
# In standard errors: how far the averaged runs, the probes and their basis may lie from the answer.
_NEAR, _SAME_CURVATURE, _SAME_STENCIL = 0.3, 0.15, 0.8
_CURVATURE_ERROR = 0.08
_MOST_EASE = 3.0


class Settling:
    """Iterates from the end of `trail` until Monte Carlo error is `precision` standard errors.

    An infinite `precision` ends it once it is near. With `moves=False` it only measures.
    Past `patience` runs, the errors allowed grow with the runs, to at most three times.
    """

    def __init__(
        self,
        sampler: Sampler,
        trail: Trail,
        precision: float,
        stderr: bool,
        moves: bool,
        patience: float,
    ) -> None:
        self.sampler, self.trail, self.precision, self.moves = sampler, trail, precision, moves
        self._patience, self._most_runs = patience, min(MOST_RUNS, (_MOST_EASE + 1) * patience)
        self.shortfall = 0.0
        """The Monte Carlo error reached, as a multiple of that aimed for."""
        self._curvature_error = _CURVATURE_ERROR if stderr else 0.25
        self._logarithmic, size = sampler.parameters.logarithmic, len(trail.points[-1])
        self.plateaus = Plateaus(sampler, trail)
        self._ridges, self._radius = np.zeros((0, size)), 0.0
        self._metric: Array | None = None
        self.curvature: Array | None = None
        self.error_cov = np.full((size, size), np.nan)

    def run(self) -> tuple[bool, str]:
        """Whether it converged, and why it stopped."""
        for _ in range(_MOST_STENCILS):
            if self.sampler.runs > self._most_runs:
                return False, (
                    f"the steps have not settled in {self.sampler.runs} runs, as when the data say"
                    " little about a parameter; fix that one, or name a particle method to go on"
                )
            stencil = self._new_stencil()
            if not stencil.size:
                self._record(stencil)
                return True, "no parameter is left that the data determine"
            try:
                if (verdict := self._fill(stencil)) is not None:
                    return verdict
            except Unreachable:
                assert self._metric is not None
                self._metric = self._metric * 16
        return False, "the steps do not settle; use more particles, or try other starts"

    def _new_stencil(self) -> Stencil:
        z = self.trail.points[-1]
        self.sampler.replan(z)
        here, noise = self.sampler.calibrate(z)
        terms = here.terms
        if self._metric is None:
            self._metric = long_run(terms)
        # Without bounds, only the path so far and the score's own size say what a long step is.
        travelled = np.ptp(self.trail.points, axis=0)
        self._units = np.maximum(travelled, scales(long_run(terms)))
        far = np.where(self._logarithmic, LONGEST_LEAP, np.abs(z) + travelled)
        units = np.minimum(scales(self._metric), far)
        if self.moves and not self.trail.full and self.plateaus.find(here.loglik, units):
            self._metric, self._ridges = None, self._ridges[:0]
            return self._new_stencil()
        free = self._free_directions(terms)
        self._collinear, vectors = np.linalg.eigh(free @ self._metric @ free.T)
        basis = vectors.T @ free / np.sqrt(np.maximum(self._collinear, 1e-14))[:, None]
        self._longest = np.where(self._logarithmic, LONGEST_LEAP, 100 * (np.abs(z) + self._units))
        excess = np.abs(basis / self._longest).max(axis=1, initial=0.0)
        self._capped = excess > 1
        return Stencil(self.sampler, z, basis / np.maximum(excess, 1.0)[:, None], noise)

    def _free_directions(self, terms: Array) -> Array:
        """Rows that complete those in which nothing is to be found, which go to `_frozen`."""
        assert self._metric is not None
        axes = np.diag(scales(self._metric))
        moving = (self.plateaus.held == 0) & terms.any(axis=0)
        gram = terms[:, moving].T @ terms[:, moving]
        # Where no term of the score has a component, the likelihood is exactly flat.
        values, vectors = np.linalg.eigh(gram * np.outer(scales(gram), scales(gram)))
        flat = vectors.T[(values < 1e-13) & (len(terms) > len(gram))] * scales(gram)
        flat = np.vstack([flat, self._ridges[:, moving]]) / axes.diagonal()[moving]
        _, weights, rows = np.linalg.svd(flat)
        rank = int((weights > 1e-9 * weights.max(initial=0.0)).sum())
        self._frozen = np.vstack([rows[:rank] @ axes[moving], axes[~moving]])
        return rows[rank:] @ axes[moving]

    def _fill(self, stencil: Stencil) -> tuple[bool, str] | None:
        """Add runs until the answer is precise, or (giving None) until a new stencil is needed."""
        offset, runs, sets = np.zeros(stencil.size), 2, 1
        while True:
            if runs:
                stencil.add_centres(offset, runs)
            if sets:
                stencil.add_probes(offset, sets)
            self._record(stencil)
            values, errors, vectors = stencil.bends()
            target, (of_target, of_curvature) = stencil.target()[0], stencil.relative_errors()
            blur = of_target * math.sqrt(stencil.size)
            far = self.moves and stencil.distance(target) > _SAME_STENCIL + blur
            if self.trail.full and self.moves:
                return False, "stopped at max_iter"
            if self.moves and values[0] < -3 * errors[0] - 0.05:  # a saddle: leave it uphill
                self._move(stencil, target + np.copysign(2.0, target @ vectors[0]) * vectors[0])
                return None
            if far:
                self._move(stencil, target)
                return None
            if self.precision == math.inf:
                return False, "it only got near"
            weak, capped = values + 2 * errors < 0.3, np.abs(vectors @ self._capped) > 0.7
            if len(level := np.flatnonzero(capped & (np.abs(values) + 2 * errors < 0.08))):
                self._add_ridge(vectors[level[0]] @ stencil.basis)
                return None
            if (weak & ~capped).any() or (values - 2 * errors > 3).any():
                return None
            lag = stencil.distance(target - stencil.centre)
            centred = not self.moves or lag < min(_NEAR, 3 * stencil.reach) + blur / 2
            drift = stencil.distance(target - stencil.probed_centre)
            stale = self.moves and drift > _SAME_CURVATURE + blur
            excess = np.array([of_target / self.precision, of_curvature / self._curvature_error])
            self.shortfall = float(excess.max())
            excess /= np.clip(self.sampler.runs / self._patience, 1, _MOST_EASE)
            if centred and not stale and (excess < 1).all():
                again = self._found_curved_ridge(stencil, offset) or self.plateaus.release(
                    stencil.origin + target @ stencil.basis
                )
                return None if again else self._finish(stencil)
            if self.moves:
                offset = target
                self.trail.add(stencil.origin + offset @ stencil.basis, stencil.loglik)
            have = np.array(stencil.counts)
            wanted = have * excess**2
            hopeless = ((have > 30) & (wanted > MOST_RUNS)).any()
            if hopeless or self.sampler.runs > self._most_runs:
                return False, (
                    f"after {self.sampler.runs} runs, Monte Carlo error is {of_target:.2g} of"
                    f" a standard error and {of_curvature:.0%} of the curvature; use more particles"
                    " or fewer free parameters"
                )
            most = np.minimum(3 * have, self._patience / 4 / np.array([1, stencil.size]))
            runs, sets = np.ceil(np.clip(1.1 * wanted - have, 0, most)).astype(int)
            runs = max(runs, 2 if centred else have[0])
            if stale:
                stencil.forget_probes()
                sets += have[1]

    def _record(self, stencil: Stencil) -> None:
        dual = np.linalg.inv(np.vstack([stencil.basis, self._frozen]))
        moving, frozen = dual[:, : stencil.size], dual[:, stencil.size :]
        if not stencil.size:
            self.curvature = self.error_cov = moving @ moving.T
            return
        self.curvature = moving @ stencil.curvature @ moving.T
        self.error_cov = stencil.basis.T @ stencil.target()[1] @ stencil.basis
        root = moving @ np.linalg.inv(stencil.root())
        self._metric = root @ root.T + frozen @ frozen.T

    def _move(self, stencil: Stencil, target: Array) -> None:
        """A step within a trust region, which shrinks until the likelihood does not fall."""
        distance, slack = stencil.distance(target), 3 * stencil.loglik_error + 1e-9
        # Far off, a standard error means little, so the first step is tried in full.
        self._radius = self._radius or distance
        for _ in range(10):
            share = min(1.0, self._radius / distance)
            z = stencil.origin + shortened(share * target @ stencil.basis, self._logarithmic)
            self.sampler.replan(z)
            loglik = float(self.sampler.loglik(z)[0])
            whole = np.linalg.norm(target @ stencil.basis)
            promise = distance**2 * np.linalg.norm(z - stencil.origin) / whole
            if loglik > stencil.loglik - slack + max(0.1 * promise - 1, 0):
                self._radius *= 4 if share < 1 else 1
                self.trail.add(z, loglik)
                if loglik > stencil.loglik + slack + 2:  # what was flat there may not be here
                    self._ridges = self._ridges[:0]
                return
            self._radius = share * distance / 3
        self._radius = 1.0

    def _add_ridge(self, direction: Array) -> None:
        """Noise tilts the direction a little, which must not implicate the other parameters."""
        assert self.curvature is not None
        in_errors = np.abs(direction) / scales(self.curvature)
        in_leaps = np.abs(direction) / self._longest
        involved = (in_errors > 1) | (in_leaps > 0.5 * in_leaps.max())
        self._ridges = np.vstack([self._ridges, np.where(involved, direction, 0.0)])

    def _found_curved_ridge(self, stencil: Stencil, offset: Array) -> bool:
        """Straight probes leave a curved ridge: twice as far, they find four times the bend."""
        for k in np.flatnonzero(self._collinear < 0.1):
            move = 2 * stencil.reach * np.eye(stencil.size)[k : k + 1]
            try:
                falls = stencil.falls(offset, np.repeat(move, stencil.counts[1], axis=0))
            except Unreachable:
                continue
            if falls[:, k].mean() / (2 * stencil.reach) > 2.8 * stencil.curvature[k, k]:
                self._add_ridge(stencil.basis[k])
                return True
        return False

    def _finish(self, stencil: Stencil) -> tuple[bool, str]:
        target = stencil.target()[0]
        if self.moves:
            z = self.plateaus.to_bounds(stencil.origin + target @ stencil.basis)
            self.trail.add(z, stencil.loglik)
            error = self.precision * max(1.0, self.shortfall)
            return True, f"Monte Carlo error is below {error:.2g} standard errors"
        miss, distance = target @ stencil.basis, stencil.distance(target)
        self.error_cov = self.error_cov + np.outer(miss, miss)
        message = f"the schedule ended {distance:.2g} standard errors from the maximum"
        return distance < _NEAR, message
