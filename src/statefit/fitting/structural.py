"""A structural model for one series, chosen without the user's help.

The calendar says which seasons there may be. AICc then decides whether they are there, and between
a level, a damped trend and a trend, as for exponential smoothing (Hyndman and Khandakar, 2008).
"""

from collections.abc import Sequence
from dataclasses import replace

from statefit.data.calendars import WORKING_DAY
from statefit.data.records import Data
from statefit.data.summary import observed_values
from statefit.data.units import DAY, MONTH
from statefit.errors import DataError, silenced, warn
from statefit.fitting.fit import Fit
from statefit.fitting.linear.seasons import likely_season
from statefit.fitting.newton import newton
from statefit.models.components.constructors import Level, Noise, Regression, Seasonal, Trend
from statefit.models.components.sum import Sum

_FEWEST = 8
_LONGEST_DUMMY, _HARMONICS = 24, 6
"""A longer period gets this many fixed sinusoids, so that a few cycles can determine it."""


def structural_fit(data: Data, periods: Sequence[float] | None = None) -> Fit:
    """Any inputs are regressors. `periods` are in samples; given ones are always kept."""
    if data.n_outputs > 1:
        raise DataError(
            f"a model is chosen for one series, not for {list(data.output_names)}; name it by"
            " outputs=, and its dates by time="
        )
    if data.dt is None:
        raise DataError("the samples are uneven; put them on a grid with dt=")
    if (count := observed_values(data)) < _FEWEST + data.n_inputs:
        raise DataError(f"{count} values are too few to choose a model from")
    rest = [Regression()] * bool(data.n_inputs) + [Noise()]

    def fitted(trend: Sum, periods: Sequence[float]) -> Fit:
        with silenced():
            return newton(Sum(trend, *map(_seasonal, periods), *rest), data, progress=False)

    kept = list(periods or ())
    best = fitted(Trend(), kept)
    for period in _calendar_periods(data) if periods is None else ():
        if (other := fitted(Trend(), [*kept, period])).aicc < best.aicc:
            best, kept = other, [*kept, period]
    trends = {"a trend": best, "a level": fitted(Level(), kept)}
    trends["a damped trend"] = fitted(Trend(damped=True), kept)
    name, best = min(trends.items(), key=lambda pair: (not pair[1].converged, pair[1].aicc))
    if not best.converged:
        warn(best.warnings[0])
    seasons = "".join(f", a season of {period:.5g} samples" for period in kept)
    note = f"the model has {name}{seasons}{', a regression' * bool(data.n_inputs)} and noise"
    return replace(best, notes=(*best.notes, f"{note}, which had the lowest AICc"))


def _seasonal(period: float) -> Sum:
    if period > _LONGEST_DUMMY:
        return Seasonal(period, _HARMONICS, evolving=False)
    return Seasonal(period)


def _calendar_periods(data: Data) -> list[float]:
    """The two shortest that a record repeats; without dates, one that the series suggests."""
    if not data.dated or not data.dt:
        return [period] if (period := likely_season(data)) else []
    longest = max(map(len, data.records))
    spans = [7 * DAY, 12 * MONTH] if data.dt == WORKING_DAY else [DAY, 7 * DAY, 12 * MONTH]
    periods = [round(span / data.dt, 6) for span in spans]
    return [period for period in periods if 2 <= period <= longest / 2][:2]
