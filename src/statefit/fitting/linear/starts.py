"""The best maximum at a given order, from as many starts as it takes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest

import numpy as np

from statefit.errors import NumericalError
from statefit.fitting.linear.added_modes import Errors
from statefit.fitting.linear.criterion import Criterion, LocalMaximum
from statefit.fitting.linear.subspace_analysis import SubspaceAnalysis
from statefit.states.kalman.predictor.innovations import Innovations

Size = tuple[int, int]
"""An order and a number of drifts."""

_WORK = 4e8
"""About the arithmetic, per iteration and summed over starts, that further starts may cost."""


class Explorer:
    """Keeps the best summit found for each size."""

    def __init__(self, criterion: Criterion, analyse: SubspaceAnalysis) -> None:
        self.criterion, self.analyse = criterion, analyse
        # Enough to tell maxima apart.
        self.scout = replace(
            criterion,
            tol=max(criterion.tol, 0.02),
            max_iter=min(criterion.max_iter, 40),
            hasty=True,
        )
        self.found: dict[Size, LocalMaximum] = {}
        self.stable: dict[Size, LocalMaximum] = {}
        """The same among stable models."""
        self._arrivals: dict[Size, int] = {}
        """How many starts have led to the best summit."""
        self.interrupted = False

    def attempt(self, form: Innovations, criterion: Criterion | None = None) -> None:
        """Climb from this start, as a scout unless `search` says otherwise."""
        if self.interrupted:
            return
        size = (form.order, form.drifts)
        try:
            if self.criterion.initial == "diffuse" and size in self.found:
                form = self.criterion.at_scale_of(self.found[size].form, form)
            summit = (criterion or self.scout).climb(form)
        except (NumericalError, np.linalg.LinAlgError):
            return
        self.interrupted = summit.interrupted
        lead = self.merit(summit) - self.merit(self.found[size]) if size in self.found else math.inf
        self._arrivals[size] = 1 if lead > 0.1 else self._arrivals[size] + (lead > -0.1)
        if lead > 1e-3:
            self.found[size] = summit
        rival = self.stable.get(size)
        if not summit.unstable and (rival is None or summit.value > rival.value):
            self.stable[size] = summit

    def merit(self, summit: LocalMaximum) -> float:
        """The log-likelihood, less a price for never forgetting if the order is ours to choose.

        Such a predictor turns its fitted first state into trends that fit this record alone.
        """
        if self.analyse.request.order:
            return summit.value
        price = math.log1p(self.criterion.amplification(summit.form))
        return summit.value - 2 * self.criterion.data.n_outputs * price

    def bic(self, summit: LocalMaximum) -> float:
        return self.criterion.bic(summit) + 2 * (summit.value - self.merit(summit))

    def errors(self, form: Innovations) -> Errors:
        return Errors(self.analyse.sample, form)

    def _other_projections(self, order: int) -> Iterator[Innovations]:
        analyse, shortest = self.analyse, math.ceil(order / self.criterion.data.n_outputs)
        past, future, usual = analyse.past, analyse.future, analyse.weighting
        other, least = "cca" if usual == "ssarx" else "ssarx", min(shortest + 1, future)
        half = max(past // 2, min(shortest, past)), max(future // 2, shortest)
        choices = [
            (other, past, future),
            (usual, *half),
            ("n4sid", past, future),
            (other, past, least),
            (usual, min(least, past), least),
        ]
        for choice in dict.fromkeys(choices):
            projection = analyse.project(*choice)
            if order <= projection.highest_order:
                yield analyse.start(order, projection)

    def _fit_smaller(self, size: Size, fewer: int, like: Innovations | None) -> LocalMaximum | None:
        smaller = (size[0] - fewer, size[1])
        if smaller[0] > 0 and smaller not in self.found:
            start = self.analyse.start(smaller[0])
            self.attempt(start.with_drifts_of(like or start))
        return self.found.get(smaller)

    def _grown(self, size: Size, like: Innovations | None) -> Iterator[list[Innovations]]:
        """A weak mode is easily misplaced. Drop it, and try it wherever the errors suggest."""
        if smaller := self._fit_smaller(size, 1, like):
            yield self.errors(smaller.form).with_real_pole()
        if smaller := self._fit_smaller(size, 2, like):
            yield self.errors(smaller.form).with_pole_pair()

    def is_clear(self, size: Size) -> bool:
        """Whether other starts would not pay."""
        summit = self.found.get(size)
        return summit is not None and summit.converged and self.analyse.singles_out(size[0])

    def _is_settled(self, size: Size, margin: float) -> bool:
        """Whether several starts agree, and the last state beats chance by this factor."""
        smaller = self.found.get((size[0] - 1, size[1]))
        if smaller is None or self._arrivals.get(size, 0) < 4:
            return False
        return self.found[size].value - smaller.value > margin * self.criterion.chance_gain

    def _try_other_starts(self, size: Size) -> None:
        """First other projections, whose climbs are short, and then grown starts."""
        order, data = size[0], self.criterion.data
        like = self.found[size].form if size in self.found else None
        width = order + data.n_inputs + data.n_outputs
        entries = (order + data.n_outputs) * width
        work = len(data) * order * width**2 + entries**3 / 3
        each = 1 + max(int(_WORK / work), int(work < 10 * _WORK))
        if each > 1:
            self._fit_smaller(size, 1, like)
        for form in islice(self._other_projections(order), each):
            self.attempt(form.with_drifts_of(like or form))
            if self._is_settled(size, 2):
                return
        groups = [group[:each] for group in self._grown(size, like)] if each > 1 else []
        for turn in zip_longest(*groups):
            arrivals = self._arrivals.get(size, 0)
            for form in filter(None, turn):
                self.attempt(form)
            if self._arrivals.get(size, 0) > arrivals and self._is_settled(size, 1):
                return

    def best(self, size: Size) -> LocalMaximum:
        """Converged, and from several starts unless the first is plainly right."""
        order = size[0]
        if size not in self.found:
            first = replace(self.criterion, max_iter=self.scout.max_iter)
            self.attempt(self.analyse.start(order), first)
            if self.is_clear(size):
                return self.found[size]
        if not self.is_clear(size):
            self._try_other_starts(size)
        if size not in self.found:
            raise NumericalError(
                f"no start of order {order} has a finite likelihood; try a lower order"
            )
        return self.found[size] if self.interrupted else continued(self.found[size], self.criterion)


def simulated_best(explorer: Explorer, likeliest: Innovations, stable: bool) -> LocalMaximum:
    """The least simulation error, from the likeliest model or from the subspace one."""
    summits = [explorer.scout.simulate(likeliest, stable)]
    if not summits[0].interrupted and not explorer.is_clear((likeliest.order, 0)):
        with suppress(NumericalError):
            summits.append(explorer.scout.simulate(explorer.analyse.start(likeliest.order), stable))
    explorer.interrupted = summits[-1].interrupted
    return max(summits, key=lambda summit: summit.value)


def continued(
    summit: LocalMaximum, criterion: Criterion, stable: bool | None = None
) -> LocalMaximum:
    """Climb on to the full tolerance; the simulation error, if `stable` says how."""
    rest = replace(
        criterion, max_iter=max(criterion.max_iter - len(summit.values) + 1, 0), thorough=True
    )
    further = rest.climb(summit.form) if stable is None else rest.simulate(summit.form, stable)
    message = further.message.replace(
        f"max_iter={rest.max_iter},", f"max_iter={criterion.max_iter},"
    )
    before = [value for value in summit.values[:-1] if value <= further.values[0]]
    return replace(further, values=before + further.values, message=message)
