"""Newton's method for a `LinearModel`, from the user's start."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.data.summary import observed_values
from statefit.errors import ModelError, warn
from statefit.fitting.linear.criterion import Criterion, check_focus
from statefit.fitting.linear.equations import Equations, Values
from statefit.fitting.linear.escape import escaped
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.linear.m_step import with_full_rank_noise
from statefit.fitting.linear.masked_objective import maximise_masked, with_any_noise
from statefit.fitting.linear.problem import Problem
from statefit.fitting.linear.request import check_choice
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array, frozen
from statefit.numerics.lapack import one_blas_thread, triangular_factor
from statefit.numerics.recursions import spectral_radius
from statefit.optimise.levenberg_marquardt import TOLERANCE, Stopping
from statefit.optimise.progress import Progress
from statefit.states.kalman.adjoint import gradient
from statefit.states.kalman.predictor.innovations import Innovations
from statefit.states.kalman.predictor.likelihood import ScaledSignals
from statefit.states.kalman.predictor.long_records import condensed
from statefit.states.scaling import Scaling
from statefit.states.verbs import loglik


def refine(
    model: LinearModel,
    data: Data,
    *,
    focus: str = "prediction",
    initial: str | None = None,
    feedthrough: bool | None = None,
    stable: bool | None = None,
    offsets: bool = True,
    fixed: Any = None,
    diagonal: Any = None,
    correlated: bool | None = None,
    drifts: int = 0,
    local: bool = False,
    max_iter: int = 500,
    tol: float = TOLERANCE,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> LinearFit:
    """`newton` for a `LinearModel`; `drifts` comes from the options of a fit by `identify`."""
    simulation, stable = check_focus(focus), check_choice(stable, "stable")
    condensed(data, executor)
    with one_blas_thread(), Progress("newton", progress) as bar:
        problem = Problem.of(
            model, data, initial, feedthrough, offsets, fixed, diagonal, correlated, drifts
        )
        start, stopping = problem.structure.model, Stopping(max_iter, tol, bar)
        if problem.free_basis:
            fit = maximise_freely(problem, start, stopping, stable, simulation, local).asked_for(
                stable
            )
        elif simulation or stable:
            raise ModelError(
                "focus='simulation' and stable=True need all entries free; state a model with"
                " fixed entries as a GreyBox"
            )
        else:
            equations = problem.equations()
            fit = maximise_masked(equations, _likelier_start(equations), stopping)
        fit = problem.described(fit)
        fit = fit if simulation else beginning_with(model, fit)
    for warning in fit.warnings:
        warn(warning)
    return fit


def _likelier_start(equations: Equations) -> Values:
    """A free variance that starts at zero can make the data all but impossible."""
    given, values = equations.expect(equations.start), with_full_rank_noise(equations)
    other = equations.try_expect(values) if values else None
    return other.values if other and other.loglik > given.loglik else given.values


def maximise_freely(
    problem: Problem,
    model: LinearModel,
    stopping: Stopping,
    stable: bool | None = False,
    simulation: bool = False,
    local: bool = False,
) -> LinearFit:
    """Over the innovations form. The nearest maximum is in about the basis of the start."""
    criterion, form = searching(problem, model)
    criterion = replace(criterion, thorough=True, **stopping._asdict())
    T = whitening(form) if problem.initial != "diffuse" else np.eye(model.order)
    form = _with_noise_level(criterion, form.transformed(T))
    summit = criterion.refit(form, simulation, stable)
    if not local and not simulation:
        summit = escaped(criterion, summit, stable)
    summit = replace(summit, form=summit.form.transformed(np.linalg.inv(T)))
    fit = criterion.fit(summit, model.u_offset, estimator="Newton's method")
    if problem.initial == "shared" and not simulation:
        fit = with_any_noise(fit, stopping)
    if problem.data.timed:
        return fit
    return replace(
        fit, model=LinearModel.unchecked(**fit.model.fields() | {"dt": model.metadata.dt})
    )


def _with_noise_level(criterion: Criterion, form: Innovations) -> Innovations:
    """Scale the innovations up to the start's errors, if those are far larger."""
    if criterion.initial == "estimated" and criterion.signals.complete:
        return form  # there the covariance is always at its best value
    matrices = criterion.scaling.matrices(form.system, form.noise_cov, form.starts[0], "free")
    sample = criterion.data[:10_000]
    slope = (gradient(matrices, sample).noise_cov * matrices.noise_cov).sum()
    factor = 1 + 2 * slope / observed_values(sample)
    return replace(form, cov=form.cov * factor) if 10 < factor < np.inf else form


def searching(problem: Problem, model: LinearModel) -> tuple[Criterion, Innovations]:
    """The problem's likelihood over innovations forms, and the model as one of those."""
    data, initial, offsets = (
        problem.data,
        problem.initial,
        not problem.structure.held["y_offset"].any(),
    )
    # Without a constant drive, the centres must be the model's own offsets.
    scaling = Scaling.of(
        data,
        None if offsets and initial != "stationary" else model.u_offset,
        None if offsets else model.y_offset,
    )
    form = Innovations.from_noise(*scaling.standard(model), model.order, len(data.records))
    form = replace(form, starts=form.starts + model.x0, drifts=problem.drifts).with_drift_pole(1.0)
    regular = not isinstance(model.P0, str) and np.linalg.matrix_rank(model.P0) == model.order
    if initial == "shared" and regular:
        form = replace(form, shared=(model.x0, np.asarray(model.P0)))
    return Criterion(
        ScaledSignals(data, scaling), problem.inputs, initial, problem.feedthrough, offsets
    ), form


def whitening(form: Innovations) -> Array:
    """A basis in which all states show about equally in the outputs, so that damping is even."""
    n, seen = form.order, [form.C[:, : form.order]]
    A = form.plant / max(spectral_radius(form.plant), 1.0)
    for _ in range(4 * n):
        seen.append(seen[-1] @ A)
    stacked = np.vstack(seen)
    sizes = np.linalg.norm(stacked, axis=0)
    sizes[sizes == 0] = 1.0
    T = np.eye(len(form.A))
    T[:n, :n] = triangular_factor(np.vstack([stacked / sizes, 1e-3 * np.eye(n)])) * sizes
    return T


def beginning_with(model: LinearModel, fit: LinearFit) -> LinearFit:
    """Begin the history with the start as it was given, under its own initial law and noise."""
    history = np.array(fit.history["loglik"])
    try:
        given = loglik(model, fit.data)
    except ModelError:
        return fit
    if len(history) == 1 and np.isfinite(given) and given < history[0] - 1e-9 * abs(given):
        history = np.array([given, history[0]])
    elif len(history) > 1 and np.isfinite(given) and given <= history[1]:
        history[0] = given
    return replace(fit, _history={"loglik": frozen(history)})
