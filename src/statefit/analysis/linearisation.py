"""`linearise`: the linear model that a nonlinear one is near an operating point."""

from typing import Any

import numpy as np

from statefit.compiler.derivatives import jacobian
from statefit.compiler.graph import rewrite
from statefit.compiler.tracing import symbols, values_of
from statefit.errors import ModelError, warn
from statefit.models.continuous import ContinuousModel
from statefit.models.continuous_linear import ContinuousLinearModel
from statefit.models.function_model import held
from statefit.models.linear import LinearModel
from statefit.models.matrices import as_matrix
from statefit.models.protocols import is_linear
from statefit.numerics.arrays import Array
from statefit.states.protocols import Source, model_and_method

_AT_REST = 1e-2
"""The share of its separate terms that a change of state may have at an equilibrium."""


def linearise(fit: Source, x: Any, u: Any = None, t: float = 0.0) -> Any:
    """The exact first derivatives at the state `x`, the inputs `u` and the time `t`, with noise.

    The new state counts from `x`; inputs and outputs keep their units, through the offsets. A
    `ContinuousModel` gives a continuous `GreyBox`, and a `NonlinearModel` a `LinearModel`. A linear
    model is returned as it is.
    """
    model = held(model_and_method(fit)[0])
    if is_linear(model):
        if getattr(model, "varying", None):
            raise ModelError(
                "this model varies with the inputs or the time; call its function at the"
                " operating point"
            )
        return model
    inputs = as_matrix([] if u is None else np.ravel(u), "u", None, 1)[:, 0]
    traced, m, continuous = (
        model.traced(len(inputs)),
        len(inputs),
        isinstance(model, ContinuousModel),
    )
    state = as_matrix(x, "x", traced.n_states, 1)[:, 0]
    # Between the inputs and the time, a continuous model has the inputs' slopes and its step.
    known = np.concatenate([inputs, np.zeros(traced.n_known - m - 1), [t]])
    if continuous:
        known[-2] = 1.0
    point = {"x": state, "known": known, "theta": model.parameters.theta}

    def at_point(values: Any) -> Array:
        def number(symbol: Any) -> float:
            name, index = symbol.args
            return float(point[name][index]) if name in point else 0.0

        return np.array(rewrite(values_of(values), number), float).reshape(np.shape(values))

    def parts(distribution: Any) -> tuple[Array, ...]:
        noise = symbols("noise", distribution.noise_size)
        values = np.ravel(distribution.from_normal(noise))
        slopes = (jacobian(values, by) for by in (traced.x, traced.known[:m], noise))
        return at_point(values), *map(at_point, slopes)

    with np.errstate(all="ignore"):
        y, C, D, F = parts(traced.observation)
        if continuous:
            drift, diffusion = model.fields(m)
            rates = drift(traced.x, 0.0)
            change, A, B = map(
                at_point, (rates, jacobian(rates, traced.x), jacobian(rates, traced.known[:m]))
            )
            G = at_point(diffusion(traced.x, 0.0)) if diffusion else np.zeros((len(A), 0))
        else:
            after, A, B, G = parts(traced.transition)
            change = after - state
    if not all(np.isfinite(part).all() for part in (change, A, B, G, y, C, D, F)):
        raise ModelError("the model has no finite derivative at this x and u; choose another point")
    terms = np.abs(A - np.eye(len(A)) * (not continuous)) @ np.abs(state) + np.abs(B) @ np.abs(
        inputs
    )
    if (np.abs(change) > _AT_REST * terms + 1e-12 * np.abs(change).max() + 1e-14).any():
        warn(
            f"x and u are no equilibrium: the state changes there by {change.round(6).tolist()} per"
            f" {'unit time' if continuous else 'step'}, which the linear model leaves out"
        )
    fields: dict[str, Any] = {"A": A, "B": B, "C": C, "D": D, "Q": G @ G.T, "R": F @ F.T}
    fields |= {"u_offset": inputs, "y_offset": y, "P0": "auto", **model.metadata.keywords()}
    return ContinuousLinearModel(model.hold, **fields) if continuous else LinearModel(**fields)
