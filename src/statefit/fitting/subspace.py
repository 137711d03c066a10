"""`subspace`: a linear model from one factorisation, with no iteration."""

from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from statefit.data.records import Data, as_data
from statefit.errors import ModelError, NumericalError, warn
from statefit.fitting.linear.criterion import Criterion
from statefit.fitting.linear.imputation import analyse
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.linear.order_selection import Choice, before_instability
from statefit.fitting.linear.request import Request, check_choice
from statefit.fitting.linear.starts import Explorer
from statefit.fitting.linear.subspace_analysis import SubspaceAnalysis
from statefit.numerics.lapack import one_blas_thread
from statefit.numerics.recursions import spectral_radius
from statefit.optimise.result import Status
from statefit.states.arguments import check_count
from statefit.states.kalman.predictor.innovations import EDGE, Innovations
from statefit.states.kalman.predictor.long_records import condensed
from statefit.states.subspace.projection import innovations_form
from statefit.states.verbs import loglik


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SubspaceFit(LinearFit):
    """The result of `subspace`, which keeps its factorisation for other orders."""

    _survey: SubspaceAnalysis | None = field(default=None, metadata={"saved": False})

    def at_order(self, order: int | None, stable: bool | None = None) -> "SubspaceFit":
        """The model of another order, or with None of the best, from the same factorisation."""
        if self._survey is None or self.data is None:
            raise ModelError("the factorisation is not saved with a fit; run subspace again")
        order = None if order is None else check_count(order, "order")
        with one_blas_thread():
            return fit_at_order(self.data, self._survey, order, check_choice(stable, "stable"))


def subspace(
    data: Any,
    order: int | None = None,
    *,
    horizon: int | tuple[int | None, int | None] | None = None,
    weighting: Any = None,
    feedthrough: bool | None = None,
    stable: bool | None = None,
    offsets: bool = True,
    executor: Executor | None = None,
) -> SubspaceFit:
    """Estimate states from the past's projection on the future, then regress for the matrices.

    `horizon` is one length, or (past, future). `weighting` is "cca", "n4sid", "moesp", "ssarx", or
    matrices (Wf, Wp); by default "cca", or "ssarx" under feedback, where only that is consistent.
    See `identify` for the other options. The model is in innovations form.
    """
    data, request = as_data(data), Request.of(order, horizon, weighting, feedthrough, offsets)
    stable = check_choice(stable, "stable")
    if executor is not None:
        condensed(data, executor)
    # BLAS keeps small matrices to one thread by itself, and switching takes a tenth of their time.
    window = (request.past or 64) + (request.future or 64)
    small = window * (data.n_inputs + data.n_outputs) < 64
    with nullcontext() if small else one_blas_thread():
        fit = fit_at_order(data, analyse(data, request), request.order, stable)
    for warning in fit.warnings:
        warn(warning)
    return fit


def fit_at_order(
    data: Data, analysis: SubspaceAnalysis, order: int | None, stable: bool | None
) -> SubspaceFit:
    """The survey's model of this order, or with None of the best."""
    projection, criterion = analysis.projection, Criterion.of(data, analysis)
    choice = (
        Choice((order, 0), {}, "given") if order else _choose_order(criterion, analysis, stable)
    )
    order = choice.size[0]
    if order > projection.highest_order:
        raise ModelError(
            f"these horizons and weights give at most order {projection.highest_order},"
            f" not {order}; raise horizon="
        )
    form, notes = analysis.start(order), analysis.notes
    unwanted = stable is not False and form.unstable
    if unwanted and (stable or choice.doubts_instability or not _surely_unstable(criterion, form)):
        form = _stabilised(analysis, order)
        notes += ("the regression was regularised until its poles lay within the unit circle",)
    model, _ = analysis.scaling.model(form.system, form.noise_cov, None, "estimated", data)
    name = analysis.weighting.upper() if isinstance(analysis.weighting, str) else "given"
    return SubspaceFit(
        model=model,
        estimator=f"a subspace method with {name} weights",
        status=Status.CONVERGED,
        message="the method does not iterate; newton or em can raise the likelihood further",
        n_params=criterion.n_params(form),
        data=data,
        n_observed=int(criterion.signals.observed.sum()),
        _loglik=partial(loglik, model, data),
        notes=notes,
        warnings=analysis.warnings(order) + choice.warnings,
        options={"feedthrough": analysis.feedthrough, "offsets": analysis.request.offsets},
        feedthrough=analysis.feedthrough and data.n_inputs > 0,
        singular_values=projection.singular_values,
        horizon=(analysis.past, analysis.future),
        _survey=analysis,
        order_scores=choice.scores,
        order_reason=choice.reason,
    ).asked_for(stable)


def _choose_order(criterion: Criterion, analysis: SubspaceAnalysis, stable: bool | None) -> Choice:
    """By BIC, unless that brings an instability which `identify` would doubt too."""
    order, scores = analysis.likely_order, analysis.order_scores
    doubtful = stable is not False and analysis.feedback and criterion.affords(order)
    doubtful = doubtful and analysis.start(order).unstable
    if doubtful and (choice := before_instability(Explorer(criterion, analysis), order)):
        return choice
    return Choice((order, 0), scores, f"the lowest BIC of orders 1 to {max(scores)}")


def _surely_unstable(criterion: Criterion, form: Innovations) -> bool:
    """By the likelihood-ratio test that `identify` uses."""
    criterion = replace(criterion, tol=0.1, max_iter=30)
    try:
        return criterion.settle_stability(criterion.climb(form), None).unstable
    except (ModelError, NumericalError):
        return True


def _stabilised(analysis: SubspaceAnalysis, order: int) -> Innovations:
    """The state regression with the least ridge on A that makes it stable (Van Gestel et al.)."""
    statistics, free = analysis.projection.statistics(order), analysis.projection.free(order)
    plain = Innovations.of(*innovations_form(statistics, free, order), 1)
    ridge = np.diag(statistics.zz.diagonal() * (np.arange(len(statistics.zz)) < order))
    for strength in np.geomspace(1e-8, 1e4, 121):
        theta = innovations_form(
            replace(statistics, zz=statistics.zz + strength * ridge), free, order
        )[0]
        if spectral_radius(theta[:order, :order]) <= EDGE:
            break
    plain.system[:order] = theta[:order]
    return plain
