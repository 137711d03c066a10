"""Gross outliers among standardised residuals.

An outlier inflates the noise that a fit reports, so Gaussian residuals are measured from their
median, in units of their median absolute deviation (Hampel's identifier; Davies and Gather, JASA
88, 1993). That scale is 37% efficient, which sets the degrees of freedom of the limit. Counts and
heavy-tailed noise have large residuals by design, and get Chebyshev's limit.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from statefit.analysis.evaluation import Evaluation
from statefit.data.records import Data
from statefit.data.time_unit import dates_of
from statefit.models.distributions import Normal
from statefit.models.nonlinear import NonlinearModel
from statefit.numerics.arrays import Array
from statefit.states.protocols import MonteCarlo

_FALSE_ALARM = 1e-4
"""For all Gaussian residuals together."""
_CHEBYSHEV = 0.01
_LEAST = 3.0
"""In the model's own deviations. It spares records whose residuals are mostly tiny."""
_MOST_KEPT, _ENOUGH = 100, 20_000


class Outlier(NamedTuple):
    record: int
    sample: int
    output: str
    size: float
    """In deviations of the other residuals."""

    def describe(self, data: Data) -> str:
        index = data.records[self.record].index
        date = "" if dates_of(index) is None else f", {index[self.sample]}"
        record = f" of record {self.record}" * data.several
        place = f"{self.output!r} at sample {self.sample}{record}{date}"
        return f"{place} by {abs(self.size):.0f} deviations"


def outliers(evaluation: Evaluation, errors: list[Array]) -> tuple[Outlier, ...]:
    """The largest ones, from each record's standardised residuals."""
    from scipy.special import stdtrit

    data, gaussian, found = evaluation.data, _is_gaussian(evaluation), []
    starts = np.cumsum([0, *map(len, errors)])
    for name, e in zip(data.output_names, np.concatenate(errors).T, strict=True):
        seen = e[np.isfinite(e)]
        if not len(seen):
            continue
        centre, scale, total = 0.0, 1.0, len(seen) * data.n_outputs
        limit = np.sqrt(total / _CHEBYSHEV)
        if gaussian:
            seen = seen[:: len(seen) // _ENOUGH + 1]
            centre = np.median(seen)
            scale = np.median(np.abs(seen - centre)) / NormalDist().inv_cdf(0.75) or 1.0
            limit = -stdtrit(0.37 * len(seen), _FALSE_ALARM / (2 * total))
        distance = np.abs(e - centre)
        far = np.flatnonzero(distance > max(limit * scale, _LEAST))
        for place in far[np.argsort(-distance[far])][:_MOST_KEPT]:
            record = int(starts.searchsorted(place, "right")) - 1
            size = float((e[place] - centre) / scale)
            found.append(Outlier(record, int(place - starts[record]), name, size))
    return tuple(sorted(found, key=lambda one: -abs(one.size))[:_MOST_KEPT])


def _is_gaussian(evaluation: Evaluation) -> bool:
    if not isinstance(evaluation.model, NonlinearModel):
        return True
    traced = evaluation.model.traced_for(evaluation.data)
    normal = isinstance(traced.transition, Normal) and isinstance(traced.observation, Normal)
    return normal and not isinstance(evaluation.method, MonteCarlo)
