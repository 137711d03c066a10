"""Sums of products of lagged signals: the Gram matrix of a Hankel matrix that is never formed."""

from typing import Any

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.jit import inlined, kernel
from statefit.numerics.products import fma_four
from statefit.numerics.simd import LANES, load, read, store

_TILE = 4 * LANES


def signal_buffer(samples: int, channels: int) -> Array:
    """An array (samples, channels) with the slack after it that `add_lag_products` reads."""
    flat = np.empty(samples * channels + _TILE)
    flat[-_TILE:] = 0.0
    return flat[:-_TILE].reshape(samples, channels)


def lag_accumulator(channels: int, lags: int) -> Array:
    return np.zeros((channels, -(-channels * lags // _TILE) * _TILE))


@kernel
def add_lag_products(out: Array, z: Array, count: int) -> None:
    """out[i, lag * channels + j] += the sum over t < count of z[t, i] z[t + lag, j].

    `z` comes from `signal_buffer`. A window of samples is contiguous, and read as one row.
    """
    channels = len(out)
    for first in range(0, count, 256):
        for i0 in range(0, channels, 3):
            i1, i2 = min(i0 + 1, channels - 1), min(i0 + 2, channels - 1)
            for j in range(0, out.shape[1], _TILE):
                a, b, c = _load_tile(out, i0, j), _load_tile(out, i1, j), _load_tile(out, i2, j)
                for t in range(first, min(first + 256, count)):
                    window = _load_tile(z, t, j)
                    a, b = fma_four(read(z, t, i0), window, a), fma_four(read(z, t, i1), window, b)
                    c = fma_four(read(z, t, i2), window, c)
                _store_tile(out, i0, j, a)
                _store_tile(out, i1, j, b)
                _store_tile(out, i2, j, c)


@inlined
def _load_tile(matrix: Array, i: int, j: int) -> Any:
    first, second = load(matrix, i, j), load(matrix, i, j + LANES)
    return first, second, load(matrix, i, j + 2 * LANES), load(matrix, i, j + 3 * LANES)


@inlined
def _store_tile(matrix: Array, i: int, j: int, tile: Any) -> None:
    for place in range(4):
        store(matrix, i, j + place * LANES, tile[place])


@kernel
def fill_gram(
    gram: Array, products: Array, sums: Array, heads: Array, tails: Array, count: float
) -> None:
    """The Gram matrix of `count` windows [z[t]; ...; z[t + length - 1]; 1].

    `products` and `sums` are its first block row. Moving both factors one sample on drops each
    record's first product and gains one past its last, which is what `heads` and `tails` hold: for
    each record, its first and last length - 1 samples.
    """
    channels, size = len(products), len(gram) - 1
    for i in range(size):
        row = gram[i]
        if i < channels:
            for j in range(size):
                row[j] = read(products, i, j)
            row[size] = sums[i]
        else:
            back = i - channels
            for j in range(channels):
                row[j] = read(products, j, i)
            rest, above = row[channels:size], gram[back]
            for j in range(len(rest)):
                rest[j] = above[j]
            row[size] = above[size]
            for record in range(len(heads)):
                head, tail = heads[record], tails[record]
                lost, gained = head[back], tail[back]
                for j in range(len(rest)):
                    rest[j] += gained * tail[j] - lost * head[j]
                row[size] += gained - lost
        gram[size, i] = row[size]
    gram[size, size] = count
