"""`identify`: from data to a maximum-likelihood linear model, in one call."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from statefit.data.records import as_data
from statefit.errors import StatefitWarning, warn
from statefit.fitting.em import em
from statefit.fitting.leading_gaps import from_first_measurement, starts_diffuse
from statefit.fitting.linear.best import best_fit
from statefit.fitting.linear.criterion import Criterion, check_focus
from statefit.fitting.linear.delay_estimation import chosen_delays, with_delays
from statefit.fitting.linear.delays import delayed
from statefit.fitting.linear.imputation import analyse
from statefit.fitting.linear.initial import choose_initial
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.linear.order_selection import lowest
from statefit.fitting.linear.request import Request, check_choice
from statefit.fitting.linear.subspace_analysis import SubspaceAnalysis
from statefit.fitting.subspace import fit_at_order
from statefit.numerics.lapack import one_blas_thread
from statefit.optimise.levenberg_marquardt import TOLERANCE, check_stopping
from statefit.optimise.progress import Progress
from statefit.states.kalman.fast.collapsing import is_many
from statefit.states.kalman.predictor.long_records import condensed


def identify(
    data: Any,
    order: int | None = None,
    *,
    focus: str = "prediction",
    feedthrough: bool | None = None,
    stable: bool | None = None,
    initial: str | None = None,
    offsets: bool = True,
    horizon: int | tuple[int | None, int | None] | None = None,
    delays: int | Sequence[int] | str | None = None,
    max_iter: int = 500,
    tol: float = TOLERANCE,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> LinearFit:
    """Fit a linear model: subspace starts, then Newton's method to the likelihood's maximum.

    order        by default, the one with the lowest BIC
    focus        "prediction" is maximum likelihood; "simulation" minimises the simulation error
    feedthrough  whether D is estimated; by default it is, unless the data show feedback
    stable       True holds the poles on or inside the unit circle and False leaves them free; by
                 default a model is unstable only where a likelihood-ratio test says so
    initial      "estimated" fits each record's first state, "shared" fits one law x0, P0 for all;
                 also "stationary" or "diffuse". By default estimated, or shared by many records
    offsets      False takes the signals to be deviations from zero
    horizon      of the subspace step: one length, or (past, future)
    delays       of the inputs, in samples, or "auto"
    tol          the gain in log-likelihood that is not worth another step
    progress     by default a progress line appears after a few seconds
    executor     reads long records in parts, in other processes or on a cluster
    """
    data, request = as_data(data), Request.of(order, horizon, None, feedthrough, offsets)
    simulation, stable = check_focus(focus), check_choice(stable, "stable")
    check_stopping(max_iter, tol)
    data, left_out = from_first_measurement(data, starts_diffuse(None, initial))
    with one_blas_thread(), Progress("identify", progress) as bar:
        condensed(data, executor)
        lags = chosen_delays(delays, data, request)
        # An input that was applied earlier cannot be a reaction to the present output.
        if lags and all(lags) and feedthrough is None:
            request = replace(request, feedthrough=True)
        shifted = delayed(data, lags) if lags and any(lags) else data
        analysis = analyse(shifted, request)
        initial = choose_initial(initial, data, request.order or analysis.likely_order)
        criterion = replace(
            Criterion.of(shifted, analysis, initial), max_iter=max_iter, tol=tol, progress=bar
        )
        if simulation or criterion.affords(request.order or analysis.likely_order):
            fit = best_fit(criterion, analysis, simulation, stable).asked_for(stable)
        else:
            fit = _by_em(criterion, analysis, stable, progress)
        fit = fit if lags is None else with_delays(fit, data, lags)
    for warning in fit.warnings:
        warn(warning)
    return fit.noting(left_out)


def _by_em(
    criterion: Criterion, analysis: SubspaceAnalysis, stable: bool | None, progress: bool | None
) -> LinearFit:
    """For models too large for Newton's method. Many outputs get independent noise."""
    order = analysis.request.order or analysis.likely_order
    wide = is_many(criterion.data.n_outputs, order)
    note = "the model is too large for Newton's method" + "; R is diagonal and S is zero" * wide

    def refined(order: int) -> LinearFit:
        start = fit_at_order(criterion.data, analysis, order, stable)
        choices: dict[str, Any] = {
            "feedthrough": criterion.feedthrough,
            "offsets": criterion.offsets,
        }
        choices |= {"initial": criterion.initial, "diagonal": "R" if wide else None}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", StatefitWarning)  # the start has them all
            fit = em(
                start.model,
                criterion.data,
                max_iter=criterion.max_iter,
                progress=progress,
                **choices,
            )
        kept = {name: getattr(start, name) for name in ("singular_values", "horizon", "warnings")}
        if stable and abs(fit.poles[0]) > 1:
            kept["warnings"] += ("EM cannot hold poles within the unit circle, and has left it",)
        return replace(fit, notes=(*start.notes, note), **kept)

    best = refined(order)
    if analysis.request.order:
        return best
    # With diagonal R, whatever the outputs have in common takes states, so the order can only rise.
    scores = {order: best.bic}
    while order == best.order and order < analysis.highest_order and not best.interrupted:
        fit = refined(order := order + 1)
        scores[order] = fit.bic
        best = fit if fit.bic < best.bic or fit.interrupted else best
    return replace(best, order_scores=scores, order_reason=lowest(scores, "BIC"))
