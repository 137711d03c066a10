"""Control variates: terms whose smoothed sum is zero, and whose noise follows the score's.

Where the outputs pin the states down, the score of an offset or a gain is mostly the noise of the
states; so is the slope of the joint density along a shift or a scaling of all states, which has
mean zero (Stein's identity). Where the process noise is small, the score is far more precise with
the noise held than with the states held, and the difference of the two has mean zero.

E[d log p(x, y) / dx | y] = 0,    E[x d log p(x, y) / dx + 1 | y] = 0

These are the zero-variance controls of Mira, Solgi and Imparato (2013).
"""

from dataclasses import replace
from typing import Any

import numpy as np

from statefit.compiler.dependence import is_smooth
from statefit.compiler.derivatives import gradient
from statefit.models.distributions import Laplace, Normal, StudentT
from statefit.models.traced import TracedModel
from statefit.states.particle.score_terms import Varied
from statefit.states.particle.step import Step, has_density

_MOST_TANGENTS, _MOST_SHIFTED = 300, 6


def with_controls(traced: TracedModel, varied: Varied, forward: bool) -> Varied:
    """With those controls that are valid and cheap. Only a `forward` pass can hold the noise."""
    steps, n = [Step(traced, first) for first in (True, False)], traced.n_states
    step, distributions = (
        steps[1],
        [varied.simplified(one.distribution, traced.theta) for one in steps],
    )
    values = [
        step.log_likelihood,
        *(v for one in steps for v in one.distribution.from_noise(one.noise)),
    ]
    if not is_smooth(values, np.concatenate([step.x, step.before, step.theta[list(varied.free)]])):
        return varied
    pathwise = (
        forward and step.distribution.gaussian_noise and n * len(varied.free) <= _MOST_TANGENTS
    )
    everywhere = all(
        isinstance(distribution, Normal | StudentT | Laplace) and has_density(distribution)
        for distribution in distributions
    )
    return replace(varied, pathwise=pathwise, shifted=n if everywhere and n <= _MOST_SHIFTED else 0)


def stein_terms(step: Step, varied: Varied) -> list[Any]:
    """This step's share of the slopes along a shift and a scaling of each state."""
    if not varied.shifted:
        return []
    density = step.distribution.log_density(step.x) + step.log_likelihood
    here, before = gradient(density, step.x), gradient(density, step.before)
    return [*(here + before), *(here * step.x + before * step.before + 1.0)]
