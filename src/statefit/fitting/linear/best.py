"""The best model for a record: its order, its starts, and the last climb."""

from dataclasses import replace

import numpy as np

from statefit.data.records import Record
from statefit.fitting.linear.constrained import with_any_noise
from statefit.fitting.linear.order import (
    Choice,
    by_likelihood,
    by_simulation,
    noise_model,
    reconsidered,
    without_drift,
)
from statefit.fitting.linear.predictor import Signals
from statefit.fitting.linear.result import LinearFit
from statefit.fitting.linear.search import Search, Summit
from statefit.fitting.linear.starts import Explorer, continued, simulated_best
from statefit.fitting.linear.survey import Survey
from statefit.fitting.linear.surveying import survey
from statefit.optimise.levenberg_marquardt import Stopping

EXCERPT = 1_000_000
"""Samples on which choices are made, where there are many more."""


def _explore(
    search: Search, look: Survey, simulation: bool, stable: bool | None
) -> tuple[Choice, Summit]:
    explorer = Explorer(search, look)
    try:
        return _settle(explorer, simulation, stable)
    except KeyboardInterrupt:
        # Between climbs; one that is under way catches it itself.
        order = look.request.order
        found = [s for size, s in explorer.found.items() if order in (None, size[0])]
        if not found:
            raise
        best = min(found, key=explorer.bic).cut_short()
        return Choice((best.form.order, best.form.drifts), {}, "the best so far"), best


def _settle(explorer: Explorer, simulation: bool, stable: bool | None) -> tuple[Choice, Summit]:
    search, order = explorer.search, explorer.survey.request.order
    choice = Choice((order, 0), {}, "given") if order else by_likelihood(explorer, stable)
    if choice.doubts_instability:
        summit = search.settle_stability(continued(explorer.found[choice.size], search), True)
    else:
        choice, summit = reconsidered(explorer, choice, explorer.best(choice.size))
        summit = search.settle_stability(summit, stable, explorer.stable.get(choice.size))
    if simulation and not summit.interrupted:
        stable = stable is not False and not summit.unstable
        steady = without_drift(explorer, summit)
        if order is None:
            simulating, simulated = by_simulation(steady, summit, stable)
            choice = replace(simulating, warnings=choice.warnings)
        else:
            simulated = simulated_best(steady, summit.form, stable)
        if not steady.interrupted:
            simulated = continued(simulated, steady.search, stable)
        explorer.interrupted = steady.interrupted or simulated.interrupted
        shaped = noise_model(explorer, simulated, summit.form, order is None)
        summit = search.with_noise_model(simulated, shaped)
    return choice, summit.cut_short() if explorer.interrupted else summit


def _explore_excerpts(
    search: Search, look: Survey, simulation: bool, stable: bool | None
) -> tuple[Choice, Summit]:
    """Try orders and starts on parts of very long records, and only the winner on the whole."""
    size = EXCERPT // 8
    parts: list[Record] = []
    for single in search.data.each():
        count = -(-8 * len(single) // len(search.data))
        for first in np.linspace(0, max(len(single) - size, 0), count, dtype=int).tolist():
            parts += single[first : first + size].records
    excerpts = search.data.with_records(parts)
    request = replace(look.request, feedback=look.feedback)
    trial = replace(search, signals=Signals(excerpts, search.units))
    choice, summit = _explore(trial, survey(excerpts, request, search.units), simulation, stable)
    form = replace(summit.form, starts=np.zeros((len(search.data.records), len(summit.form.A))))
    choice = replace(
        choice, reason=choice.reason + f", on {len(excerpts):,} samples" * bool(choice.scores)
    )
    whole = replace(search, max_iter=0) if summit.interrupted else search
    found = whole.refit(form, simulation, stable)
    return choice, found.cut_short() if summit.interrupted else found


def best_summit(
    search: Search, look: Survey, simulation: bool, stable: bool | None
) -> tuple[Choice, Summit]:
    """At the order that the survey was asked for, or else at the best one."""
    order, long = look.request.order, len(search.data) > 2 * EXCERPT and search.law == "estimated"
    explore = _explore_excerpts if long and not (order and look.singles_out(order)) else _explore
    return explore(search, look, simulation, stable)


def best_fit(search: Search, look: Survey, simulation: bool, stable: bool | None) -> LinearFit:
    """`best_summit` as a result, with the choices that led to it."""
    choice, summit = best_summit(search, look, simulation, stable)
    fit = search.fit(
        summit,
        estimator="least simulation error" if simulation else "maximum likelihood",
        notes=look.notes,
        warnings=look.warnings(choice.size[0]) + choice.warnings,
        singular_values=look.projection.singular_values,
        horizon=(look.past, look.future),
        order_scores=choice.scores,
        order_reason=choice.reason,
    )
    if search.law == "shared" and not simulation:
        return with_any_noise(fit, Stopping(search.max_iter, search.tol, search.progress))
    return fit
