"""Filling gaps in the outputs, for the methods that need complete windows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from statefit.data.records import Data, Record
from statefit.data.summary import summarise
from statefit.models.matrices import Matrices
from statefit.numerics.arrays import Array, frozen
from statefit.states.kalman.plan import Task, plan
from statefit.states.kalman.simulation import simulate_record
from statefit.states.kalman.smoother import expected_outputs

MOST_FILLED = 1_000_000
"""Samples of each record in which gaps are filled; that needs them in memory."""


def has_gaps(data: Data) -> bool:
    return min(summarise(data).count.tolist()) < data.n_samples


def with_outputs(data: Data, outputs: list[Array]) -> Data:
    """The same records with other outputs, in memory."""
    pairs = zip(data.records, outputs, strict=True)
    return data.with_records(
        [replace(r, y=frozen(np.ascontiguousarray(y)), u=r.read()[1]) for r, y in pairs]
    )


def trimmed(data: Data) -> Data:
    """Without the rows of padding at either end of each record, in which nothing was observed."""
    records: list[Record] = []
    for single in data.each():
        seen = np.flatnonzero(~np.isnan(single.records[0].read()[0]).all(1))
        if len(seen):
            records += single[seen[0] : seen[-1] + 1].records
    return data.with_records(records)


def _filled(data: Data, fill: Callable[[Array, Array, Array], Array]) -> Data:
    """`fill` takes the times of one output's gaps, and the times and values of the rest."""
    outputs, means = [], summarise(data).mean
    for record in data.records:
        y = np.array(record.read()[0])
        for column, mean in zip(y.T, means, strict=False):
            gaps = np.isnan(column)
            seen = np.flatnonzero(~gaps)
            column[gaps] = fill(np.flatnonzero(gaps), seen, column[seen]) if len(seen) else mean
        outputs.append(y)
    return with_outputs(data, outputs)


def interpolated(data: Data) -> Data:
    return _filled(data, np.interp)


def at_mean(data: Data) -> Data:
    return _filled(data, lambda gaps, seen, values: values.mean())


def held(data: Data) -> Data:
    """Each gap takes the last value before it, so that no output knows the future."""
    return _filled(
        data, lambda gaps, seen, values: values[np.maximum(seen.searchsorted(gaps) - 1, 0)]
    )


def drawn(matrices: Matrices, data: Data, rng: np.random.Generator) -> Data:
    """The gaps drawn from their conditional distribution (Durbin and Koopman's smoother).

    Expected values would lack the noise of real samples, and so bias the next model.
    """
    if whole := (path := plan(matrices, data, Task.OUTPUTS)).concatenated:
        filled = drawn(whole.matrices(matrices, path.filter.prior.cov), whole.data, rng)
        return with_outputs(data, np.split(filled.records[0].y, whole.firsts[1:]))
    n, m, _ = matrices.sizes
    unforced = replace(matrices, theta=matrices.theta * (np.arange(n + m + 1) < n), x0=np.zeros(n))
    noise = [simulate_record(unforced, 0, r.read()[1], None, rng)[0] for r in data.records]
    if not all(abs(part).max() < 1e6 * summarise(data).std.max() for part in noise):
        noise = [np.zeros_like(part) for part in noise]  # an unstable model would drown the data
    measured = [record.read()[0] for record in data.records]
    rest = with_outputs(data, [y - part for y, part in zip(measured, noise, strict=True)])
    draws = zip(measured, noise, expected_outputs(matrices, rest), strict=True)
    return with_outputs(data, [np.where(np.isnan(y), part + mean, y) for y, part, mean in draws])


def causally_filled(data: Data) -> Data:
    """For questions of what comes first, such as feedback and delays."""
    return held(data[:MOST_FILLED]) if has_gaps(data) else data


def has_few_gaps(data: Data) -> bool:
    """So few that one draw for each leaves the likelihood's shape nearly as it is."""
    return min(summarise(data).count.tolist()) > 0.97 * data.n_samples
