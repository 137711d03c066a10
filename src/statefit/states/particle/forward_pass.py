"""One pass of a particle filter over one plan."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from statefit.compiler.lanes import new_control, new_rows, width_for
from statefit.errors import ModelError, NumericalError
from statefit.numerics.arrays import Array, frozen
from statefit.numerics.resampling import Index
from statefit.states.particle import kernels
from statefit.states.particle.compiled_filter import Forward
from statefit.states.particle.lookahead import twisted_table
from statefit.states.particle.plans import Plan
from statefit.states.particle.score_terms import Varied

MOST_BYTES = 4 * 2**30
# Values that a block of samples should hold, to stay in the cache; and particle-steps between
# two chances for Ctrl-C.
_CACHED, UNINTERRUPTED = 2**15, 2**22
_LARGEST_SPARE = 2**23
_spare_blocks: deque[Array] = deque(maxlen=2)


def check_memory(size: float, what: str, advice: str) -> None:
    if size > MOST_BYTES:
        raise ModelError(
            f"{what} would take {size / 2**30:,.1f} GB, past the limit of {MOST_BYTES >> 30} GB;"
            f" {advice}"
        )


def _borrow(size: int) -> Array:
    """Memory for a sweep's rings. Fresh pages cost as much as the filtering that fills them."""
    if size > _CACHED * 8:
        with contextlib.suppress(IndexError):
            if len(block := _spare_blocks.pop()) >= size:
                return block
    return new_rows(size)


class ForwardPass:
    """Iterate over it to run the filter; it yields each block of samples when that is done.

    The rings then hold the block and the `keep` samples before it; None keeps nothing to read.
    """

    def __init__(
        self,
        plan: Plan,
        theta: Array,
        count: int,
        rng: np.random.Generator,
        threshold: float = 0.5,
        keep: int | None = None,
        varied: Varied | None = None,
        with_error: bool = False,
    ) -> None:
        self.plan, self.count, self.theta, self.table = plan, count, np.array(theta), plan.table
        self._program = program = plan.traced.program(Forward, plan.proposal, varied)
        length, width = len(plan), width_for(count)
        cached = keep is not None and keep < length
        self._block_length = max(
            1, _CACHED // (width * program.rows) if cached else UNINTERRUPTED // width
        )
        depth = 2 if keep is None else min(length, self._block_length + max(keep, 1))
        rows = depth * (program.rows + 1.5) + program.carried + program.search_rows + 3
        advice = "use fewer particles" + (", or FixedLag" if keep == length else "")
        check_memory(8 * width * rows, f"{count:,} particles over {depth:,} samples", advice)
        if plan.path is not None:
            self.table = twisted_table(plan, self.theta, plan.path)[0]
        self._block = _borrow(depth * (program.rows + 1) * width + depth * (count // 2 + 2))
        ends = np.cumsum([program.rows * width, width, count // 2 + 2]) * depth
        cloud, weights, parents, _ = np.split(self._block, ends)
        self.cloud, self.weights = cloud.reshape(depth, -1, width), weights.reshape(depth, width)
        self.parents = parents.view(Index).reshape(depth, -1)
        self.log = np.zeros((length, 5))
        self._control, self._offsets = new_control(count, rng), rng.random(length)
        self.seed = int(self._control[2])
        self._threshold, self._with_error = threshold * count, with_error

    def __iter__(self) -> Iterator[tuple[int, int]]:
        program, count = self._program, self.count
        fixed = program.code.addresses, self._control, self.theta, self.table, self.plan.ages
        rings = self.cloud, self.weights, self.parents
        work = new_rows(program.carried, count), new_rows(program.search_rows, count)
        families = np.tile(np.arange(count + 2, dtype=Index), (2 * self._with_error, 1))
        spare = new_rows(count), families, np.empty(count + 1, np.int64), np.zeros(3)
        for start in range(0, len(self.plan), self._block_length):
            stop = min(start + self._block_length, len(self.plan))
            reached = kernels.advance(
                start, stop, *fixed, self._offsets, self._threshold, *rings, *work, *spare, self.log
            )
            if reached < stop:
                raise NumericalError(self._failure(reached))
            yield start, stop

    def release(self) -> None:
        """Hand the rings on to a later sweep; only the log stays."""
        if _CACHED * 8 < len(self._block) <= _LARGEST_SPARE:
            _spare_blocks.append(self._block)
        del self._block, self.cloud, self.weights, self.parents

    def run(self) -> "ForwardPass":
        for _ in self:
            pass
        return self

    def _failure(self, sample: int) -> str:
        y = self.plan.table[sample + 1, self.plan.traced.n_known :]
        if not self.log[sample, kernels.UNDEFINED]:
            return (
                f"the observation {y.tolist()} at {self.plan.place(sample)} is impossible for all"
                f" {self.count} particles. If it is a fault, set it to NaN; otherwise use a"
                " distribution that allows it, other parameters, or more particles"
            )
        return (
            f"the density of the observation {y.tolist()} at {self.plan.place(sample)} is NaN for"
            " the particles. Keep the distributions' arguments in range, and deviations above zero"
            + ("; a CustomLaw with gaps needs a term for each entry" if np.isnan(y).any() else "")
        )

    @property
    def loglik(self) -> float:
        return float(self.log[:, kernels.GAIN].sum())

    @property
    def variance(self) -> float:
        """Of `loglik`, if the sweep was made `with_error`."""
        return float(self.log[:, kernels.VARIANCE].sum())

    @property
    def ess(self) -> Array:
        return self.log[:, kernels.ESS]

    @property
    def undefined(self) -> bool:
        """Whether the model gave NaN for any particle."""
        return bool(self.log[:, kernels.UNDEFINED].any())

    def doubts(self) -> list[str]:
        found = [collapse] if (collapse := collapse_of(self.plan, self.ess, self.count)) else []
        if self.undefined:
            first = np.flatnonzero(self.log[:, kernels.UNDEFINED])[0]
            found.append(
                f"the model gives NaN for some particles, first at {self.plan.place(first)};"
                " they count as impossible. Keep the states and all arguments in range"
            )
        return found

    def diagnostics(self) -> dict[str, Any]:
        return {
            "proposal": self.plan.proposal,
            "ess": frozen(self.ess.copy()),
            "loglik_error": math.sqrt(self.variance),
        }


def collapse_of(plan: Plan, ess: Array, count: int) -> str | None:
    times = np.flatnonzero(ess < min(3.0, 1 + count / 50))
    if not len(times):
        return None
    worst = int(ess.argmin())
    return (
        f"the particle filter collapses at {plan.place(worst)}, to an effective sample size of"
        f" {ess[worst]:.1f} out of {count}"
        + (f" ({len(times)} times in all)" if len(times) > 1 else "")
        + ", so its results there are unreliable. Check that observation, or use "
        + ('proposal="auto" or ' if plan.proposal == "bootstrap" else "")
        + "more particles"
    )
