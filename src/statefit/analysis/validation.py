"""`validate`: whether anything that a model should explain is left in its residuals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from statefit.analysis.correlations import (
    Correlations,
    EstimationEffect,
    among_residuals,
    with_inputs,
)
from statefit.analysis.estimates import quantile
from statefit.analysis.evaluation import Evaluation
from statefit.analysis.lagged_products import WHITE, LaggedProducts
from statefit.analysis.outliers import Outlier, outliers
from statefit.analysis.sampling_distribution import BlackBoxDistribution, distribution_of
from statefit.analysis.tabular import Tabular
from statefit.data.records import Data
from statefit.errors import DataError, ModelError, StatefitError
from statefit.fitting.frequency.frequency_fit import SpectralFit
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.linear.subspace_fit import SubspaceFit
from statefit.fitting.residual_sensitivity import Sensitivity
from statefit.models.greybox import GreyBox
from statefit.models.linear import LinearModel
from statefit.models.protocols import Model
from statefit.numerics.arrays import Array, Seed, frozen
from statefit.numerics.seeds import generator_of
from statefit.states.arguments import check_count
from statefit.states.protocols import Method, Source

_MOST_LAGS = 1000
_MOST_NAMED = 5
_OUTLIERS = (
    "there are outliers ({}): if they are faults of measurement, set them to NaN and fit again"
)
_WRONG_RESPONSE = (
    "residuals correlate with inputs ({}): the response to them is wrong. Try more states, a"
    " delay, or a nonlinear model"
)
_NOT_WHITE = (
    "residuals are not white ({}): predictions could be better, and intervals may be too narrow."
    " Try more states, and look for trends and outliers"
)
_COUPLED = (
    "residuals correlate with other outputs' earlier ones ({}): a coupling is missing. Try more"
    " states"
)


@dataclass(frozen=True, eq=False, repr=False)
class Validation(Tabular):
    """Tests on the one-step prediction errors, each divided by its expected deviation."""

    whiteness: Correlations
    """With the earlier residuals of each output."""
    inputs: Correlations
    """With each input. Negative lags show feedback, which is no fault of the model."""
    mean: Array
    """Of each output's standardised residuals; near 0 if the model is right."""
    std: Array
    """Near 1 if the model is right."""
    count: Array
    level: float
    corrected: bool
    """Whether the bands and p-values allow for the model having been fitted to these data."""
    residuals: Any
    """Standardised, (N, p); a list of them for several records."""
    data: Data
    outliers: tuple[Outlier, ...]
    """Residuals that are far too large for the others, the largest first."""

    @property
    def p_value(self) -> float:
        """Of all correlations together, by Bonferroni's bound; NaN if nothing could be tested."""
        values = self._p_values()
        return min(float(values.min() * len(values)), 1.0) if len(values) else np.nan

    @property
    def passed(self) -> bool:
        """A right model passes with a probability of about `level` or more."""
        return not (self.p_value < 1 - self.level or self.outliers)

    @property
    def findings(self) -> tuple[str, ...]:
        """What failed, in words, with what to try."""
        limit, names = self.threshold, self.data.output_names
        failed, driven = self.whiteness.p_value < limit, self.inputs.p_value < limit
        own = [repr(names[i]) for i in np.flatnonzero(failed.diagonal())]
        coupled = [f"{names[i]!r} with {names[j]!r}" for i, j in np.argwhere(failed) if i != j]
        inputs = [f"{names[i]!r} with {self.inputs.sources[j]!r}" for i, j in np.argwhere(driven)]
        far = [one.describe(self.data) for one in self.outliers]
        texts = (
            (far, _OUTLIERS),
            (inputs, _WRONG_RESPONSE),
            (own, _NOT_WHITE),
            (coupled, _COUPLED),
        )
        return tuple(text.format(listed(items)) for items, text in texts if items)

    @cached_property
    def threshold(self) -> float:
        """The p-value below which a single test fails the model."""
        return (1 - self.level) / max(len(self._p_values()), 1)

    def _p_values(self) -> Array:
        values = np.append(self.whiteness.p_value, self.inputs.p_value)
        return values[~np.isnan(values)]

    def _title(self) -> str:
        if np.isnan(self.p_value):
            return "Residual tests: there is no noise to test"
        verdict = "passed" if self.passed else "FAILED"
        lags, far = self.whiteness.lags[-1], ", with outliers" * bool(self.outliers)
        return f"Residual tests to lag {lags}: {verdict} (p = {self.p_value:.3g}{far})"

    def _table(self) -> tuple[Any, dict[str, Any]]:
        names = self.data.output_names
        sources = [f"past of {name}" for name in names]
        sources += [f"input {name}" for name in self.inputs.sources]
        columns: dict[str, Any] = {"against": sources * len(names)}
        for part in ("statistic", "dof", "p_value"):
            both = getattr(self.whiteness, part), getattr(self.inputs, part)
            columns[part] = np.hstack(both).ravel()
        return [name for name in names for _ in sources], columns

    def _remarks(self) -> list[str]:
        return [f"Warning: {finding}" for finding in self.findings]


def listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def validate(
    fit: Source,
    data: Any = None,
    lags: int | None = None,
    level: float = 0.95,
    *,
    method: Method | None = None,
    rng: Seed = 0,
) -> Validation:
    """Test whether the residuals are white, independent of the inputs, and free of outliers.

    Without `data`, a fit is tested on its own data, with allowance for its fitted parameters. Other
    data, or a bare model, need no allowance. Gaps are left out, no pair of samples spans two
    records, and the samples that only find a linear model's first state do not count. `lags` is 25
    by default: fewer for short records, and more for high orders.
    """
    evaluation, z = Evaluation.of(fit, data, method), quantile(level)
    seed = int(generator_of(rng).integers(1 << 63))
    data, model = evaluation.data, evaluation.model
    linear = model if isinstance(model, LinearModel | GreyBox) else None
    order = fit.order if isinstance(fit, LinearFit) else linear.order if linear else 0
    lags = _lags(lags, data, order)
    errors = evaluation.errors(seed)
    signals = LaggedProducts(errors, data, lags)
    effect = _estimation_effect(evaluation, lags, seed) if signals.count.any() else None
    whiteness = among_residuals(signals, effect, z, data.output_names)
    filters = [
        signals.whitening_filter(i) if p_value < 0.01 and data.n_inputs else WHITE
        for i, p_value in enumerate(whiteness.p_value.diagonal())
    ]
    # Without feedthrough, the present input may well be a controller's answer to the residual.
    first_lag = 0 if linear and linear.D.any() else 1
    inputs = with_inputs(signals, effect, z, data.input_names, first_lag, filters)
    mean, std = (
        frozen(np.where(signals.count > 0, x, np.nan)) for x in (signals.mean, signals.std)
    )
    series = data.collect([frozen(one) for one in errors])
    return Validation(
        whiteness,
        inputs,
        mean,
        std,
        frozen(signals.count),
        level,
        effect is not None,
        series,
        data,
        outliers(evaluation, errors),
    )


def _estimation_effect(evaluation: Evaluation, lags: int, seed: int) -> EstimationEffect | None:
    """None unless the model maximises the likelihood of these data, and has standard errors."""
    fit = evaluation.fit
    if (
        fit is None
        or isinstance(fit, SubspaceFit | SpectralFit)
        or fit.options.get("focus") == "simulation"
    ):
        return None
    if not Sensitivity.affordable(fit.n_params, evaluation.data):
        return None
    try:
        around = distribution_of(fit)

        def model_at(z: Array) -> Model:
            return evaluation.for_residuals(around.model_at(z))

        # A black box's sensitivity has the inputs delayed, and they are tested as recorded.
        lead = max(fit.delays or (0,)) if isinstance(fit, LinearFit) else 0
        recorded = Sensitivity.of(
            model_at, around.size, evaluation.data[lead:], evaluation.method, seed
        )
        found = recorded
        if isinstance(around, BlackBoxDistribution):
            found = around.sensitivity(evaluation.for_residuals)
        if found is None or recorded is None:
            return None
        # Fitting many first states biases the estimate.
        fitted = fit.initial_states if fit.options.get("initial") == "estimated" else None
        bias = 0.0 if fitted is None else fitted.size**2 / (4 * fit.n_observed)
        centre = replace(evaluation, model=found.model_at(np.zeros(around.size)), data=found.data)
        return EstimationEffect(
            found, LaggedProducts(centre.errors(seed), recorded.data, lags), bias
        )
    except StatefitError:
        return None


def _lags(given: int | None, data: Data, order: int) -> int:
    longest = max(map(len, data.records))
    if longest < 3:
        raise DataError(f"records of {longest} samples are too short for residual tests")
    if given is None:
        wanted = max(25, 3 * order // data.n_outputs + 10)
        return max(min(wanted, len(data) // 5, longest // 2, _MOST_LAGS), 1)
    if check_count(given, "lags") > min(longest - 1, _MOST_LAGS):
        raise ModelError(
            f"{given:,} lags are past the limit of {min(longest - 1, _MOST_LAGS):,} for these data"
        )
    return int(given)
