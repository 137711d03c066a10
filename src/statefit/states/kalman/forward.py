"""The Kalman filter, run block by block so that its memory does not grow with the record.

    v = y - C a - D u,    a[t+1] = A a + B u + K v

for the predicted state a. `numerics.kalman_step` has the square-root update that gives K.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.kalman_forward import covariance_pass, mean_pass
from statefit.numerics.simd import padded, padded_width
from statefit.states.kalman.batches import Batch, Window
from statefit.states.kalman.singular import with_stable_gains
from statefit.states.kalman.system import System

_MEANS = 1 << 17
_TABLE = 1 << 16
"""Doubles in a block's means and in its table, so that both stay in the cache."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Enough to run the filter from sample `t`: the step before it, and each record's mean."""

    t: int
    step: Array
    means: Array


@dataclass(frozen=True, slots=True)
class Block:
    """What the filter found over a segment; the fields are those of `kalman_forward`."""

    start: int
    steps: Array
    index: Array
    which: Array
    means: Array
    window: Window
    logliks: Array

    @property
    def stop(self) -> int:
        return self.start + len(self.index)

    def after(self) -> Checkpoint:
        return Checkpoint(self.stop, self.steps[-1].copy(), self.means[:, -1].copy())

    def sample_logliks(self, n: int) -> Array:
        """(records, samples), of the outputs that the filter saw."""
        k = self.steps.shape[1]
        scales = np.einsum("tii->ti", self.steps[1:, n:, n:k]) / math.sqrt(2 * math.pi)
        constants = np.log(scales, out=np.zeros_like(scales), where=scales > 0).sum(1)
        errors = self.means[:, 1:, n:k]
        return constants[self.index - 1] - 0.5 * np.einsum("rtj,rtj->rt", errors, errors)

    @property
    def y(self) -> Array:
        return self.window.y[:, self.start - self.window.first : self.stop - self.window.first]

    @property
    def u(self) -> Array:
        return self.window.u[:, self.start - self.window.first : self.stop - self.window.first]


def first_checkpoint(system: System, x0: Array, root: Array, t: int = 0) -> Checkpoint:
    """The start for means `x0` (records, n) and a root of their covariance, at sample t."""
    step, means = padded(system.k, system.k), padded(len(x0), system.k)
    step[: system.n, : system.n], means[:, : system.n] = root, x0
    return Checkpoint(t, step, means)


def advance(
    system: System,
    batch: Batch,
    checkpoint: Checkpoint,
    stop: int,
    real: bool = True,
    entries: int = 32,
) -> Block:
    """Filter one block, ending at `stop` or earlier.

    The checkpoint's first means belong to the batch's records, unless `real` is false. The others
    have no data, and give the filter's response to its initial state. The table has room for at
    least `entries` distinct steps.
    """
    k, start, window = system.k, checkpoint.t, batch.window(checkpoint.t)
    system = window.system or system
    width, records, offset = padded_width(k), len(checkpoint.means), start - window.first
    length = min(
        stop - start, window.y.shape[1] - offset, max(_MEANS // (width * records + 1), 128)
    )
    steps = padded(min(length, max(_TABLE // (k * width), entries)) + 1, k, k, make=np.empty)
    steps[0] = checkpoint.step
    index, which = np.empty(length, np.int64), window.which[offset : offset + length]
    gaps, work = window.y[0, offset : offset + length], padded(k + 2, k)
    length, last, constant, singular = covariance_pass(
        steps, index, system.n, system.design, system.noise, which, gaps, work
    )
    steps, index = steps[: last + 1], index[:length]
    if singular:
        steps, index = with_stable_gains(system, steps, index, which, gaps[:length])
    means = padded(records, length + 1, k, make=np.empty)
    means[:, 0] = checkpoint.means
    count = min(len(window.y), records) if real else 0
    logliks = np.empty(count)
    logliks[:] = -constant
    model = (system.n, system.design, which, steps, index)
    mean_pass(means, count, *model, window.y, window.u, offset, work, logliks)
    if count and window.remainder is not None:
        logliks += window.remainder[:, offset : offset + length].sum(1)
    block = Block(start, steps, index, which, means, window, logliks)
    if singular and count:
        logliks[_contradicted(system, block, count)] = -np.inf
    return block


def _contradicted(system: System, block: Block, count: int) -> Array:
    """The records in which an output that the model fixes exactly was measured otherwise."""
    n, outputs = system.n, slice(system.n, system.k)
    which = block.which[: len(block.index)] if len(block.which) else np.zeros(1, int)
    rows, means = system.theta[which, outputs], block.means[:count]
    seen = block.steps[block.index - 1, :n, :n] @ rows[:, :, :n].mT
    F = seen.mT @ seen + system.noise_cov[which, outputs, outputs]
    z = np.concatenate([means[:, :-1, :n], block.u, np.ones_like(means[:, 1:, :1])], 2)
    with np.errstate(all="ignore"):
        explained = F @ block.steps[block.index, outputs, outputs] @ means[:, 1:, outputs, None]
        size = (abs(rows) @ abs(z[..., None]) + abs(explained)).max(axis=1, keepdims=True)
        miss = abs(block.y[..., None] - rows @ z[..., None] - explained)
        return (miss > 1e-7 * size).any(axis=(1, 2, 3))


def blocks(
    system: System,
    batch: Batch,
    checkpoint: Checkpoint,
    stop: int,
    real: bool = True,
    longest: int = 1 << 30,
) -> Iterator[tuple[Checkpoint, Block]]:
    """Each block up to `stop`, with the checkpoint it started from. `longest` grows with each."""
    while checkpoint.t < stop:
        block = advance(system, batch, checkpoint, min(stop, checkpoint.t + longest), real)
        yield checkpoint, block
        if block.stop == stop:
            return
        checkpoint = block.after()
        longest = min(8 * longest, stop)
