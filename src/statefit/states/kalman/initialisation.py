"""The law of the first state: known, stationary, estimated or diffuse.

Innovations are linear in x0, so an estimated x0 is a least-squares problem whose columns are the
filter's response to each unit state. A diffuse start is the same problem with x0 integrated out
instead (de Jong's method). Adding a flat prior to a Gaussian one leaves it flat, so the filter may
begin from any positive covariance, which keeps it regular when outputs have no noise.
"""

from dataclasses import dataclass

import numpy as np

from statefit.errors import ModelError
from statefit.numerics.arrays import Array
from statefit.numerics.factors import inverse_root, root
from statefit.numerics.recursions import lyapunov, spectral_radius
from statefit.numerics.riccati import state_scale, steady_state
from statefit.states.kalman.batches import Batch
from statefit.states.kalman.forward import Mark, blocks, first_mark
from statefit.states.kalman.system import System

_FORGOTTEN = 1e-12


@dataclass(frozen=True, slots=True)
class Prior:
    root: Array
    """U with U'U = the covariance that the filter starts from."""
    gain: Array | None = None
    """K, where that covariance is the fixed point of a filter with this gain."""

    @property
    def cov(self) -> Array:
        return self.root.T @ self.root


def prior(system: System, P0: Array | str) -> Prior:
    if not isinstance(P0, str):
        return Prior(root(P0))
    n = system.n
    G, W = system.theta[0, :, :n], system.noise_cov[0]
    if P0 == "free":
        return Prior(np.zeros((n, n)))
    if P0 == "diffuse":
        return Prior(np.diag(state_scale(G, W)))
    if P0 == "estimated":
        return Prior(*steady_state(G, W, system.noise[:1]))
    P = lyapunov(G[:n], W[:n, :n])
    if P is None:
        raise ModelError(
            f"P0 is 'stationary', but A has a pole of modulus {spectral_radius(G[:n]):.6g}, so"
            " there is no stationary law; start from a stable A, or use P0='diffuse' or a matrix"
        )
    return Prior(root(P), np.zeros((n, system.p)))


def split_vague(system: System, root: Array) -> tuple[Array, Array] | None:
    """Roots of a moderate part of P0 and of a vague rest, if there is one.

    The smoother loses digits as the square of a vague prior. Treated like a diffuse start, it loses
    none.
    """
    G, W = system.theta[0, :, : system.n], system.noise_cov[0]
    if (((G @ root.T) ** 2).sum(1) <= 1e3 * W.diagonal()).all():
        return None
    directions, sizes, _ = np.linalg.svd(root / state_scale(G, W))
    if sizes[0] < 10:
        return None
    rows, kept = directions.T @ root, 1 / np.maximum(sizes, 1.0)[:, None]
    moderate = prior(system, (rows * kept).T @ (rows * kept)).root
    return moderate, (rows * np.sqrt(1 - kept**2))[sizes > 1]


@dataclass(frozen=True, slots=True)
class FittedStart:
    x0: Array
    """(records, n)"""
    information: Array
    inverse: Array
    """Rows Z, one per direction that the data determine; Z'Z is the pseudo-inverse."""
    head: int
    """Samples after which the filter has forgotten its start."""

    @property
    def half_logdet(self) -> float:
        """Of the information, over the directions that the data determine."""
        Z = self.inverse
        square = Z if len(Z) == Z.shape[1] else np.linalg.qr(Z.T, "r")
        return -float(np.linalg.slogdet(square)[1])


def response_mark(system: System, x0: Array, root: Array, records: int) -> Mark:
    """A start for the batch's records, followed by one unit state for each column."""
    states = np.empty((records + system.n, system.n))
    states[:records], states[records:] = x0, np.eye(system.n)
    return first_mark(system, states, root)


def pseudo_inverse_root(information: Array) -> Array:
    """Like `inverse_root`, but Z'Z leaves undetermined directions exactly alone."""
    Z = inverse_root(information)
    if 0 < len(Z) < len(information):
        basis = np.linalg.qr((Z @ information).T)[0]
        Z = Z @ basis @ basis.T
    return Z


def undetermined(inverse: Array) -> Array:
    """Orthonormal rows that span what the data leave open."""
    return np.linalg.svd(inverse)[2][len(inverse) :] if len(inverse) else np.eye(inverse.shape[1])


def mark_unbounded(cov: Array, growth: Array) -> None:
    """Set to infinity the entries of `cov` that grow with the variance of a diffuse start."""
    if not len(growth):
        return
    size = abs(growth)
    grows = size > np.maximum(1e-16 * size.max(axis=(1, 2), keepdims=True, initial=0), 1e-24)
    cov[grows] = np.inf * growth[grows]


def fit_start(
    system: System, batch: Batch, x0: Array, root: Array, again: bool = False
) -> FittedStart:
    n, k, records = system.n, system.k, len(batch.members)
    products = np.zeros((records + n, n))
    mark = response_mark(system, x0, root, records)
    with np.errstate(over="ignore", invalid="ignore"):
        for _, block in blocks(system, batch, mark, batch.length, longest=256):
            errors = block.means[:, 1:, n:k].reshape(records + n, -1)
            products += errors @ errors[records:].T
            left = np.abs(block.means[records:, -1, :n]).max()
            if not left > _FORGOTTEN and products.any():
                break
    if not np.isfinite(products).all():
        products[:] = 0.0
    Z = pseudo_inverse_root(products[records:])
    x0 = x0 - products[:records] @ Z.T @ Z
    # The normal equations square the condition number. A second pass wins the digits back.
    if not again and (Z * Z).dot(products[records:].diagonal()).sum() > 1e6:
        return fit_start(system, batch, x0, root, again=True)
    return FittedStart(x0, products[records:], Z, block.stop)
