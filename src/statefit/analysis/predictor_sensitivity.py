"""The derivatives of a black box's predictions by all of its parameters, in one pass.

The steady-state predictor x[t+1] = A x[t] + B u[t] + K e[t], with m[t] = C x[t] + D u[t], gives

    dm[t]   = C dx[t] + dC x[t] + dD u[t]
    dx[t+1] = A dx[t] + dA x[t] + dB u[t] + dK e[t] - K dm[t]

(Ljung, System Identification, 2nd ed., section 10.3). It holds away from gaps and from the start of
a record, so it serves where a pass for each parameter would take too long.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from statefit.fitting.residual_sensitivity import Sensitivity
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array
from statefit.states import verbs

_BLOCK = 1 << 19
"""Derivatives that are in memory at a time."""


def blocks(count: int, size: int) -> Iterator[slice]:
    """Of `count` items that each take `size` numbers."""
    step = max(_BLOCK // size, 4)
    return (slice(start, start + step) for start in range(0, count, step))


@dataclass(frozen=True)
class PredictorSensitivity(Sensitivity):
    model: LinearModel
    """Without the states that delay inputs."""
    moves: Mapping[str, Array]

    @cached_property
    def derivatives(self) -> Array:
        model, size, n, std = self.model, self.size, self.model.order, self.moments[1]
        A, B, C, D, K = (self.moves[name][:size] for name in "ABCDK")
        direct = np.concatenate([C, D, np.zeros((size, model.n_outputs, model.n_outputs))], 2)
        by_x, by_y = np.split(self.moves["constant"][:size, :, None], [n], 1)
        direct = np.concatenate([direct, by_y], 2)
        drive = np.concatenate([A, B, K, by_x], 2) - model.K @ direct
        direct, drive = (part.reshape(-1, part.shape[2]).T.copy() for part in (direct, drive))
        F = (model.A - model.K @ model.C).T.copy()
        found = np.zeros((2, model.n_outputs, size, len(self.data)), np.float32)
        seen, start = np.isfinite(self.residuals), 0
        errors = np.where(seen, self.residuals * np.where(seen, std, 0), 0.0)
        states = verbs.filter(self.model_at(np.zeros(size)), self.data.as_list())
        for record, x in zip(self.data.records, states.mean, strict=True):
            u, stop = record.read()[1] - model.u_offset, start + len(record)
            signals, dx = (
                np.hstack([x[:, :n], u, errors[start:stop], np.ones((len(u), 1))]),
                np.zeros((1, size, n)),
            )
            for part in blocks(len(u), size * n):
                dx = np.concatenate([dx[-1:], (signals[part] @ drive).reshape(-1, size, n)])
                for now, later in pairwise(dx):
                    later += now @ F
                dm = dx[:-1] @ model.C.T + (signals[part] @ direct).reshape(len(dx) - 1, size, -1)
                found[0, :, :, start:stop][:, :, part] = dm.T
            start = stop
        found[0] *= (seen / np.where(seen, std, 1.0)).T[:, None]
        return found
