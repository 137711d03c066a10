"""`newton` for a model with named parameters, by any method that gives a value and a gradient."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.data.summary import observed_values
from statefit.errors import DataError, ModelError, NumericalError, warn
from statefit.fitting.aliases import unaliased
from statefit.fitting.climb import Climb, status_of
from statefit.fitting.parametric_fit import ParametricFit, history
from statefit.fitting.surface import ScoreSurface, Surface
from statefit.fitting.uncertainty import Uncertainty, doubts
from statefit.models.protocols import is_linear
from statefit.numerics.arrays import Seed
from statefit.numerics.seeds import generator_of
from statefit.optimise.levenberg_marquardt import TOLERANCE
from statefit.optimise.progress import Progress
from statefit.states.verbs import check_count, choose_method

Starts = int | Sequence[Mapping[str, Any]]
_PARTICLE_OPTIONS = ("schedule", "curvature", "threads")


def fit_parameters(
    model: Any,
    data: Data,
    method: Any = None,
    *,
    rng: Seed = None,
    max_iter: int | None = None,
    tol: float | None = None,
    focus: str = "prediction",
    starts: Starts = 1,
    executor: Executor | None = None,
    stderr: bool = True,
    progress: bool | None = None,
    **options: Any,
) -> ParametricFit:
    """Maximise the likelihood over the free parameters, and find their standard errors.

    `starts` is a number of starts, the model's own and random ones around it, or a list of further
    ones such as `[{"a": 2.0}]`. They run on `executor`, if given. `stderr=False` saves time.
    Particle methods take the further `options` of `stochastic_fit`.
    """
    sampled = hasattr(method, "particles")
    if unknown := [k for k in options if not sampled or k not in _PARTICLE_OPTIONS]:
        raise ModelError(
            f"newton has no option {unknown[0]!r} for a model with named parameters; it"
            " takes max_iter, tol, focus, starts, executor, stderr and progress, and with a"
            f" particle method {', '.join(_PARTICLE_OPTIONS)}"
        )
    if focus not in ("prediction", "simulation"):
        raise ModelError(f'focus must be "prediction" or "simulation", not {focus!r}')
    if not observed_values(data):
        raise DataError("every output is missing, so there is nothing to fit")
    solve, linear = _fit, is_linear(model)
    if focus == "simulation" and linear:
        from statefit.fitting.output_error import fit_output_error as solve
    if linear:
        method = choose_method(model, data, method, rng)
    models = _starting_models(model, starts, rng)
    seed = rng
    if len(models) > 1 and isinstance(rng, np.random.Generator):
        seed = int(rng.integers(2**63))  # the order in which the starts run must not matter

    def maximised(start: Any, method: Any, show: bool | None) -> ParametricFit:
        checked = method is None

        def climb(method: Any) -> ParametricFit:
            limits = 500 if max_iter is None else max_iter, TOLERANCE if tol is None else tol
            return solve(start, data, method, *limits, stderr or checked, show)

        shared: dict[str, Any] = options | {
            "max_iter": max_iter,
            "tol": tol,
            "stderr": stderr,
            "progress": show,
        }
        if checked:
            from statefit.fitting.stochastic.checked import checked_fit

            return checked_fit(start, data, climb, seed, **shared)
        if hasattr(method, "particles"):
            from statefit.fitting.stochastic.fit import stochastic_fit

            return stochastic_fit(start, data, method, seed, **shared)
        return climb(method)

    def fit_one(start: Any, show: bool | None) -> ParametricFit:
        if linear:
            climb = partial(maximised, method=method, show=show)
            return unaliased(climb(start), data, None if max_iter == 0 else climb)
        from statefit.fitting.nonlinear import fit_nonlinear

        settings: dict[str, Any] = {"focus": focus, "stderr": stderr, "search": max_iter != 0}
        return fit_nonlinear(start, data, method, partial(maximised, show=show), **settings)

    if len(models) == 1:
        fit = fit_one(model, progress)
    else:
        from statefit.optimise.parallel import run_jobs

        with Progress("starts", progress, len(models)) as bar:
            outcomes = run_jobs(
                lambda one: replace(fit_one(one, False), data=None), models, executor, bar
            )
        fit = replace(_best(outcomes, len(models)), data=data)
    for doubt in fit.warnings:
        warn(doubt)
    return fit


def _fit(
    model: Any, data: Data, method: Any, max_iter: int, tol: float, stderr: bool, show: bool | None
) -> ParametricFit:
    surface = (ScoreSurface if hasattr(method, "score_terms") else Surface)(model, data, method)
    with Progress("newton", show) as progress:
        climb = Climb(surface, max_iter, tol, progress)
        climb.run(stderr)
    z, parameters = climb.path[-1], model.parameters
    thetas, logliks = zip(*(surface.visited[z.tobytes()] for z in climb.path), strict=True)
    fitted = model.with_parameters(parameters.with_theta(thetas[-1]))
    converged, message, loglik = climb.converged, climb.message, logliks[-1]
    if isinstance(surface, ScoreSurface):
        loglik = method.loglik(fitted, data)
        if converged and surface.probe(z) and not surface.smoother_converged:
            converged, message = False, method.unconverged
    if climb.directions is None:
        uncertainty = Uncertainty.unknown(parameters)
    else:
        uncertainty = climb.directions.uncertainty(parameters, z)
    first = method.initial_states(fitted, data) if hasattr(method, "initial_states") else None
    warnings = [] if converged else [f"the fit did not converge: {message}"]
    return ParametricFit(
        model=fitted,
        estimator=f"Newton's method with {type(method).__name__}",
        status=status_of(converged, message),
        message=message,
        n_params=parameters.n_free + (0 if first is None else first.size),
        data=data,
        n_observed=observed_values(data),
        _loglik=loglik,
        _history=history(model, np.array(thetas), [*logliks[:-1], loglik]),
        method=method,
        initial_states=first,
        warnings=(*warnings, *doubts(uncertainty, fitted.parameters)),
        uncertainty=uncertainty,
    )


def _starting_models(model: Any, starts: Starts, rng: Seed) -> list[Any]:
    if isinstance(starts, Sequence) and all(isinstance(start, Mapping) for start in starts):
        return [model, *(model.with_params(**start) for start in starts)]
    count, parameters = check_count(starts, "starts (or a list of dicts)"), model.parameters
    if count == 1:
        return [model]
    z = parameters.coordinates()
    spread = np.where(parameters.logarithmic | (z == 0), 1.5, 1.5 * np.abs(z))
    moves = spread * generator_of(0 if rng is None else rng).normal(size=(count - 1, len(z)))
    thetas = (parameters.constrain(z + move)[0] for move in moves)
    return [model, *(model.with_parameters(parameters.with_theta(theta)) for theta in thetas)]


def _best(outcomes: Any, count: int) -> ParametricFit:
    """The highest maximum. Among equals, the first start wins, so rounding does not choose."""
    fits = [outcomes.results[position] for position in sorted(outcomes.results)]
    if not fits:
        if outcomes.interrupted:
            raise KeyboardInterrupt
        raise NumericalError(f"all {count} starts failed; the first said: {outcomes.failures[0]}")
    # The history holds what was maximised, also where the focus is on simulation.
    top = max(fit.history["loglik"][-1] for fit in fits)
    equal = [fit for fit in fits if fit.history["loglik"][-1] > top - 0.01]
    best = next((fit for fit in equal if fit.converged), equal[0])
    notes = [f"{len(equal)} of {count} starts reached the highest likelihood"]
    notes += [f"start {k} failed: {text}" for k, text in sorted(outcomes.failures.items())]
    if outcomes.interrupted:
        notes.append(f"interrupted after {len(fits)} starts")
    return replace(best, notes=(*best.notes, *notes))
