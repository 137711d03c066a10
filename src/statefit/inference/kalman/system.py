"""A linear model's matrices, laid out for the kernels."""

from functools import cached_property

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.factors import triangular_roots
from statefit.numerics.simd import pad


class System:
    """Matrices in the kernels' padded layout. Any rows before [x; y] are further targets."""

    def __init__(self, theta: Array, noise_cov: Array, n: int, p: int) -> None:
        self.n, self.p, self.k = n, p, theta.shape[1]
        self.theta, self.noise_cov = theta, noise_cov
        self.state = slice(self.k - p - n, self.k - p)

    def keeping_state(self) -> "System":
        """With a copy of the state as a further target: given y, that is the filtered state."""
        n, count = self.n, len(self.theta)
        copy = np.broadcast_to(np.eye(n, self.theta.shape[2]), (count, n, self.theta.shape[2]))
        noise_cov = np.pad(self.noise_cov, ((0, 0), (n, 0), (n, 0)))
        return System(np.concatenate([copy, self.theta], axis=1), noise_cov, n, self.p)

    @cached_property
    def design(self) -> Array:
        return pad(self.theta.transpose(0, 2, 1))

    @cached_property
    def noise(self) -> Array:
        roots = triangular_roots(self.noise_cov)
        return roots if len(roots) == len(self.theta) else roots.repeat(len(self.theta), axis=0)

    @cached_property
    def G(self) -> Array:
        return pad(self.theta[:, :, : self.n])
