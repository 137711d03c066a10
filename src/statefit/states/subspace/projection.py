"""States as the part of the past that predicts the future (Ninness and Gibson, (12) to (19)).

Everything is computed on the rows of a triangular factor, which stand in for the windows.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg.lapack import dsyevd

from statefit.errors import ModelError
from statefit.models.matrices import as_matrix
from statefit.numerics.arrays import Array
from statefit.numerics.factors import inverse_root
from statefit.numerics.lapack import solve_upper, triangular_factor, upper_root
from statefit.numerics.regression import Statistics, regress
from statefit.states.scaling import floored
from statefit.states.subspace.arx import arx_weights
from statefit.states.subspace.excitation import Channels
from statefit.states.subspace.hankel import HankelMoments

WEIGHTINGS = ("cca", "n4sid", "moesp", "ssarx")


@dataclass(frozen=True, eq=False)
class Projection:
    """One factorisation, from which a model of any order follows by a small regression."""

    windows: HankelMoments
    channels: Channels
    feedthrough: bool
    singular_values: Array
    _R: Array
    """A factor of the windows, and where in it are: the past, then the present [u; y]."""
    _history: slice
    _present: Array
    _directions: Array
    """Columns: the states, in terms of the orthonormalised past."""
    _future: Array
    """The same for the future outputs."""

    @property
    def highest_order(self) -> int:
        return len(self.singular_values)

    def state_map(self, order: int) -> Array:
        """(past * channels, order): from past samples, oldest first, to a state of unit size."""
        directions = self._directions[:, :order]
        norms = np.sqrt(directions.T.dot(directions).diagonal() / self.windows.count)
        past = self._R[self._history, self._history]
        return solve_upper(past, directions / (norms + 1e-300))

    def observability(self, order: int) -> Array:
        """(future * outputs, order): how the states show in the future outputs."""
        return (
            self._future.T
            @ np.linalg.qr(self._directions[:, :order])[0]
            / np.sqrt(self.windows.count)
        )

    def statistics(self, order: int) -> Statistics:
        """For the regression of [x[t+1]; y[t]] on [x[t]; u[t]; 1]."""
        R, weights, c = self._R, self.state_map(order), len(self._present)
        past, now, inputs = R[:, self._history], R[:, self._present], self.channels.inputs
        n, m, used = order, self.windows.scaling.m, len(inputs)
        z, targets = np.zeros((len(R), n + m + 1)), np.empty((len(R), n + c - used))
        z[:, :n], z[:, n + inputs] = past @ weights, now[:, :used]
        if len(self.channels.constant):
            z[:, -1] = R[:, 0]
        targets[:, :n] = past[:, c:] @ weights[:-c] + now @ weights[-c:]
        targets[:, n:] = now[:, used:]
        return Statistics.of_rows(targets, z, self.windows.count)

    def free(self, order: int) -> Array:
        free = np.ones(
            (order + len(self.channels.outputs), order + self.windows.scaling.m + 1), bool
        )
        free[order:, order:-1] = self.feedthrough
        return free

    def estimate(self, order: int) -> tuple[Array, Array, Array]:
        """theta, the gain K and the innovation covariance, in standard units."""
        return innovations_form(self.statistics(order), self.free(order), order)


def innovations_form(statistics: Statistics, free: Array, n: int) -> tuple[Array, Array, Array]:
    """Regress, and keep of the state noise what the output errors explain, as in (19)."""
    theta, W = regress(statistics, np.ones_like(free))
    Z = inverse_root(cov := floored(W[n:, n:]), 0.0)
    K = W[:n, n:] @ Z.T @ Z
    if not free.all():
        # With D held at zero the errors may correlate with the inputs; B and K share that effect.
        outputs, held = regress(statistics, free)
        theta[:n] += K @ (outputs[n:] - theta[n:])
        theta[n:], cov = outputs[n:], floored(held[n:, n:])
    return theta, K, cov


def project(
    windows: HankelMoments,
    channels: Channels,
    past: int,
    future: int,
    weighting: Any,
    feedthrough: bool,
) -> Projection:
    """Regress the future outputs on the past, and rank the past's directions by (14)."""
    m, p, skip = len(channels.inputs), len(channels.outputs), len(channels.constant)
    both, ahead = channels.both, range(past, past + future)
    if isinstance(weighting, str) and weighting == "ssarx":
        R = windows.factor(
            np.append(channels.constant, windows.columns(range(past + future), both))
        )
        history = slice(skip, skip + past * (m + p))
        present = np.arange(history.stop, history.stop + m + p)
        target = _less_recent_past(R, skip, past, future, m, p, feedthrough)
    else:
        inputs, outputs = (
            windows.columns(ahead, part) for part in (channels.inputs, channels.outputs)
        )
        R = windows.factor(
            np.concatenate([channels.constant, inputs, windows.columns(range(past), both), outputs])
        )
        history = slice(skip + len(inputs), len(R) - len(outputs))
        present = np.concatenate(
            [np.arange(skip, skip + m), np.arange(history.stop, history.stop + p)]
        )
        target = R[:, history.stop :]
    # The rows of the past hold beta = O K of (12), times a root of the past's covariance.
    explained = weighted = target[history]
    if not isinstance(weighting, str):
        left, right = _given_weights(weighting, windows, channels, past, future)
        explained = explained @ left.T
        weighted = (
            explained if right is None else right.T @ solve_upper(R[history, history], explained)
        )
    elif weighting in ("cca", "ssarx"):
        rest = target[history.start :]
        root = triangular_factor(rest) if windows.careful else upper_root(rest.T @ rest)
        root = triangular_factor(rest) if root is None else root
        explained = weighted = solve_upper(root, explained.T, transposed=True).T
    else:
        explained = weighted = explained / np.sqrt(windows.count)
        if weighting == "n4sid":
            weighted = R[skip : history.stop, history] @ solve_upper(R[history, history], explained)
    values, vectors = _right_singular(weighted, windows.careful)
    directions = explained @ vectors
    return Projection(
        windows, channels, feedthrough, values, R, history, present, directions, target[history]
    )


