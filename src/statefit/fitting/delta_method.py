"""The delta method: how the uncertainty of a fit reaches what is computed from it.

In long records an estimate is Gaussian. In coordinates z of one standard error each, a smooth
function f of the model then has the variance sum((df/dz)^2).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from statefit.fitting.parametric_fit import ParametricFit
from statefit.models.differences import differentiate, sizes
from statefit.models.protocols import Model
from statefit.numerics.arrays import Array


class SamplingDistribution(ABC):
    """The models around a fit.

    `changes` are the derivatives of a quantity by the fit's own parameters, stacked on axis 0.
    """

    size: int
    """Of z."""
    unknown = False
    """Whether the fit has no standard errors at all."""
    flat: Array
    """Directions in the parameters that the data leave open, each as large as the parameters."""

    @abstractmethod
    def model_at(self, z: Array) -> Model:
        """A model like the fit's own."""

    @abstractmethod
    def undetermined(self, length: float) -> list[Model]:
        """The models so far along each direction in which the likelihood does not change."""

    @abstractmethod
    def standardised(self, changes: Array) -> Array:
        """The derivatives by z."""

    @abstractmethod
    def _by_likelihood(self, changes: Array) -> Array | None:
        """The derivatives by z as the likelihood alone has it; None if that is the same."""

    def widening(self, changes: Array) -> Array:
        """The factor by which coloured residuals have raised a standard error; 1 if it has none."""
        if (plain := self._by_likelihood(changes)) is None:
            return np.ones(changes.shape[1:])
        ours, theirs = (np.linalg.norm(x, axis=0) for x in (self.standardised(changes), plain))
        known = (theirs > 0) & ~np.isnan(self.stderr(changes, 0.0))
        return np.maximum(ours / np.where(known, theirs, np.inf), 1.0)

    def stderr(self, changes: Array, magnitude: Array | float) -> Array:
        """NaN where the quantity, which is about `magnitude`, changes in an open direction."""
        rows = self.standardised(changes)
        stderr = np.sqrt(np.einsum("r...,r...->...", rows, rows))
        if not len(self.flat):
            return stderr
        drift = np.abs(np.tensordot(self.flat, changes, 1))
        uncancelled = np.tensordot(np.abs(self.flat), np.abs(changes), 1)
        noise = np.maximum(1e-3 * uncancelled, 1e-2 * stderr + 1e-8 * np.abs(magnitude))
        return np.where((drift > noise).any(0), np.nan, stderr)


class ParametricDistribution(SamplingDistribution):
    """Of named parameters, from the fit's `Uncertainty`."""

    def __init__(self, fit: ParametricFit) -> None:
        self._model, self._parameters = fit.model, fit.model.parameters
        self._known = known = fit.uncertainty
        self.unknown = bool(np.isnan(known.cov).any())
        self.factor = np.zeros((0, len(known.cov))) if self.unknown else _factor(known.cov)
        """Its Gram matrix is the covariance of `theta`."""
        self.size = len(self.factor)

    @cached_property
    def typical(self) -> Array:
        return np.fmax(sizes(self._parameters), self._known.stderr)

    @cached_property
    def flat(self) -> Array:  # type: ignore[override]
        """With the parameters on a bound, which have no standard error either."""
        labels, known = self._parameters.labels, self._known
        on_bound = np.eye(len(labels))[np.isin(labels, known.on_bound)]
        # What rounding left of the other parameters in a flat direction is dropped.
        flat = np.vstack([known.flat, on_bound]) * np.isnan(known.stderr)
        lengths = np.abs(flat / self.typical).max(axis=1, keepdims=True, initial=0)
        return flat / np.where(lengths > 0, lengths, 1.0)

    def derivatives(self, function: Callable[[Array], Array]) -> Array:
        """The `changes` of `function(theta)`."""
        return differentiate(function, self._parameters, self._parameters.theta, self.typical)

    def standardised(self, changes: Array) -> Array:
        if self.unknown:
            return np.full((1, *changes.shape[1:]), np.nan)
        return np.tensordot(self.factor, changes, 1)

    def _by_likelihood(self, changes: Array) -> Array | None:
        cov = self._known.likelihood_cov
        return None if cov is None else np.tensordot(_factor(cov), changes, 1)

    def model_at(self, z: Array) -> Model:
        return self._moved(z @ self.factor) if z.any() else self._model

    def undetermined(self, length: float) -> list[Model]:
        return [self._moved(length * row) for row in self.flat[: len(self._known.flat)]]

    def _moved(self, change: Array) -> Model:
        """By `change` in `theta` to first order, and within the bounds however long that is."""
        parameters = self._parameters
        here, entries = parameters.coordinates(), parameters.entries
        jacobian = parameters.constrain(here)[1][entries]
        try:
            step = np.linalg.solve(jacobian, change[entries])
        except np.linalg.LinAlgError:
            step = np.linalg.lstsq(jacobian, change[entries])[0]
        # On a logarithmic scale, asinh keeps a long step from growing exponentially.
        step = np.where(parameters.logarithmic, np.arcsinh(step), step)
        theta = parameters.constrain(here + step)[0]
        return self._model.with_parameters(parameters.with_theta(theta))


def _factor(cov: Array) -> Array:
    deviations = np.sqrt(cov.diagonal())
    scale = np.where(deviations > 0, deviations, 1.0)
    values, vectors = np.linalg.eigh(cov / scale / scale[:, None])
    kept = values > 1e-14 * len(values)
    return (vectors[:, kept] * np.sqrt(values[kept])).T * deviations
