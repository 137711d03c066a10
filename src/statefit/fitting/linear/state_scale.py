"""The scale of the state in a fit with a diffuse start.

A flat prior has no units, so each doubling of the state adds a constant to the diffuse likelihood.
Fits maximise the marginal likelihood, which ignores that. They then return the scale at which
`loglik` means most.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from statefit.data.records import Data
from statefit.data.summary import observed_values
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import frozen
from statefit.numerics.factors import inverse_root
from statefit.numerics.gramians import Gramian
from statefit.states import verbs
from statefit.states.kalman.likelihood import loglik, profile_loglik
from statefit.states.kalman.predictor.innovations import Innovations

_LARGEST_LOG_SCALE = 50


def at_neutral_scale(fit: LinearFit, form: Innovations, exact: bool) -> LinearFit:
    """Where `loglik` is the likelihood with fitted first states, at which the history ends.

    `form` is the model's, on scaled signals. With `exact` data, rounding has a say in the filter.
    """
    data, n = fit.data, len(form.A)
    assert data is not None
    if not exact and observed_values(data) == data.n_samples * data.n_outputs:
        # The two differ by log det(S) / 2, for the information S on each first state.
        lengths = Counter(map(len, data.records))
        shown = form.C.T @ np.linalg.solve(form.cov, form.C)
        roots = [inverse_root(Gramian(form.F, shown, length).value) for length in lengths]
        if all(len(root) == n for root in roots):
            logs = -np.linalg.slogdet(np.array(roots))[1] / n
            return _scaled_fit(fit, math.exp(np.average(logs, weights=list(lengths.values()))))
    target = profile_loglik(fit.model.matrices(data), data)[0]
    return _raised_to(fit.with_history_raised(target - fit.history["loglik"][-1]), data)


def at_scale_of(start: LinearModel, fit: LinearFit, scalable: bool) -> LinearFit:
    """Where `loglik` has gained over the start's as much as the marginal likelihood has."""
    data = fit.data
    assert data is not None
    given = start.replace(P0="diffuse", diffuse=None).matrices(data)
    offset = loglik(given, data) - loglik(given, data, marginal=True)
    return _raised_to(fit.with_history_raised(offset), data, scalable)


def _raised_to(fit: LinearFit, data: Data, scalable: bool = True) -> LinearFit:
    """With `loglik` where the history ends; or if no scale gives that, the history moved to it."""
    model, present = fit.model, loglik(fit.model.matrices(data), data)
    lacking = fit.history["loglik"][-1] - present
    slope = loglik(_scaled(model, math.e).matrices(data), data) - present if scalable else 0.0
    if slope > 0.5 and abs(lacking) < _LARGEST_LOG_SCALE * slope:
        return _scaled_fit(fit, math.exp(lacking / round(slope)))
    return _scaled_fit(fit.with_history_raised(-lacking), 1.0)


def _scaled_fit(fit: LinearFit, scale: float) -> LinearFit:
    model, states = _scaled(fit.model, scale), fit.initial_states
    states = None if states is None else frozen(scale * states)
    value = partial(verbs.loglik, model, fit.data)
    return replace(fit, model=model, initial_states=states, _loglik=value)


def _scaled(model: LinearModel, scale: float) -> LinearModel:
    powers = {"B": 1, "S": 1, "x0": 1, "Q": 2, "C": -1}
    scaled = {name: getattr(model, name) * scale**k for name, k in powers.items()}
    return LinearModel.unchecked(**model.fields() | scaled)
