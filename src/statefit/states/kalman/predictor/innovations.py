"""A model in innovations form, on scaled signals, as the optimiser moves it.

    x[t+1] = A x[t] + B u[t] + c + K e[t]
    y[t]   = C x[t] + D u[t] + d + e[t]

The states are the plant's, then drifts (random walks that only noise moves), then those of a fixed
seasonal pattern (which nothing moves).
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.factors import symmetric
from statefit.numerics.lapack import triangular_factor
from statefit.numerics.recursions import spectral_radius
from statefit.numerics.riccati import state_scale, steady_state
from statefit.states.scaling import floored

EDGE = 1 - 1e-9
"""The largest modulus that counts as on or inside the unit circle."""


@dataclass(frozen=True, eq=False, slots=True)
class Innovations:
    theta: Array
    """[[A, B, c, K], [C, D, d, 0]]"""
    cov: Array
    """Of the white innovations e."""
    starts: Array
    """The first states, (records, n)."""
    shared: tuple[Array, Array] | None = None
    """x0 and P0, where the records share a distribution that was estimated."""
    drifts: int = 0
    seasonal: int = 0
    """Both count states."""

    @classmethod
    def of(cls, theta: Array, K: Array, cov: Array, records: int) -> Self:
        gain = np.zeros((len(theta), len(cov)))
        gain[: len(K)] = K
        return cls(np.concatenate([theta, gain], axis=1), cov, np.zeros((records, len(K))))

    @classmethod
    def from_noise(cls, theta: Array, W: Array, n: int, records: int, seasonal: int = 0) -> Self:
        """From [[A, B, c], [C, D, d]] and cov([w; v]), with a stable predictor."""
        moving = np.r_[: n - seasonal, n : len(W)]
        G, W, k = theta[moving, : n - seasonal], W[np.ix_(moving, moving)], n - seasonal
        W[k:, k:] = floored(W[k:, k:])
        for extra in (0.0, 1e-8, 1e-4, 1.0):
            W[:k, :k] += extra * np.diag(state_scale(G, W) ** 2) if extra else 0.0
            steady = steady_state(G, W)
            if np.isfinite(steady.K).all() and spectral_radius(G[:k] - steady.K @ G[k:]) < EDGE:
                break
        seen, K = steady.root @ G[k:].T, np.pad(steady.K, ((0, seasonal), (0, 0)))
        return replace(cls.of(theta, K, seen.T @ seen + W[k:, k:], records), seasonal=seasonal)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """All states, inputs and outputs."""
        n, p = self.starts.shape[1], len(self.cov)
        return n, self.theta.shape[1] - n - p - 1, p

    @property
    def order(self) -> int:
        """The plant's states."""
        return self.starts.shape[1] - self.drifts - self.seasonal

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
    def moving_F(self) -> Array:
        """F without the seasonal states, whose poles stay on the unit circle."""
        return self.F[: self.order + self.drifts, : self.order + self.drifts]

    @property
    def plant(self) -> Array:
        """The plant's part of A."""
        return self.theta[: self.order, : self.order]

    @property
    def unstable(self) -> bool:
        return spectral_radius(self.plant) > 1 + 1e-8

    @property
    def system(self) -> Array:
        """[[A, B, c], [C, D, d]]"""
        return self.theta[:, : -len(self.cov)]

    @property
    def noise_cov(self) -> Array:
        lift = np.concatenate([self.K, np.eye(len(self.cov))])
        return symmetric(lift @ self.cov @ lift.T)

    def explodes_within(self, samples: int) -> bool:
        """Whether, without a controller, noise alone would drive it far beyond the outputs' range.

        The predictor stays bounded all the same, so the likelihood does not object.
        """
        growth = samples * math.log(max(spectral_radius(self.plant), 1.0))
        return growth > 0 and growth > math.log(1e3) - 0.5 * math.log(self.cov.diagonal().min())

    def with_entries(self, free: Array, values: Array) -> Self:
        theta = self.theta.copy()
        theta[free] = values
        return replace(self, theta=theta)

    def add_slope_by_F(self, by_theta: Array, by_F: Array) -> None:
        """Add to a gradient by theta one by the leading rows and columns of F."""
        k, (n, _, p) = len(by_F), self.sizes
        by_theta[:k, :k] += by_F
        by_theta[n:, :k] -= self.K[:k].T @ by_F
        by_theta[:k, -p:] -= by_F @ self.C[:, :k].T

    def with_noise(self, W: Array) -> Self:
        made = self.from_noise(self.system, W, len(self.A), 1, self.seasonal)
        return replace(self, theta=made.theta, cov=made.cov)

    def invertible(self) -> Self:
        """The same noise spectrum with a stable predictor."""
        if spectral_radius(self.moving_F) < EDGE:
            return self
        made = self.with_noise(self.noise_cov)
        if spectral_radius(made.moving_F) < EDGE:
            return made
        # Only a mode that no output shows can stay unstable, and its place does not matter.
        return made.stabilised().invertible()

    def stabilised(self) -> Self:
        """A start for a stable fit: unstable poles are reflected in the unit circle."""
        values, vectors = np.linalg.eig(self.plant)
        radii = abs(values)
        moved = values * np.where(radii < EDGE, 1.0, 0.9999 / np.maximum(radii, 1) ** 2)
        theta, n = self.theta.copy(), len(values)
        theta[:n, :n] += np.real((vectors * (moved - values)) @ np.linalg.pinv(vectors))
        theta[:n, :n] *= min(1.0, 0.9999 / max(spectral_radius(theta[:n, :n]), 0.5))
        return replace(self, theta=theta)

    def with_small_gain(self) -> Self:
        """With a K that just makes the predictor stable, from which to fit a noise model."""
        n = len(self.A)
        W = np.diag(np.concatenate([np.zeros(n), self.cov.diagonal()]))
        W[:n, :n] = np.diag(1e-2 * state_scale(self.theta[:, :n], W) ** 2)
        return replace(self.with_noise(W), cov=self.cov)

    def at_rest(self, offsets: bool) -> Self:
        """With the state counted from its mean, so that c is zero."""
        theta, (n, m, _) = self.theta.copy(), self.sizes
        rest = np.linalg.solve(np.eye(n) - self.A, theta[:n, n + m])
        theta[:n, n + m] = 0.0
        # A mean far outside the data comes from a pole near 1, and would be a poor start.
        if offsets and abs(self.C @ rest).max() < 10:
            theta[n:, n + m] += self.C @ rest
        return replace(self, theta=theta, starts=self.starts - rest)

    def with_states(
        self, A: Array, C: Array, K: Array | None = None, drifts: int = 0, seasonal: int = 0
    ) -> Self:
        """With further states that no input reaches: the plant's, unless counted otherwise."""
        n, added = len(self.A), len(A)
        at = n if drifts or seasonal else self.order
        at -= self.seasonal if drifts else 0
        places, new = [at] * added, slice(at, at + added)
        theta = np.insert(np.insert(self.theta, places, 0.0, axis=0), places, 0.0, axis=1)
        theta[new, new], theta[n + added :, new] = A, C
        theta[new, -len(C) :] = 0.0 if K is None else K
        starts = np.insert(self.starts, places, 0.0, axis=1)
        counts = self.drifts + drifts, self.seasonal + seasonal
        return type(self)(theta, self.cov, starts, None, *counts)

    def with_disturbances_of(self, other: "Innovations") -> Self:
        """A plant alone, with the drifts and the season of another form."""
        if other.order == len(other.A):
            return self
        last = slice(other.order, len(other.A))
        parts = other.A[last, last], other.C[:, last], other.K[last]
        return self.with_states(*parts, other.drifts, other.seasonal)

    def without_last_drift(self) -> Self:
        last = self.order + self.drifts - 1
        theta = np.delete(np.delete(self.theta, last, axis=0), last, axis=1)
        starts = np.delete(self.starts, last, axis=1)
        return replace(self, theta=theta, starts=starts, drifts=self.drifts - 1)

    def with_drift_pole(self, pole: float) -> Self:
        theta, drifts = self.theta.copy(), range(self.order, self.order + self.drifts)
        theta[drifts, drifts] = pole
        return replace(self, theta=theta)

    def projected(self, rows: Array, columns: Array) -> Self:
        """With the plant's state replaced by `rows` @ x; `columns` maps that back."""
        n, theta = self.order, self.theta
        theta = np.concatenate([rows @ theta[:n], theta[n:]])
        theta = np.concatenate([theta[:, :n] @ columns, theta[:, n:]], axis=1)
        starts = np.concatenate([self.starts[:, :n] @ rows.T, self.starts[:, n:]], axis=1)
        return replace(self, theta=theta, starts=starts, shared=None)

    def output_error(self) -> Self:
        """The plant alone and without K, so that predicting is simulating."""
        last = slice(self.order, len(self.A))
        theta = np.delete(np.delete(self.theta, last, axis=0), last, axis=1)
        theta[:, -len(self.cov) :] = 0.0
        return type(self)(theta, np.eye(len(self.cov)), self.starts[:, : self.order])

    def transformed(self, T: Array) -> Self:
        """With the state T x."""
        theta, n = self.theta.copy(), len(T)
        theta[:n] = T @ theta[:n]
        theta[:, :n] = theta[:, :n] @ np.linalg.inv(T)
        shared = self.shared and (T @ self.shared[0], symmetric(T @ self.shared[1] @ T.T))
        return replace(self, theta=theta, starts=self.starts @ T.T, shared=shared)

    def output_normal_basis(self) -> Array:
        """A T with which the plant's states show about equally in the outputs."""
        n, seen = self.order, [self.C[:, : self.order]]
        A = self.plant / max(spectral_radius(self.plant), 1.0)
        for _ in range(4 * n):
            seen.append(seen[-1] @ A)
        stacked = np.vstack(seen)
        sizes = np.linalg.norm(stacked, axis=0)
        sizes[sizes == 0] = 1.0
        T = np.eye(len(self.A))
        T[:n, :n] = triangular_factor(np.vstack([stacked / sizes, 1e-3 * np.eye(n)])) * sizes
        return T
