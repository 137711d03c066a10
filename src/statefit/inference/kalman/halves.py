"""A long record on two cores, where gaps keep the filter from settling.

A filter forgets its start. So the second half can begin a little early from any law, and is kept if
it agrees with the first half, to rounding, where they meet.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from statefit.inference.kalman.batches import Batch
from statefit.inference.kalman.forward import Block, Mark, advance, blocks
from statefit.inference.kalman.system import System
from statefit.numerics.threads import side_by_side

WARM_UP = 400
_WORTHWHILE = 40_000
"""Samples times targets that repay a thread."""

Found = TypeVar("Found")


def over_blocks(
    system: System, batch: Batch, mark: Mark, visit: Callable[[Mark, Block], Found]
) -> list[Found]:
    """What `visit` makes of each block up to the end, and of the mark that it started from.

    It may be called from two threads, and again for the same samples; the last call counts.
    """

    def run(mark: Mark, stop: int, keep: bool = True) -> tuple[list[Found], Mark]:
        found = []
        for begun, block in blocks(system, batch, mark, stop):
            found += [visit(begun, block)] if keep else []
        return found, block.after()

    end = batch.length
    if end - mark.t < 4 * WARM_UP or (end - mark.t) * system.k < _WORTHWHILE or not batch.whole:
        return [visit(*each) for each in blocks(system, batch, mark, end)]
    block = advance(system, batch, mark, mark.t + WARM_UP)
    head, early, middle = visit(mark, block), block.after(), (block.stop + end + WARM_UP) // 2
    if len(block.steps) < 0.5 * len(block.index):
        return [head, *run(early, end)[0]]

    def half(second: bool) -> tuple[list[Found], Mark]:
        if not second:
            return run(early, middle)
        warm = run(Mark(middle - WARM_UP, early.step, early.means), middle, keep=False)[1]
        return run(warm, end)[0], warm

    (first, reached), (second, warm) = side_by_side(half, [False, True])
    return [head, *first, *(second if _agree(system, reached, warm) else run(reached, end)[0])]


def _agree(system: System, a: Mark, b: Mark) -> bool:
    n = system.n
    P, other = (mark.step[:n, :n].T @ mark.step[:n, :n] for mark in (a, b))
    deviations = np.sqrt(P.diagonal() + system.noise_cov[0].diagonal()[:n])
    sizes = abs(a.means[:, :n]) + deviations
    close = abs(P - other) <= 1e-12 * np.outer(deviations, deviations)
    return bool(close.all() and (abs(a.means - b.means)[:, :n] <= 1e-12 * sizes).all())
