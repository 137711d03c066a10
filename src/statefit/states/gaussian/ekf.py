"""The extended Kalman filter."""

from dataclasses import dataclass

from statefit.states.gaussian.gaussian_method import GaussianMethod


@dataclass(frozen=True)
class EKF(GaussianMethod):
    """Linearise at the current estimate of the state, by exact derivatives.

    Its score is the exact gradient of its own likelihood. It learns nothing about a state that
    only enters the noise.
    """
