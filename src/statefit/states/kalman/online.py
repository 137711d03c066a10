"""The Kalman filter, resumed as samples arrive."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from statefit.data.records import Data, default_names
from statefit.errors import ModelError
from statefit.models.matrices import Matrices, apply
from statefit.numerics.arrays import FIXED, Array, frozen
from statefit.numerics.factors import root
from statefit.numerics.kalman_online import sample_pass
from statefit.numerics.simd import padded
from statefit.states.kalman import filtering
from statefit.states.kalman.batches import Batch, Window, batches, check_sizes
from statefit.states.kalman.forward import Block, Checkpoint, blocks, first_checkpoint
from statefit.states.kalman.moments import block_states
from statefit.states.kalman.system import System
from statefit.states.results import Update

Samples = tuple[Array, Array, Array]
"""Outputs, inputs and times."""


@dataclass(frozen=True, eq=False, slots=True)
class KalmanStream:
    """Between updates, the filter waits just before the last sample.

    The step from that sample may depend on the next one's time and input, so it is taken again.
    Where it cannot, a `FixedStream` takes over.
    """

    model: Any
    held: Samples | None = None
    """The samples that the next update begins with: the last, or all while the start is diffuse."""
    checkpoint: Checkpoint | None = None
    before: float = 0.0
    """The log-likelihood of what came before them."""

    def advance(
        self, y: Array, u: Array, times: Array
    ) -> "tuple[Update, KalmanStream | FixedStream]":
        count, samples = len(y), (y, u, times)
        if self.held:
            y, u, times = map(np.concatenate, zip(self.held, samples, strict=True))
        continuous = getattr(self.model, "continuous", False)
        varying = bool(getattr(self.model, "varying", False))
        data = _as_data(y, u, times if continuous else None)
        if varying and not continuous:
            data = data.with_records([replace(data.records[0], time=frozen(times.copy()))])
            data = data.with_records(data.records, dt=self.model.dt, timed=True)
        matrices, held = self.model.matrices(data), (y[-1:].copy(), u[-1:].copy(), times[-1:])
        if matrices.start.is_fitted:
            matrices = replace(matrices, P0="diffuse")  # a fitted x0 would need the future
        check_sizes(matrices, data)
        n, _, p = matrices.sizes
        system = System(matrices.theta, matrices.noise_cov, n, p)
        if self.checkpoint is None:
            return self._begin(matrices, system, data, (y.copy(), u.copy(), times), count)
        update, block = _resume(
            system, batches(data, matrices, [[0]])[0], self.checkpoint, self.before, count
        )
        if not (continuous or varying):
            return update, FixedStream.of(system, block.after(), update.loglik)
        checkpoint = Checkpoint(0, block.steps[block.index[-1] - 1], block.means[:, -2])
        before = update.loglik - float(block.sample_logliks(n)[0, -1])
        return update, KalmanStream(self.model, held, checkpoint, before)

    def step(self, y: Array, u: Array, time: float) -> None:
        """There is no quicker way while the matrices may change."""

    def _begin(
        self, matrices: Matrices, system: System, data: Data, samples: Samples, count: int
    ) -> "tuple[Update, KalmanStream]":
        """By the batch filter, until the state has a proper distribution."""
        (states,) = filtering.filter_states(matrices, data)
        (ahead,) = filtering.predict(matrices, data, 1)
        update = _last((states.mean, states.cov, ahead.mean, ahead.cov), count, states.loglik)
        mean, cov = filtering.last_prediction(matrices, data)
        if not np.isfinite(cov).all():
            return update, replace(self, held=samples)
        y, u, times = (part[-1:] for part in samples)
        stream = replace(
            self, held=(y, u, times), checkpoint=first_checkpoint(system, mean[None], root(cov))
        )
        last = stream.advance(y[:0], u[:0], times[:0])[0].loglik
        return update, replace(stream, before=states.loglik - last)


class FixedStream(NamedTuple):
    """The filter of matrices that depend on nothing that arrives, after the last sample."""

    system: System
    matrices: Array
    work: Array
    state: Array
    loglik: float

    @classmethod
    def of(cls, system: System, checkpoint: Checkpoint, loglik: float) -> "FixedStream":
        k, q = system.theta.shape[1:]
        matrices = padded(4, max(k, q), k)
        for out, part in zip(
            matrices, (system.design, system.noise, *system.measurement), strict=True
        ):
            out[: part.shape[1]] = part[0]
        state = padded(3, k + 1, k)
        state[0, :k], state[0, k] = checkpoint.step, checkpoint.means[0]
        return cls(system, matrices, padded(k + 2, k), state, loglik)

    def with_matrices_of(self, model: Any) -> "FixedStream":
        """For a model whose function has changed."""
        old = self.system
        blank = _as_data(np.zeros((1, old.p)), np.zeros((1, model.n_inputs)), None)
        matrices = model.matrices(blank)
        if model.n_states != old.n:
            raise ModelError("the model's number of states has changed; start a new OnlineFilter")
        checkpoint = Checkpoint(0, self.state[0, :-1], self.state[0, -1:])
        return self.of(
            System(matrices.theta, matrices.noise_cov, old.n, old.p), checkpoint, self.loglik
        )

    def advance(self, y: Array, u: Array, times: Array) -> "tuple[Update, FixedStream]":
        window = Window(frozen(np.array([y])), frozen(np.array([u])), 0, FIXED)
        checkpoint, batch = (
            Checkpoint(0, self.state[0, :-1], self.state[0, -1:]),
            Batch([0], len(y), FIXED, window),
        )
        update, block = _resume(self.system, batch, checkpoint, self.loglik, len(y))
        return update, self.of(self.system, block.after(), update.loglik)

    def step(self, y: Array, u: Array, time: float) -> "tuple[Update, FixedStream] | None":
        system, matrices, work, state, loglik = self
        n, k, new = system.n, system.k, state.copy()
        if math.isnan(loglik := loglik + sample_pass(new, state, matrices, y, u, work)):
            return None
        found = new[1].copy()  # the caller may write to it
        update = Update(found[k, :n], found[:n, :n], found[k, n:k], found[n:k, n:k], loglik)
        return update, FixedStream(system, matrices, work, new, loglik)


def _as_data(y: Array, u: Array, times: Array | None) -> Data:
    """Of checked samples, which may be far fewer than the channels."""
    clock = Data(np.zeros(len(y)), time=times)
    names = default_names("y", y.shape[1]), default_names("u", u.shape[1])
    y, u = frozen(np.array(y, order="C")), frozen(np.array(u, order="C"))
    record = replace(clock.records[0], y=y, u=u, output_names=names[0], input_names=names[1])
    return clock.with_records([record])


def _resume(
    system: System, batch: Batch, checkpoint: Checkpoint, total: float, count: int
) -> tuple[Update, Block]:
    """The update for the batch's last `count` samples, and the last block."""
    n, p, parts = system.n, system.p, []
    for _, block in blocks(system, batch, checkpoint, batch.length):
        which = block.which[: len(block.index)] if len(block.which) else slice(None)
        rows, R = system.theta[which, n:], system.noise_cov[which, n:, n:]
        cov, seen = (np.empty((len(block.steps) - 1, size, size)) for size in (n, p))
        mean = block_states(system, block, "filtered", cov)[0]
        z = np.concatenate([block_states(system, block, "outputs", seen)[0], block.u[0]], 1)
        outputs, entries = apply(rows[:, :, :-1], z) + rows[:, :, -1], block.index - 1
        parts.append((mean, cov[entries], outputs, seen[entries] + R))
        total += float(block.logliks[0])
    return _last(map(np.concatenate, zip(*parts, strict=True)), count, total), block


def _last(moments: Iterable[Array], count: int, loglik: float) -> Update:
    mean, cov, predicted, predicted_cov = (part[len(part) - count :] for part in moments)
    return Update(mean, cov, predicted, predicted_cov, loglik)
