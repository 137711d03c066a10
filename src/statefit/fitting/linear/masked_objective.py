"""Newton's method for a linear model with fixed entries or a given first state."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from statefit.errors import ModelError
from statefit.fitting.linear.criterion import MOST_PARAMETERS
from statefit.fitting.linear.equations import Equations, Expectation, Values
from statefit.fitting.linear.kalman_objective import factor_information, lower_root
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.linear.m_step import with_full_rank_noise
from statefit.fitting.linear.problem import Problem
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array
from statefit.numerics.factors import inverse_root
from statefit.numerics.recursions import lyapunov
from statefit.optimise.levenberg_marquardt import Stopping, maximise
from statefit.optimise.objective import Curvature, Objective, Point
from statefit.optimise.penalty import penalised, unpenalised
from statefit.states.kalman.predictor.innovations import EDGE

_MOST_DIFFERENCES = 150
_MOST_FOR_ANY_NOISE = 2000


class MaskedObjective:
    """Its x is the free entries of each theta and of each covariance.

    A covariance whose free entries form blocks is represented by a factor, so that variances can
    reach zero smoothly. Otherwise its own entries move, and `constraints` keeps it semidefinite.
    """

    def __init__(self, equations: Equations, start: Values) -> None:
        self.equations, self._base = equations, start
        self.masks = [np.tril(free) if i % 2 else free for i, free in enumerate(equations.free)]
        self.factored = [i % 2 == 1 and equations.in_blocks[i // 2] for i in range(len(start))]
        self._floor = [np.zeros_like(value) for value in start]
        np.fill_diagonal(self._floor[1][equations.n :, equations.n :], equations.floor)
        parts = [
            (lower_root(value * free) if factored else value)[mask]
            for value, free, mask, factored in zip(
                start, equations.free, self.masks, self.factored, strict=True
            )
        ]
        self.start = np.concatenate(parts)
        self._cuts = np.cumsum([len(part) for part in parts])[:-1]
        if len(self.start) > MOST_PARAMETERS:
            raise ModelError(
                f"{len(self.start):,} free entries are past the limit of {MOST_PARAMETERS:,} for"
                " Newton's method; use em"
            )

    def unpack(self, x: Array) -> tuple[Values, Values]:
        """The values, and the raw arrays that they were made from."""
        values, raws = [], []
        for i, part in enumerate(np.split(x, self._cuts)):
            raw = np.zeros_like(self._base[i])
            raw[self.masks[i]] = part
            if self.factored[i]:
                made = raw @ raw.T + self._floor[i]
            else:
                made = raw + np.tril(raw, -1).T if i % 2 else raw
            values.append(np.where(self.equations.free[i], made, self._base[i]))
            raws.append(raw)
        return values, raws

    def constraints(self, x: Array) -> tuple[Array, Array]:
        if self.factored[1]:
            return np.zeros(0), np.zeros((0, len(x)))
        live = self.equations.free[1].any(1) | (self._base[1].diagonal() > 0)
        scale = 1 / np.sqrt(np.maximum(self._base[1].diagonal(), 1e-12 * self._base[1].max()))[live]
        values, vectors = np.linalg.eigh(
            self.unpack(x)[0][1][live][:, live] * scale * scale[:, None]
        )
        rows, directions = np.zeros((len(values), len(x))), np.zeros((len(values), len(live)))
        directions[:, live] = vectors.T * scale
        for row, direction in zip(rows, directions, strict=True):
            by_entries = -np.outer(direction, direction) * (2 - np.eye(len(live)))
            row[self._cuts[0] : self._cuts[0] + self.masks[1].sum()] = by_entries[self.masks[1]]
        return -values - 1e-9, rows

    def __call__(self, x: Array) -> "MaskedPoint":
        values, raws = self.unpack(x)
        return MaskedPoint(self, self.equations.try_expect(values), raws)


class MaskedPoint(Point):
    secant_steps = 200

    def __init__(self, objective: MaskedObjective, found: Expectation | None, raws: Values) -> None:
        self._objective, self._raws = objective, raws
        if found is None:
            self.value = -np.inf
            return
        self.found, self.value, parts = found, found.loglik, []
        for i, (slope, raw) in enumerate(zip(found.gradient, raws, strict=True)):
            if objective.factored[i]:
                slope = 2 * (slope * objective.equations.free[i]) @ raw
            elif i % 2:
                slope = slope * (2 - np.eye(len(slope)))
            parts.append(slope[objective.masks[i]])
        self.gradient = np.concatenate(parts)

    def curvature(self, exact: bool = False, redundant: bool = False) -> Curvature | None:
        """For many parameters, the information that known states would give."""
        objective, found, blocks = self._objective, self.found, []
        if len(self.gradient) <= _MOST_DIFFERENCES:
            return None
        for equation, count in enumerate(objective.equations.counts):
            W, at = found.values[2 * equation + 1], 2 * equation
            Z = inverse_root(
                W + np.diag(1e-6 * W.diagonal() + 1e-6 * W.max() * (W.diagonal() == 0))
            )
            weight, (i, j) = Z.T @ Z, np.nonzero(objective.masks[at])
            blocks.append(weight[i][:, i] * found.grams[equation][j][:, j])
            if objective.factored[at + 1]:
                blocks.append(
                    factor_information(weight, self._raws[at + 1], objective.masks[at + 1], count)
                )
            else:
                blocks.append(_entry_information(weight, objective.masks[at + 1], count))
        return Curvature(block_diag(*blocks))


def _entry_information(weight: Array, mask: Array, count: float) -> Array:
    i, j = np.nonzero(mask)
    share = np.where(i == j, 0.5, 1.0)
    return (
        count
        * np.outer(share, share)
        * (weight[i][:, i] * weight[j][:, j] + weight[i][:, j] * weight[j][:, i])
    )


def maximise_masked(
    equations: Equations, start: Values, stopping: Stopping, penalty: Objective | None = None
) -> LinearFit:
    objective = MaskedObjective(equations, start)
    optimum = maximise(
        penalised(objective, penalty),
        objective.start,
        constraints=objective.constraints,
        **stopping._asdict(),
    )
    point = unpenalised(optimum.point)
    assert isinstance(point, MaskedPoint)
    ending = {"status": optimum.status, "message": optimum.message}
    return equations.fit(point.found, optimum.values, estimator="Newton's method", **ending)


def _is_well_spread(model: LinearModel) -> bool:
    """Whether the spread P0 of the first state shows in the outputs in every direction."""
    white = inverse_root(model.innovation_cov) @ model.C
    seen = lyapunov(0.99 * (model.A - model.K @ model.C).T, white.T @ white)
    return seen is not None and bool(np.linalg.eigvals(model.P0 @ seen).real.min() > 0.05)


def with_any_noise(fit: LinearFit, stopping: Stopping) -> LinearFit:
    """Records may start from a state that is known better than any later one, as from rest.

    A shared distribution then needs process noise that the outputs do not reveal, which no
    innovations form has.
    """
    assert fit.data is not None
    if not fit.converged or abs(fit.poles[0]) >= EDGE - 1e-8:
        return fit
    if _is_well_spread(fit.model):
        return fit  # all models nearby then have an innovations form
    equations = Problem.of(fit.model, fit.data, **fit.options).equations()
    start = with_full_rank_noise(equations)
    if start is None or sum(int(free.sum()) for free in equations.free) > _MOST_FOR_ANY_NOISE:
        return fit
    other = maximise_masked(equations, start, stopping).after(fit)
    if not other.loglik > fit.loglik + 0.01:
        return fit
    changed = ("model", "status", "message", "_loglik", "_history", "initial_states")
    return replace(fit, **{name: getattr(other, name) for name in changed})
