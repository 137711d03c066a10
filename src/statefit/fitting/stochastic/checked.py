"""`newton` without a method: a Gaussian fit, a check by particles, and their fit if it fails."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.errors import ModelError, NumericalError
from statefit.fitting.parametric_fit import ParametricFit
from statefit.fitting.stochastic.approach import LONGEST_LEAP, shortened
from statefit.fitting.stochastic.fit import TOLERANCE, stochastic_fit
from statefit.fitting.stochastic.sampling import Sampler
from statefit.numerics.arrays import Array, Seed
from statefit.optimise.progress import Progress
from statefit.states.default_method import (
    gaussian_applies,
    gaussian_is_exact,
    particle_check,
    unchecked,
    untrusted,
)
from statefit.states.gaussian.ekf import EKF
from statefit.states.particle.filter import ParticleFilter
from statefit.states.particle.particle_method import Loglik, noisy_for

# What the two likelihoods may differ by: in level; in slope, per standard error; and in curvature.
_LEVEL, _SLOPE, _BEND = 0.5, 0.1, 0.15
# The Monte Carlo error to aim for in one log-likelihood, and in a mean of them.
_ERROR, _RESOLUTION, _MOST_REPEATS = 0.2, 0.04, 32
# From this many repeats, and states moved in all, scores are worth compiling for the comparison.
_MANY_REPEATS, _MUCH_WORK = 8, 1e9
_DEARER = 4
"""What a score costs, in log-likelihoods."""
_FIT_WORK, _RUNS_EACH = 2e9, 20
"""A fit settles for less once it has moved so many states, and made so many runs a parameter."""

Rises = Iterator[tuple[Array, Array, float]]
"""For each move, what both likelihoods gain along it and against it, and the particles' error."""


def checked_fit(
    model: Any, data: Data, climb: Callable[[Any], ParametricFit], rng: Seed, **options: Any
) -> ParametricFit:
    """`climb(method)` fits `model` by a Gaussian method."""
    if gaussian_is_exact(model, data):
        return _noted(climb(EKF()), "the EKF is exact for this model")
    rng = 0 if rng is None else rng
    options["tol"] = max(options["tol"] or 0.0, TOLERANCE)
    if not gaussian_applies(model, data):
        fit = _particle_fit(model, data, rng, options)
        return _noted(fit, "particles were used, since a Gaussian filter cannot see this state")
    try:
        gaussian = climb(EKF())
    except NumericalError as error:
        fit = _particle_fit(model, data, rng, options)
        return _noted(fit, f"particles were used, since the EKF failed: {error}")
    if gaussian.interrupted:
        return gaussian
    try:
        return _checked(model, data, gaussian, rng, options)
    except ModelError as error:
        return _warned(gaussian, unchecked(error))
    except KeyboardInterrupt:
        return _warned(gaussian, unchecked("interrupted"))


def _checked(
    model: Any, data: Data, gaussian: ParametricFit, rng: Seed, options: dict[str, Any]
) -> ParametricFit:
    try:
        method, value, doubts = particle_check(gaussian.model, data, _ERROR)
    except NumericalError as error:
        fit = _particle_fit(model, data, rng, options)
        return _noted(fit, f"particles were used, since at the EKF's estimate {error}")
    rough = bool(doubts) or noisy_for(data, value.error)
    # A filter that has lost the state understates the likelihood. But an EKF can overstate it
    # without bound for other laws than its own, as when the variance of a count vanishes.
    if rough and gaussian.loglik > value - 3 * value.error and not _misled(model, data, value):
        return _warned(gaussian, untrusted(value, doubts, gaussian.loglik))
    if not gaussian.converged:
        reason = "did not converge"
    elif rough:
        reason = "could not be confirmed"
    else:
        with Progress("newton", options.get("progress")) as bar:
            reason = _disagreement(gaussian, data, method, value, rng, bar)
    if not reason:
        return _noted(gaussian, f"{method.particles:,} particles confirm the EKF's fit")
    better = _is_regular(gaussian, data) and value > _rough_loglik(model, data)
    start = gaussian.model if better else model
    interior = np.isfinite(gaussian.uncertainty.stderr).all() and not rough
    fit = _particle_fit(start, data, rng, options, (gaussian.model, value) if interior else None)
    return _noted(fit, f"particles were used, since the EKF's fit {reason}")


