"""`FixedLag`: the fixed-lag particle smoother (Kitagawa and Sato, 2001).

It takes p(x[t] | y[0], ..., y[t + lag]) for p(x[t] | y). The bias falls geometrically with the lag,
while the variance grows with it (Olsson, Cappé, Douc and Moulines, 2008).
"""

from dataclasses import dataclass, replace

import numpy as np

from statefit.models.parameters import Parameters
from statefit.numerics.arrays import Array
from statefit.numerics.resampling import Index
from statefit.states.arguments import check_count
from statefit.states.particle import kernels
from statefit.states.particle.particle_method import Smoothed, Smoother
from statefit.states.particle.plans import Plan
from statefit.states.particle.proposal_selection import lag_for
from statefit.states.particle.score_terms import ScoreTerms, Varied


@dataclass(frozen=True)
class FixedLag(Smoother):
    """Smooths each state by the ancestors of the particles `lag` samples later.

    Memory grows with the lag, not with the record, and the transition needs no density. By default
    the lag follows from how fast the model forgets. See `ParticleFilter` for the other fields.
    """

    particles: int = 1000
    lag: int | None = None
    proposal: str = "auto"
    resample_below: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lag is not None:
            check_count(self.lag, "lag")

    def smoother(self, plans: list[Plan], parameters: Parameters, scores: bool) -> Smoother:
        if scores:
            plans[0].traced.program(ScoreTerms, Varied.of(parameters))
        longest = max(plans, key=lambda plan: plan.longest)
        return replace(self, lag=self.lag or lag_for(longest, parameters.theta, scores))

    def run(
        self,
        plan: Plan,
        theta: Array,
        varied: Varied,
        rng: np.random.Generator,
        moments: bool = False,
    ) -> Smoothed:
        assert self.lag is not None
        length, count, n, d = len(plan), self.particles, plan.traced.n_states, varied.n_terms
        lag, pair = min(self.lag, plan.longest), 2 * n * moments
        sweep = self.sweep(plan, theta, rng, keep=lag, varied=varied, with_error=moments)
        mean, cov = np.empty((length, pair + d)), np.empty((length, pair, pair))
        rings = sweep.cloud, sweep.weights, sweep.parents
        work = np.empty((lag + 1, count), Index), np.empty((2, count), Index), np.empty(count)
        for start, stop in sweep:
            kernels.summarise_ancestors(start, stop, count, plan.ages, *rings, *work, mean, cov)
        found = mean[:, :n].copy(), cov[:, :n, :n].copy(), cov[1:, :n, n:].copy()
        return Smoothed(sweep, mean[:, pair:], found if moments else None)
