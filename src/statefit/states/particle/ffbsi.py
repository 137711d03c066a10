"""`FFBSi`: forward filtering and backward simulation (Godsill, Doucet and West, 2004).

Given x[t+1], a path takes the filter's particle i at t with a probability in proportion to

    w[t, i] p(x[t+1] | x[t, i]).

One Metropolis step from the particle's own parent stands in for that draw, which makes the cost
linear (Bunch and Godsill, 2013).
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from statefit.compiler.draws import Draws
from statefit.compiler.lanes import Lanes, new_control, new_rows
from statefit.compiler.traced_arrays import substitute
from statefit.compiler.tracing import symbols
from statefit.errors import ModelError
from statefit.models.parameters import Parameters
from statefit.models.traced import TracedModel
from statefit.numerics.arrays import Array
from statefit.numerics.lapack import one_blas_thread
from statefit.numerics.resampling import Index
from statefit.states.particle import kernels
from statefit.states.particle.compiled_filter import Code
from statefit.states.particle.control_variates import stein_terms
from statefit.states.particle.forward_pass import UNINTERRUPTED, check_memory
from statefit.states.particle.particle_method import Smoothed, Smoother, check_size
from statefit.states.particle.plans import Plan
from statefit.states.particle.score_terms import ScoreTerms, Varied
from statefit.states.particle.step import Step, has_density


@dataclass(frozen=True)
class FFBSi(Smoother):
    """Draws whole `paths` backward through the filter's particles; by default, one per particle.

    The cost is linear in particles and paths. The transition needs a density, but no bound on it.
    See `ParticleFilter` for the other fields.
    """

    particles: int = 1000
    paths: int | None = None
    proposal: str = "auto"
    resample_below: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.paths is not None:
            check_size(self.paths, "paths", 1)

    def smoother(self, plans: list[Plan], parameters: Parameters, scores: bool) -> Smoother:
        traced, varied = plans[0].traced, Varied.of(parameters)
        if not traced.program(_is_reversible, varied):
            raise ModelError(
                "FFBSi needs process noise on every state, with a known probability density. Use"
                " method=FixedLag(), which does not"
            )
        if scores and not traced.program(ScoreTerms, varied).reverse:
            raise ModelError(
                "to differentiate the likelihood, FFBSi needs every entry of the first state to be"
                " uncertain. Give each a deviation above zero, or use method=FixedLag()"
            )
        n, paths, longest = traced.n_states, self.paths or self.particles, max(map(len, plans))
        size = 8 * longest * (self.particles * (n + 1.5) + (0 if scores else paths * n))
        what = f"FFBSi with {self.particles:,} particles, {paths:,} paths and {longest:,} samples"
        check_memory(size, what, "use fewer, or FixedLag")
        return replace(self, paths=paths)

    def run(
        self,
        plan: Plan,
        theta: Array,
        varied: Varied,
        rng: np.random.Generator,
        moments: bool = False,
    ) -> Smoothed:
        assert self.paths is not None
        length, count, n = len(plan), self.paths, plan.traced.n_states
        sweep = self.sweep(plan, theta, rng, keep=length, with_error=moments).run()
        code = plan.traced.program(_backward, plan.path is not None, varied)
        paths = new_rows(length if moments else 2, n, count)
        sums = np.empty((length, varied.n_terms))
        fixed = code.addresses, new_control(count, rng), sweep.theta, sweep.table, plan.ages
        forward = sweep.cloud, sweep.weights, sweep.parents, sweep.log
        offsets, shuffle = rng.random((length, 2)), np.tile(rng.permutation(count).astype(Index), 2)
        picks, positions = np.empty((4, count + 2), Index), np.empty(sweep.count + 1, np.int64)
        work = shuffle, picks, positions, new_rows(2 * n + 1, count), paths, sums
        block = max(1, UNINTERRUPTED // max(count, sweep.count))
        for stop in range(length, 0, -block):
            kernels.walk_back(max(stop - block, 0), stop, *fixed, offsets, *forward, *work)
        sweep.release()
        if not moments:
            return Smoothed(sweep, sums / count)
        paths = paths[:, :, :count]
        return Smoothed(sweep, sums / count, _moments(paths), paths.transpose(2, 0, 1))


def _moments(paths: Array) -> tuple[Array, Array, Array]:
    mean, count = paths.mean(axis=2), paths.shape[2]
    offsets = paths - mean[:, :, None]
    flipped = offsets.transpose(0, 2, 1)
    with one_blas_thread():
        return mean, offsets @ flipped / count, offsets[1:] @ flipped[:-1] / count


def _is_reversible(traced: TracedModel, varied: Varied) -> bool:
    return has_density(varied.simplified(traced.transition, traced.theta))


def _backward(traced: TracedModel, twisted: bool, varied: Varied) -> Code:
    """Code for `kernels.walk_back`."""
    first, step = (Step(traced, first, twisted) for first in (True, False))
    terms: list[Any] = [
        [*traced.program(ScoreTerms, varied).backward(one), *stein_terms(one, varied)]
        if varied.free
        else []
        for one in (first, step)
    ]
    rng, shared, rival = Draws(), [step.theta, step.rows], symbols("rival", traced.n_states)
    link = step.distribution.log_density(step.x) - step.log_twist(step.before, previous=True)
    odds = substitute([link], (step.before, rival))[0] - link
    accepted = rng.random() < np.exp(odds)
    chosen = np.where(accepted, rival, step.before)
    sums = substitute(terms[1], (step.before, chosen))
    return Code(
        (
            Lanes(shared, [first.x], [], sums=terms[0]),
            Lanes(shared, [step.x, step.before, rival], [chosen, [accepted]], sums=sums, draws=rng),
        )
    )
