"""How the uncertainty of any fit reaches what is computed from it, to first order."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from statefit.data.records import Data, default_names
from statefit.data.steps import distinct_steps
from statefit.data.time_unit import TimeUnit
from statefit.data.timing import checked_dt
from statefit.errors import DataError, ModelError
from statefit.estimation.fit import Fit
from statefit.estimation.linear.delays import with_delay_states
from statefit.estimation.newton import newton
from statefit.estimation.parametric_fit import ParametricFit
from statefit.models.differences import differentiate, sizes
from statefit.models.greybox import GreyBox
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array, Seed

_refined: WeakKeyDictionary[Fit, Fit] = WeakKeyDictionary()
_black_boxes: WeakKeyDictionary[Fit, Any] = WeakKeyDictionary()


def check_fit(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise ModelError(f"expected a fit, such as newton returns, not {type(fit).__name__}")


def data_of(fit: Fit) -> Data:
    if fit.data is None:
        raise DataError("this fit was saved without its data; run newton(fit.model, data) first")
    return fit.data


def refit(fit: Fit, model: Any, data: Data, rng: Seed = None) -> Fit:
    """Solve the problem that `fit` solved, from another model or on other data."""
    options = {**fit.options, "progress": False}
    if isinstance(fit, ParametricFit):
        options["stderr"] = False
    else:
        options["local"] = True
    return newton(model, data, fit.method, rng, **options)


def efficient(fit: Fit) -> Fit:
    """The fit, or for a subspace fit its refinement.

    Curvature gives the errors of maximum likelihood. A subspace estimate can be much further off.
    """
    check_fit(fit)
    if not hasattr(fit, "at_order"):
        return fit
    if fit not in _refined:
        _refined[fit] = newton(fit.model, data_of(fit), **fit.options)
    return _refined[fit]


def at_maximum(fit: Fit) -> Fit:
    """Like `efficient`, for what compares values of the likelihood."""
    fit = efficient(fit)
    if fit.options.get("focus") == "simulation":
        raise ModelError(
            'a fit with focus="simulation" is not at the maximum of the likelihood; use derived or'
            " bootstrap, or fit with the default focus"
        )
    return fit


def with_delays(fit: Fit, model: Any) -> Any:
    """A model like the fit's own, from one that takes the inputs already delayed."""
    delays = getattr(fit, "delays", None)
    return with_delay_states(model, delays) if delays and any(delays) else model


def black_box_spread(fit: Any) -> Any:
    from statefit.estimation.linear.covariance import parameter_spread

    if fit not in _black_boxes:
        data_of(fit)
        _black_boxes[fit] = parameter_spread(fit)
    return _black_boxes[fit]


@dataclass(frozen=True)
class Spread:
    """Turns a quantity's changes along some moves, stacked on axis 0, into its standard error."""

    root: Array | None = None
    """Its Gram matrix is the moves' covariance; None if they are independent, and of unit size."""
    flat: Array | None = None
    """Combinations of moves that the data leave open, each as large as the parameters."""

    @classmethod
    def of(cls, fit: ParametricFit) -> "Spread":
        parameters, known = fit.model.parameters, fit.uncertainty
        if np.isnan(known.cov).any():
            return cls(np.full((1, parameters.size), np.nan))
        deviations = np.sqrt(known.cov.diagonal())
        scale = np.where(deviations > 0, deviations, 1.0)
        values, vectors = np.linalg.eigh(known.cov / scale / scale[:, None])
        root = (vectors * np.sqrt(np.maximum(values, 0))).T * deviations
        on_bound = np.eye(parameters.size)[np.isin(parameters.labels, known.on_bound)]
        # What rounding left of the other parameters in a flat direction is dropped.
        flat = np.vstack([known.flat, on_bound]) * np.isnan(known.stderr)
        lengths = np.abs(flat / typical_sizes(fit)).max(axis=1, keepdims=True, initial=0)
        return cls(root, flat / np.where(lengths > 0, lengths, 1.0))

    def rows(self, changes: Array) -> Array:
        """Changes along independent moves of one standard error."""
        if self.root is None:
            return changes
        flat = changes.reshape(len(changes), prod(changes.shape[1:]))
        return (self.root @ flat).reshape(len(self.root), *changes.shape[1:])

    def stderr(self, changes: Array, size: Any) -> Array:
        """NaN where the quantity, whose magnitude is `size`, changes in an open direction."""
        rows = self.rows(changes)
        stderr = np.sqrt(np.einsum("r...,r...->...", rows, rows))
        if self.flat is None or not len(self.flat):
            return stderr
        drift = np.abs(np.tensordot(self.flat, changes, 1))
        uncancelled = np.tensordot(np.abs(self.flat), np.abs(changes), 1)
        noise = np.maximum(1e-3 * uncancelled, 1e-2 * stderr + 1e-8 * np.abs(size))
        return np.where((drift > noise).any(0), np.nan, stderr)


UNKNOWN = Spread(np.full((1, 1), np.nan))


def typical_sizes(fit: ParametricFit) -> Array:
    return np.fmax(sizes(fit.model.parameters), fit.uncertainty.stderr)


def by_parameters(fit: ParametricFit, function: Callable[[Array], Array]) -> Array:
    """The derivative of `function(theta)` by each entry."""
    parameters = fit.model.parameters
    return differentiate(function, parameters, parameters.theta, typical_sizes(fit))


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
        return self.spread is not UNKNOWN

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
    spread = UNKNOWN

    def joined(theta: Array | None = None) -> Array:
        if isinstance(model, LinearModel):
            return joined_matrices(vars(model))
        return model.dynamics(theta, step if sampled else None)

    if isinstance(fit, ParametricFit):
        moves, spread = by_parameters(fit, joined), Spread.of(fit)
    elif fit is not None:
        found = black_box_spread(fit)
        model, moves, spread = found.model, joined_matrices(found.moves), Spread()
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


def joined_matrices(parts: dict[str, Array]) -> Array:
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
    if data is None or not data.timed or (model.dt != 1 and not continuous):
        return np.nan if continuous and data is None and model.dt == 1 else model.dt
    return data.dt or float(distinct_steps(data)[0][0])
