"""Singular innovations: outputs that the others fix exactly. The filter passes over them."""

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.factors import root, triangular_roots
from statefit.numerics.kalman_forward import covariance_pass
from statefit.numerics.riccati import state_scale
from statefit.numerics.simd import padded
from statefit.states.kalman.system import System

_JITTER = 1e-13
"""A relative variance that changes no result, but is far above rounding in a square root."""


def with_stable_gains(
    system: System, steps: Array, index: Array, which: Array, y: Array
) -> tuple[Array, Array]:
    """The table and its index, with gains that let the redundant outputs correct the means.

    They add nothing in exact arithmetic, but without them rounding errors can grow at every step.
    """
    n, k, G, W = system.n, system.k, system.theta[0, :, : system.n], system.noise_cov
    states = state_scale(G, W[0]) ** 2
    jitter = np.diag(W[0].diagonal() + np.concatenate([states, G[n:] ** 2 @ states]))
    noise = triangular_roots(np.broadcast_to(W + _JITTER * jitter, (len(system.theta), k, k)))
    noisier, places = padded(len(index) + 1, k, k, make=np.empty), np.empty_like(index)
    noisier[0], U = 0.0, steps[0, :n, :n]
    noisier[0, :n, :n] = root(U.T @ U + _JITTER * jitter[:n, :n])
    covariance_pass(noisier, places, n, system.design, noise, which, y, padded(k + 2, k))
    new = (np.diff(index, prepend=0) | np.diff(places, prepend=0)) > 0
    merged = padded(new.sum() + 1, k, k)
    merged[0], merged[1:] = steps[0], steps[index[new]]
    passed_over = ((np.einsum("tii->ti", merged[1:, n:, n:k]) == 0) & ~np.isnan(y[new])).any(1)
    merged[1:][passed_over, n:, :n] = noisier[places[new][passed_over], n:, :n]
    return merged, new.cumsum(dtype=np.int64)
