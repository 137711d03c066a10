"""From a linear fit to the start of a nonlinear one: scaled segments, and whitened states."""

import math
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from statefit.data.records import Data
from statefit.errors import ModelError
from statefit.fitting.nonlinear.simulation_error import Segments
from statefit.fitting.nonlinear.structures import Plant
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array
from statefit.numerics.recursions import spectral_radius, state_sequence
from statefit.states.simulation import reproduce

MOST_SAMPLES, MOST_FIRST_STATES = 2**19, 1024
_LONGEST_UNSTABLE = 256
_MOST_SPLITS, _SPLIT_SAMPLES = 1024, 4096


class Start(NamedTuple):
    plants: tuple[Plant, ...]
    """In series."""
    states: Array
    """(segments, n): the first of each."""


def in_segments(model: LinearModel, data: Data) -> Data:
    """Whole records, unless some state does not decay (multiple shooting), or they are huge.

    Past the limits, the segments are an even spread of all.
    """
    rate, longest = math.log(max(spectral_radius(model.A), 1e-9)), max(map(len, data.records))
    length = longest if len(data) <= MOST_SAMPLES else min(longest, MOST_SAMPLES // 16)
    if rate * longest > -1:
        length = min(length, max(int(1 / max(rate, 1 / _LONGEST_UNSTABLE)), 8 * model.order))
    cuts = [
        (record, slice(*ends))
        for record in data.records
        for ends in pairwise(np.linspace(0, len(record), -(-len(record) // length) + 1, dtype=int))
    ]
    most = min(MOST_FIRST_STATES // model.order, len(cuts) * MOST_SAMPLES // len(data), len(cuts))
    kept = [cuts[k] for k in np.linspace(0, len(cuts) - 1, most).round().astype(int)]
    return data.with_records([record.sliced(part, data.dt or 1.0) for record, part in kept])


def scaled(model: LinearModel, data: Data, mean: Array, std: Array) -> tuple[Segments, Start]:
    """`mean` and `std` are of the outputs and then the inputs."""
    n, p = model.order, model.n_outputs
    signals = (np.concatenate([np.hstack(record.read()) for record in data.records]) - mean) / std
    edges = np.cumsum([0, *map(len, data.records)])
    memory = 5 / max(-math.log(max(spectral_radius(model.A), 1e-9)), 5 / len(signals))
    segments = Segments(signals[:, :p].copy(), signals[:, p:].copy(), edges, n, n + int(memory))
    driven = np.vstack([model.B, model.D])
    constant = driven @ (mean[p:] - model.u_offset)
    constant[n:] += model.y_offset - mean[:p]
    system = np.column_stack([np.vstack([model.A, model.C]), driven * std[p:], constant])
    system[n:] /= std[:p, None]
    states = reproduce(model, data, None, None, None, None)[1]
    return segments, whitened(Plant(system, n), states, segments, segments.u)[0]


def whitened(plant: Plant, starts: Array, segments: Segments, u: Array) -> tuple[Start, Array]:
    """In the basis where the simulated states have zero mean and unit covariance; the outputs."""
    system, n = plant
    drive = u @ system[:, n:-1].T + system[:, -1]
    pairs = zip(starts, segments.slices, strict=True)
    A = system[None, :n, :n]
    x = np.concatenate([state_sequence(A, x0, drive[at][:-1, :n]) for x0, at in pairs])
    mean, size = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1.0)
    standard = (x - mean) / size
    values, vectors = np.linalg.eigh(standard.T @ standard / len(x))
    T = size[:, None] * vectors * np.sqrt(np.maximum(values, 1e-12))
    new = np.column_stack(
        [system[:, :n] @ T, system[:, n:-1], system[:, -1] + system[:, :n] @ mean]
    )
    new[:n, -1] -= mean
    new[:n] = np.linalg.solve(T, new[:n])
    start = Start((Plant(new, n),), np.linalg.solve(T, (starts - mean).T).T)
    return start, x @ system[n:, :n].T + drive[:, n:]


def splits(
    plant: Plant, segments: Segments, scored: Array, rng: np.random.Generator
) -> list[Start]:
    """The best few ways to share the poles and zeros between two linear parts.

    Each is judged by a regression on powers of its inner signal (Sjöberg and Schoukens 2012).
    """
    from scipy.signal import lfilter, ss2tf

    system, n = plant
    top, bottom = ss2tf(system[:n, :n], system[:n, n:-1], system[n:, :n], system[n:, n:-1])
    top = np.where(np.abs(top[0]) > 1e-12 * np.abs(top).max(), top[0], 0.0)
    delays = [np.array([0.0, 1.0])] * (len(top) - len(np.trim_zeros(top, "f")))
    poles = _factors(bottom)
    factors = poles + _factors(top) + delays
    choices = np.array(list(product([True, False], repeat=min(len(factors), 12))))
    if len(factors) > 12:
        choices = rng.random((len(choices), len(factors))) < 0.5

    def part(taken: Array) -> tuple[Array, Array]:
        both = [np.ones(1), np.ones(1)]
        for k in np.flatnonzero(taken):
            both[int(k < len(poles))] = np.convolve(both[int(k < len(poles))], factors[k])
        size = max(map(len, both))
        return np.pad(both[0], (0, size - len(both[0]))), np.pad(both[1], (0, size - len(both[1])))

    pairs = [(part(taken), part(~taken)) for taken in choices]
    pairs = [pair for pair in pairs if {len(b) - 1 for b, _ in pair} <= set(range(1, n))]
    pairs = [(front, back) for front, back in pairs if len(front[0]) + len(back[0]) == n + 2]
    if not pairs:
        raise ModelError(
            "the poles and zeros of this order's linear model cannot be shared between two linear"
            ' parts; raise the order, or use nonlinear="wiener" or "hammerstein"'
        )
    longest = max(segments.slices, key=lambda at: at.stop - at.start)
    u, y, used = (one[longest][:_SPLIT_SAMPLES, 0] for one in (segments.u, segments.y, scored))
    used = used & (np.arange(len(used)) >= min(segments.memory, len(used) // 4))

    def error(pair: tuple[tuple[Array, Array], ...]) -> float:
        inner = lfilter(*pair[0], u)
        powers = lfilter(*pair[1], np.vander(inner / inner.std(), 5), axis=0)[used]
        powers[:, -1] = 1.0
        return float(np.sum((y[used] - powers @ np.linalg.lstsq(powers, y[used])[0]) ** 2))

    gain = top[np.flatnonzero(top)[0]]
    best = sorted(pairs[:_MOST_SPLITS], key=error)[:3]
    return [_in_series(front, (gain * b, a), segments) for front, (b, a) in best]


def _factors(polynomial: Array) -> list[Array]:
    """Real ones of first and second degree."""
    roots = np.roots(polynomial)
    return [np.poly([r, r.conjugate()] if r.imag else [r]).real for r in roots if r.imag >= 0]


def _in_series(front: tuple[Array, Array], back: tuple[Array, Array], segments: Segments) -> Start:
    from scipy.signal import lfilter

    size = lfilter(*front, segments.u[:, 0]).std()
    parts, signal = [], segments.u
    for (b, a), factor in ((front, 1 / size), (back, size)):
        n, b = len(a) - 1, factor * b
        rows = [-a[1:], np.eye(n - 1, n), b[1:] - b[0] * a[1:]]
        system = np.column_stack([np.vstack(rows), [*np.eye(n)[0], b[0]], np.zeros(n + 1)])
        at_rest = np.zeros((len(segments.slices), n))
        start, signal = whitened(Plant(system, n), at_rest, segments, signal)
        parts.append(start)
    return Start(parts[0].plants + parts[1].plants, np.hstack([part.states for part in parts]))
