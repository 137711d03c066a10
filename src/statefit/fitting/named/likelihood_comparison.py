"""Whether particles find the EKF's likelihood at its estimate, and a standard error around it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from statefit.errors import ModelError, NumericalError
from statefit.fitting.named.parametrisation import NamedParameters
from statefit.fitting.named.particle_objective import ParticleObjective
from statefit.fitting.named.problem import Problem
from statefit.fitting.parametric_fit import ParametricFit
from statefit.numerics.arrays import Array
from statefit.optimise.progress import Progress
from statefit.optimise.stochastic.active_set import LONGEST_LOG_STEP
from statefit.optimise.stochastic.scoring import bounded
from statefit.states.gaussian.ekf import EKF
from statefit.states.particle.filter import ParticleFilter
from statefit.states.particle.particle_method import Loglik

# What the two likelihoods may differ by: in level; in slope, per standard error; and in curvature.
_LEVEL, _SLOPE, _CURVATURE = 0.5, 0.1, 0.15
# The Monte Carlo error to aim for in a mean of log-likelihoods.
_RESOLUTION, _MOST_REPEATS = 0.04, 32
# From this many repeats, and states moved in all, scores are worth compiling for the comparison.
_MANY_REPEATS, _MUCH_WORK = 8, 1e9
_DEARER = 4
"""What a score costs, in log-likelihoods."""

Rises = Iterator[tuple[Array, Array, float]]
"""For each move, what both likelihoods gain along it and against it, and the particles' error."""


def disagreement(
    fit: ParametricFit, model: Any, method: ParticleFilter, value: Loglik, problem: Problem
) -> str:
    """How they differ, if they do. `model` is the fit's, with any integration steps."""
    if not fit.converged:
        return "did not converge"
    if abs(value - fit.loglik) > _LEVEL + 3 * value.error:
        return f"has a log-likelihood of {fit.loglik:.2f}, where they find {value:.2f}"
    named, data = NamedParameters(model), problem.data
    particles = ParticleObjective(named, data, method, problem.rng)
    moves, repeats = _moves(fit, named), _repeats(value.error)
    work = repeats * 2 * len(moves) * method.particles * data.n_samples * model.n_states
    noise = _score_noise(particles) if repeats >= _MANY_REPEATS and work > _MUCH_WORK else None
    if noise is None or _DEARER * np.mean([_repeats(_along(m, noise)) for m in moves]) > repeats:
        rises = _rises_by_values(particles, problem, moves, value.error)
    else:
        rises = _rises_by_scores(particles, problem, moves, noise)
    with Progress("newton", problem.progress) as progress:
        for up, down, error in rises:
            progress.step(f"checking the EKF's fit with {method.particles:,} particles")
            if not np.isfinite(up + down).all():
                return "has standard errors that reach to where the model breaks down"
            size = max(1.0, abs(up[0] + down[0]))
            slope, curvature = np.diff(up - down)[0] / 2, np.diff(up + down)[0]
            if not abs(slope) < _SLOPE * size + 2 * error:
                return f"lies about {abs(slope) / size:.2g} standard errors from their maximum"
            if not abs(curvature) < _CURVATURE * size + 6 * error:
                return "has other standard errors than theirs"
    return ""


def is_regular(fit: ParametricFit, model: Any, problem: Problem) -> bool:
    """Whether the EKF's likelihood falls as a quadratic does, where it has standard errors."""
    named = NamedParameters(model, problem.penalty)

    def objective(z: Array) -> float:
        return _gaussian(named, problem, z) + (named.log_prior(z).value if named.log_prior else 0)

    top, moves = objective(named.start), _principal_axes(fit, named)
    falls = (top - objective(named.start + way * move) for move in moves for way in (-1, 1))
    return bool(moves) and all(0.1 < fall < 3 for fall in falls)


def _gaussian(named: NamedParameters, problem: Problem, z: Array) -> float:
    try:
        return EKF().loglik(named.model(z), problem.data)
    except (ModelError, NumericalError):
        return math.nan


def _along(move: Array, noise: Array) -> float:
    return math.sqrt(abs(move @ noise @ move))


def _repeats(error: float) -> int:
    return int(np.clip(np.ceil((error / _RESOLUTION) ** 2), 1, _MOST_REPEATS))


def _rises_by_values(
    particles: ParticleObjective, problem: Problem, moves: list[Array], error: float
) -> Rises:
    named, repeats = particles.named, _repeats(error)
    particles.adapt(z := named.start, gradients=False)

    def both(point: Array) -> Array:
        return np.array([_gaussian(named, problem, point), particles.loglik(point, repeats)[0]])

    centre = both(z)
    for move in moves:
        yield both(z + move) - centre, both(z - move) - centre, error / math.sqrt(repeats)


def _score_noise(particles: ParticleObjective) -> Array | None:
    """The covariance of one score, if scores can be had and trusted."""
    try:
        particles.adapt(z := particles.named.start)
        with np.errstate(all="ignore"):
            return None if particles.score_doubts() else particles.calibrate(z)[1]
    except (ModelError, NumericalError):
        return None


def _rises_by_scores(
    particles: ParticleObjective, problem: Problem, moves: list[Array], noise: Array
) -> Rises:
    """By the slope half way. Its noise, unlike a log-likelihood's, does not grow with the data."""
    named, z = particles.named, particles.named.start

    def both(move: Array, repeats: int) -> Array:
        before, after = (_gaussian(named, problem, z + k * move) for k in (0.495, 0.505))
        found = particles.gradients([z + move / 2] * repeats)
        slopes = [float(one.gradient @ move) if one else math.nan for one in found]
        return np.array([(after - before) / 0.01, np.mean(slopes)])

    for move in moves:
        repeats = _repeats(error := _along(move, noise))
        yield both(move, repeats), both(-move, repeats), error / math.sqrt(repeats)


def _principal_axes(fit: ParametricFit, named: NamedParameters) -> list[Array]:
    """Directions in `z` that are one standard error long."""
    entries = named.parameters.entries
    inverse = np.linalg.inv(named.parameters.constrain(named.start)[1][entries])
    cov = inverse @ fit.uncertainty.cov[np.ix_(entries, entries)] @ inverse.T
    std = np.sqrt(np.abs(cov.diagonal()))
    std = np.where(std > 0, std, 1.0)
    values, vectors = np.linalg.eigh(np.nan_to_num(cov / np.outer(std, std)))
    axes = np.sqrt(values[values > 1e-12, None]) * vectors.T[values > 1e-12] * std
    return [bounded(axis, named.logarithmic) for axis in axes]


def _moves(fit: ParametricFit, named: NamedParameters) -> list[Array]:
    """Those, and a plain step in each parameter that has no standard error."""
    z, unknown = named.start, np.isnan(fit.uncertainty.stderr[named.parameters.entries])
    plain = np.where(named.logarithmic, LONGEST_LOG_STEP, np.where(z == 0, 0.1, 0.1 * z))
    return [*_principal_axes(fit, named), *np.diag(plain)[unknown]]