def _misled(start: Any, data: Data, value: float) -> bool:
    """Whether the outputs are not Gaussian, and the fit's `value` is below its start's."""
    gaussian = start.traced_for(data).observation.gaussian_noise
    return not gaussian and value < _rough_loglik(start, data)


def _gaussian_loglik(model: Any, data: Data, z: Array) -> float:
    parameters = model.parameters
    try:
        moved = model.with_parameters(parameters.with_theta(parameters.constrain(z)[0]))
        return EKF().loglik(moved, data)
    except (ModelError, NumericalError):
        return math.nan


def _is_regular(fit: ParametricFit, data: Data) -> bool:
    """From a bound, a ridge or a plateau, the particles' steps might not find their way back."""
    if not np.isfinite(fit.uncertainty.stderr).all():
        return False
    z = fit.model.parameters.coordinates()
    points = [z + way * move for move in _moves(fit, z) for way in (-1, 1)]
    return all(0.1 < fit.loglik - _gaussian_loglik(fit.model, data, p) < 3 for p in points)


def _rough_loglik(model: Any, data: Data) -> float:
    method = ParticleFilter(200)
    try:
        return method.likelihood(method.plans(model, data), model.parameters.theta, 0)[0]
    except NumericalError:
        return -math.inf


def _particle_fit(
    model: Any,
    data: Data,
    rng: Seed,
    options: dict[str, Any],
    rival: tuple[Any, Loglik] | None = None,
) -> ParametricFit:
    """The number of particles is judged near the maximum, which a few of them find first.

    If they stop clearly short of a `rival` model's log-likelihood, the fit goes on from that.
    """

    def fit_from(start: Any, method: ParticleFilter, options: dict[str, Any]) -> ParametricFit:
        work = method.particles * data.n_samples * model.n_states
        runs = max(_RUNS_EACH * (model.parameters.n_free + 1), _FIT_WORK / work)
        return stochastic_fit(start, data, method, rng, patience=runs, **options)

    first = fit_from(model, ParticleFilter(250), options | {"tol": math.inf})
    if first.interrupted:
        return first
    if options["max_iter"] is not None:
        options = options | {"max_iter": options["max_iter"] - first.iterations}
    # This keeps the bias of the score to a few hundredths of a standard error.
    near, error = first.model, max(_ERROR, 0.06 * data.n_samples**0.25)
    method, value, _ = particle_check(near, data, error)
    if rival and rival[1] > value + 3 * math.hypot(value.error, rival[1].error):
        near = rival[0]
        method = particle_check(near, data, error)[0]
    fit = fit_from(near, method, options)
    path = {k: np.concatenate([first.history[k][:-1], v]) for k, v in fit.history.items()}
    return replace(fit, _history=path)


def _disagreement(
    fit: ParametricFit, data: Data, method: ParticleFilter, value: Loglik, rng: Seed, bar: Progress
) -> str:
    """Compares the two likelihoods at the estimate, and a standard error away in each direction."""
    if abs(value - fit.loglik) > _LEVEL + 3 * value.error:
        return f"has a log-likelihood of {fit.loglik:.2f}, where they find {value:.2f}"
    z, sampler = fit.model.parameters.coordinates(), Sampler(fit.model, data, method, rng)
    moves, repeats = _moves(fit, z), _repeats(value.error)
    work = repeats * 2 * len(moves) * method.particles * data.n_samples * fit.model.n_states
    noise = _score_noise(sampler, z) if repeats >= _MANY_REPEATS and work > _MUCH_WORK else None
    if noise is None or _DEARER * np.mean([_repeats(_along(m, noise)) for m in moves]) > repeats:
        rises = _rises_by_values(fit.model, data, sampler, moves, value.error)
    else:
        rises = _rises_by_scores(fit.model, data, sampler, moves, noise)
    for _ in moves:
        bar.step(f"checking the EKF's fit with {method.particles:,} particles")
        up, down, error = next(rises)
        if not np.isfinite(up + down).all():
            return "has standard errors that reach to where the model breaks down"
        size = max(1.0, abs(up[0] + down[0]))
        slope, bend = np.diff(up - down)[0] / 2, np.diff(up + down)[0]
        if not abs(slope) < _SLOPE * size + 2 * error:
            return f"lies about {abs(slope) / size:.2g} standard errors from their maximum"
        if not abs(bend) < _BEND * size + 6 * error:
            return "has other standard errors than theirs"
    return ""


