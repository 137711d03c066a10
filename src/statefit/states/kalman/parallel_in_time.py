"""A long record on two cores.

A filter forgets its start. So the second half can begin a little early from any distribution, and
is kept if it agrees with the first half, to rounding, where they meet.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from statefit.numerics.threads import side_by_side
from statefit.states.kalman.batches import Batch
from statefit.states.kalman.forward import Block, Checkpoint, blocks
from statefit.states.kalman.system import System

WARM_UP = 400
_WORTHWHILE = 40_000
"""Samples times targets that repay a thread, where gaps keep the filter from settling."""

Found = TypeVar("Found")


def over_blocks(
    system: System,
    batch: Batch,
    checkpoint: Checkpoint,
    visit: Callable[[Checkpoint, Block], Found],
) -> list[Found]:
    """What `visit` makes of each block up to the end, and of the checkpoint that it started from.

    It may be called from two threads, and again for the same samples; the last call counts.
    """

    def run(checkpoint: Checkpoint, stop: int, keep: bool = True) -> tuple[list[Found], Checkpoint]:
        found = []
        for begun, block in blocks(system, batch, checkpoint, stop):
            found += [visit(begun, block)] if keep else []
        return found, block.after()

    end, middle = batch.length, (checkpoint.t + batch.length + WARM_UP) // 2
    if not _worth_splitting(system, batch, checkpoint.t):
        return [visit(*each) for each in blocks(system, batch, checkpoint, end)]

    def half(second: bool) -> tuple[list[Found], Checkpoint]:
        if not second:
            return run(checkpoint, middle)
        warm = run(
            Checkpoint(middle - WARM_UP, checkpoint.step, checkpoint.means), middle, keep=False
        )[1]
        return run(warm, end)[0], warm

    (first, reached), (second, warm) = side_by_side(half, [False, True])
    return first + (second if _agree(system, reached, warm) else run(reached, end)[0])


def _worth_splitting(system: System, batch: Batch, start: int) -> bool:
    left = batch.length - start
    if left < 3 * WARM_UP or not batch.whole:
        return False
    some = batch.held.y[0, start :: left // 256]
    unsettled = len(batch.which) > 0 or np.isnan(some).any(1).mean() > 0.01
    return left * system.k > (_WORTHWHILE if unsettled else 10 * _WORTHWHILE)


def _agree(system: System, a: Checkpoint, b: Checkpoint) -> bool:
    n = system.n
    P, other = (checkpoint.step[:n, :n].T @ checkpoint.step[:n, :n] for checkpoint in (a, b))
    deviations = np.sqrt(P.diagonal() + system.noise_cov[0].diagonal()[:n])
    sizes = abs(a.means[:, :n]) + deviations
    close = abs(P - other) <= 1e-12 * np.outer(deviations, deviations)
    return bool(close.all() and (abs(a.means - b.means)[:, :n] <= 1e-12 * sizes).all())
