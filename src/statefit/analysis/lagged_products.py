"""Residuals and inputs of all records end to end, and the sums of their lagged products."""

from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from statefit.data.records import Data
from statefit.numerics.arrays import Array, frozen
from statefit.numerics.autocorrelation import autoregression
from statefit.numerics.lag_products import add_lag_products, lag_accumulator, signal_buffer

WHITE = frozen(np.ones(1))
"""The filter of a residual that needs no whitening."""
_CHUNK = 1 << 12
_LONG = 30_000
"""Samples from which a record's ends do not matter to a covariance."""


class LaggedProducts:
    """Each channel is a row, centred, of unit variance, and zero between records and at gaps."""

    def __init__(self, errors: list[Array], data: Data, lags: int) -> None:
        self.lags, p = lags, data.n_outputs
        signals = np.full((p + data.n_inputs, len(data) + lags * (len(errors) + 1)), np.nan)
        start, self.places = lags, np.zeros(signals.shape[1], bool)
        for error, record in zip(errors, data.records, strict=True):
            place = slice(start, start + len(error))
            signals[:p, place], signals[p:, place] = error.T, record.read()[1].T
            self.places[place], start = True, place.stop + lags
        self.seen, self.mean, self.std = (part[:p] for part in _standardise(signals))
        self._signals, self.e, self.u = signals, signals[:p], signals[p:]
        self.count = np.array([np.count_nonzero(row) for row in self.seen])
        self._patterns = [np.packbits(row).tobytes() for row in self.seen]

    @cached_property
    def products(self) -> Array:
        """(lags + 1, channels, channels): the sums of one channel at t times another at t - lag."""
        return _lag_products(self._signals, self.lags)

    @cached_property
    def pairs(self) -> Array:
        """How many products of residuals each sum has."""
        firsts, which = _distinct(self._patterns)
        return _lag_products(self.seen[firsts], self.lags)[:, which][:, :, which]

    def whitening_filter(self, output: int) -> Array:
        """The best autoregression by BIC, as a polynomial that whitens the residual.

        It keeps a wrong noise model from showing as a wrong response to a coloured input.
        """
        r = self.products[:, output, output] / np.maximum(self.pairs[:, output, output], 1)
        count = max(self.count[output], 1)
        return autoregression(r, count, np.log(count)).polynomial

    def covariances(self, source: Array, filters: list[Array]) -> tuple[Array, Array]:
        """The distinct covariances of a residual's products with the `lagged` source.

        Also returns which belongs to each output. A residual is white noise filtered by 1 / filter.
        """
        keys = [(seen, one.tobytes()) for seen, one in zip(self._patterns, filters, strict=True)]
        firsts, which = _distinct(keys)
        found = [_covariance(source, self.seen[i], filters[i], self.lags) for i in firsts]
        return np.array(found), which


def lagged(signal: Array, lags: int) -> Array:
    """A view with the signal at t - k in row t, for k from -lags to lags."""
    ends = np.zeros(lags, signal.dtype)
    return sliding_window_view(np.concatenate([ends, signal[::-1], ends]), 2 * lags + 1)[::-1]


def _standardise(rows: Array) -> tuple[Array, Array, Array]:
    """In place. Gives where each row has a value that varies, its mean and its deviation."""
    seen = np.isfinite(rows)
    count = np.array([max(np.count_nonzero(row), 1) for row in seen])
    np.copyto(rows, 0.0, where=~seen)
    mean = rows.sum(1) / count
    rows -= mean[:, None]
    rows *= seen
    std = np.sqrt(np.vecdot(rows, rows) / count)
    varies = std > 1e-13 * np.abs(mean)
    rows *= (varies / np.where(varies, std, 1.0))[:, None]
    seen[~varies] = False
    return seen, mean, std


def _distinct(keys: list) -> tuple[list[int], Array]:
    """Where each key first occurs, and which of those each key is."""
    numbers: dict[object, int] = {}
    which = [numbers.setdefault(key, len(numbers)) for key in keys]
    return [which.index(number) for number in range(len(numbers))], np.array(which)


def _lag_products(rows: Array, lags: int) -> Array:
    channels, samples = rows.shape
    z, sums = signal_buffer(samples + lags, channels), lag_accumulator(channels, lags + 1)
    z[:samples], z[samples:] = rows.T, 0.0
    add_lag_products(sums, z, samples)
    return sums[:, : channels * (lags + 1)].reshape(channels, -1, channels).transpose(1, 2, 0)


def _covariance(source: Array, seen: Array, polynomial: Array, lags: int) -> Array:
    count = np.count_nonzero(seen)
    if len(polynomial) > 1:
        from scipy.signal import lfilter

        if count < _LONG or not seen[seen.argmax() :][:count].all():
            return _coloured_covariance(lagged(source, lags), seen, polynomial)
        source = lfilter([1.0], polynomial, source[::-1])[::-1]
    rows = lagged(source, lags)
    if 2 * count < len(seen) + _CHUNK:
        gram, total = _sums(rows, seen)
    else:
        # Over all time the products are the source's autocovariances, so the gaps are less work.
        r, k = _lag_products(source[None], 2 * lags).ravel(), np.arange(2 * lags + 1)
        beyond = np.ones(lags, bool)
        unseen = np.concatenate([beyond, ~seen, beyond])
        gram, total = _sums(lagged(np.pad(source, lags), lags), unseen)
        gram, total = r[abs(k - k[:, None])] - gram, source.sum() - total
    return gram - np.outer(total, total) / max(count, 1)


def _sums(rows: Array, picked: Array) -> tuple[Array, Array]:
    """The Gram matrix and the sum of the picked rows."""
    places, width = np.flatnonzero(picked), rows.shape[1]
    gram, total = np.zeros((width, width)), np.zeros(width)
    for start in range(0, len(places), _CHUNK):
        block = rows[places[start : start + _CHUNK]]
        gram += block.T @ block
        total += np.ones(len(block)) @ block
    return gram, total


def _coloured_covariance(rows: Array, seen: Array, polynomial: Array) -> Array:
    from scipy.signal import lfilter

    mean = _sums(rows, seen)[1] / max(np.count_nonzero(seen), 1)
    gram, state = np.zeros((len(mean), len(mean))), np.zeros((len(polynomial) - 1, len(mean)))
    for start in reversed(range(0, len(seen), _CHUNK)):
        Z = (rows[start : start + _CHUNK] - mean) * seen[start : start + _CHUNK, None]
        Z, state = lfilter([1.0], polynomial, Z[::-1], axis=0, zi=state)
        gram += Z.T @ Z
    return gram
