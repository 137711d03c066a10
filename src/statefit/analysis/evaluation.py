"""A model with the data to try it on, and its standardised one-step errors there."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from statefit.analysis.refitting import data_of
from statefit.data.records import Data, as_data
from statefit.data.summary import summarise
from statefit.errors import DataError
from statefit.fitting.fit import Fit
from statefit.models.matrices import Matrices
from statefit.models.protocols import is_linear
from statefit.numerics.arrays import Array
from statefit.states.forecasting import residuals
from statefit.states.protocols import Method
from statefit.states.verbs import check_model

_ROUNDING = 1e-7
"""Errors below this share of an output's deviation are not noise."""
_COMPARED = 1 << 20


@dataclass(frozen=True)
class Evaluation:
    """A model, the data to try it on, and how to filter them."""

    model: Any
    data: Data
    method: Method | None
    fit: Fit | None
    """The fit, if these are the data that it was fitted to."""

    @classmethod
    def of(cls, source: Any, data: Any = None, method: Method | None = None) -> "Evaluation":
        if isinstance(source, Fit):
            data = data_of(source) if data is None else as_data(data)
            own = source if is_fitted_to(source, data) else None
            return cls(source.model, data, method or source.method, own)
        check_model(source)
        if data is None:
            raise DataError("a model holds no data; pass them as well, or pass the fit")
        return cls(source, as_data(data), method, None)

    @property
    def restarted(self) -> Any:
        """The model, without a first state that belongs to another record or is fitted to this."""
        return _Restarted(self.model, self.fit is not None) if is_linear(self.model) else self.model

    def errors(self, seed: int) -> list[Array]:
        """Of each record, over the deviation that the model expects; NaN where there is none."""
        listed = self.data.as_list()
        found = residuals(self.restarted, listed, self.method, seed)
        values = np.concatenate([one.values for one in found]) if found[1:] else found[0].values
        values = np.where(np.isnan(values), 0.0, values)
        summary, p = summarise(self.data), self.data.n_outputs
        with np.errstate(over="ignore"):
            least = (_ROUNDING * summary.std[:p]) ** 2 * summary.count[:p]
            silent = (np.einsum("ti,ti->i", values, values) <= least) | (summary.std[:p] == 0)
        errors = [one.standardised for one in found]
        for one in errors if silent.any() else ():
            one[:, silent] = np.nan
        return errors


def is_fitted_to(fit: Fit, data: Data) -> bool:
    """Whether these are the fit's data, or a copy of them."""
    own = fit.data
    if own is None or own is data or list(map(len, own.records)) != list(map(len, data.records)):
        return own is data
    return all(
        np.array_equal(ours, theirs, equal_nan=True)
        for one, other in zip(own.records, data.records, strict=True)
        for ours, theirs in zip(one.read(0, _COMPARED), other.read(0, _COMPARED), strict=True)
    )


@dataclass(frozen=True)
class _Restarted:
    model: Any
    own_data: bool

    def matrices(self, data: Data) -> Matrices:
        matrices = self.model.matrices(data)
        given = not isinstance(matrices.P0, str)
        keep = self.own_data if given else matrices.P0 != "estimated"
        return matrices if keep else replace(matrices, P0="diffuse")
