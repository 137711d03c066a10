"""A linear model of noisy gradients around a point, with its root and their Monte Carlo errors.

    gradient(origin + offset @ basis) @ basis' = g - curvature @ offset + noise

Runs at the centre measure g, and pairs of axial runs the curvature, as in response surface
methodology (Box and Wilson 1951). The rows of `basis` are about one standard error long.
"""

import math

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.factors import symmetric
from statefit.optimise.stochastic.objective import NoisyObjective

_LEAST_CURVATURE = 1 / 400
"""A smaller curvature than this is trusted only after the basis has grown to match it."""
_FIRST_WORTH = 6
"""For how many runs the first estimate of the noise counts."""


class OutsideDomain(Exception):
    """The objective does not exist at some of the points."""


class ResponseSurface:
    def __init__(
        self, objective: NoisyObjective, origin: Array, basis: Array, noise: Array
    ) -> None:
        """`noise` is a first estimate of the covariance of one gradient, in `z`."""
        self.objective, self.origin, self.basis = objective, origin, basis
        self.size, self.radius = len(basis), 0.0
        """The number of directions, and how far along each the axial runs lie."""
        self._offsets: list[Array] = []
        self._gradients: list[Array] = []
        self.forget_axial_runs()
        self._squares, self._freedom = _FIRST_WORTH * basis @ noise @ basis.T, _FIRST_WORTH
        self.value = self.value_error = math.nan

    def forget_axial_runs(self) -> None:
        self._falls, self._pairs = np.zeros((self.size, self.size)), np.zeros(self.size)
        self._axial: list[Array] = []

    @property
    def counts(self) -> tuple[int, int]:
        """The runs at the centre, and the sets of axial runs."""
        return len(self._gradients), len(self._axial)

    def _run(self, offsets: Array) -> tuple[Array, Array]:
        found = self.objective.gradients(list(self.origin + offsets @ self.basis))
        if len(samples := list(filter(None, found))) < len(found):
            raise OutsideDomain
        gradients = np.array([sample.gradient for sample in samples]) @ self.basis.T
        return gradients, np.array([sample.value for sample in samples])

    def add_centres(self, offset: Array, runs: int) -> None:
        gradients, values = self._run(np.tile(offset, (runs, 1)))
        self._offsets += [offset] * runs
        self._gradients += list(gradients)
        centred = gradients - gradients.mean(axis=0)
        self._squares, self._freedom = self._squares + centred.T @ centred, self._freedom + runs - 1
        self.value, self.value_error = values.mean(), values.std(ddof=1)

    def falls(self, offset: Array, moves: Array) -> Array:
        """How much the gradient falls over each move, by central differences."""
        before, after = np.split(self._run(offset + np.vstack([-moves, moves]))[0], 2)
        return (before - after) / 2

    def add_axial_runs(self, offset: Array, sets: int) -> None:
        """The noisiest direction gets a pair of runs for each set, and the others their share."""
        variances = self.noise.diagonal() + 1e-12
        # Close runs are more faithful; distant ones are less noisy.
        self.radius = self.radius or float(np.clip(8 * math.sqrt(variances.max()), 0.1, 1))
        self._axial += [offset] * sets
        due = np.ceil(len(self._axial) * variances / variances.max())
        pairs = np.maximum(due - self._pairs, 0)
        moves = np.repeat(np.eye(self.size), pairs.astype(int), axis=0)
        if len(moves):
            self._falls += moves.T @ self.falls(offset, self.radius * moves) / self.radius
            self._pairs += pairs

    @property
    def noise(self) -> Array:
        """The covariance of one gradient."""
        return self._squares / self._freedom

    @property
    def _precisions(self) -> Array:
        """Of each entry of the curvature, as the runs along its row measure it."""
        return 2 * self.radius**2 * self._pairs[:, None] / (self.noise.diagonal() + 1e-12)

    @property
    def curvature(self) -> Array:
        """Each entry is measured twice, and the more precise measurement counts for more."""
        weighted = self._precisions * self._falls / self._pairs[:, None]
        return symmetric(weighted) / symmetric(self._precisions)

    def eigen(self) -> tuple[Array, Array, Array]:
        """The curvature's eigenvalues, their Monte Carlo errors, and its eigenvectors as rows."""
        values, vectors = np.linalg.eigh(self.curvature)
        shares = vectors**2
        variances = np.einsum("ik,ij,jk->k", shares, 1 / symmetric(self._precisions), shares)
        return values, np.sqrt(variances), vectors.T

    def root(self) -> Array:
        """Rows whose Gram matrix inverts a cautious, positive version of the curvature."""
        values, errors, vectors = self.eigen()
        cautious = np.maximum(np.maximum(np.abs(values), 2 * errors), _LEAST_CURVATURE)
        return vectors / np.sqrt(cautious)[:, None]

    @property
    def centre(self) -> Array:
        return np.mean(self._offsets, axis=0)

    @property
    def axial_centre(self) -> Array:
        return np.mean(self._axial, axis=0)

    def target(self) -> tuple[Array, Array]:
        """The mean of the points that Newton steps lead to, and its Monte Carlo covariance."""
        inverse = self.root().T @ self.root()
        cov = inverse @ self.noise @ inverse / self.counts[0]
        return self.centre + inverse @ np.mean(self._gradients, axis=0), cov

    def distance(self, move: Array) -> float:
        """The length of a move in standard errors."""
        return float(np.linalg.norm(np.linalg.solve(self.root().T, move)))

    def relative_errors(self) -> tuple[float, float]:
        """Monte Carlo errors: the target's in standard errors, and the curvature's as a share."""
        root, (values, errors, _) = self.root(), self.eigen()
        worst = np.linalg.eigvalsh(root @ self.noise @ root.T)[-1]
        of_curvature = errors / np.maximum(np.abs(values), 1e-300)
        of_diagonal = self._precisions.diagonal() ** -0.5 / np.abs(self.curvature.diagonal())
        of_target = math.sqrt(max(worst, 0.0) / self.counts[0])
        return of_target, float(max(of_curvature.max(), of_diagonal.max()))
