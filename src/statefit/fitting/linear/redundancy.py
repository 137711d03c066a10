"""Changes to a linear model that leave the distribution of its outputs alone."""

import numpy as np

from statefit.numerics.arrays import Array


def other_realisation(G: Array, X: Array) -> Array:
    """What to add to cov([w; v]) so that the predicted state's covariance grows by X.

    G is [A; C]. X may be a stack.
    """
    change = -G @ X @ G.T
    change[..., : X.shape[-1], : X.shape[-1]] += X
    return change


def redundant_directions(values: list[Array], free: list[Array], n: int) -> int:
    """How many changes of basis, of origin and of realisation the fixed entries still allow."""
    (theta, W), (free_theta, free_noise) = values[:2], free[:2]
    origin = n * bool(free_theta[:, -1].all())
    all_free = free_noise.all() and free_theta[:, :n].all()
    if all_free and (free_theta[:n] | (theta[:n] == 0).all(0)).all():
        return origin + n * n + n * (n + 1) // 2
    # A random mix of the fixed entries has the same rank as all of them, and stays small.
    rng, count = np.random.default_rng(0), n * n + n * (n + 1) // 2
    G, upper, rows = theta[:, :n], np.triu_indices(n), []
    for _ in range(count + 4):
        on_theta = rng.standard_normal(theta.shape) * ~free_theta
        on_noise = rng.standard_normal(W.shape) * ~free_noise
        on_noise += on_noise.T
        by_basis = on_theta[:n] @ theta[:n].T - G.T @ on_theta[:, :n] + 2 * on_noise[:n] @ W[:, :n]
        by_realisation = on_noise[:n, :n] - G.T @ on_noise @ G
        rows.append(np.concatenate([by_basis.ravel(), by_realisation[upper]]))
    effects = np.array(rows)
    sizes = np.linalg.svd(effects / (np.linalg.norm(effects, axis=0) + 1e-300), compute_uv=False)
    return origin + count - int((sizes > 1e-8).sum())
