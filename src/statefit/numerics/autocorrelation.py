"""Small models of an autocorrelation sequence r[0] = 1, r[1], ..., and the choice among them."""

from typing import NamedTuple

import numpy as np

from statefit.numerics.arrays import Array

_SHARES = 1 / (1 + np.geomspace(1e-3, 300, 24))
_POLES, _BANDS = 20, 48


class Autoregression(NamedTuple):
    polynomial: Array
    """Turns the signal into white noise of unit variance."""
    deviance: float
    """Twice the negative log-likelihood, from that of white noise."""

    @property
    def size(self) -> int:
        return len(self.polynomial) - 1

    def autocorrelation(self, lags: int) -> Array:
        r = np.fft.irfft(np.abs(np.fft.rfft(self.polynomial, 8 * lags + 4096)) ** -2.0)
        return r[:lags] / r[0]


def autoregression(r: Array, count: float, penalty: float) -> Autoregression:
    """By the Levinson-Durbin recursion, at the order of least deviance + `penalty` * order."""
    polynomial, variance = np.eye(1, len(r))[0], 1.0
    best = Autoregression(np.ones(1), 0.0)
    for order in range(1, len(r)):
        reflection = float(-polynomial[:order] @ r[order:0:-1]) / variance
        if not abs(reflection) < 1:
            break
        polynomial[: order + 1] += reflection * polynomial[order::-1]
        variance *= 1 - reflection**2
        deviance = count * np.log(variance)
        if deviance + penalty * order < best.deviance + penalty * best.size:
            best = Autoregression(polynomial[: order + 1] / np.sqrt(variance), deviance)
    return best


class Disturbance(NamedTuple):
    """A first-order autoregression in white noise: r[k] = share * pole^k for k > 0.

    An autoregression needs very many terms for a slow disturbance that is weaker than the noise.
    """

    pole: float
    share: float
    deviance: float
    size: int = 2

    def autocorrelation(self, lags: int) -> Array:
        return np.append(1.0, self.share * self.pole ** np.arange(1, lags))


def disturbance(r: Array, count: float) -> Disturbance:
    """By Whittle's likelihood, over a grid. `r` holds every lag of the record."""
    length = len(r)
    periodogram = 2 * np.fft.rfft(r * (1 - np.arange(length) / length), 2 * length).real[1:] - 1
    # The model is smooth on a logarithmic axis, so a few bands stand for all frequencies.
    edges = np.unique(np.geomspace(1, length + 1, _BANDS).round().astype(int)) - 1
    widths, power = np.diff(edges) / length, np.add.reduceat(periodogram, edges[:-1]) / length
    cosines = np.cos(np.pi * (edges[:-1] + edges[1:] + 1) / (2 * length))
    poles = np.exp(-np.geomspace(1, 2 / length, _POLES))[:, None, None]
    slow = (1 - poles**2) / (1 + poles**2 - 2 * poles * cosines)
    spectra = 1 + _SHARES[:, None] * (slow - 1)
    variance = (1 / spectra) @ power / power.sum()
    deviance = count * (np.log(np.where(variance > 0, variance, np.inf)) + np.log(spectra) @ widths)
    i, j = np.unravel_index(deviance.argmin(), deviance.shape)
    return Disturbance(poles[i].item(), _SHARES.item(j), deviance.item(i, j))
