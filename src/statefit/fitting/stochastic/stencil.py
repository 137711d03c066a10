"""Scores on and around a point, pooled into a root, a real curvature and their Monte Carlo errors.

The algebra is in the coordinates of `basis`, whose rows are about one standard error long.
"""

import math

import numpy as np

from statefit.fitting.stochastic.sampling import Sampler
from statefit.numerics.arrays import Array
from statefit.numerics.factors import symmetric

_LEAST_BEND = 1 / 400
"""A smaller curvature than this is trusted only after the basis has grown to match it."""
_FIRST_WORTH = 6
"""For how many runs the first estimate of the noise counts."""


class Unreachable(Exception):
    """The model does not exist at some of the points."""


class Stencil:
    def __init__(self, sampler: Sampler, origin: Array, basis: Array, noise: Array) -> None:
        """`noise` is a first estimate of the covariance of one score, in `z`."""
        self.sampler, self.origin, self.basis = sampler, origin, basis
        self.size, self.reach = len(basis), 0.0
        """The number of directions, and how far along each the probes lie."""
        self._offsets: list[Array] = []
        self._scores: list[Array] = []
        self.forget_probes()
        self._squares, self._freedom = _FIRST_WORTH * basis @ noise @ basis.T, _FIRST_WORTH
        self.loglik = self.loglik_error = math.nan

    def forget_probes(self) -> None:
        self._falls, self._pairs = np.zeros((self.size, self.size)), np.zeros(self.size)
        self._probed: list[Array] = []

    @property
    def counts(self) -> tuple[int, int]:
        """The runs at the centre, and the sets of probes."""
        return len(self._scores), len(self._probed)

    def _run(self, offsets: Array) -> tuple[Array, Array]:
        found = self.sampler.samples(list(self.origin + offsets @ self.basis))
        if len(samples := list(filter(None, found))) < len(found):
            raise Unreachable
        scores = np.array([sample.gradient for sample in samples]) @ self.basis.T
        return scores, np.array([sample.loglik for sample in samples])

    def add_centres(self, offset: Array, runs: int) -> None:
        scores, logliks = self._run(np.tile(offset, (runs, 1)))
        self._offsets += [offset] * runs
        self._scores += list(scores)
        centred = scores - scores.mean(axis=0)
        self._squares, self._freedom = self._squares + centred.T @ centred, self._freedom + runs - 1
        self.loglik, self.loglik_error = logliks.mean(), logliks.std(ddof=1)

    def falls(self, offset: Array, moves: Array) -> Array:
        """How much the score falls over each move, by central differences."""
        before, after = np.split(self._run(offset + np.vstack([-moves, moves]))[0], 2)
        return (before - after) / 2

    def add_probes(self, offset: Array, sets: int) -> None:
        """The noisiest direction gets a pair of probes for each set, and the others their share."""
        variances = self.noise.diagonal() + 1e-12
        # Close probes are more faithful; distant ones are less noisy.
        self.reach = self.reach or float(np.clip(8 * math.sqrt(variances.max()), 0.1, 1))
        self._probed += [offset] * sets
        due = np.ceil(len(self._probed) * variances / variances.max())
        pairs = np.maximum(due - self._pairs, 0)
        moves = np.repeat(np.eye(self.size), pairs.astype(int), axis=0)
        if len(moves):
            self._falls += moves.T @ self.falls(offset, self.reach * moves) / self.reach
            self._pairs += pairs

    @property
    def noise(self) -> Array:
        """The covariance of one score."""
        return self._squares / self._freedom

    @property
    def _precisions(self) -> Array:
        """Of each entry of the curvature, as the probes along its row measure it."""
        return 2 * self.reach**2 * self._pairs[:, None] / (self.noise.diagonal() + 1e-12)

    @property
    def curvature(self) -> Array:
        """Each entry is measured twice, and the more precise measurement counts for more."""
        weighted = self._precisions * self._falls / self._pairs[:, None]
        return symmetric(weighted) / symmetric(self._precisions)

    def bends(self) -> tuple[Array, Array, Array]:
        """The curvature's eigenvalues, their Monte Carlo errors, and its eigenvectors as rows."""
        values, vectors = np.linalg.eigh(self.curvature)
        shares = vectors**2
        variances = np.einsum("ik,ij,jk->k", shares, 1 / symmetric(self._precisions), shares)
        return values, np.sqrt(variances), vectors.T

    def root(self) -> Array:
        """Rows whose Gram matrix inverts a cautious, positive version of the curvature."""
        values, errors, vectors = self.bends()
        bends = np.maximum(np.maximum(np.abs(values), 2 * errors), _LEAST_BEND)
        return vectors / np.sqrt(bends)[:, None]

    @property
    def centre(self) -> Array:
        return np.mean(self._offsets, axis=0)

    @property
    def probed_centre(self) -> Array:
        return np.mean(self._probed, axis=0)

    def target(self) -> tuple[Array, Array]:
        """The mean of the points that Newton steps lead to, and its Monte Carlo covariance."""
        inverse = self.root().T @ self.root()
        cov = inverse @ self.noise @ inverse / self.counts[0]
        return self.centre + inverse @ np.mean(self._scores, axis=0), cov

    def distance(self, move: Array) -> float:
        """The length of a move in standard errors."""
        return float(np.linalg.norm(np.linalg.solve(self.root().T, move)))

    def relative_errors(self) -> tuple[float, float]:
        """Monte Carlo errors: the target's in standard errors, and the curvature's as a share."""
        root, (values, errors, _) = self.root(), self.bends()
        worst = np.linalg.eigvalsh(root @ self.noise @ root.T)[-1]
        of_curvature = errors / np.maximum(np.abs(values), 1e-300)
        of_diagonal = self._precisions.diagonal() ** -0.5 / np.abs(self.curvature.diagonal())
        of_target = math.sqrt(max(worst, 0.0) / self.counts[0])
        return of_target, float(max(of_curvature.max(), of_diagonal.max()))
