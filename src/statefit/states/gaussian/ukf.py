"""The unscented Kalman filter (Julier and Uhlmann, 2004), with the scaled transform.

It is the Kalman filter with the moments of f(x) and h(x) taken over the sigma points

    m,    m +- c chol(P)[:, i],    c = alpha sqrt(n + kappa),

whose weights are 1 - n / c^2 and 1 / (2 c^2).
"""

import math
from dataclasses import dataclass
from numbers import Real

from statefit.errors import ModelError
from statefit.states.gaussian.gaussian_method import GaussianMethod
from statefit.states.gaussian.linearisation import SigmaRule


@dataclass(frozen=True)
class UKF(GaussianMethod):
    """Linearise through sigma points, `alpha * sqrt(n + kappa)` deviations from the mean.

    `n` counts the states, and the noise where it does not enter linearly. By default `kappa` is
    3 - n, or 0 if that is negative. `beta` adds to the centre's weight in covariances. The score is
    the exact gradient of this filter's likelihood.
    """

    alpha: float = 1.0
    beta: float = 0.0
    kappa: float | None = None

    def __post_init__(self) -> None:
        options = self.alpha, self.beta, self.kappa or 0.0
        sound = all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in options)
        if not (sound and self.alpha):
            raise ModelError(
                f"{self!r} needs alpha above zero, and beta and kappa of zero or more; other values"
                " can give covariances that are not positive"
            )

    @property
    def linearisation(self) -> SigmaRule:
        return SigmaRule(self.alpha, self.beta, self.kappa)
