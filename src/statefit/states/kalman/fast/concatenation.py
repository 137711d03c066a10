"""Many short records that share no covariances, filtered as one.

Handling each costs more than its arithmetic. Joined end to end, they are one time-varying system:
at a record's last sample, the next state is drawn afresh from the initial distribution.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from statefit.data.records import Data, Record
from statefit.models.matrices import Matrices
from statefit.numerics.arrays import Array, frozen
from statefit.states.results import Moments, Prediction, States


@dataclass(frozen=True, eq=False)
class Concatenation:
    data: Data
    which: tuple[Array]
    firsts: Array
    """Where each record begins."""

    @classmethod
    def of(cls, data: Data) -> "Concatenation":
        signals = zip(*(record.read() for record in data.records), strict=True)
        y, u = (frozen(np.concatenate(parts)) for parts in signals)
        ends, which = np.cumsum(list(map(len, data.records))), np.zeros(len(y), np.int64)
        which[ends - 1] = 1
        whole = replace(data.records[0], y=y, u=u, time=None, index=None)
        return cls(data.with_records([whole]), (frozen(which),), np.append(0, ends[:-1]))

    def matrices(self, matrices: Matrices, P0: Array) -> Matrices:
        n, theta, W = (
            len(P0),
            matrices.theta.repeat(2, axis=0),
            matrices.noise_cov.repeat(2, axis=0),
        )
        theta[1, :n], W[1, :n], W[1, :, :n] = 0.0, 0.0, 0.0
        theta[1, :n, -1], W[1, :n, :n] = matrices.x0, P0
        return Matrices(theta, W, matrices.x0, P0, self.which)

    def _spans(self, data: Data) -> Iterator[tuple[int, int, Record]]:
        firsts = self.firsts.tolist()
        return zip(firsts, [*firsts[1:], len(self.which[0])], data.records, strict=True)

    def states(self, whole: States, logliks: Array, data: Data, lagged: bool) -> list[States]:
        """Each record's part of the states of them all."""
        found = []
        for (start, stop, record), value in zip(self._spans(data), logliks.tolist(), strict=True):
            cov = partial(_rows, whole, "cov", start, stop)
            lag_cov = partial(_rows, whole, "lag_cov", start, stop - 1) if lagged else None
            found.append(States(whole.mean[start:stop], cov, value, lag_cov, index=record.index))
        return found

    def predictions(self, whole: Prediction, data: Data) -> list[Prediction]:
        found = []
        for start, stop, record in self._spans(data):
            mean, cov = whole.mean[start:stop], partial(_rows, whole, "cov", start, stop)
            part = partial(_part, whole, start, stop)
            found.append(Prediction(mean, cov, names=whole.names, index=record.index, _part=part))
        return found


def _rows(whole: Moments, name: str, start: int, stop: int) -> Array:
    return getattr(whole, name)[start:stop]


def _part(whole: Prediction, first: int, end: int, start: int, _: None, diagonal: bool) -> Array:
    return whole.variance[first + start : end] if diagonal else whole.cov_from(first + start, end)
