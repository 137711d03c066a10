"""The Kalman filter, resumed as samples arrive."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.inference.kalman import filtering
from statefit.inference.kalman.batches import Batch, Window, batches
from statefit.inference.kalman.forward import Mark, blocks, first_mark
from statefit.inference.kalman.likelihood import prepare
from statefit.inference.kalman.system import System
from statefit.inference.kalman.track import block_states
from statefit.inference.results import Update
from statefit.models.matrices import Matrices, apply
from statefit.numerics.arrays import FIXED, Array, frozen
from statefit.numerics.factors import root

Samples = tuple[Array, Array, Array]
"""Outputs, inputs and times."""


@dataclass(frozen=True, eq=False, slots=True)
class KalmanStream:
    """Between updates, the filter waits just before the last sample.

    The step from that sample may depend on the next one's time and input, so it is taken again.
    """

    model: Any
    held: Samples | None = None
    """The samples that the next update begins with: the last, or all while the start is diffuse."""
    mark: Mark | None = None
    before: float = 0.0
    """The log-likelihood of what came before them."""
    system: System | None = None
    """Kept where the matrices depend on nothing that arrives."""

    def advance(self, y: Array, u: Array, times: Array) -> "tuple[Update, KalmanStream]":
        count = len(y)
        if self.held:
            y, u, times = (
                np.concatenate(pair) for pair in zip(self.held, (y, u, times), strict=True)
            )
        if self.system:
            system, window = self.system, Window(frozen(y[None]), frozen(u[None]), 0, FIXED)
            return self._resume(system, Batch([0], len(y), FIXED, window), (y, u, times), count)
        continuous = getattr(self.model, "continuous", False)
        data = Data(y, u, time=times if continuous else None)
        matrices = self.model.matrices(data)
        if self.mark is None:
            return self._begin(matrices, data, (y, u, times), count)
        n, _, p = matrices.sizes
        system = System(matrices.theta, matrices.noise_cov, n, p)
        stream = self if continuous else replace(self, system=system)
        return stream._resume(system, batches(data, matrices)[0], (y, u, times), count)

    def _begin(
        self, matrices: Matrices, data: Data, samples: Samples, count: int
    ) -> "tuple[Update, KalmanStream]":
        """By the batch filter, until the state has a proper law."""
        if isinstance(matrices.P0, str) and matrices.P0 == "estimated":
            matrices = replace(matrices, P0="diffuse")  # a fitted x0 would need the future
        states, ahead = (
            filtering.filter_states(matrices, data)[0],
            filtering.predict(matrices, data, 1)[0],
        )
        new = slice(-count, None)
        update = Update(
            states.mean[new], states.cov[new], ahead.mean[new], ahead.cov[new], states.loglik
        )
        mean, cov = filtering.last_prediction(matrices, data)
        if not np.isfinite(cov).all():
            return update, replace(self, held=samples)
        system = prepare(matrices, data, collapse=False)[0].system
        y, u, times = (part[-1:] for part in samples)
        stream = replace(self, held=(y, u, times), mark=first_mark(system, mean[None], root(cov)))
        last = stream.advance(y[:0], u[:0], times[:0])[0].loglik
        return update, replace(stream, before=states.loglik - last)

    def _resume(
        self, system: System, batch: Batch, samples: Samples, count: int
    ) -> "tuple[Update, KalmanStream]":
        assert self.mark is not None
        n, p, total, parts = system.n, system.p, self.before, []
        for _, block in blocks(system, batch, self.mark, batch.length):
            which = block.which[: len(block.index)] if len(block.which) else slice(None)
            rows, R = system.theta[which, n:], system.noise_cov[which, n:, n:]
            cov, seen = (np.empty((len(block.steps) - 1, size, size)) for size in (n, p))
            mean = block_states(system, block, "filtered", cov)[0]
            z = np.concatenate([block_states(system, block, "outputs", seen)[0], block.u[0]], 1)
            outputs, entries = apply(rows[:, :, :-1], z) + rows[:, :, -1], block.index - 1
            parts.append((mean, cov[entries], outputs, seen[entries] + R))
            total += float(block.logliks[0])
        last = float(block.sample_logliks(n)[0, -1])
        whole = (
            parts[0]
            if len(parts) == 1
            else [np.concatenate(part) for part in zip(*parts, strict=True)]
        )
        mean, cov, outputs, output_cov = (part[len(part) - count :] for part in whole)
        held = samples[0][-1:], samples[1][-1:], samples[2][-1:]
        stream = KalmanStream(
            self.model,
            held,
            Mark(0, block.steps[entries[-1]], block.means[:, -2]),
            total - last,
            self.system,
        )
        return Update(mean, cov, outputs, output_cov, total), stream
