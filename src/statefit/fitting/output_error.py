"""`focus="simulation"` for a `GreyBox`: the dynamics that simulate best, then the noise.

The first stage maximises the likelihood of the model without its process noise, with one free
variance per output. Its errors are not white, so the covariance of its estimates is the sandwich
inv(H) V inv(H), with V the covariance of its gradient under the noise that the second stage finds.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.data.summary import observed_values, summarise
from statefit.errors import ModelError, NumericalError
from statefit.fitting.climb import Climb
from statefit.fitting.fit import TWO_STAGES
from statefit.fitting.parametric_fit import ParametricFit, history
from statefit.fitting.surface import Surface
from statefit.fitting.uncertainty import Directions, Uncertainty, doubts
from statefit.models.differences import differentiate, sizes
from statefit.models.greybox import GreyBox
from statefit.models.matrices import Matrices, apply
from statefit.models.nonlinear import parameter_points
from statefit.models.parameters import Parameters, Positive
from statefit.numerics.arrays import Array, frozen
from statefit.numerics.factors import root, triangular_roots
from statefit.numerics.recursions import state_sequence
from statefit.optimise.curvature import differenced
from statefit.optimise.progress import Progress
from statefit.optimise.result import INTERRUPTED
from statefit.states.kalman import adjoint
from statefit.states.kalman.simulation import fitted_starts, simulate_record, without_feedback

_NO_NOISE = "the model has no noise, so the likelihood is that of white errors in its outputs"
_FLOOR = 1e-16
"""The least error variance, as a share of its output's."""


class _Simulator:
    """The model without noise. Each record's start is fitted, unless P0 = 0 makes it known."""

    def __init__(self, model: GreyBox, data: Data) -> None:
        self.model, self.data = model, data
        self.known_start = not isinstance(model.P0, str) and not model.P0.any()
        spread = summarise(data).std[: data.n_outputs] ** 2
        self.spread = np.where(spread > 0, spread, 1.0)

    def matrices(self, theta: Array, variances: Array) -> tuple[Matrices, Any]:
        matrices, pull_back = self.model.matrices_at(theta, self.data)
        bare = without_feedback(matrices, np.sqrt(variances + _FLOOR * self.spread))
        return replace(bare, P0=matrices.P0) if self.known_start else bare, pull_back

    def objective(self, both: Array) -> tuple[float, Array]:
        """Of the parameters followed by the variances."""
        theta, variances = np.split(both, [self.model.parameters.size])
        try:
            matrices, pull_back = self.matrices(theta, variances)
        except ModelError as error:
            raise NumericalError(str(error)) from error
        found = adjoint.gradient(matrices, self.data, independent=True)
        by_theta = pull_back(
            found.theta, 0 * found.noise_cov, found.x0 * self.known_start, 0 * found.P0
        )
        return found.loglik, np.append(
            by_theta, found.noise_cov.sum(0).diagonal()[-len(variances) :]
        )

    def errors(self, theta: Array, variances: Array) -> Array:
        """Of all records, one after the other; zero at gaps."""
        matrices, parts = self.matrices(theta, variances)[0], []
        for number, start in enumerate(fitted_starts(matrices, self.data)):
            y, u = self.data.records[number].read()
            parts.append(
                np.where(np.isnan(y), 0.0, y - simulate_record(matrices, number, u, start, None)[0])
            )
        return np.concatenate(parts)

    def shaping(self) -> Array:
        """Which entries of theta have a say in the simulation."""
        rng, found = np.random.default_rng(0), np.zeros(self.model.parameters.size, bool)
        for point in parameter_points(self.model):
            try:
                matrices, pull_back = self.model.matrices_at(point["theta"], self.data)
            except ModelError:
                continue
            n, weights = len(matrices.x0), rng.standard_normal(matrices.theta.shape)
            by_x0 = rng.standard_normal(n) * self.known_start
            found |= pull_back(weights, 0 * matrices.noise_cov, by_x0, np.zeros((n, n))) != 0
        return found


def _climb(
    parameters: Parameters, objective: Callable[[Array], Any], *settings: Any
) -> tuple[Climb, Array]:
    """The climb, and each theta on its path."""
    climb = Climb(Surface.of(parameters, objective), *settings)
    climb.run(curvature_wanted=False)
    return climb, np.array([parameters.constrain(z)[0] for z in climb.path])


