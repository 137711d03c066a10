"""From a fit to shifted inputs, one to the data as they were recorded."""

from dataclasses import replace
from functools import partial

import numpy as np

from statefit.data.records import Data
from statefit.data.summary import observed_values
from statefit.fitting.linear.delays import delayed, with_delay_states
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.models.linear import LinearModel
from statefit.states.kalman.simulation import fitted_starts
from statefit.states.verbs import loglik


def with_delays(fit: LinearFit, data: Data, lags: tuple[int, ...] | None) -> LinearFit:
    """The inputs from before each record are part of its unknown first state."""
    if not lags or not any(lags):
        return replace(fit, delays=lags)
    model = with_delay_states(fit.model, lags)
    if len(data.records) == 1:
        # To simulate this record, they are taken to have rested at their first values.
        head = delayed(data[: 10_000 + max(lags)], lags, padded=True)
        first = fitted_starts(fit.model.replace(P0="estimated").matrices(head), head)[0]
        held = np.repeat(head.records[0].u[0] - model.u_offset, lags)
        model = LinearModel.unchecked(**model.fields() | {"x0": np.append(first, held)})
    listed = (f"{name!r} by {lag}" for name, lag in zip(data.input_names, lags, strict=True))
    return replace(
        fit,
        model=model,
        data=data,
        delays=lags,
        n_observed=observed_values(data),
        n_params=fit.n_params + sum(lags) * len(data.records),
        _loglik=partial(loglik, model, data),
        initial_states=None,
        notes=(*fit.notes, f"inputs are delayed, in samples: {', '.join(listed)}"),
    )
