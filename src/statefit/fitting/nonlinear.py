"""What a nonlinear model needs around its climb: a start by multiple shooting, and its steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.errors import NumericalError
from statefit.fitting.multiple_shooting import approach
from statefit.fitting.parametric_fit import ParametricFit, history
from statefit.models.continuous import ContinuousModel
from statefit.numerics.arrays import frozen
from statefit.states.continuous.continuous_discrete import by_steps
from statefit.states.continuous.step_selection import gridded
from statefit.states.nonlinear_method import shooting_misses
from statefit.states.shooting.method import Shooting, can_shoot

Solver = Callable[[Any, Any], ParametricFit]
"""Fits a model by a method."""

_MOST_REFITS, _SETTLED = 4, 0.01


def fit_nonlinear(
    model: Any, data: Data, method: Any, solve: Solver, focus: str, stderr: bool, search: bool
) -> ParametricFit:
    """Without `search`, the climb begins at the model's own values."""
    noise_free = (method is None or focus == "simulation") and can_shoot(model, data)
    if focus == "simulation" and not noise_free:
        from statefit.fitting.simulation_error import fit_simulation_error

        def stage(start: Any, method: Any) -> ParametricFit:
            return fit_nonlinear(start, data, method, solve, "prediction", stderr, search)

        return fit_simulation_error(model, data, method, stderr, stage)
    by_default = method is None and focus != "simulation"
    if noise_free and not isinstance(method, Shooting):
        method = Shooting("estimated" if focus == "simulation" else "law")
    if not isinstance(method, Shooting):
        return _on_grids(model, data, method, solve)
    try:
        before = method.loglik(model, data)
    except NumericalError:
        before = -np.inf
    search = search and model.parameters.n_free > 0
    with np.errstate(all="ignore"):
        start = approach(model, data, method) if search else model
    fit = _on_grids(start, data, method, solve)
    if by_default and not fit.interrupted and shooting_misses(fit.model, data):
        return solve(model, None)
    if search:
        fit = _preceded(fit, history(model, model.parameters.theta[None], [before]))
    if method.prior:
        return replace(fit, n_params=model.parameters.n_free)
    unknown = method.unknown_states(model, data) * len(data.records)
    return replace(fit, n_params=model.parameters.n_free + unknown)


def _preceded(fit: ParametricFit, earlier: Any) -> ParametricFit:
    joined = {name: frozen(np.concatenate([earlier[name], v])) for name, v in fit.history.items()}
    return replace(fit, _history=joined)


def _on_grids(model: Any, data: Data, method: Any, solve: Solver) -> ParametricFit:
    """Steps that suited the start may not suit the estimate; the fit then goes on with new ones."""
    if not isinstance(model, ContinuousModel):
        return solve(model, method)
    regrid = getattr(method, "gridded", gridded)
    current = regrid(model, data)
    fit = solve(current, by_steps(method, current))
    gain, refits = np.inf, 0
    while not fit.interrupted:
        used, current = current.grid, regrid(fit.model.on(None), data)
        if used.matches(current.grid) or _is_enough(fit, used, current.grid):
            gain = 0.0
            break
        sampled = hasattr(fit.method, "particles")
        if refits == _MOST_REFITS or (refits and (gain < _SETTLED or not fit.converged)):
            fit = fit if sampled else replace(fit, _loglik=float(fit.method.loglik(current, data)))
            break
        again = solve(current, by_steps(method, current))
        gain, refits = np.ptp(again.history["loglik"]), refits + 1
        fit = _preceded(again, {name: path[:-1] for name, path in fit.history.items()})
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


def _is_enough(fit: ParametricFit, used: Any, needed: Any) -> bool:
    """For particles, whose own error is far larger than that of somewhat longer steps."""
    close = used.stiff == needed.stiff and 1.5 * used.size > needed.size
    return close and hasattr(fit.method, "particles")
