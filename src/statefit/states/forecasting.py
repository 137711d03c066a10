"""Forecasts and residuals. Both are one-step predictions: past the record's end, or against it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from statefit.data import columns
from statefit.data.calendars import following
from statefit.data.records import Data, Record, per_record
from statefit.data.timing import as_times, is_dated
from statefit.errors import DataError
from statefit.models.protocols import is_linear
from statefit.numerics.arrays import Array, Seed, frozen
from statefit.states.kalman import filtering
from statefit.states.protocols import Method, Source
from statefit.states.results import Prediction, Residuals
from statefit.states.verbs import check_count, gather, resolve

_LONGEST = 10**8
_LONG, _RECENT = 1 << 15, 1 << 10

Future = tuple[Any, Any, int | None]
"""A record's future inputs, their stamps, and the number of steps, as the user gave them."""


def forecast(
    model: Source,
    data: Any,
    steps: int | None = None,
    u: Any = None,
    *,
    time: Any = None,
    method: Method | None = None,
    rng: Seed = None,
) -> Any:
    """The law of the next `steps` outputs after each record, as a `Prediction`; see its `interval`.

    A model with inputs needs their future values `u`, and unevenly sampled data need the future
    stamps `time`. Either one implies `steps`.
    """
    model, data, chosen = resolve(model, data, method, rng)
    count = len(data.records)
    futures = [
        (inputs, stamps, steps)
        for inputs, stamps in zip(
            per_record(u, "u", count), per_record(time, "time", count), strict=True
        )
    ]
    if is_linear(model) and max(map(len, data.records)) > _LONG:
        return gather(data, list(map(partial(_after_long_record, model), data.each(), futures)))
    return gather(data, _tails(lambda longer: chosen.predict(model, longer, 1, rng), data, futures))


def _after_long_record(model: Any, data: Data, future: Future) -> Prediction:
    """The state stands in for all but the last samples, so that memory does not grow."""
    first = max(len(data) - _RECENT, 0)
    law = filtering.state_at(model.matrices(data), data, first) if first else None

    def predict(longer: Data) -> list[Prediction]:
        matrices = model.matrices(longer)
        return filtering.predict(
            replace(matrices, x0=law[0], P0=law[1]) if law else matrices, longer, 1
        )

    return _tails(predict, data[first:] if law else data, [future])[0]


def _tails(
    predict: Callable[[Data], list[Prediction]], data: Data, futures: list[Future]
) -> list[Prediction]:
    pairs = zip(data.records, futures, strict=True)
    longer = data.with_records([_extended(data, record, *future) for record, future in pairs])
    if futures[0][1] is not None:
        longer = longer.with_records(longer.records, dt=None)
    tails, names = [], data.output_names
    for record, prediction in zip(data.records, predict(longer), strict=True):
        end, index = len(record), prediction.index
        mean, cov = frozen(prediction.mean[end:].copy()), prediction.cov_from(end)
        index = None if index is None else index[end:]
        tails.append(replace(prediction, mean=mean, _cov=cov, _part=None, names=names, index=index))
    return tails


def _extended(data: Data, record: Record, u: Any, time: Any, steps: int | None) -> Record:
    if u is None and data.n_inputs:
        raise DataError("the data have inputs, so a forecast needs their future values; pass u=")
    columns.check_order(data.input_names, columns.column_names(u))
    future = None if u is None else np.asarray(columns.as_columns(u, "u", any_width=True), float)
    if steps is None:
        if future is None and time is None:
            raise DataError("say how far to forecast with steps=")
        steps = len(time if future is None else future)
    steps = check_count(steps, "steps")
    if steps * data.n_outputs > _LONGEST:
        raise DataError(f"a forecast of {steps:,} steps is past the limit of {_LONGEST:,} values")
    if future is None:
        future = np.zeros((steps, 0))
    if future.shape != (steps, data.n_inputs):
        raise DataError(
            f"u has shape {future.shape}; give ({steps}, {data.n_inputs}), a row per step"
        )
    columns.check_values(future, data.input_names, "input", 0, " of the forecast")
    past_y, past_u = record.read()
    y = np.vstack([past_y, np.full((steps, data.n_outputs), np.nan)])
    index, stamps = _later(data, record, time, steps)
    return replace(
        record, y=frozen(y), u=frozen(np.vstack([past_u, future])), time=stamps, index=index
    )


def _later(data: Data, record: Record, time: Any, steps: int) -> tuple[Any, Array | None]:
    """The record's index and stamps, continued."""
    index, total = record.index, len(record) + steps
    if time is not None:
        if is_dated(index):
            index = index.append(type(index)(time))
            return index, frozen(as_times(index, total) + data.times(record)[0])
        return None, as_times(np.concatenate([data.times(record), np.ravel(time)]), total)
    if data.dt is None:
        raise DataError("the data are unevenly sampled; give the forecast's stamps as time=")
    stamps = record.time
    if stamps is not None:
        stamps = frozen(np.concatenate([stamps, stamps[-1] + data.dt * np.arange(1, steps + 1)]))
    later = following(index, steps, data.dt)
    return None if later is None else index.append(later), stamps


def residuals(model: Source, data: Any, method: Method | None = None, rng: Seed = None) -> Any:
    """One-step prediction errors, as `Residuals`.

    They are NaN at gaps, and over the first samples of a diffuse start, which predicts nothing.
    """
    model, data, method = resolve(model, data, method, rng)
    found = []
    predictions = method.predict(model, data, 1, rng)
    for record, prediction in zip(data.records, predictions, strict=True):
        std = frozen(prediction.std)
        errors = np.where(np.isinf(std), np.nan, record.read()[0] - prediction.mean)
        found.append(Residuals(frozen(errors), std, prediction))
    return gather(data, found)
