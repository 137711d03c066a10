"""A black box in continuous time, from a fit to samples between which the inputs were held.

Sampling then loses nothing, so the fit in discrete time is the maximum of the same likelihood. It
has a model of the noise, which spectra lack, and so it is right under feedback and drift.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.data.frequency_data import FrequencyData
from statefit.data.records import as_data
from statefit.errors import ModelError
from statefit.fitting.fit import Fit
from statefit.fitting.frequency.periodic import period_of
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.models.continuous_linear import ContinuousLinearModel
from statefit.models.to_continuous import by_logarithm
from statefit.numerics.arrays import Array

_LONGEST_PERIODIC = 10**6
_NOISE = "fit.model is the plant with white noise; fit.sampled has the whole model of the noise"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ContinuousFit(Fit):
    """Its likelihood, residuals and forecasts are those of `sampled`."""

    sampled: LinearFit

    @property
    def _diffuse(self) -> None:
        return None

    @property
    def order(self) -> int:
        return self.model.order

    @property
    def poles(self) -> Array:
        """In the plane of s, slowest first."""
        return self.model.poles

    def _details(self) -> list[str]:
        return ["In discrete time:", *self.sampled._details()]


def needs_spectra(data: Any, band: Any, continuous: bool | None, hold: str | None) -> bool:
    """Periodic inputs are measured well enough to tell whether they were held."""
    if isinstance(data, FrequencyData) or band is not None or hold not in (None, "zero"):
        return True
    if not continuous or hold:
        return False
    data = as_data(data)
    if not data.n_inputs or data.dt is None or len(data) > _LONGEST_PERIODIC:
        return False
    return period_of([record.read()[1] for record in data.records]) is not None


def plant_in_continuous_time(parts: Mapping[str, Array], n: int, dt: float) -> dict[str, Array]:
    """Of the first n states."""
    found = by_logarithm(parts["A"][:n, :n], parts["B"][:n], parts["C"][:, :n], parts["D"], dt)
    return dict(zip("ABCD", found, strict=True))


def in_continuous_time(fit: LinearFit) -> ContinuousFit:
    model = fit.model
    if fit.delays and any(fit.delays):
        raise ModelError("for a delay in continuous time use process, or export with delays=")
    fields: dict[str, Any] = plant_in_continuous_time(model.fields(), fit.order, model.dt)
    fields |= {"R": np.diag(model.innovation_cov), "P0": "diffuse", **model.metadata.keywords()}
    kept = ("estimator", "status", "message", "n_params", "data", "n_observed", "warnings")
    return ContinuousFit(
        model=ContinuousLinearModel(**fields, u_offset=model.u_offset, y_offset=model.y_offset),
        sampled=fit,
        **{name: getattr(fit, name) for name in kept},
        _loglik=fit.loglik,
        _information_terms=fit.information_terms,
        _history=fit.history,
        notes=(*fit.notes, _NOISE),
    )
