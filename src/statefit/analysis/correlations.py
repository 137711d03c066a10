"""Correlations of residuals with earlier residuals and inputs, and their tests.

Each test sums products s = Z' e of a residual with signals Z that were known before it, so s has
the covariance Z' Z whatever the gaps, the inputs' colour, or feedback. Fitting removes from s the
part that the parameters can explain, which turns its squared length from a chi-square into a sum
of chi-squares with weights between 0 and 1 (Box and Pierce, JASA 65, 1970, for any model).
"""

from dataclasses import dataclass

import numpy as np

from statefit.analysis.lagged_products import WHITE, LaggedProducts, lagged
from statefit.fitting.residual_sensitivity import Sensitivity
from statefit.numerics.arrays import Array, frozen

_LEAST_SHARE = 0.03
"""Of a correlation's variance that fitting leaves; below it, terms of second order take over."""


@dataclass(frozen=True, eq=False, repr=False)
class Correlations:
    """Of each output's residual at time t with each source at t - lag."""

    lags: Array
    value: Array
    """(lags, outputs, sources)."""
    band: Array
    """Under a right model, each value is this near to zero with the stated probability."""
    tested: Array
    """Which lags enter the statistic."""
    statistic: Array
    """(outputs, sources). For an output against itself, that of Ljung and Box."""
    dof: Array
    """The statistic's mean under a right model."""
    p_value: Array
    """NaN where there is nothing to test, as with a constant input or noise-free data."""
    sources: tuple[str, ...]


class EstimationEffect:
    """How much of each correlation's variance the fitted parameters have taken away."""

    def __init__(self, sensitivity: Sensitivity, signals: LaggedProducts, bias: float) -> None:
        """For the same samples. `bias` is the square of the estimate's, in standard errors."""
        self.signals = signals
        seen, std = signals.seen[:, None, signals.places], np.where(signals.std, signals.std, 1)
        J = sensitivity.derivatives[0] * (seen / std[:, None, None]).astype("f")
        J -= seen * (
            J.sum(2, keepdims=True) / np.maximum(signals.count, 1)[:, None, None].astype("f")
        )
        # Every move has unit information in the whole data, and no less than one output gives.
        values, vectors = np.linalg.eigh((J @ J.mT).astype(float))
        self._scaling = vectors / np.sqrt(np.maximum(values, sensitivity.share))[:, None]
        self._J, self._bias = J, bias

    def absorbed(self, source: Array, tested: Array) -> tuple[Array, Array]:
        """The share of each tested lag, and of each principal direction of those, largest first.

        Both have a row for each output.
        """
        signals, (outputs, moves, samples) = self.signals, self._J.shape
        Z = lagged(source.astype("f"), signals.lags)[:, tested][signals.places]
        pull = (self._J.reshape(-1, samples) @ Z).reshape(outputs, moves, -1).mT @ self._scaling
        grams, which = signals.covariances(source, [WHITE] * outputs)
        grams = grams[:, tested][:, :, tested]
        white = _whitening(grams)[which] @ pull
        by_lag = (pull**2).sum(2) / np.maximum(grams.diagonal(0, 1, 2), 1e-300)[which]
        return np.minimum(by_lag, 1 - self._bias), np.linalg.eigvalsh(white @ white.mT)[:, ::-1]


def _whitening(grams: Array) -> Array:
    """A row for each direction, zero unless it varies: a sine has two, and a constant none."""
    values, vectors = np.linalg.eigh(grams)
    kept = values > 1e-9 * np.maximum(values[:, -1:], 1.0)
    return vectors.mT / np.sqrt(np.where(kept, values, np.inf))[:, :, None]


