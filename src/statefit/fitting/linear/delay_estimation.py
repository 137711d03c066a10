"""Input delays in `identify`: estimating them, and putting them into its result."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from statefit.data.records import Data
from statefit.data.summary import observed_values, summarise
from statefit.fitting.linear.best import EXCERPT
from statefit.fitting.linear.criterion import Criterion
from statefit.fitting.linear.delays import check_delays, delayed, find_delays, with_delay_states
from statefit.fitting.linear.gaps import causally_filled, has_gaps
from statefit.fitting.linear.imputation import analyse
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.linear.request import Request
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array
from statefit.numerics.factors import inverse_root
from statefit.states.kalman.adjoint import gradient
from statefit.states.verbs import loglik


def chosen_delays(delays: Any, data: Data, request: Request) -> tuple[int, ...] | None:
    """What `delays=` comes to, for each input."""
    if isinstance(delays, str) and delays == "auto" and data.n_inputs:
        return _estimated(data, request)
    return None if delays is None else check_delays(delays, data)


def _estimated(data: Data, request: Request) -> tuple[int, ...]:
    best = find_delays(analyse(causally_filled(data), request))
    if not has_gaps(data):
        return best
    # Filled gaps blur the first response, so let the exact likelihood decide among the neighbours.
    other = find_delays(analyse(data, request))
    lead = min(max(*best, *other) + 6, min(map(len, data.records)) // 2)
    scores: dict[tuple[int, ...], float] = {}

    def bic(lags: tuple[int, ...]) -> float:
        if lags not in scores:
            shifted = delayed(data[lead - max(lags) : EXCERPT], lags)
            analysis = analyse(shifted, request)
            criterion = replace(Criterion.of(shifted, analysis), max_iter=20, tol=0.1)
            scores[lags] = criterion.bic(
                criterion.climb(analysis.start(request.order or analysis.likely_order))
            )
        return scores[lags]

    best = tuple(min(lag, lead) for lag in best)
    for _ in range(2):
        for j in range(len(best)):
            near = sorted({*range(best[j] - 2, best[j] + 3), other[j], other[j] + 2})
            best = min(
                ((*best[:j], lag, *best[j + 1 :]) for lag in near if 0 <= lag <= lead), key=bic
            )
    return best


def _with_first_state(
    model: LinearModel, P0: Array, data: Data, lags: tuple[int, ...]
) -> LinearModel:
    """With a fitted x0 for the system's own states, and earlier inputs that vary like later ones.

    Fitted too, those inputs could be enormous: the outputs barely show some of their combinations.
    """
    summary, n, p = summarise(data), len(P0), data.n_outputs
    spread = np.diag(np.repeat(summary.std[p:] ** 2, lags))
    x0 = np.append(np.zeros(n), np.repeat(summary.mean[p:] - model.u_offset, lags))
    model = model.replace(x0=x0, P0=block_diag(P0, spread))
    # The likelihood is quadratic in x0, with a curvature that its slope by P0 gives away.
    slopes = gradient(model.matrices(data), data)
    Z = inverse_root((np.outer(slopes.x0, slopes.x0) - 2 * slopes.P0)[:n, :n])
    return model.replace(x0=np.append(Z.T @ Z @ slopes.x0[:n], x0[n:]))


def with_delays(fit: LinearFit, data: Data, lags: tuple[int, ...]) -> LinearFit:
    """From a fit to the shifted inputs, one to the data as recorded."""
    if not any(lags):
        return replace(fit, delays=lags)
    model = with_delay_states(fit.model, lags)
    unknown = sum(lags) * len(data.records)
    if len(data.records) == 1 and not isinstance(fit.model.P0, str):
        model, unknown = _with_first_state(model, fit.model.P0, data, lags), 0
    listed = ", ".join(
        f"{name!r} by {lag}" for name, lag in zip(data.input_names, lags, strict=True)
    )
    return replace(
        fit,
        model=model,
        data=data,
        delays=lags,
        n_observed=observed_values(data),
        n_params=fit.n_params + unknown,
        _loglik=partial(loglik, model, data),
        initial_states=None,
        notes=(*fit.notes, f"inputs are delayed, in samples: {listed}"),
    )
