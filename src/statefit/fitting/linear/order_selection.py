"""Choosing the order, and whether the outputs' levels drift."""

import math
from dataclasses import dataclass, replace

import numpy as np

from statefit.errors import NumericalError
from statefit.fitting.linear.criterion import LocalMaximum
from statefit.fitting.linear.gaps import with_outputs
from statefit.fitting.linear.imputation import analyse
from statefit.fitting.linear.starts import Explorer, Size, continued
from statefit.numerics.recursions import spectral_radius
from statefit.states.kalman.predictor.innovations import Innovations
from statefit.states.kalman.predictor.likelihood import ScaledSignals
from statefit.states.kalman.smoother import smooth

_RUNNERS_UP = 4


@dataclass(frozen=True)
class Choice:
    """An order and a number of drifts, and why."""

    size: Size
    scores: dict[int, float]
    """By order, for the chosen number of drifts; lower is better."""
    reason: str
    warnings: tuple[str, ...] = ()
    doubts_instability: bool = False


def lowest(scores: dict[int, float], criterion: str) -> str:
    """The reason for a choice, with the margins to its neighbours."""
    best = min(scores, key=scores.__getitem__)
    near = [
        f"{score - scores[best]:+.1f} at {n}"
        for n, score in scores.items()
        if 0 < abs(n - best) <= 2
    ]
    return f"the lowest {criterion}" + (f" ({', '.join(near)})" if near else "")


def by_likelihood(explorer: Explorer, stable: bool | None) -> Choice:
    """Walk from the subspace method's order to a neighbour for as long as BIC improves."""
    analysis = explorer.analyse
    best: Size = (analysis.likely_order, 0)
    explorer.attempt(analysis.start(best[0]))
    tried, doubted = {best}, stable is False or not analysis.feedback

    def bic(size: Size) -> float:
        return explorer.bic(explorer.found[size]) if size in explorer.found else math.inf

    while not explorer.interrupted:
        if not doubted and best in explorer.found and explorer.found[best].unstable:
            doubted = True
            if choice := before_instability(explorer, best[0]):
                return choice
        fresh = next((size for size in _neighbours(explorer, best) if size not in tried), None)
        if fresh is None:
            break
        tried.add(fresh)
        explorer.attempt(_start(explorer, fresh, best))
        best = min(tried, key=bic)
    scores = {n: bic((n, drifts)) for n, drifts in sorted(tried) if drifts == best[1]}
    return Choice(best, scores, lowest(scores, "BIC"))


def reconsidered(
    explorer: Explorer, choice: Choice, summit: LocalMaximum
) -> tuple[Choice, LocalMaximum]:
    """If the last climb ends with a predictor that never forgets, runners-up get theirs too."""
    criterion, best = explorer.criterion, summit
    if explorer.merit(summit) > summit.value - 1:
        return choice, summit
    others = [found for size, found in explorer.found.items() if size != choice.size]
    for other in sorted(others, key=explorer.bic)[:_RUNNERS_UP]:
        if explorer.bic(other) < explorer.bic(best) and not explorer.interrupted:
            other = continued(other, criterion)
            explorer.interrupted, best = other.interrupted, min(best, other, key=explorer.bic)
    if best is summit:
        return choice, summit
    size = best.form.order, best.form.drifts
    tried = sorted((explorer.found | {choice.size: summit, size: best}).items())
    scores = {n: explorer.bic(found) for (n, drifts), found in tried if drifts == size[1]}
    reason = "the lowest BIC, with a price on predictors that never forget"
    return Choice(size, scores, reason), best


def _neighbours(explorer: Explorer, size: Size) -> list[Size]:
    # Poles come in pairs, so one order that does not help says little about the next.
    (n, drifts), criterion = size, explorer.criterion
    near = [(n - 1, drifts), (n + 1, drifts), (n - 2, drifts), (n + 2, drifts)]
    if size in explorer.found and criterion.may_drift(form := explorer.found[size].form):
        slow = spectral_radius(form.plant) > 1 - 50 / criterion.signals.longest
        if slow or explorer.errors(form).wander > 0.2:
            near = [(n, drifts + 1), (n - 1, drifts + 1), *near]
    near += [(n, drifts - 1)] * (drifts > 0)
    return [
        s for s in near if 0 < s[0] <= explorer.analyse.highest_order and criterion.affords(sum(s))
    ]


def _start(explorer: Explorer, size: Size, best: Size) -> Innovations:
    """The subspace model, or for a new drift the fit without it."""
    (n, drifts), found = size, explorer.found
    if drifts == 0:
        return explorer.analyse.start(n)
    if drifts == best[1]:
        return explorer.analyse.start(n).with_drifts_of(found[best].form)
    if (n, drifts - 1) not in found:
        explorer.attempt(_start(explorer, (n, drifts - 1), best))
    fewer = found[n, drifts - 1].form if (n, drifts - 1) in found else explorer.analyse.start(n)
    return explorer.errors(fewer.invertible()).with_drift()


