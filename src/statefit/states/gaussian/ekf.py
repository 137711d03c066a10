"""The extended Kalman filter (Särkkä, Bayesian Filtering and Smoothing, 2013, chapter 5).

With f and h the means of the transition and the observation, and F and H their Jacobians at the
latest estimate m:

    predict   m = f(m),                P = F P F' + Q
    update    m = m + K (y - h(m)),    P = P - K S K',    S = H P H' + R,    K = P H' S^-1
"""

from dataclasses import dataclass

from statefit.states.gaussian.gaussian_method import GaussianMethod


@dataclass(frozen=True)
class EKF(GaussianMethod):
    """Linearise at the current estimate of the state, by exact derivatives.

    Its score is the exact gradient of its own likelihood. It learns nothing about a state that
    only enters the noise.
    """
