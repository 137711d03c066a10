"""Input delays: shifting the data by them, and building them into a model as further states."""

from dataclasses import replace
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.errors import DataError, ModelError
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array, frozen

LONGEST_DELAY = 500


def check_delays(delays: Any, data: Data) -> tuple[int, ...]:
    listed = [delays] * data.n_inputs if np.ndim(delays) == 0 else list(delays)
    whole = all(
        isinstance(d, int | np.integer) and not isinstance(d, bool) and d >= 0 for d in listed
    )
    if not whole or len(listed) != data.n_inputs or not listed:
        raise ModelError(
            f"delays must be 'auto', or a whole number of samples for each of the {data.n_inputs}"
            f" inputs, not {delays!r}"
        )
    if sum(listed) > LONGEST_DELAY:
        raise ModelError(
            f"delays of {sum(listed):,} samples in all are past the limit of {LONGEST_DELAY};"
            " decimate the data first"
        )
    if max(listed) >= min(map(len, data.records)):
        raise DataError(f"a delay of {max(listed)} samples is longer than a record")
    return tuple(map(int, listed))


def delayed(data: Data, delays: tuple[int, ...], padded: bool = False) -> Data:
    """With each input shifted.

    The first samples, whose inputs were not recorded, are left out; or if `padded`, they get each
    input's first value.
    """
    lead, records = 0 if padded else max(delays), []
    for whole, record in zip(data.records, data[lead:].records, strict=True):
        u, times = whole.read()[1], np.arange(lead, len(whole))
        shifted = np.column_stack([u[np.maximum(times - d, 0), j] for j, d in enumerate(delays)])
        records.append(replace(record, u=frozen(shifted)))
    return data.with_records(records)


def _oldest(delays: tuple[int, ...]) -> Array:
    """Among the delay states, the one that holds each input as the system receives it."""
    return np.cumsum(delays) - 1


def with_delay_states(model: LinearModel, delays: tuple[int, ...]) -> LinearModel:
    """The model from the inputs as recorded, with further states that hold them until they act.

    Its first state includes inputs from before the record, so a fitted x0 no longer holds.
    """
    n, extra = model.order, sum(delays)
    A, B = np.pad(model.A, (0, extra)), np.pad(model.B, ((0, extra), (0, 0)))
    C = np.pad(model.C, ((0, 0), (0, extra)))
    D, x0 = model.D.copy(), np.zeros(n + extra)
    for j, (delay, last) in enumerate(zip(delays, n + _oldest(delays), strict=True)):
        if delay:
            first = last - delay + 1
            A[:n, last], C[:, last] = model.B[:, j], model.D[:, j]
            B[:, j], D[:, j] = 0.0, 0.0
            B[first, j] = 1.0
            A[first + 1 : last + 1, first:last] = np.eye(delay - 1)
    P0 = model.P0 if isinstance(model.P0, str) else "estimated"
    noise = {"Q": np.pad(model.Q, (0, extra)), "S": np.pad(model.S, ((0, extra), (0, 0)))}
    return LinearModel.unchecked(
        **model.fields() | noise | {"A": A, "B": B, "C": C, "D": D, "x0": x0, "P0": P0}
    )


def core_model(model: LinearModel, delays: tuple[int, ...]) -> LinearModel:
    """Undo `with_delay_states`."""
    n, waits = model.order - sum(delays), np.array(delays) > 0
    oldest = n + _oldest(delays)
    start = {"x0": np.zeros(n), "P0": model.P0 if isinstance(model.P0, str) else "estimated"}
    parts = {"A": model.A[:n, :n], "C": model.C[:, :n], "Q": model.Q[:n, :n], "S": model.S[:n]}
    parts |= {
        "B": np.where(waits, model.A[:n, oldest], model.B[:n]),
        "D": np.where(waits, model.C[:, oldest], model.D),
    }
    return LinearModel.unchecked(**model.fields() | parts | start)