def _right_singular(matrix: Array, careful: bool) -> tuple[Array, Array]:
    if not careful:
        squares, vectors, failed = dsyevd(matrix.T @ matrix)
        count = min(matrix.shape)
        if not failed and squares[-count] > 1e-12 * squares[-1]:
            return np.sqrt(squares[::-1][:count]), vectors[:, ::-1][:, :count]
    _, values, rows = np.linalg.svd(matrix, full_matrices=False)
    return values, rows.T


def _less_recent_past(
    R: Array, skip: int, past: int, future: int, m: int, p: int, feedthrough: bool
) -> Array:
    """Future outputs less what an ARX model owes to samples after the past (Jansson's SSARX).

    What is left depends on the state and on white noise only, whatever sets the inputs.
    """
    c = m + p
    weights = arx_weights(R, skip, past, m, p, feedthrough)
    removal = np.zeros((future * c, future * p))
    for t in range(future):
        used = (min(t, past) + 1) * c
        removal[(t + 1) * c - used : (t + 1) * c, t * p : (t + 1) * p] = weights[-used:]
    return R[:, skip + past * c :] @ removal


def _given_weights(
    weighting: Any, windows: HankelMoments, channels: Channels, past: int, future: int
) -> tuple[Array, Array | None]:
    """The user's Wf and Wp of (14), moved to our units and order of columns."""
    scale, m, p = windows.scaling.scale, windows.scaling.m, len(channels.outputs)
    if not isinstance(weighting, tuple | list) or len(weighting) != 2:
        raise ModelError(f"weighting must be one of {WEIGHTINGS}, or a pair of matrices (Wf, Wp)")
    size, (Wf, Wp) = future * p, weighting
    left = np.eye(size) if Wf is None else as_matrix(Wf, "Wf", None, size)
    left = left * np.tile(scale[m:], future)
    if Wp is None:
        return left / np.sqrt(windows.count), None
    right = as_matrix(Wp, "Wp", past * (m + p), None).reshape(past, m + p, -1)
    right = np.roll(right[::-1], m, axis=1) / scale[:, None]
    return left, right[:, channels.both].reshape(-1, right.shape[2])
