"""The best maximum at a given order, from as many starts as it takes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest

import numpy as np

from statefit.errors import NumericalError
from statefit.fitting.linear.growth import Errors
from statefit.fitting.linear.innovations import Innovations
from statefit.fitting.linear.search import Search, Summit
from statefit.fitting.linear.survey import Survey

Size = tuple[int, int]
"""An order and a number of drifts."""

_WORK = 4e8
"""About the arithmetic, per iteration and summed over starts, that further starts may cost."""


class Explorer:
    """Keeps the best summit found for each size."""

    def __init__(self, search: Search, survey: Survey) -> None:
        self.search, self.survey = search, survey
        # Enough to tell maxima apart.
        self.scout = replace(
            search, tol=max(search.tol, 0.02), max_iter=min(search.max_iter, 40), hasty=True
        )
        self.found: dict[Size, Summit] = {}
        self.stable: dict[Size, Summit] = {}
        """The same among stable models."""
        self._arrivals: dict[Size, int] = {}
        """How many starts have led to the best summit."""
        self.interrupted = False

    def attempt(self, form: Innovations, search: Search | None = None) -> None:
        """Climb from this start, as a scout unless `search` says otherwise."""
        if self.interrupted:
            return
        size = (form.order, form.drifts)
        try:
            if self.search.law == "diffuse" and size in self.found:
                form = self.search.at_scale_of(self.found[size].form, form)
            summit = (search or self.scout).climb(form)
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

    def merit(self, summit: Summit) -> float:
        """The log-likelihood, less a price for never forgetting if the order is ours to choose.

        Such a predictor turns its fitted first state into trends that fit this record alone.
        """
        if self.survey.request.order:
            return summit.value
        price = math.log1p(self.search.amplification(summit.form))
        return summit.value - 2 * self.search.data.n_outputs * price

    def bic(self, summit: Summit) -> float:
        return self.search.bic(summit) + 2 * (summit.value - self.merit(summit))

    def errors(self, form: Innovations) -> Errors:
        return Errors(self.survey.sample, form)

    def _other_projections(self, order: int) -> Iterator[Innovations]:
        survey, shortest = self.survey, math.ceil(order / self.search.data.n_outputs)
        past, future, usual = survey.past, survey.future, survey.weighting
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
            projection = survey.project(*choice)
            if order <= projection.highest_order:
                yield survey.start(order, projection)

    def _fit_smaller(self, size: Size, fewer: int, like: Innovations | None) -> Summit | None:
        smaller = (size[0] - fewer, size[1])
        if smaller[0] > 0 and smaller not in self.found:
            start = self.survey.start(smaller[0])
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
        return summit is not None and summit.converged and self.survey.singles_out(size[0])

    def _is_settled(self, size: Size, margin: float) -> bool:
        """Whether several starts agree, and the last state beats chance by this factor."""
        smaller = self.found.get((size[0] - 1, size[1]))
        if smaller is None or self._arrivals.get(size, 0) < 4:
            return False
        return self.found[size].value - smaller.value > margin * self.search.chance_gain

    def _try_other_starts(self, size: Size) -> None:
        """First other projections, whose climbs are short, and then grown starts."""
        order, data = size[0], self.search.data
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

    def best(self, size: Size) -> Summit:
        """Converged, and from several starts unless the first is plainly right."""
        order = size[0]
        if size not in self.found:
            first = replace(self.search, max_iter=self.scout.max_iter)
            self.attempt(self.survey.start(order), first)
            if self.is_clear(size):
                return self.found[size]
        if not self.is_clear(size):
            self._try_other_starts(size)
        if size not in self.found:
            raise NumericalError(
                f"no start of order {order} has a finite likelihood; try a lower order"
            )
        return self.found[size] if self.interrupted else continued(self.found[size], self.search)


def simulated_best(explorer: Explorer, likeliest: Innovations, stable: bool) -> Summit:
    """The least simulation error, from the likeliest model or from the subspace one."""
    summits = [explorer.scout.simulate(likeliest, stable)]
    if not summits[0].interrupted and not explorer.is_clear((likeliest.order, 0)):
        with suppress(NumericalError):
            summits.append(explorer.scout.simulate(explorer.survey.start(likeliest.order), stable))
    explorer.interrupted = summits[-1].interrupted
    return max(summits, key=lambda summit: summit.value)


def continued(summit: Summit, search: Search, stable: bool | None = None) -> Summit:
    """Climb on to the full tolerance; the simulation error, if `stable` says how."""
    rest = replace(search, max_iter=max(search.max_iter - len(summit.values) + 1, 0), thorough=True)
    further = rest.climb(summit.form) if stable is None else rest.simulate(summit.form, stable)
    message = further.message.replace(f"max_iter={rest.max_iter},", f"max_iter={search.max_iter},")
    before = [value for value in summit.values[:-1] if value <= further.values[0]]
    return replace(further, values=before + further.values, message=message)
