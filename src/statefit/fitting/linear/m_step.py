"""EM's M step, and the acceleration that is built from it."""

import numpy as np

from statefit.fitting.linear.equations import Equations, Expectation, Values
from statefit.fitting.linear.redundancy import other_realisation
from statefit.numerics.arrays import Array
from statefit.numerics.factors import inverse_root, symmetric
from statefit.numerics.lapack import upper_root
from statefit.numerics.recursions import lyapunov
from statefit.numerics.regression import Statistics, hold_entries, regress
from statefit.numerics.riccati import state_scale, steady_state

_MEMORY = 20


def m_step(equations: Equations, found: Expectation) -> Values:
    """The change of the values that maximises the expected log-likelihood."""
    changes = []
    for equation, count in enumerate(equations.counts):
        theta, W = found.values[2 * equation : 2 * equation + 2]
        new_theta, cov = regress(found.statistics(equation, count), equations.free[2 * equation], W)
        changes += [new_theta - theta, _noise_change(equations, equation, W, cov - W)]
    return changes


def _noise_change(equations: Equations, equation: int, W: Array, change: Array) -> Array:
    """Exact where the free entries form blocks; otherwise one step of scoring."""
    free = equations.free[2 * equation + 1]
    if not equations.in_blocks[equation]:
        change = hold_entries(change, ~free, W, W)
    return symmetric(change) * free


def _scaled_like_em(equations: Equations, found: Expectation, slope: Values) -> Values:
    """The change that the M step would make, to first order, if the gradient were `slope`."""
    changes = []
    for equation, count in enumerate(equations.counts):
        (theta, W), (by_theta, by_W) = (
            part[2 * equation : 2 * equation + 2] for part in (found.values, slope)
        )
        pull = Statistics(np.zeros_like(theta), count, found.grams[equation], W @ by_theta, W)
        changes.append(regress(pull, equations.free[2 * equation], W)[0])
        changes.append(_noise_change(equations, equation, W, (2 / count) * (W @ by_W @ W)))
    return changes


class Accelerator:
    """Limited-memory BFGS with the M step as its first guess (after Jamshidian and Jennrich).

    The E step yields the exact gradient, so this costs one E step per iteration, like plain EM.
    """

    def __init__(self, equations: Equations) -> None:
        self._equations = equations
        self._free = np.concatenate([free.ravel() for free in equations.free])
        self._pairs: list[tuple[Array, Array, float]] = []

    def _flat(self, values: Values) -> Array:
        return np.concatenate([value.ravel() for value in values])[self._free]

    def _shaped(self, vector: Array) -> Values:
        whole, shapes = np.zeros(len(self._free)), self._equations.free
        whole[self._free] = vector
        ends = np.cumsum([part.size for part in shapes]).tolist()
        return [
            whole[end - part.size : end].reshape(part.shape)
            for part, end in zip(shapes, ends, strict=True)
        ]

    def learn(self, old: Expectation, new: Expectation) -> None:
        step = self._flat(new.values) - self._flat(old.values)
        fall = self._flat(old.gradient) - self._flat(new.gradient)
        if (bend := step @ fall) > 0:
            self._pairs = [*self._pairs[1 - _MEMORY :], (step, fall, bend)]

    def forget(self) -> None:
        self._pairs = []

    def propose(self, found: Expectation) -> Values | None:
        if not self._pairs:
            return None
        slope, shares = self._flat(found.gradient), []
        for step, fall, bend in reversed(self._pairs):
            shares.append(step @ slope / bend)
            slope -= shares[-1] * fall
        change = self._flat(_scaled_like_em(self._equations, found, self._shaped(slope)))
        for (step, fall, bend), share in zip(self._pairs, reversed(shares), strict=True):
            change += (share - fall @ change / bend) * step
        return self._shaped(change)


def moved(equations: Equations, values: Values, change: Values, share: float) -> Values | None:
    """None if a covariance would stop being semidefinite."""
    new = [value + share * part for value, part in zip(values, change, strict=True)]
    n, W = equations.n, new[1]
    variances = np.einsum("ii->i", W)[n:]
    if (variances < equations.floor).any():
        low = (
            (variances < equations.floor)
            & (variances > -equations.floor)
            & equations.free[1].diagonal()[n:]
        )
        variances[low] = equations.floor[low]
    for cov in new[1::2]:
        if (
            upper_root(cov) is None
            and upper_root(cov + np.diag(1e-11 * cov.diagonal() + 1e-300)) is None
        ):
            return None
    return new


def with_full_rank_noise(equations: Equations) -> Values | None:
    """The start with noise well inside the semidefinite cone, if it lies near the edge.

    Where the noise is singular the states count as known, and EM cannot move them. Every
    innovations form is like that. With S free there is a full-rank noise that gives the outputs the
    same distribution.
    """
    values, n, free = list(equations.start), equations.n, equations.free[1]
    G, W = values[0][:, :n], values[1].copy()
    live = free.diagonal()[:n]
    if not live.any() or _is_inside(W[np.ix_(free.diagonal(), free.diagonal())]):
        return None
    variances = np.einsum("ii->i", W)[n:]
    variances += np.where(free.diagonal()[n:], equations.floor, 0.0)
    if free.all():
        steady = steady_state(G, W)
        X = _middle_covariance(G, steady.K, G[n:] @ steady.P @ G[n:].T + W[n:, n:])
        if X is not None:
            values[1] = symmetric(W + 0.9 * other_realisation(G, X - steady.P))
            if equations.initial == "shared":
                values[3] = values[3] + 0.9 * X
            return values
    extra = np.concatenate([state_scale(G, W) ** 2, equations.output_scale[:, 0] ** 2]) * 1e-3
    values[1] = W + np.diag(
        np.maximum(1e-2 * W.diagonal(), extra * (W.diagonal() <= 1e-6 * extra)) * free.diagonal()
    )
    return values


def _is_inside(W: Array) -> bool:
    root = upper_root(W)
    return root is not None and bool((root.diagonal() ** 2 > 1e-3 * W.diagonal()).all())


def _middle_covariance(G: Array, K: Array, cov: Array) -> Array | None:
    """A predicted-state covariance about half way to the largest that these outputs allow."""
    n = len(K)
    white, F = inverse_root(cov) @ G[n:], G[:n] - K @ G[n:]
    seen = lyapunov(F.T, white.T @ white)
    twice = None if seen is None else lyapunov(F.T, seen)
    if seen is None or twice is None or len(Z := inverse_root(seen)) < n:
        return None
    Z = inverse_root(1.5 * seen + 0.5 * n * twice / np.trace(Z @ twice @ Z.T))
    return Z.T @ Z
