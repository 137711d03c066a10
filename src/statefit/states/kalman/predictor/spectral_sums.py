"""Sums over the middle of long records, computed from lag products at a cost free of their length.

A signal stands as its response to [u; y; 1], with axes (frequencies, rows, channels).
"""

import numpy as np
import scipy.linalg

from statefit.numerics.arrays import Array
from statefit.states.scaling import Scaling

_RESOLVED = 1e-6
"""The least relative error variance that lag products give to enough digits."""


class SpectralSums:
    """The `count` samples that have these lag products and sums, in these units."""

    def __init__(self, products: Array, sums: Array, count: int, scaling: Scaling) -> None:
        lags, channels, _ = products.shape
        self.count, self._scaling = count, scaling
        two_sided = np.concatenate(
            [products.mT, np.zeros((1, channels, channels)), products[:0:-1]]
        )
        # The spectrum, weighted so that half of the frequencies stand for all.
        spectrum = np.zeros((lags + 1, channels + 1, channels + 1), complex)
        spectrum[:, :-1, :-1] = np.fft.rfft(two_sided, axis=0) / (2 * lags)
        spectrum[0, -1, :-1], spectrum[0, :-1, -1], spectrum[0, -1, -1] = sums, sums, count
        spectrum[1:-1] *= 2
        self._spectrum, self._shift = spectrum, np.exp(1j * np.pi * np.arange(lags + 1) / lags)

    def resolves(self, cov: Array) -> bool:
        """Whether errors of this covariance, in standard units, stand out from rounding."""
        return bool(np.isfinite(cov).all() and np.linalg.eigvalsh(cov)[0] > _RESOLVED)

    def resolve(self, F: Array, drive: Array, backwards: bool = False) -> Array:
        """The response of x[t+1] = F x[t] + drive, or of x[t-1] = F x[t] + drive."""
        T, basis = scipy.linalg.schur(F, "complex")
        shift = self._shift.conj() if backwards else self._shift
        drive = np.broadcast_to(drive, (len(shift), *drive.shape[-2:]))
        x = np.tensordot(basis.conj().T, drive, (1, 1))
        for i in range(len(F) - 1, -1, -1):
            x[i] += np.tensordot(T[i, i + 1 :], x[i + 1 :], 1)
            x[i] /= (shift - T[i, i])[:, None]
        return np.tensordot(basis, x, 1).transpose(1, 0, 2)

    def predictor(self, theta: Array, K: Array, centre: Array, scale: Array) -> Array:
        """[x; u; 1; e] of a predictor that sees (signals - centre) / scale."""
        n, m = len(K), self._scaling.m
        signals = (
            np.column_stack([np.diag(self._scaling.scale), self._scaling.centre - centre])
            / scale[:, None]
        )
        known = np.vstack([signals[:m], np.eye(1, len(scale) + 1, len(scale))])
        surprise = signals[m:] - theta[n:, n:] @ known
        x = self.resolve(theta[:n, :n] - K @ theta[n:, :n], theta[:n, n:] @ known + K @ surprise)
        known = np.broadcast_to(known, (len(x), *known.shape))
        return np.concatenate([x, known, surprise - _each(theta[n:, :n], x)], axis=1)

    def adjoint(self, theta: Array, K: Array, weight: Array, xi: Array) -> Array:
        """rho, the gradient by [x[t+1]; y[t]]."""
        n, C = len(K), theta[len(K) :, : len(K)]
        pull = _each(weight, xi[:, -len(C) :])
        r = self.resolve((theta[:n, :n] - K @ C).T, _each(C.T, pull), backwards=True)
        return np.concatenate([r, pull - _each(K.T, r)], axis=1)

    def sums(self, a: Array, b: Array) -> Array:
        """The sum over time of a[t] b[t]'."""
        return np.tensordot(a @ self._spectrum, b.conj(), ((0, 2), (0, 2))).real

    def filtered_sums(self, a: Array, b: Array, filters: Array) -> Array:
        """(rows of a, filters, rows of b): the same, with b passed through each scalar filter."""
        cross = a @ self._spectrum @ b.conj().mT
        return np.tensordot(filters.conj(), cross, (0, 0)).real.transpose(1, 0, 2)


def _each(matrix: Array, responses: Array) -> Array:
    return np.tensordot(matrix, responses, (1, 1)).transpose(1, 0, 2)
