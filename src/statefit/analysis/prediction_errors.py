"""Standardised one-step errors to run tests on, and how they change with a fit's parameters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from statefit.analysis.spread import Spread, black_box_spread, data_of, with_delays
from statefit.data.records import Data, as_data
from statefit.data.summary import summarise
from statefit.errors import DataError, StatefitError
from statefit.estimation.fit import Fit
from statefit.estimation.parametric_fit import ParametricFit
from statefit.inference.forecasting import residuals
from statefit.inference.results import Prediction
from statefit.inference.verbs import Method, check_model, choose_method
from statefit.models.linear import LinearModel
from statefit.models.matrices import Matrices, is_linear
from statefit.numerics.arrays import Array

_ROUNDING = 1e-7
"""Errors below this share of an output's deviation are not noise."""
_COMPARED = 1 << 20
_MOST_SLOPES = 2 * 10**7
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_RECORDS = 1000, 20_000, 40


@dataclass(frozen=True)
class Subject:
    """A model, the data to try it on, and how to filter them."""

    model: Any
    data: Data
    method: Method | None
    fit: Fit | None
    """The fit, if these are the data that it was fitted to."""

    @classmethod
    def of(cls, source: Any, data: Any = None, method: Method | None = None) -> "Subject":
        if isinstance(source, Fit):
            data = data_of(source) if data is None else as_data(data)
            own = source if is_fitted_to(source, data) else None
            return cls(source.model, data, method or source.method, own)
        check_model(source)
        if data is None:
            raise DataError("a model holds no data; pass them as well, or pass the fit")
        return cls(source, as_data(data), method, None)

    @property
    def restarted(self) -> Any:
        """The model, without a first state that belongs to another record or is fitted to this."""
        return _Restarted(self.model, self.fit is not None) if is_linear(self.model) else self.model

    def errors(self, seed: int) -> list[Array]:
        """Of each record, over the deviation that the model expects; NaN where there is none."""
        listed = self.data.with_records(self.data.records, several=True)
        found = residuals(self.restarted, listed, self.method, seed)
        values = np.concatenate([one.values for one in found]) if found[1:] else found[0].values
        values = np.where(np.isnan(values), 0.0, values)
        summary, p = summarise(self.data), self.data.n_outputs
        with np.errstate(over="ignore"):
            least = (_ROUNDING * summary.std[:p]) ** 2 * summary.count[:p]
            silent = (np.einsum("ti,ti->i", values, values) <= least) | (summary.std[:p] == 0)
        errors = [one.standardised for one in found]
        for one in errors if silent.any() else ():
            one[:, silent] = np.nan
        return errors


def is_fitted_to(fit: Fit, data: Data) -> bool:
    """Whether these are the fit's data, or a copy of them."""
    own = fit.data
    if own is None or own is data or list(map(len, own.records)) != list(map(len, data.records)):
        return own is data
    return all(
        np.array_equal(ours, theirs, equal_nan=True)
        for one, other in zip(own.records, data.records, strict=True)
        for ours, theirs in zip(one.read(0, _COMPARED), other.read(0, _COMPARED), strict=True)
    )


@dataclass(frozen=True)
class _Restarted:
    model: Any
    own_data: bool

    def matrices(self, data: Data) -> Matrices:
        matrices = self.model.matrices(data)
        given = not isinstance(matrices.P0, str)
        keep = self.own_data if given else matrices.P0 != "estimated"
        return matrices if keep else replace(matrices, P0="diffuse")


@dataclass(frozen=True)
class Slopes:
    """How the errors of a stretch of the data change along moves of one standard error."""

    data: Data
    errors: list[Array]
    changes: Array
    """(outputs, moves, samples of all records), in single precision."""
    share: float
    """Of all samples."""
    bias: float
    """A rough square of the bias, in standard errors, that fitting many first states causes."""


def slopes(subject: Subject, seed: int) -> Slopes | None:
    """None unless the model maximises the likelihood of these data, and has standard errors."""
    fit, whole = subject.fit, subject.data
    if fit is None or hasattr(fit, "at_order") or fit.options.get("focus") == "simulation":
        return None
    samples = _MOST_SLOPES // (max(fit.n_params, 1) * whole.n_outputs)
    if samples < min(_FEWEST_SAMPLES, len(whole)):
        return None
    records = whole.records[:: -(-len(whole.records) // _MOST_RECORDS)]
    data = whole.with_records(records)[: max(min(samples, _MOST_SAMPLES) // len(records), 100)]
    method = choose_method(fit.model, data, subject.method, seed)
    # A particle filter is not smooth in the parameters, so it needs long steps.
    step = 1.0 if hasattr(method, "particles") else 1e-3

    def predictions(build: Callable[[], Any]) -> list[Prediction]:
        return method.predict(Subject(build(), data, method, fit).restarted, data, 1, seed)

    try:
        base, *moves = _neighbours(fit, step)
        errors, here = Subject(base(), data, method, fit).errors(seed), predictions(base)
    except StatefitError:
        return None
    if not moves:
        return None
    mean, std = (np.concatenate([getattr(one, part) for one in here]) for part in ("mean", "std"))
    seen = np.isfinite(np.concatenate(errors))
    scale = seen / (step * np.where(seen, std, 1.0))
    changes = np.zeros((data.n_outputs, len(moves), len(data)), np.float32)
    for number, move in enumerate(moves):
        try:
            moved = np.concatenate([one.mean for one in predictions(move)])
        except StatefitError:  # past a bound: leaving a move out only makes the tests cautious
            continue
        with np.errstate(all="ignore"):
            slope = np.where(seen, (mean - moved) * scale, 0.0)
        # A move off the edge of the predictor's stability has no slope.
        if np.abs(slope).max() < 10:
            changes[:, number] = slope.T
    fitted = fit.initial_states if fit.options.get("initial") == "estimated" else None
    bias = 0.0 if fitted is None else fitted.size**2 / (4 * fit.n_observed)
    return Slopes(data, errors, changes, len(data) / len(whole), bias)


def _neighbours(fit: Fit, step: float) -> Iterator[Callable[[], Any]]:
    """Builders of the fitted model, and then of that model after each move."""
    if isinstance(fit, ParametricFit):
        parameters, rows = fit.model.parameters, Spread.of(fit).root
        assert rows is not None

        def at(theta: Array) -> Any:
            return fit.model.with_parameters(parameters.with_theta(theta))

        yield lambda: fit.model
        usable = rows[np.isfinite(rows).all(1) & rows.any(1)]
        yield from (partial(at, parameters.theta + step * row) for row in usable)
        return
    found = black_box_spread(fit)
    model, cov = found.model, found.model.innovation_cov

    def along(number: int, length: float) -> LinearModel:
        new = {k: getattr(model, k) + length * stack[number] for k, stack in found.moves.items()}
        K = new.pop("K")
        noise = {"Q": K @ cov @ K.T, "S": K @ cov, "R": cov}
        moved = LinearModel.unchecked(**model.fields() | new | noise)
        return with_delays(fit, moved)

    yield partial(along, 0, 0.0)
    yield from (partial(along, number, step) for number in range(len(found.moves["A"])))
