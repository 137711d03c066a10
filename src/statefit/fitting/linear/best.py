"""The best model for a record: its order, its starts, and the last climb."""

from dataclasses import replace

import numpy as np

from statefit.data.records import Record
from statefit.fitting.linear.criterion import Criterion, LocalMaximum
from statefit.fitting.linear.imputation import analyse
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.linear.masked_objective import with_any_noise
from statefit.fitting.linear.order_selection import (
    Choice,
    by_likelihood,
    by_simulation,
    noise_model,
    reconsidered,
    without_drift,
)
from statefit.fitting.linear.starts import Explorer, continued, simulated_best
from statefit.fitting.linear.subspace_analysis import SubspaceAnalysis
from statefit.optimise.levenberg_marquardt import Stopping
from statefit.states.kalman.predictor.likelihood import ScaledSignals

EXCERPT = 1_000_000
"""Samples on which choices are made, where there are many more."""


def _explore(
    criterion: Criterion, analysis: SubspaceAnalysis, simulation: bool, stable: bool | None
) -> tuple[Choice, LocalMaximum]:
    explorer = Explorer(criterion, analysis)
    try:
        return _settle(explorer, simulation, stable)
    except KeyboardInterrupt:
        # Between climbs; one that is under way catches it itself.
        order = analysis.request.order
        found = [s for size, s in explorer.found.items() if order in (None, size[0])]
        if not found:
            raise
        best = min(found, key=explorer.bic).cut_short()
        return Choice((best.form.order, best.form.drifts), {}, "the best so far"), best


def _settle(
    explorer: Explorer, simulation: bool, stable: bool | None
) -> tuple[Choice, LocalMaximum]:
    criterion, order = explorer.criterion, explorer.analyse.request.order
    choice = Choice((order, 0), {}, "given") if order else by_likelihood(explorer, stable)
    if choice.doubts_instability:
        summit = criterion.settle_stability(continued(explorer.found[choice.size], criterion), True)
    else:
        choice, summit = reconsidered(explorer, choice, explorer.best(choice.size))
        summit = criterion.settle_stability(summit, stable, explorer.stable.get(choice.size))
    if simulation and not summit.interrupted:
        stable = stable is not False and not summit.unstable
        steady = without_drift(explorer, summit)
        if order is None:
            simulating, simulated = by_simulation(steady, summit, stable)
            choice = replace(simulating, warnings=choice.warnings)
        else:
            simulated = simulated_best(steady, summit.form, stable)
        if not steady.interrupted:
            simulated = continued(simulated, steady.criterion, stable)
        explorer.interrupted = steady.interrupted or simulated.interrupted
        shaped = noise_model(explorer, simulated, summit.form, order is None)
        summit = criterion.with_noise_model(simulated, shaped)
    return choice, summit.cut_short() if explorer.interrupted else summit


def _explore_excerpts(
    criterion: Criterion, analysis: SubspaceAnalysis, simulation: bool, stable: bool | None
) -> tuple[Choice, LocalMaximum]:
    """Try orders and starts on parts of very long records, and only the winner on the whole."""
    size = EXCERPT // 8
    parts: list[Record] = []
    for single in criterion.data.each():
        count = -(-8 * len(single) // len(criterion.data))
        for first in np.linspace(0, max(len(single) - size, 0), count, dtype=int).tolist():
            parts += single[first : first + size].records
    excerpts = criterion.data.with_records(parts)
    request = replace(analysis.request, feedback=analysis.feedback)
    trial = replace(criterion, signals=ScaledSignals(excerpts, criterion.scaling))
    choice, summit = _explore(
        trial, analyse(excerpts, request, criterion.scaling), simulation, stable
    )
    form = replace(summit.form, starts=np.zeros((len(criterion.data.records), len(summit.form.A))))
    choice = replace(
        choice, reason=choice.reason + f", on {len(excerpts):,} samples" * bool(choice.scores)
    )
    whole = replace(criterion, max_iter=0) if summit.interrupted else criterion
    found = whole.refit(form, simulation, stable)
    return choice, found.cut_short() if summit.interrupted else found


def best_summit(
    criterion: Criterion, analysis: SubspaceAnalysis, simulation: bool, stable: bool | None
) -> tuple[Choice, LocalMaximum]:
    """At the order that the survey was asked for, or else at the best one."""
    order, long = (
        analysis.request.order,
        len(criterion.data) > 2 * EXCERPT and criterion.initial == "estimated",
    )
    explore = (
        _explore_excerpts if long and not (order and analysis.singles_out(order)) else _explore
    )
    return explore(criterion, analysis, simulation, stable)


def best_fit(
    criterion: Criterion, analysis: SubspaceAnalysis, simulation: bool, stable: bool | None
) -> LinearFit:
    """`best_summit` as a result, with the choices that led to it."""
    choice, summit = best_summit(criterion, analysis, simulation, stable)
    fit = criterion.fit(
        summit,
        estimator="least simulation error" if simulation else "maximum likelihood",
        notes=analysis.notes,
        warnings=analysis.warnings(choice.size[0]) + choice.warnings,
        singular_values=analysis.projection.singular_values,
        horizon=(analysis.past, analysis.future),
        order_scores=choice.scores,
        order_reason=choice.reason,
    )
    if criterion.initial == "shared" and not simulation:
        return with_any_noise(fit, Stopping(criterion.max_iter, criterion.tol, criterion.progress))
    return fit
