"""The scale of the state in a fit with a diffuse start.

A flat prior has no units, so each doubling of the state adds a constant to the diffuse likelihood.
Fits maximise the marginal likelihood, which ignores that. They then return the scale at which
`loglik` means most.
"""

import math
from dataclasses import replace
from functools import partial

from statefit.data.records import Data
from statefit.data.summary import observed_values
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import frozen
from statefit.numerics.recursions import spectral_radius
from statefit.states import verbs
from statefit.states.kalman.likelihood import loglik, profile_loglik

_LARGEST_LOG_SCALE = 50


def at_neutral_scale(fit: LinearFit) -> LinearFit:
    """Where `loglik` is the likelihood with fitted first states, at which the history ends."""
    data = _head(fit)
    target = profile_loglik(fit.model.matrices(data), data)[0]
    if data is fit.data and math.isfinite(target):
        fit = fit.with_history_raised(target - fit.history["loglik"][-1])
    return _raised_to(fit, data, target)


def at_scale_of(start: LinearModel, fit: LinearFit, scalable: bool) -> LinearFit:
    """Where `loglik` has gained over the start's as much as the marginal likelihood has."""
    data = fit.data
    assert data is not None
    given = start.replace(P0="diffuse", diffuse=None).matrices(data)
    offset = loglik(given, data) - loglik(given, data, marginal=True)
    fit = fit.with_history_raised(offset if math.isfinite(offset) else 0.0)
    return _raised_to(fit, data, float(fit.history["loglik"][-1]), scalable)


def _head(fit: LinearFit) -> Data:
    """As much of the data as the first states bear on."""
    data, model = fit.data, fit.model
    assert data is not None
    if observed_values(data) < data.n_samples * data.n_outputs or data.n_samples < 5_000:
        return data
    decay = 1 - spectral_radius(model.A - model.K @ model.C)
    return data[: 20 * model.order + int(40 / max(decay, 1e-9))]


def _raised_to(fit: LinearFit, data: Data, target: float, scalable: bool = True) -> LinearFit:
    """`target` is for these data. What scaling cannot reach of it is taken off the history."""
    model, present = fit.model, loglik(fit.model.matrices(data), data)
    slope = loglik(_scaled(model, math.e).matrices(data), data) - present if scalable else 0.0
    if slope > 0.5 and abs(target - present) < _LARGEST_LOG_SCALE * slope:
        scale = math.exp((target - present) / round(slope))
        states = fit.initial_states
        model, states = _scaled(model, scale), None if states is None else frozen(scale * states)
        fit = replace(fit, model=model, initial_states=states)
    elif math.isfinite(target - present):
        fit = fit.with_history_raised(present - target)
    return replace(fit, _loglik=partial(verbs.loglik, fit.model, fit.data))


def _scaled(model: LinearModel, scale: float) -> LinearModel:
    powers = {"B": 1, "S": 1, "x0": 1, "Q": 2, "C": -1}
    scaled = {name: getattr(model, name) * scale**k for name, k in powers.items()}
    return LinearModel.unchecked(**model.fields() | scaled)
