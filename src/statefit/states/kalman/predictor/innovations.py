"""A model in innovations form and standard units, as the optimiser moves it."""

from dataclasses import dataclass, replace

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.factors import symmetric
from statefit.numerics.recursions import spectral_radius
from statefit.numerics.riccati import state_scale, steady_state
from statefit.states.subspace.projection import floored

EDGE = 1 - 1e-9
"""The largest modulus that counts as on or inside the unit circle."""


@dataclass(frozen=True, eq=False, slots=True)
class Innovations:
    """[x[t+1]; y[t] - e[t]] = theta [x[t]; u[t]; 1; e[t]], with white e of covariance `cov`."""

    theta: Array
    """[[A, B, c, K], [C, D, d, 0]]"""
    cov: Array
    starts: Array
    """(records, n)"""
    shared: tuple[Array, Array] | None = None
    """x0 and P0, where the records share a law that was estimated."""
    drifts: int = 0
    """How many of the last states are random walks that only noise moves: offsets that drift."""

    @classmethod
    def of(cls, theta: Array, K: Array, cov: Array, records: int) -> "Innovations":
        gain = np.zeros((len(theta), len(cov)))
        gain[: len(K)] = K
        return cls(np.concatenate([theta, gain], axis=1), cov, np.zeros((records, len(K))))

    @classmethod
    def from_noise(cls, theta: Array, W: Array, n: int, records: int) -> "Innovations":
        """The innovations form, with a predictor that forgets its start."""
        G, W = theta[:, :n], W.copy()
        W[n:, n:] = floored(W[n:, n:])
        for extra in (0.0, 1e-8, 1e-4, 1.0):
            W[:n, :n] += extra * np.diag(state_scale(G, W) ** 2) if extra else 0.0
            steady = steady_state(G, W)
            if np.isfinite(steady.K).all() and spectral_radius(G[:n] - steady.K @ G[n:]) < EDGE:
                break
        seen = steady.root @ G[n:].T
        return cls.of(theta, steady.K, seen.T @ seen + W[n:, n:], records)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """States with drifts, inputs and outputs."""
        n, p = self.starts.shape[1], len(self.cov)
        return n, self.theta.shape[1] - n - p - 1, p

    @property
    def A(self) -> Array:
        return self.theta[: self.starts.shape[1], : self.starts.shape[1]]

    @property
    def C(self) -> Array:
        return self.theta[self.starts.shape[1] :, : self.starts.shape[1]]

    @property
    def K(self) -> Array:
        return self.theta[: self.starts.shape[1], -len(self.cov) :]

    @property
    def F(self) -> Array:
        """The predictor's transition matrix."""
        return self.A - self.K @ self.C

    @property
    def system(self) -> Array:
        """[[A, B, c], [C, D, d]]"""
        return self.theta[:, : -len(self.cov)]

    @property
    def noise_cov(self) -> Array:
        lift = np.concatenate([self.K, np.eye(len(self.cov))])
        return symmetric(lift @ self.cov @ lift.T)

    def invertible(self) -> "Innovations":
        """The same noise spectrum with a stable predictor."""
        if spectral_radius(self.F) < EDGE:
            return self
        n = len(self.A)
        made = Innovations.from_noise(self.system, self.noise_cov, n, len(self.starts))
        if not spectral_radius(made.F) < EDGE:
            # Only a mode that no output shows can stay unstable, and its place does not matter.
            return made.within_circle().invertible()
        return replace(self, theta=made.theta, cov=made.cov)

    def within_circle(self) -> "Innovations":
        """A start for a stable fit: unstable poles are reflected in the unit circle."""
        values, vectors = np.linalg.eig(self.plant)
        radii = abs(values)
        moved = values * np.where(radii < EDGE, 1.0, 0.9999 / np.maximum(radii, 1) ** 2)
        theta, n = self.theta.copy(), len(values)
        theta[:n, :n] += np.real((vectors * (moved - values)) @ np.linalg.pinv(vectors))
        theta[:n, :n] *= min(1.0, 0.9999 / spectral_radius(theta[:n, :n]))
        return replace(self, theta=theta)

    def with_cautious_gain(self) -> "Innovations":
        """With a small K that makes the predictor stable, from which to fit a noise model."""
        n = len(self.A)
        W = np.diag(np.concatenate([np.zeros(n), self.cov.diagonal()]))
        W[:n, :n] = np.diag(1e-2 * state_scale(self.theta[:, :n], W) ** 2)
        return replace(self, theta=Innovations.from_noise(self.system, W, n, 1).theta)

    def at_rest(self, offsets: bool) -> "Innovations":
        """With the state counted from its mean, so that c is zero."""
        theta, (n, m, _) = self.theta.copy(), self.sizes
        rest = np.linalg.solve(np.eye(n) - self.A, theta[:n, n + m])
        theta[:n, n + m] = 0.0
        # A mean far outside the data comes from a pole near 1, and would be a poor start.
        if offsets and abs(self.C @ rest).max() < 10:
            theta[n:, n + m] += self.C @ rest
        return replace(self, theta=theta, starts=self.starts - rest)

    @property
    def order(self) -> int:
        """Not counting drifts."""
        return len(self.A) - self.drifts

    @property
    def plant(self) -> Array:
        """A without the drifts."""
        return self.theta[: self.order, : self.order]

    @property
    def unstable(self) -> bool:
        return spectral_radius(self.plant) > 1 + 1e-8

    def amplification(self, samples: int) -> float:
        """The variance that the predictor builds up from old errors over this many samples.

        It is relative to the innovations', and zero for a predictor that forgets.
        """
        colour, F = np.linalg.cholesky(self.cov), self.F
        state = np.linalg.matrix_power(F, samples // 2) @ self.K @ colour
        seen = np.linalg.solve(colour, self.C)
        return (
            float(np.sum((seen @ state) ** 2) + np.sum((seen @ F @ state) ** 2))
            * samples
            / (2 * len(seen))
        )

    def with_states(
        self, A: Array, C: Array, K: Array | None = None, drifts: int = 0
    ) -> "Innovations":
        """With further states that no input reaches yet. Drifts stay last."""
        n, added = len(self.A), len(A)
        at = n if drifts else self.order
        places, new = [at] * added, slice(at, at + added)
        theta = np.insert(np.insert(self.theta, places, 0.0, axis=0), places, 0.0, axis=1)
        theta[new, new], theta[n + added :, new] = A, C
        theta[new, -len(C) :] = 0.0 if K is None else K
        starts = np.insert(self.starts, places, 0.0, axis=1)
        return Innovations(theta, self.cov, starts, None, self.drifts + drifts)

    def with_drifts_of(self, other: "Innovations") -> "Innovations":
        if other.drifts == self.drifts:
            return self
        last = slice(other.order, len(other.A))
        return self.with_states(other.A[last, last], other.C[:, last], other.K[last], other.drifts)

    def with_drift_pole(self, pole: float) -> "Innovations":
        theta, last = self.theta.copy(), range(self.order, len(self.A))
        theta[last, last] = pole
        return replace(self, theta=theta)

    def output_error(self) -> "Innovations":
        """Without K and the drifts, so that predicting is simulating."""
        last = slice(self.order, len(self.A))
        theta = np.delete(np.delete(self.theta, last, axis=0), last, axis=1)
        theta[:, -len(self.cov) :] = 0.0
        return Innovations(theta, np.eye(len(self.cov)), self.starts[:, : self.order])

    def transformed(self, T: Array) -> "Innovations":
        """With the state T x."""
        theta, n = self.theta.copy(), len(T)
        theta[:n] = T @ theta[:n]
        theta[:, :n] = theta[:, :n] @ np.linalg.inv(T)
        shared = self.shared and (T @ self.shared[0], symmetric(T @ self.shared[1] @ T.T))
        return replace(self, theta=theta, starts=self.starts @ T.T, shared=shared)
