"""Maximum likelihood by the method that the caller named, or by the one that the model needs."""

from typing import Any

from statefit.fitting.named.deterministic_fit import deterministic_fit
from statefit.fitting.named.problem import Problem
from statefit.fitting.parametric_fit import ParametricFit
from statefit.models.greybox import GreyBox
from statefit.models.protocols import is_linear
from statefit.states.kalman.method import Kalman
from statefit.states.protocols import Method


def fit_likelihood(model: Any, method: Method | None, problem: Problem) -> ParametricFit:
    if is_linear(model):
        fit = deterministic_fit(model, method, problem)
        # A mode that was diffuse for being unstable at the start may have become stable.
        if isinstance(method, Kalman) and not fit.interrupted and _starts_differ(model, fit.model):
            return deterministic_fit(fit.model, method, problem)
        return fit
    # A linear model's fit need not wait for these modules to load.
    from statefit.fitting.named.default_fit import default_fit
    from statefit.fitting.named.given_method import fit_by

    return default_fit(model, problem) if method is None else fit_by(model, method, problem)


def _starts_differ(first: GreyBox, second: GreyBox) -> bool:
    return len(first.initial_state.unknown) != len(second.initial_state.unknown)
