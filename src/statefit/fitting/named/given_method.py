"""The fit of a nonlinear model by one method, on integration steps that suit its estimate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.errors import NumericalError
from statefit.fitting.named.deterministic_fit import deterministic_fit
from statefit.fitting.named.multiple_shooting import multiple_shooting
from statefit.fitting.named.particle_fit import particle_fit
from statefit.fitting.named.problem import Problem
from statefit.fitting.parametric_fit import ParametricFit, history
from statefit.models.continuous import ContinuousModel
from statefit.optimise.result import Interruption
from statefit.states.continuous_discrete import by_steps
from statefit.states.gaussian.filtered_steps import gridded
from statefit.states.particle.particle_method import ParticleMethod
from statefit.states.shooting.method import Shooting

Solver = Callable[[Any, Any, Problem], ParametricFit]
"""Fits a model by a method, on the integration steps that the model has."""

_MOST_REFITS, _SETTLED = 4, 0.01


def fit_by(model: Any, method: Any, problem: Problem) -> ParametricFit:
    if isinstance(method, Shooting):
        return _shooting_fit(model, method, problem)
    solve = particle_fit if isinstance(method, ParticleMethod) else deterministic_fit
    return on_suitable_steps(solve, model, method, problem)


def _shooting_fit(model: Any, method: Shooting, problem: Problem) -> ParametricFit:
    data, parameters, start = problem.data, model.parameters, model
    before, search = _loglik(model, method, data), problem.max_iter != 0 and parameters.n_free > 0
    with Interruption() as stop, np.errstate(all="ignore"):
        for start in multiple_shooting(model, data, method) if search else ():  # noqa: B007
            pass
    if stop.happened:
        start = start if _loglik(start, method, data) > before else model
        problem = replace(problem, max_iter=0, stderr=False)
    fit = on_suitable_steps(deterministic_fit, start, method, problem)
    if search:
        fit = fit.after(history(model, parameters.theta[None], [before]))
    unknown = 0 if method.prior else method.unknown_states(model, data) * len(data.records)
    fit = replace(fit, n_params=parameters.n_free + unknown)
    return fit.as_interrupted() if stop.happened else fit


def _loglik(model: Any, method: Shooting, data: Data) -> float:
    try:
        return method.loglik(model, data)
    except NumericalError:
        return -np.inf


def on_suitable_steps(solve: Solver, model: Any, method: Any, problem: Problem) -> ParametricFit:
    """Steps that suited the start may not suit the estimate; the fit then goes on with new ones."""
    if not isinstance(model, ContinuousModel):
        return solve(model, method, problem)
    data, noisy = problem.data, isinstance(method, ParticleMethod)
    regrid = method.gridded if isinstance(method, Shooting) else gridded
    current = regrid(model, data)
    fit = solve(current, by_steps(method, current), problem)
    gain, refits = np.inf, 0
    with Interruption() as stop:
        while not fit.interrupted:
            used, current = current.grid, regrid(fit.model.on(None), data)
            close = used.stiff == current.grid.stiff and 1.5 * used.size > current.grid.size
            # The error of particles is far larger than that of somewhat longer steps.
            if used.matches(current.grid) or (noisy and close):
                gain = 0.0
                break
            if refits == _MOST_REFITS or (refits and (gain < _SETTLED or not fit.converged)):
                fit = fit if noisy else replace(fit, _loglik=float(method.loglik(current, data)))
                break
            again = solve(current, by_steps(method, current), problem)
            gain, refits = np.ptp(again.history["loglik"]), refits + 1
            fit = again.after({name: path[:-1] for name, path in fit.history.items()})
    fit = fit.as_interrupted() if stop.happened else fit
    doubts = [current.grid.doubt] if current.grid.doubt else []
    if fit.converged and gain > 10 * _SETTLED:
        doubts.append(
            "the estimate still moves with the integration steps; give the model a smaller"
            " tolerance=, or smooth any jump in its drift"
        )
    steps = current.grid.size / max(data.n_samples - len(data.records), 1)
    kind = "implicit" if current.grid.stiff else "explicit"
    return replace(
        fit,
        model=fit.model.on(None),
        method=fit.method if getattr(method, "lag", None) is None else method,
        notes=(*fit.notes, f"{kind} integration steps per sample: {steps:.3g}"),
        warnings=(*doubts, *fit.warnings),
    )