def before_instability(explorer: Explorer, order: int) -> Choice | None:
    """Under feedback, tell a plant's own unstable pole from one that misfit brings.

    A real one dominates, and shows at low orders. A feedthrough or a nonlinearity that the model
    lacks can also be mimicked by unstable poles, but only at high orders, none of which stands out.
    """
    if explorer.analyse.singles_out(order):
        return None
    misses = {}
    for n in range(1, order + 1):
        explorer.attempt(explorer.analyse.start(n))
        summit = explorer.found.get((n, 0))
        if summit is None:
            return None
        if spectral_radius(summit.form.plant) > 1 + 1 / explorer.criterion.signals.longest:
            break
        misses[n] = float(explorer.errors(summit.form.output_error()).errors.std(0).mean())
    else:
        return None
    if len(misses) < 4 or min(misses.values()) > 0.5:
        return None
    best = min(misses, key=misses.__getitem__)
    warning = (
        f"orders from {n} on are likelier but unstable, while the lower ones are stable and"
        " simulate the record. Under feedback that suggests a feedthrough or a nonlinearity rather"
        " than an unstable plant; try feedthrough=True, or stable=False if the plant is unstable"
    )
    reason = f"the best simulation of the stable orders 1 to {n - 1}"
    return Choice((best, 0), {}, reason, (warning,), doubts_instability=True)


def by_simulation(
    explorer: Explorer, likeliest: LocalMaximum, stable: bool
) -> tuple[Choice, LocalMaximum]:
    """The order with the lowest AIC of the simulation error, up to that of the likeliest model.

    Correlated errors count as the fewer independent ones that they are worth.
    """
    criterion, form = explorer.criterion, likeliest.form
    worth = len(criterion.data) / float(np.mean(explorer.errors(form.output_error()).persistence))
    per_state = (criterion.data.n_outputs + len(criterion.inputs)) * 2
    # A mode much slower than any that the likelihood asks for is tracing a drift of the noise.
    slowest = max(
        1 - 10 / criterion.signals.longest, 1 - (1 - spectral_radius(form.plant)) / 3 + 1e-6
    )
    scores: dict[int, float] = {}
    summits: dict[int, LocalMaximum] = {}
    for n in range(1, form.order + 1):
        known = form if n == form.order else explorer.analyse.start(n)
        try:
            summits[n] = explorer.scout.simulate(known, stable)
        except NumericalError:
            if n == form.order and not summits:
                raise
            continue
        scores[n] = n * per_state - 2 * summits[n].value * worth / len(criterion.data)
        if spectral_radius(summits[n].form.A) > slowest:
            scores[n] = math.inf
        best = min(scores, key=scores.__getitem__)
        explorer.interrupted = summits[n].interrupted
        if explorer.interrupted or (n >= best + 4 and math.isfinite(scores[best])):
            break
    if math.isinf(scores[best]):
        best = max(summits, key=lambda n: summits[n].value)
    scores = {n: score for n, score in scores.items() if math.isfinite(score)} or {best: 0.0}
    reason = lowest(scores, "AIC of the simulation error")
    return Choice((best, 0), scores, reason), summits[best]


def noise_model(
    explorer: Explorer, simulated: LocalMaximum, likeliest: Innovations, drifts: bool
) -> LocalMaximum:
    """For what a simulation leaves; with `drifts`, further ones for as long as they improve BIC."""
    criterion = (
        replace(explorer.criterion, max_iter=0) if explorer.interrupted else explorer.criterion
    )
    best = criterion.shape_noise(simulated.form.with_drifts_of(likeliest).with_cautious_gain())
    while drifts and criterion.may_drift(best.form) and not explorer.interrupted:
        more = criterion.shape_noise(explorer.errors(best.form).with_drift())
        if not criterion.bic(more) < criterion.bic(best):
            break
        best = more
    return best


def without_drift(explorer: Explorer, likeliest: LocalMaximum) -> Explorer:
    """On the outputs less their estimated drift, which a simulation would blame on the inputs."""
    criterion, form = explorer.criterion, likeliest.form
    if not form.drifts or criterion.data.stored:
        return explorer
    matrices = criterion.scaling.matrices(form.system, form.noise_cov, form.starts[0], "free")
    shows, outputs = matrices.theta[0, len(form.A) :, form.order : len(form.A)], []
    for record, states in zip(
        criterion.data.records, smooth(matrices, criterion.data), strict=True
    ):
        outputs.append(record.y - states.mean[:, form.order :] @ shows.T)
    steady = with_outputs(criterion.data, outputs)
    analysis = analyse(steady, explorer.analyse.request, criterion.scaling)
    return Explorer(replace(criterion, signals=ScaledSignals(steady, criterion.scaling)), analysis)