def _along(move: Array, noise: Array) -> float:
    return math.sqrt(abs(move @ noise @ move))


def _repeats(error: float) -> int:
    return int(np.clip(np.ceil((error / _RESOLUTION) ** 2), 1, _MOST_REPEATS))


def _rises_by_values(
    model: Any, data: Data, sampler: Sampler, moves: list[Array], error: float
) -> Rises:
    z, repeats = model.parameters.coordinates(), _repeats(error)
    sampler.replan(z, scores=False)

    def both(point: Array) -> Array:
        return np.array([_gaussian_loglik(model, data, point), sampler.loglik(point, repeats)[0]])

    centre = both(z)
    for move in moves:
        yield both(z + move) - centre, both(z - move) - centre, error / math.sqrt(repeats)


def _score_noise(sampler: Sampler, z: Array) -> Array | None:
    """The covariance of one score, if scores can be had and trusted."""
    try:
        sampler.replan(z)
        if sampler.given.score_doubts(sampler.method, sampler.plans, sampler.parameters):
            return None
        with np.errstate(all="ignore"):
            return sampler.calibrate(z)[1]
    except (ModelError, NumericalError):
        return None


def _rises_by_scores(
    model: Any, data: Data, sampler: Sampler, moves: list[Array], noise: Array
) -> Rises:
    """By the slope half way. Its noise, unlike a log-likelihood's, does not grow with the data."""
    z = model.parameters.coordinates()

    def both(move: Array, repeats: int) -> Array:
        before, after = (_gaussian_loglik(model, data, z + k * move) for k in (0.495, 0.505))
        found = sampler.samples([z + move / 2] * repeats)
        slopes = [float(one.gradient @ move) if one else math.nan for one in found]
        return np.array([(after - before) / 0.01, np.mean(slopes)])

    for move in moves:
        repeats = _repeats(error := _along(move, noise))
        yield both(move, repeats), both(-move, repeats), error / math.sqrt(repeats)


def _moves(fit: ParametricFit, z: Array) -> list[Array]:
    """Directions one standard error long, and a plain step in each parameter that has none."""
    parameters = fit.model.parameters
    inverse = np.linalg.inv(parameters.constrain(z)[1][parameters.entries])
    cov = inverse @ fit.uncertainty.cov[np.ix_(parameters.entries, parameters.entries)] @ inverse.T
    std = np.sqrt(np.abs(cov.diagonal()))
    std = np.where(std > 0, std, 1.0)
    values, vectors = np.linalg.eigh(np.nan_to_num(cov / np.outer(std, std)))
    moves = [
        math.sqrt(v) * row * std for v, row in zip(values, vectors.T, strict=True) if v > 1e-12
    ]
    plain = np.where(parameters.logarithmic, LONGEST_LEAP, np.where(z == 0, 0.1, 0.1 * z))
    moves += list(np.diag(plain)[np.isnan(fit.uncertainty.stderr[parameters.entries])])
    return [shortened(move, parameters.logarithmic) for move in moves]


def _noted(fit: ParametricFit, note: str) -> ParametricFit:
    return replace(fit, notes=(note, *fit.notes))


def _warned(fit: ParametricFit, warning: str) -> ParametricFit:
    return replace(fit, warnings=(warning, *fit.warnings))