def among_residuals(
    signals: LaggedProducts, effect: EstimationEffect | None, z: float, names: tuple[str, ...]
) -> Correlations:
    """`z` is the half-width of the bands, in standard errors."""
    p, lags, count = len(names), np.arange(1, signals.lags + 1), np.maximum(signals.count, 1)
    sums, pairs = signals.products[1:, :p, :p], signals.pairs[1:]
    variances = pairs * np.where(np.eye(p), count / (count + 2), 1.0)
    statistic = (sums**2 / np.where(pairs > 0, variances, 1.0)).sum(0)
    tests = _Tests(lags, lags > 0, variances, statistic, np.count_nonzero(pairs, axis=0))
    if effect:
        past = np.arange(-signals.lags, signals.lags + 1) > 0
        for j, source in enumerate(effect.signals.e):
            tests.allow_for(np.ones(p, bool), j, *effect.absorbed(source, past))
    return tests.finish(sums, np.sqrt(np.outer(count, count)), z, names)


def with_inputs(
    signals: LaggedProducts,
    effect: EstimationEffect | None,
    z: float,
    names: tuple[str, ...],
    first_lag: int,
    filters: list[Array],
) -> Correlations:
    """`filters` whiten each output's residuals; lags below `first_lag` are not tested."""
    p, lags = len(filters), np.arange(-signals.lags, signals.lags + 1)
    sums = np.concatenate([signals.products[:0:-1, p:, :p].mT, signals.products[:, :p, p:]])
    tested, variances = lags >= first_lag, np.zeros(sums.shape)
    statistic, sizes = np.zeros((2, *sums.shape[1:]))
    for j, source in enumerate(signals.u):
        grams, which = signals.covariances(source, filters)
        variances[:, :, j] = grams.diagonal(0, 1, 2)[which].T
        rows = _whitening(grams[:, tested][:, :, tested])[which]
        statistic[:, j] = np.square(rows @ sums[tested, :, j].T[:, :, None]).sum((1, 2))
        sizes[:, j] = rows.any(2).sum(1)
    tests = _Tests(lags, tested, variances, statistic, sizes)
    if effect:
        white = np.array([len(polynomial) == 1 for polynomial in filters])
        for j, source in enumerate(effect.signals.u):
            tests.allow_for(white, j, *effect.absorbed(source, tested))
    return tests.finish(sums, np.maximum(signals.count, 1)[:, None], z, names)


class _Tests:
    """The test of each output against each source, whose statistic is a sum of `sizes` squares."""

    def __init__(
        self, lags: Array, tested: Array, variances: Array, statistic: Array, sizes: Array
    ) -> None:
        self._lags, self._tested, self._variances = lags, tested, variances
        self._statistic, self._sizes = statistic, np.where(sizes > 0, sizes, np.nan)
        self._powers = np.array([self._sizes] * 3)

    def allow_for(self, outputs: Array, source: int, by_lag: Array, by_direction: Array) -> None:
        """Take these shares of the variance away, for the outputs that the mask picks."""
        left, weights = (
            np.clip(1 - part[outputs], _LEAST_SHARE, 1) for part in (by_lag, by_direction)
        )
        self._variances[:, :, source][np.ix_(self._tested, outputs)] *= left.T
        weights *= np.arange(weights.shape[1]) < self._sizes[outputs, source, None]
        self._powers[:, outputs, source] = [(weights**power).sum(1) for power in (1, 2, 3)]

    def finish(self, sums: Array, scale: Array, z: float, names: tuple[str, ...]) -> Correlations:
        known = np.where(self._variances > 0, 1 / scale, np.nan)
        powers = np.where(np.isnan(self._sizes), np.nan, self._powers)
        return Correlations(
            lags=frozen(self._lags),
            value=frozen(sums * known),
            band=frozen(z * np.sqrt(self._variances) * known),
            tested=frozen(self._tested),
            statistic=frozen(np.where(np.isnan(self._sizes), np.nan, self._statistic)),
            dof=frozen(powers[0]),
            p_value=frozen(weighted_chi_square_tail(self._statistic, powers)),
            sources=names,
        )


def weighted_chi_square_tail(x: Array, powers: Array) -> Array:
    """P(sum of weights times squared normals > x), by matching three moments to a chi-square.

    `powers` holds the sums of the weights, of their squares and of their cubes.
    """
    from scipy.special import chdtrc

    first, second, third = powers
    dof = second**3 / third**2
    return chdtrc(dof, np.maximum(dof + (x - first) * second / third, 0.0))
