"""Choosing the order, the drifts and the feedthrough, in a bounded number of short optimisations.

The subspace models rank the orders. From the best, the search moves to a neighbouring structure for
as long as BIC improves. A neighbour whose Newton step predicts little of the gain that it needs is
dropped at once, which is a score test.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from statefit.errors import NumericalError
from statefit.fitting.linear.criterion import Criterion, LocalMaximum, is_affordable
from statefit.fitting.linear.gaps import has_few_gaps
from statefit.fitting.linear.neighbours import Neighbours
from statefit.fitting.linear.subspace_analysis import SubspaceAnalysis
from statefit.numerics.factors import inverse_root
from statefit.optimise.multistart import multistart
from statefit.optimise.result import Interruption
from statefit.states.kalman.predictor.innovations import Innovations
from statefit.states.kalman.predictor.likelihood import ScaledSignals

_PARAMETERS = 150
"""The search may take as many steps as fits with about this many parameters in all."""
EXCERPT = 1_000_000
"""Samples on which structures are compared, where there are many more."""
_WORK = 4e8
"""About the arithmetic, per iteration and summed over starts, that further starts may cost."""
_HOPELESS = 5
_SLOW = 30
"""A mode is slow if the record lasts fewer of its time constants."""
_FEEDTHROUGH_ALARM = 0.01


class Size(NamedTuple):
    order: int
    drifts: int


@dataclass(frozen=True, eq=False)
class Selection:
    criterion: Criterion
    maximum: LocalMaximum
    scores: dict[int, float]
    """By order, for the chosen number of drifts; lower is better."""
    reason: str


def lowest(scores: dict[int, float], criterion: str) -> str:
    """The reason for a choice, with the margins to its neighbours."""
    best = min(scores, key=scores.__getitem__)
    near = [
        f"{score - scores[best]:+.1f} at {n}"
        for n, score in scores.items()
        if 0 < abs(n - best) <= 2
    ]
    return f"the lowest {criterion}" + (f" ({', '.join(near)})" if near else "")


def select(
    criterion: Criterion, analysis: SubspaceAnalysis, stable: bool | None, drifts: int | None
) -> Selection:
    """At the order that the analysis was asked for, if any; `drifts` may be a given number too."""
    stand_in = _stand_in(criterion, analysis)
    search = _Search(stand_in or criterion, analysis, stable, drifts)
    with Interruption() as stop:
        search.run()
        search.finish(criterion)
    if stop.happened and not search.found:
        raise KeyboardInterrupt
    best = search.final or search.found[search.best]
    if stand_in and not search.final:
        best = criterion.roughly(0, 0.0).solve(criterion.restarted(best.form), False)
    best = best.as_interrupted() if stop.happened else best
    criterion = replace(criterion, feedthrough=search.feedthrough)
    if analysis.request.order:
        return Selection(criterion, best, {}, "given")
    return Selection(criterion, best, search.scores, lowest(search.scores, "BIC"))


def _stand_in(criterion: Criterion, analysis: SubspaceAnalysis) -> Criterion | None:
    """On data that compare structures as well, for less: an excerpt, or with a few gaps filled."""
    data, signals = criterion.data, criterion.signals
    if data.n_samples > 2 * EXCERPT:
        records = data.records[:: -(-len(data.records) // 8)]
        data = data.with_records(records)[: EXCERPT // len(records)]
    elif signals.complete or not has_few_gaps(data) or analysis.request.season:
        return None
    else:
        data = analysis.data
    return replace(criterion, signals=ScaledSignals(data, criterion.scaling))


class _Search:
    """Keeps the best maximum found for each size. Ctrl-C passes through it, and leaves those."""

    def __init__(
        self,
        criterion: Criterion,
        analysis: SubspaceAnalysis,
        stable: bool | None,
        drifts: int | None,
    ) -> None:
        self.criterion, self.analysis, self.stable = criterion, analysis, stable
        self.order, self.drifts = analysis.request.order, drifts
        self.found: dict[Size, LocalMaximum] = {}
        self.finished: LocalMaximum | None = None
        self.final: LocalMaximum | None = None
        self._bics: dict[LocalMaximum | Innovations, float] = {}
        self.feedthrough = criterion.feedthrough
        self.presumed = 0
        """Drifts that the data must reject, rather than prove."""
        self._neighbours: dict[Innovations, Neighbours] = {}
        self.steps = 5 * (1 if criterion.signals.complete else 2) if criterion.early else 40
        """Of each rough optimisation."""

    def run(self) -> None:
        first = self.subspace_start(self.order or self.analysis.likely_order, None)
        for _ in range(self.drifts or 0):
            first = self.neighbours(first.invertible()).with_drift()
        # Often nothing else comes close, and then this is the whole fit.
        limited = replace(self.criterion, stopping=self.criterion.roughly(self.steps, 0).stopping)
        self.keep(maximum := limited.solve(first, self.stable))
        self.finished = maximum if maximum.converged else None
        self.presumed = _presumed_drifts(self.criterion, self.found[self.best].form)
        if self.order and self.is_doubtful():
            self.try_other_starts()
        # A form too degenerate to have neighbours stays as it is.
        with suppress(np.linalg.LinAlgError):
            self.walk()
        if not self.order and not self.criterion.early and self.is_doubtful():
            self.try_other_starts()

    @property
    def best(self) -> Size:
        allowed = [size for size in self.found if self.order in (None, size.order)]
        return min(allowed, key=lambda size: self.bic(self.found[size]))

    def price(self, form: Innovations) -> float:
        """BIC's for the plant and its first state, and AIC's for further records' first states.

        A drift's variance lies on a boundary, where neither applies. It pays the critical value of
        its test, measured without drift by `benchmarks.decisions`.
        """
        criterion, (n, _, p), total = self.criterion, form.sizes, self.criterion.n_observed
        counted = criterion.n_params(form.output_error()) - form.order * self.further_starts
        starts = n * self.further_starts
        # The correction of Hurvich and Tsai (1989), for few values to a parameter.
        crowding = 2 * (counted + starts) ** 2 / max(total - counted - starts - 1, 1)
        tests = sum(-8 if r < self.presumed else 3 + 6.5 * (p - 1 - r) for r in range(form.drifts))
        return counted * math.log(len(criterion.data)) + 2 * starts + crowding + tests

    @property
    def further_starts(self) -> int:
        each = self.criterion.initial not in ("shared", "stationary")
        return each * (len(self.criterion.data.records) - 1)

    def bic(self, maximum: LocalMaximum) -> float:
        if maximum not in self._bics:
            self._bics[maximum] = self.price(maximum.form) - 2 * maximum.loglik
        return self._bics[maximum]

    @property
    def scores(self) -> dict[int, float]:
        sizes = (size for size in sorted(self.found) if size.drifts == self.best.drifts)
        return {size.order: self.bic(self.found[size]) for size in sizes}

    def keep(self, maximum: LocalMaximum) -> None:
        size = Size(maximum.form.order, maximum.form.drifts)
        if size not in self.found or maximum.loglik > self.found[size].loglik + 1e-3:
            self.found[size] = maximum
        if maximum.interrupted:
            raise KeyboardInterrupt

    def settle(self, maximum: LocalMaximum) -> None:
        self.final = maximum
        if maximum.interrupted:
            raise KeyboardInterrupt

    def neighbours(self, form: Innovations) -> Neighbours:
        if form not in self._neighbours:
            self._neighbours[form] = Neighbours.on(self.criterion.signals, form)
        return self._neighbours[form]

    def subspace_start(self, order: int, like: Innovations | None) -> Innovations:
        start = self.criterion.restarted(self.analysis.start(order))
        return (
            self.analysis.with_season(start) if like is None else start.with_disturbances_of(like)
        )

    def moves(self, tried: set[Size]) -> Iterator[Innovations]:
        """A start for each untried neighbour of the best structure.

        Poles come in pairs, so one order that does not help says little about the next.
        """
        (n, drifts), form = self.best, self.found[self.best].form
        criterion, spare, near = self.criterion, form.sizes[2] - drifts, self.neighbours(form)
        if self.drifts is None and spare:
            # Slow poles of the plant may have taken the drifts' place.
            slow = (
                abs(1 - np.linalg.eigvals(form.plant)) < _SLOW / criterion.signals.longest
            ).sum()
            counts = () if self.order else range(1, min(slow, spare, n - 1) + 1)
            starts = filter(None, map(near.with_slow_modes_as_drifts, counts))
            if start := min(starts, key=self.start_bic, default=None):
                yield start
            # White errors stray this far one time in five. On a long record, where a try costs
            # more and any drift of note shows plainly, it is one in thirty.
            straying = (0.1 + 0.14 * spare) * (1 if criterion.n_observed < 10_000 else 1.7)
            if Size(n, drifts + 1) not in tried and (slow or near.kpss > straying):
                yield near.with_drift()
        for order in () if self.order else (n - 1, n + 1, n - 2, n + 2):
            if (order == n + 2 and not self.may_lack_fit()) or (
                order == n - 2 and Size(n - 1, drifts) not in self.found
            ):
                continue
            possible = 0 < order <= self.analysis.highest_order
            if (
                possible
                and Size(order, drifts) not in tried
                and is_affordable(order, criterion.data)
            ):
                grow = near.with_real_pole if order == n + 1 else near.with_pole_pair
                moved = grow(1)[0] if order > n else near.truncated(order)
                yield min(moved, self.subspace_start(order, form), key=self.start_bic)
        if self.drifts is None and drifts and Size(n, drifts - 1) not in tried:
            yield form.without_last_drift()

    def start_bic(self, start: Innovations) -> float:
        if start not in self._bics:
            self._bics[start] = self.price(start) - 2 * self.criterion.start_loglik(start)
        return self._bics[start]

    def walk(self) -> None:
        tried, parameters = {self.best}, self.criterion.n_dynamic(self.found[self.best].form)
        left = self.steps * float(np.clip(_PARAMETERS / parameters, 1.5, 12))
        while left > 0:
            before = self.best
            for start in self.moves(tried):
                tried.add(Size(start.order, start.drifts))
                left -= self.try_start(start)
                if left <= 0 or self.best != before:
                    break
            else:
                return

    def try_start(self, start: Innovations) -> int:
        """Returns about how many Newton steps that took."""
        try:
            lacking = 0.5 * (self.start_bic(start) - self.bic(self.found[self.best]))
            # Truncation leaves the other states about as they should be.
            if start.order < self.best.order and start.drifts == self.best.drifts:
                if (
                    lacking > _HOPELESS * self.criterion.n_dynamic(start)
                    and not self.may_lack_fit()
                ):
                    return 0
            # A Newton step says little of a drift near its boundary, or from a curvature that
            # ignores gaps.
            growing = start.order == self.best.order and start.drifts > self.best.drifts
            tol = lacking / 6 if self.criterion.signals.complete and not growing else 0.0
            rough = self.criterion.roughly(self.steps, max(tol, 0.1))
            maximum = replace(rough, early=rough.early and not growing).solve(start, self.stable)
        except (NumericalError, np.linalg.LinAlgError):
            return 1  # that structure has no likelihood here, and so is not the best
        self.keep(maximum)
        return len(maximum.values)

    def is_doubtful(self) -> bool:
        """Whether other starts may lead to a maximum that is worth their cost."""
        best = self.found[self.best]
        if best.converged and self.analysis.singles_out(best.form.order):
            return False
        return self.may_lack_fit()

    def may_lack_fit(self) -> bool:
        """A model that AIC prefers to the best ARX model has left little to find."""
        best, criterion = self.found[self.best], self.criterion
        if not (criterion.early and criterion.signals.complete):
            return True
        return self.analysis.arx_aic < 2 * (criterion.n_params(best.form) - best.loglik)

    def other_starts(self) -> Iterator[Innovations]:
        """A weak mode is easily misplaced: try other weights and horizons, and other places."""
        (order, drifts), like = self.best, self.found[self.best].form
        data = self.criterion.data
        width = order + data.n_inputs + data.n_outputs
        work = len(data) * order * width**2 + ((order + data.n_outputs) * width) ** 3 / 3
        each = min(1 + int(_WORK / work), 2 if self.criterion.early else 6)
        for start in list(self.analysis.other_starts(order, each)):
            yield self.criterion.restarted(start).with_disturbances_of(like)
        rough = self.criterion.roughly(self.steps, 0.02)
        for fewer, grow in ((1, Neighbours.with_real_pole), (2, Neighbours.with_pole_pair)):
            if order > fewer:
                if (smaller := Size(order - fewer, drifts)) not in self.found:
                    self.keep(rough.solve(self.subspace_start(smaller.order, like), self.stable))
                yield from grow(self.neighbours(self.found[smaller].form), each)

    def try_other_starts(self) -> None:
        rough = self.criterion.roughly(self.steps, 0.02)
        try:
            starts = list(self.other_starts())
            found = multistart(lambda form: rough.solve(form, self.stable), starts, _loglik)
        except (NumericalError, np.linalg.LinAlgError):
            return
        self.keep(found.best)

    def finish(self, criterion: Criterion) -> None:
        """On the data themselves, and to the full tolerance."""
        maximum = rough = self.found[self.best]
        if rough is not self.finished or criterion is not self.criterion:
            rest = replace(criterion, spent=len(rough.values) - 1)
            maximum = rest.solve(criterion.restarted(rough.form), self.stable).after(rough)
        self.settle(maximum)
        undecided = self.analysis.request.feedthrough is None and criterion.feedthrough
        if criterion.integrated and undecided and not self.analysis.plain_feedthrough:
            self.test_feedthrough(criterion, maximum)

    def test_feedthrough(self, criterion: Criterion, best: LocalMaximum) -> None:
        """Set D to zero unless Wald's test finds it. A D of noise adds a spurious, distant zero."""
        n, free = len(best.form.A), criterion.free(best.form)
        marked = np.zeros_like(free)
        marked[n:, n + criterion.inputs] = criterion.feedthrough
        if not marked.any() or (curvature := best.point.curvature()) is None:
            return
        rows = np.zeros((marked.sum(), len(best.point.gradient)))
        rows[np.arange(len(rows)), np.flatnonzero(marked[free])] = 1.0
        Z = inverse_root(curvature.information)
        spread = Z @ curvature.coordinates.local(rows).T
        white = inverse_root(spread.T @ spread) @ best.form.theta[marked]
        if white @ white > chdtri(len(rows), _FEEDTHROUGH_ALARM):
            return
        # The other parameters move with D as their covariance says.
        step = Z.T @ spread @ np.linalg.pinv(spread.T @ spread) @ best.form.theta[marked]
        moved = best.form.theta[free] - curvature.coordinates.whole(step)[: free.sum()]
        start = best.form.with_entries(free, np.where(marked[free], 0.0, moved))
        without = replace(criterion, feedthrough=False).solve(start, self.stable)
        self.feedthrough = False
        self.settle(without)


def _presumed_drifts(criterion: Criterion, form: Innovations) -> int:
    """Directions in which much noise passes through a slow mode of the plant.

    No test has the power to tell that from a drift (Dickey and Fuller 1979), and to leave out a
    real one makes the gain seem twice as certain as it is.
    """
    spans = abs(1 - np.linalg.eigvals(form.plant)) * criterion.signals.longest
    # A mode that is slower still is a drift of its own.
    if not (criterion.integrated and len(criterion.inputs) and 2 < spans.min() < _SLOW):
        return 0
    n, colour = form.order, np.linalg.cholesky(form.cov)
    steady = form.C[:, :n] @ np.linalg.solve(np.eye(n) - form.plant, form.K[:n])
    gains = np.linalg.svd(np.linalg.solve(colour, steady @ colour), compute_uv=False)
    return int(min((gains > 3).sum(), (spans < _SLOW).sum()))


def _loglik(maximum: LocalMaximum) -> float:
    return maximum.loglik