def fit_output_error(
    model: GreyBox,
    data: Data,
    method: Any,
    max_iter: int,
    tol: float,
    stderr: bool,
    show: bool | None,
) -> ParametricFit:
    """`history` follows the first stage, whose own criterion is its "loglik"."""
    parameters = model.parameters
    noisy = model.matrices(data).noise_cov.any()
    simulator, size = _Simulator(model, data), parameters.size
    shaping = simulator.shaping()
    if not shaping[parameters.entries].any():
        raise ModelError("no free parameter changes the simulation; use the default focus")
    with np.errstate(all="ignore"):
        variances = np.mean(simulator.errors(parameters.theta, simulator.spread) ** 2, axis=0)
    if not np.isfinite(variances).all():
        raise NumericalError(
            "the simulation overflows at the starting values; start from a stable A"
        )
    both = Parameters({**parameters, " ": Positive(variances + _FLOOR * simulator.spread)})
    with Progress("newton", show) as progress:
        first, path = _climb(both, simulator.objective, max_iter, tol, progress)
        theta, variances = np.split(path[-1], [size])
        fitted = model.with_parameters(parameters.with_theta(theta))
        stages = [first]
        if noisy and first.message != INTERRUPTED:
            whole = method.objective(fitted, data)

            def of_noise(moved: Array) -> tuple[float, Array]:
                value, gradient = whole(np.where(shaping, theta, moved))
                return value, np.where(shaping, 0.0, gradient)

            second, rest = _climb(fitted.parameters, of_noise, max_iter, tol, progress)
            fitted = model.with_parameters(
                parameters.with_theta(np.where(shaping, theta, rest[-1]))
            )
            stages.append(second)
    logliks = [first.surface.visited[z.tobytes()][1] for z in first.path]
    last = next((stage for stage in reversed(stages) if not stage.converged), first)
    uncertainty = Uncertainty.unknown(parameters)
    if stderr and last.message != INTERRUPTED:
        uncertainty = _sandwich(_Simulator(fitted, data), variances, stages)
    note = TWO_STAGES if noisy else _NO_NOISE
    warnings = [] if last.converged else [f"the fit did not converge: {last.message}"]
    starts = fitted_starts(simulator.matrices(theta, variances)[0], data)
    return ParametricFit(
        model=fitted,
        estimator="Newton's method on the simulation error",
        status=last.status,
        message=last.message,
        n_params=parameters.n_free,
        data=data,
        n_observed=observed_values(data),
        _loglik=method.loglik(fitted, data) if noisy else logliks[-1],
        _history=history(model, path[:, :size], logliks),
        method=method,
        initial_states=None if simulator.known_start else frozen(starts),
        notes=(note,),
        warnings=(*warnings, *doubts(uncertainty, fitted.parameters)),
        options={"focus": "simulation"},
        uncertainty=uncertainty,
    )


def _sandwich(simulator: _Simulator, variances: Array, stages: list[Climb]) -> Uncertainty:
    model, data, parameters = simulator.model, simulator.data, simulator.model.parameters
    z, variances = parameters.coordinates(), variances + _FLOOR * simulator.spread
    slopes = differentiate(
        lambda theta: simulator.errors(theta, variances),
        parameters,
        parameters.theta,
        sizes(parameters),
    )
    shaping = simulator.shaping()[:, None] * parameters.constrain(z)[1]
    slopes = np.tensordot(shaping.T, slopes, 1)
    weighted = slopes / variances
    curvature = variance = np.tensordot(weighted, slopes, ((1, 2), (1, 2)))
    held = stages[0].held[: len(z)]
    if len(stages) > 1:
        of_noise = differenced(stages[1].surface.gradient, stages[1].path[-1])
        variance = _variance_of_sums(model.matrices(data), data, weighted) + of_noise
        curvature, held = curvature + of_noise, held | stages[1].held
    directions = Directions(curvature, z, held)
    if len(directions.root):
        directions.root = root(directions.root @ variance @ directions.root.T) @ directions.root
    return directions.uncertainty(parameters, z)


def _variance_of_sums(matrices: Matrices, data: Data, weights: Array) -> Array:
    """The covariance of sum(weights[i] * y) that the noise causes, by the adjoint of the model."""
    n, roots, start = len(matrices.x0), triangular_roots(matrices.noise_cov), 0
    total = np.zeros((len(weights), len(weights)))
    for number, record in enumerate(data.records):
        which = np.zeros(1, np.int64) if matrices.which is None else matrices.which[number][::-1]
        A, C, rows = matrices.theta[:, :n, :n], matrices.theta[0, n:, :n], []
        noise = roots[which, :, : roots.shape[1]]
        for backwards in weights[:, start : (start := start + len(record))][:, ::-1]:
            later = state_sequence(A.mT, np.zeros(n), backwards @ C, which)[:-1]
            rows.append(apply(noise, np.hstack([later, backwards])).ravel())
        total += np.array(rows) @ np.array(rows).T
    return total
