"""The law of each state of a batch, given the outputs before it or up to it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from statefit.numerics.arrays import Array, frozen
from statefit.numerics.factors import root
from statefit.numerics.kalman_forward import moments_pass
from statefit.numerics.simd import padded
from statefit.numerics.threads import side_by_side
from statefit.states.kalman.batches import Batch
from statefit.states.kalman.fast.parallel_in_time import over_blocks
from statefit.states.kalman.forward import Block, Mark, advance, blocks, first_mark
from statefit.states.kalman.initialisation import (
    mark_unbounded,
    pseudo_inverse_root,
    response_mark,
    undetermined,
)
from statefit.states.kalman.likelihood import batch_logliks
from statefit.states.kalman.plan import Filter
from statefit.states.kalman.system import System

View = Literal["filtered", "predicted", "outputs"]
"""Whose covariance is wanted: of x given y up to it; of x, or of C x, given y before it."""

_NOTHING = np.zeros((0, 0, 0))
_KEPT = 4
"""Covariances are kept from the first run only where they take at most so many times the means."""


def block_states(system: System, block: Block, view: View, table: Array | None = None) -> Array:
    """The means (records, samples, n). `table` gets the covariances for `block.index - 1`."""
    states, local = block.means[:, :-1, : system.n], block.window.system or system
    if view == "filtered":
        states, (design, noise), y = states.copy(), local.measurement, block.y[0]
    elif table is None:
        return states
    else:
        design = local.output_design if view == "outputs" else local.measurement[0]
        noise, y = local.measurement[1], frozen(np.empty((len(block.index), 0)))
    h = system.n if table is None else table.shape[1]
    k, rows = h + y.shape[1], system.n + y.shape[1]
    moments_pass(
        *(states if view == "filtered" else _NOTHING, _NOTHING if table is None else table),
        *(block.means, block.steps, block.index, design, noise, block.which, y),
        *(padded(k, k), padded(rows, k), padded(h, h)),
    )
    return states


@dataclass(frozen=True)
class Spread:
    """Covariances `table[index]`, plus infinity times `unbounded` over the first samples."""

    table: Array
    index: Array
    unbounded: Array

    def expanded(self) -> Array:
        """This uses up the table."""
        in_order = len(self.table) == len(self.index) and (np.diff(self.index) == 1).all()
        cov = self.table if in_order else self.table.take(self.index, axis=0)
        mark_unbounded(cov[: len(self.unbounded)], self.unbounded)
        return frozen(cov)


@dataclass(frozen=True, slots=True)
class _Stretch:
    mark: Mark
    index: Array
    table: Array | None
    logliks: Array


class Track:
    """`means` (records, samples, n) and `logliks` at once, and the covariances on demand."""

    def __init__(self, ready: Filter, batch: Batch, view: View) -> None:
        self._system, self._batch, self._view = ready.system, batch, view
        n, diffuse = ready.system.n, ready.law == "diffuse"
        self._size = ready.system.p if view == "outputs" else n
        self.means = np.empty((len(batch.members), batch.length, n))
        self._head: list[Array] = []
        self._unbounded: list[Array] = []
        mark = self._diffuse_phase(ready) if diffuse else ready.start(batch).mark
        self._stretches = over_blocks(ready.system, batch, mark, self._visit)
        parts = [batch_logliks(ready, batch)] if diffuse else [s.logliks for s in self._stretches]
        self.logliks = sum(parts[1:], parts[0])

    def _visit(self, mark: Mark, block: Block) -> _Stretch:
        means, shape = self.means[:, block.start : block.stop], self._table_shape(block)
        table = np.empty(shape) if shape[0] * self._size**2 <= _KEPT * means.size else None
        means[:] = block_states(self._system, block, self._view, table)
        return _Stretch(Mark(mark.t, mark.step, mark.means[:0]), block.index, table, block.logliks)

    def _table_shape(self, block: Block) -> tuple[int, int, int]:
        return len(block.steps) - 1, self._size, self._size

    def _diffuse_phase(self, ready: Filter) -> Mark:
        """Estimate x0 afresh at every sample until the data determine it; then go on as usual."""
        system, batch = self._system, self._batch
        n, k, records = system.n, system.k, len(batch.members)
        products, Z = np.zeros((records + n, n)), np.zeros((0, n))
        mark = response_mark(system, ready.x0, ready.prior.root, records)
        for _, block in blocks(system, batch, mark, batch.length, longest=2 * n):
            table = np.empty(self._table_shape(block))
            states = block_states(system, block, self._view, table)
            for t, entry in enumerate(block.index):
                errors = block.means[:, t + 1, n:k]
                before, products = (products, Z), products + errors @ errors[records:].T
                Z = pseudo_inverse_root(products[records:])
                known = (products, Z) if self._view == "filtered" else before
                mean, cov = _with_start(states[:, t], table[entry - 1], *known)
                open_moves = undetermined(known[1]) @ states[records:, t]
                self.means[:, block.start + t] = mean
                self._head.append(cov)
                self._unbounded.append(open_moves.T @ open_moves)
                if len(Z) == n:
                    U = block.steps[entry, :n, :n]
                    mean, cov = _with_start(block.means[:, t + 1, :n], U.T @ U, products, Z)
                    after = first_mark(system, mean, root(cov))
                    return Mark(block.start + t + 1, after.step, after.means)
        return Mark(batch.length, mark.step, mark.means[:0])

    def spread(self) -> Spread:
        square, count = (self._size, self._size), len(self._head)
        table = np.empty((count + sum(int(s.index[-1]) for s in self._stretches), *square))
        table[:count] = np.reshape(self._head, (-1, *square))
        index, dropped = np.arange(self._batch.length), []
        for stretch in self._stretches:
            index[stretch.mark.t :][: len(stretch.index)] = stretch.index + (count - 1)
            part = table[count : (count := count + int(stretch.index[-1]))]
            if stretch.table is None:
                dropped.append((stretch, part))
            else:
                part[:] = stretch.table
        side_by_side(self._work_out, dropped, self._batch.whole)
        return Spread(table, index, np.reshape(self._unbounded, (-1, *square)))

    def _work_out(self, job: tuple[_Stretch, Array]) -> None:
        (stretch, table), system = job, self._system
        block = advance(system, self._batch, stretch.mark, stretch.mark.t + len(stretch.index))
        block_states(system, block, self._view, table)


def _with_start(states: Array, cov: Array, products: Array, Z: Array) -> tuple[Array, Array]:
    """Moments once x0 is at its estimate; the last n `states` are the responses to it."""
    records = len(states) - len(cov)
    moves = Z @ states[records:]
    return states[:records] - products[:records] @ Z.T @ moves, cov + moves.T @ moves
