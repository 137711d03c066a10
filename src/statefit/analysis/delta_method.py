"""How the uncertainty of any fit reaches what is computed from it, to first order."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from statefit.analysis.refitting import data_of
from statefit.fitting.fit import Fit
from statefit.fitting.linear.covariance import BlackBoxSpread, parameter_spread
from statefit.fitting.parametric_fit import ParametricFit
from statefit.models.differences import differentiate, sizes
from statefit.numerics.arrays import Array

_black_boxes: WeakKeyDictionary[Fit, BlackBoxSpread] = WeakKeyDictionary()


def black_box_spread(fit: Any) -> BlackBoxSpread:
    """Worked out once for each fit."""
    if fit not in _black_boxes:
        data_of(fit)
        _black_boxes[fit] = parameter_spread(fit)
    return _black_boxes[fit]


@dataclass(frozen=True)
class Spread:
    """Turns a quantity's changes along some moves, stacked on axis 0, into its standard error."""

    root: Array | None = None
    """Its Gram matrix is the moves' covariance; None if they are independent, and of unit size."""
    flat: Array | None = None
    """Combinations of moves that the data leave open, each as large as the parameters."""

    @classmethod
    def of(cls, fit: ParametricFit) -> "Spread":
        parameters, known = fit.model.parameters, fit.uncertainty
        if np.isnan(known.cov).any():
            return cls(np.full((1, parameters.size), np.nan))
        deviations = np.sqrt(known.cov.diagonal())
        scale = np.where(deviations > 0, deviations, 1.0)
        values, vectors = np.linalg.eigh(known.cov / scale / scale[:, None])
        root = (vectors * np.sqrt(np.maximum(values, 0))).T * deviations
        on_bound = np.eye(parameters.size)[np.isin(parameters.labels, known.on_bound)]
        # What rounding left of the other parameters in a flat direction is dropped.
        flat = np.vstack([known.flat, on_bound]) * np.isnan(known.stderr)
        lengths = np.abs(flat / typical_sizes(fit)).max(axis=1, keepdims=True, initial=0)
        return cls(root, flat / np.where(lengths > 0, lengths, 1.0))

    def rows(self, changes: Array) -> Array:
        """Changes along independent moves of one standard error."""
        if self.root is None:
            return changes
        flat = changes.reshape(len(changes), prod(changes.shape[1:]))
        return (self.root @ flat).reshape(len(self.root), *changes.shape[1:])

    def stderr(self, changes: Array, size: Any) -> Array:
        """NaN where the quantity, whose magnitude is `size`, changes in an open direction."""
        rows = self.rows(changes)
        stderr = np.sqrt(np.einsum("r...,r...->...", rows, rows))
        if self.flat is None or not len(self.flat):
            return stderr
        drift = np.abs(np.tensordot(self.flat, changes, 1))
        uncancelled = np.tensordot(np.abs(self.flat), np.abs(changes), 1)
        noise = np.maximum(1e-3 * uncancelled, 1e-2 * stderr + 1e-8 * np.abs(size))
        return np.where((drift > noise).any(0), np.nan, stderr)


def typical_sizes(fit: ParametricFit) -> Array:
    return np.fmax(sizes(fit.model.parameters), fit.uncertainty.stderr)


def by_parameters(fit: ParametricFit, function: Callable[[Array], Array]) -> Array:
    """The derivative of `function(theta)` by each entry."""
    parameters = fit.model.parameters
    return differentiate(function, parameters, parameters.theta, typical_sizes(fit))
