"""A model made ready for the filter, and the quickest way through a set of records."""

from dataclasses import dataclass
from functools import cached_property

from statefit.data.records import Data
from statefit.models.matrices import Matrices
from statefit.numerics.arrays import Array
from statefit.states.kalman.backward import Filtered, run_forward
from statefit.states.kalman.batches import Batch, alike_records, batches, check_sizes
from statefit.states.kalman.fast.collapsing import Collapse, CollapsedBatch, is_wide
from statefit.states.kalman.fast.concatenation import FEWEST, Joined, joined
from statefit.states.kalman.fast.decorrelation import Decorrelated
from statefit.states.kalman.fast.vectorised import TrialFilter, as_trials
from statefit.states.kalman.forward import Mark, first_mark
from statefit.states.kalman.initialisation import FittedStart, Prior, fit_start, prior, split_vague
from statefit.states.kalman.system import System


class Filter:
    """A model's matrices and start, ready to run on batches of records."""

    def __init__(self, matrices: Matrices, collapse: bool) -> None:
        n, _, p = matrices.sizes
        self.x0, self.law = matrices.x0, matrices.law
        self.collapse = Collapse(matrices) if collapse and is_wide(matrices) else None
        if self.collapse:
            self.system = self.collapse.system
        else:
            self.system = System(matrices.theta, matrices.noise_cov, n, p)
        self.prior: Prior = prior(self.system, matrices.P0)

    @cached_property
    def vague(self) -> tuple[Array, Array] | None:
        return split_vague(self.system, self.prior.root) if self.law == "given" else None

    def view(self, batch: Batch) -> Batch:
        return CollapsedBatch(batch, self.collapse) if self.collapse else batch

    def start(self, batch: Batch) -> "Start":
        system, root = self.system, self.prior.root
        if self.law in ("given", "stationary"):
            return Start(first_mark(system, self.x0[None].repeat(len(batch.members), 0), root))
        fitted = fit_start(system, batch, self.x0, root)
        mark = first_mark(system, fitted.x0, root)
        if self.law != "diffuse":
            return Start(mark)
        return Start(mark, -fitted.half_logdet, fitted)

    def uncertain_start(self, batch: Batch, fitted: FittedStart, states: Array) -> Filtered:
        """The filter's response to these changes of x0, for as long as it lasts."""
        mark = first_mark(self.system, states, self.prior.root)
        return run_forward(self.system, batch, mark, fitted.head, real=False)


@dataclass(frozen=True, slots=True)
class Start:
    mark: Mark
    loglik: float = 0.0
    """What a diffuse start adds to each record's log-likelihood."""
    diffuse: FittedStart | None = None


def filter_of(matrices: Matrices, collapse: bool = True) -> Filter:
    ready: Filter | None = matrices.derived.get(collapse)
    if ready is None:
        ready = matrices.derived[collapse] = Filter(matrices, collapse)
    return ready


def prepare(matrices: Matrices, data: Data, collapse: bool = True) -> tuple[Filter, list[Batch]]:
    groups, ready = batches(data, matrices), filter_of(matrices, collapse)
    return ready, [ready.view(batch) for batch in groups]


def trial_filter(matrices: Matrices, data: Data) -> tuple[TrialFilter, Decorrelated | None] | None:
    """Where all records can run side by side, with the stand-in that runs for many outputs."""
    fixed = matrices.which is None and not matrices.lookahead
    if len(data.records) == 1 or not fixed or matrices.law not in ("given", "stationary"):
        return None
    # The stand-in takes the outputs' Gram matrix, whose cost is not linear in their number.
    p = data.n_outputs
    if (is_wide(matrices) and (p > 128 or p * p > data.n_samples)) or not (
        trials := as_trials(data)
    ):
        return None
    check_sizes(matrices, data)
    ready, plain = filter_of(matrices, collapse=False), Decorrelated.of(matrices, data)
    system, mix = (plain.system, plain.mix) if plain else (ready.system, trials.restoring)
    found = TrialFilter.of(system, ready.prior.root, trials, mix)
    return (found, plain) if found else None


def as_one_record(
    matrices: Matrices, data: Data, collapse: bool = True
) -> tuple[Matrices, Joined] | None:
    """Where that is possible, and faster."""
    if len(data.records) < FEWEST or matrices.which is not None or matrices.lookahead:
        return None
    check_sizes(matrices, data)
    ready, groups = filter_of(matrices, collapse), alike_records(data)
    plain = ready.law in ("given", "stationary") and not ready.collapse
    if not plain or len(groups) < max(FEWEST, len(data) / 500, len(data.records) / 10):
        return None
    if data.stored:
        return None
    return joined(data).matrices(matrices, ready.prior.cov), joined(data)
