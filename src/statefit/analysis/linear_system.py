"""The matrices of a linear fit or model, together with their uncertainty."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.analysis.delta_method import Spread, black_box_spread, by_parameters
from statefit.analysis.refitting import efficient
from statefit.data.records import Data, default_names
from statefit.data.steps import distinct_steps
from statefit.data.time_unit import TimeUnit
from statefit.data.timing import checked_dt
from statefit.errors import ModelError
from statefit.fitting.fit import Fit
from statefit.fitting.parametric_fit import ParametricFit
from statefit.models.greybox import GreyBox
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array

_UNKNOWN = Spread(np.full((1, 1), np.nan))


@dataclass(frozen=True)
class System:
    """The matrices of a linear model, and their changes along each move of `spread`."""

    model: Any
    A: Array
    B: Array
    C: Array
    D: Array
    moves: dict[str, Array]
    spread: Spread
    continuous: bool
    dt: float
    """NaN for a continuous model whose sampling is not known."""
    names: tuple[tuple[str, ...], tuple[str, ...]]
    """Of the outputs and the inputs."""
    delays: tuple[int, ...]
    """Each input's delay in samples, which the matrices leave out."""
    unit: TimeUnit

    @property
    def uncertain(self) -> bool:
        """False for a bare model, whose derivatives need not be worked out."""
        return self.spread is not _UNKNOWN

    def rates(self, poles: Array) -> Array:
        """Poles in the s plane."""
        poles = poles.astype(complex)
        with np.errstate(divide="ignore"):
            if self.continuous:
                return poles
            return np.log(np.abs(poles)) / self.dt + 1j * (np.angle(poles) / self.dt)


def system_of(
    source: Any, sampled: bool = False, dt: float | None = None, refine: bool = True
) -> System:
    """Of a fit or a model. With `sampled`, a continuous one becomes discrete, with held inputs."""
    fit = (efficient(source) if refine else source) if isinstance(source, Fit) else None
    model, data = (source, None) if fit is None else (fit.model, fit.data)
    if not isinstance(model, LinearModel | GreyBox):
        raise ModelError(
            f"expected a linear model or its fit, not {type(model).__name__}; for a function of a"
            " nonlinear model's parameters, use derived"
        )
    continuous = getattr(model, "continuous", False)
    step = _interval(model, data, dt)
    if sampled and np.isnan(step):
        raise ModelError("give the time between the response's samples, as in dt=0.1")
    spread = _UNKNOWN

    def joined(theta: Array | None = None) -> Array:
        if isinstance(model, LinearModel):
            return system_matrix(vars(model))
        return model.dynamics(theta, step if sampled else None)

    if isinstance(fit, ParametricFit):
        moves, spread = by_parameters(fit, joined), Spread.of(fit)
    elif fit is not None:
        found = black_box_spread(fit)
        model, moves, spread = found.model, system_matrix(found.moves), Spread()
    else:
        moves = np.zeros((1, model.order + model.n_outputs, model.order + model.n_inputs))
    outputs = model.output_names or default_names("y", model.n_outputs)
    inputs = model.input_names or default_names("u", model.n_inputs)
    drifts = getattr(fit, "drifts", 0)
    return System(
        source if fit is None else fit.model,
        **_quartered(joined(), model.order, drifts),
        moves=_quartered(moves, model.order, drifts),
        spread=spread,
        continuous=continuous and not sampled,
        dt=step,
        names=(outputs, inputs) if data is None else (data.output_names, data.input_names),
        delays=getattr(fit, "delays", None) or (0,) * model.n_inputs,
        unit=TimeUnit.of(data, model),
    )


def system_matrix(parts: dict[str, Array]) -> Array:
    """[[A, B], [C, D]], also of stacks."""
    rows = [np.concatenate([parts[left], parts[right]], -1) for left, right in ("AB", "CD")]
    return np.concatenate(rows, -2)


def _quartered(joined: Array, n: int, drifts: int) -> dict[str, Any]:
    """Without the last states if they are drifting offsets, which no input or other state moves."""
    kept = n - drifts
    top, bottom = joined[..., :kept, :], joined[..., n:, :]
    return {"A": top[..., :kept], "B": top[..., n:], "C": bottom[..., :kept], "D": bottom[..., n:]}


def _interval(model: Any, data: Data | None, dt: float | None) -> float:
    continuous = getattr(model, "continuous", False)
    if dt is not None:
        if not continuous:
            raise ModelError("dt applies to continuous models; a discrete one has its own interval")
        return checked_dt(dt)
    if data is None or not data.timed or (model.timed and not continuous):
        return np.nan if continuous and data is None and not model.timed else model.dt
    return data.dt or float(distinct_steps(data)[0][0])
