"""Maximum likelihood by the method that the caller named, or by the one that the model needs."""

from typing import Any

from statefit.fitting.named.deterministic_fit import deterministic_fit
from statefit.fitting.named.problem import Problem
from statefit.fitting.parametric_fit import ParametricFit
from statefit.models.protocols import is_linear
from statefit.states.protocols import Method


def fit_likelihood(model: Any, method: Method | None, problem: Problem) -> ParametricFit:
    if is_linear(model):
        return deterministic_fit(model, method, problem)
    # A linear model's fit need not wait for these modules to load.
    from statefit.fitting.named.default_fit import default_fit
    from statefit.fitting.named.given_method import fit_by

    return default_fit(model, problem) if method is None else fit_by(model, method, problem)
