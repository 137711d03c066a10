"""What the signals say before any model is fitted: which inputs vary, feedback, and memory."""

import math
from dataclasses import dataclass

import numpy as np

from statefit.data.summary import summarise
from statefit.numerics.arrays import Array
from statefit.numerics.lapack import solve_upper, triangular_factor, upper_root
from statefit.states.scaling import VARIANCE_FLOOR
from statefit.states.subspace.hankel import HankelMoments

_FEEDBACK_SCORE = 4.0
"""In normal deviations: a false alarm in about 30,000 open-loop experiments."""


@dataclass(frozen=True, eq=False)
class Channels:
    """Places within a window of the useful inputs, the outputs, and the constant if it is used."""

    inputs: Array
    outputs: Array
    constant: Array
    warnings: tuple[str, ...]

    @property
    def both(self) -> Array:
        return np.concatenate([self.inputs, self.outputs])


def find_channels(windows: HankelMoments, offsets: bool = True) -> Channels:
    """Set aside inputs whose effect cannot be told from an offset or from other inputs."""
    data, m = windows.data, windows.scaling.m
    constant, inputs = np.array([-1] * offsets, dtype=int), np.arange(m)
    outputs = np.arange(m, len(windows.scaling.scale))
    warnings = [
        f"output {name!r} is constant, so it says nothing about the dynamics"
        for name, std in zip(data.output_names, summarise(data).std.tolist(), strict=False)
        if not std
    ]
    if m and not _plainly_independent(windows, constant):
        inputs = _independent_inputs(windows, constant, warnings)
    return Channels(inputs, outputs, constant, tuple(warnings))


def _plainly_independent(windows: HankelMoments, constant: Array) -> bool:
    m, gram = windows.scaling.m, windows.gram
    centred = gram[:m, :m] - gram[:m, -1:] * (gram[-1, :m] * (len(constant) / windows.count))
    root = upper_root(centred)
    return root is not None and min(root.diagonal().tolist()) ** 2 > 1e-6 * windows.count


def _independent_inputs(windows: HankelMoments, constant: Array, warnings: list[str]) -> Array:
    # Every place in the window counts, so that a pulse near the end of a record is seen.
    m, names = windows.scaling.m, windows.data.input_names
    places = [
        np.append(windows.columns(range(t, t + 1), np.arange(m)), constant)
        for t in range(windows.length)
    ]
    gram = np.mean([windows.gram[np.ix_(at, at)] for at in places], axis=0) / windows.count
    basis, kept = list(range(m, m + len(constant))), []
    for i in range(m):
        weights = np.linalg.solve(gram[np.ix_(basis, basis)], gram[basis, i])
        if gram[i, i] - gram[i, basis] @ weights > 1e-10:
            basis.append(i)
            kept.append(i)
            continue
        twins = [
            repr(names[j]) for j, w in zip(basis, weights, strict=True) if j < m and abs(w) > 1e-4
        ]
        cause = f"is a copy or combination of {', '.join(twins)}" if twins else "is constant"
        warnings.append(f"input {names[i]!r} {cause}, so its own effect cannot be estimated")
    return np.array(kept, dtype=int)


def input_rank(windows: HankelMoments, channels: Channels, tolerance: float) -> int:
    """Of the inputs within a window: less than full if they repeat or hold few frequencies."""
    inputs, skip = windows.columns(range(windows.length), channels.inputs), len(channels.constant)
    R = windows.factor(np.append(channels.constant, inputs)) if len(inputs) else None
    if R is None or not windows.careful:
        return len(inputs)
    sizes = np.linalg.svd(R[skip:, skip:], compute_uv=False)
    return int((sizes > tolerance * sizes[0]).sum())


def excitation_warning(windows: HankelMoments, channels: Channels, order: int) -> tuple[str, ...]:
    """Whether the inputs hold too few frequencies for a model of this order."""
    m, p = len(channels.inputs), len(channels.outputs)
    if not windows.careful:
        return ()
    rank = input_rank(windows, channels, 1e-4)
    needed = m * min(math.ceil(order / p) + 1 + order / max(m, 1), windows.length)
    if rank >= round(needed):
        return ()
    names = ", ".join(repr(windows.data.input_names[i]) for i in channels.inputs)
    return (
        f"the input ({names}) cannot identify a model of order {order}: it is persistently exciting"
        f" of order {rank}, and {needed:.0f} is needed. The model holds only at the frequencies"
        " that were excited; repeat the experiment with a richer input",
    )


def has_feedback(windows: HankelMoments, channels: Channels, past: int) -> bool:
    """Whether past outputs help to predict the inputs (Granger's test)."""
    m, p = len(channels.inputs), len(channels.outputs)
    if not m:
        return False
    lags = min(past, 6)
    before = np.concatenate([channels.constant, windows.columns(range(past), channels.inputs)])
    now = windows.columns(range(past, past + 1), channels.inputs)
    outputs = windows.columns(range(past - lags, past), channels.outputs)
    R = windows.factor(np.concatenate([before, outputs, now]))
    if not _helps(R[len(before) :, -m:], lags * p, windows.count - len(before)):
        return False
    # Outputs also carry news of older inputs, which predicts a periodic input without any loop. So
    # ask again of the outputs' own surprises.
    lags = min(lags, windows.length - 1 - past // 2)
    depth = min(past, windows.length - 1 - lags)
    whole = np.append(channels.constant, windows.columns(range(depth + lags + 1), channels.both))
    R, skip, c = windows.factor(whole), len(channels.constant), m + p
    samples = R[:, skip:].reshape(len(R), -1, c)
    surprises = arx_errors(R, skip, depth, lags, m, p, feedthrough=True)
    known = np.hstack([R[:, :skip], samples[:, :-1, :m].reshape(len(R), -1)])
    R = triangular_factor(np.hstack([known, surprises, samples[:, -1, :m]]))
    return _helps(R[known.shape[1] :, -m:], lags * p, windows.count - known.shape[1])


def _helps(rows: Array, added: int, count: int) -> bool:
    """Whether the first `added` rows of a regression's factor explain more than chance would."""
    m = rows.shape[1]
    whole = rows.T @ rows
    left, floor = rows[added:].T.dot(rows[added:]), 1e-9 * whole.diagonal() + VARIANCE_FLOOR * count
    whole.flat[:: m + 1] += floor
    left.flat[:: m + 1] += floor
    roots = upper_root(whole), upper_root(left)
    assert roots[0] is not None and roots[1] is not None
    gain = 2 * sum(map(math.log, (roots[0].diagonal() / roots[1].diagonal()).tolist()))
    statistic, degrees = (count - (added + m + 1) / 2) * gain, added * m
    # Wilson and Hilferty's normal approximation of the chi-square law.
    spread = 2 / (9 * degrees)
    return bool(max(statistic / degrees, 0) ** (1 / 3) - 1 + spread > _FEEDBACK_SCORE * spread**0.5)


def arx_errors(
    R: Array, skip: int, depth: int, count: int, m: int, p: int, feedthrough: bool
) -> Array:
    """The errors of one ARX model of this depth, at `count` successive samples.

    `R` is the factor of `skip` constants and then of whole samples in time order.
    """
    weights, c = arx_weights(R, skip, depth, m, p, feedthrough), m + p
    span = (depth + 1) * c
    errors = [R[:, skip + t * c : skip + t * c + span] @ weights for t in range(count)]
    return np.hstack(errors)


def arx_weights(R: Array, skip: int, depth: int, m: int, p: int, feedthrough: bool) -> Array:
    """The map from depth + 1 samples to the last one's prediction error, apart from a constant."""
    end = skip + depth * (m + p) + m
    used = end if feedthrough else end - m
    weights = np.zeros((end + p, p))
    weights[:used], weights[end:] = (
        -solve_upper(R[:used, :used], R[:used, end : end + p]),
        np.eye(p),
    )
    return weights[skip:]


def nested_logdets(rows: Array, group: int, count: int) -> Array:
    """log det of the error covariance after 0, 1, ... groups of regressors.

    `rows` are the last of a regression's triangular factor, in the columns of its p targets.
    """
    p = rows.shape[1]
    gains = rows[:-p].reshape(-1, group, p)
    squares = np.concatenate([gains.mT @ gains, [rows[-p:].T @ rows[-p:]]])[::-1].cumsum(0)[::-1]
    return np.linalg.slogdet(squares / count + VARIANCE_FLOOR * np.eye(p))[1]


def find_memory(windows: HankelMoments, channels: Channels, deepest: int) -> int:
    """The depth of the ARX model with the best small-sample AIC."""
    p, c, count = len(channels.outputs), len(channels.both), windows.count
    now = windows.columns(range(deepest, deepest + 1), channels.both)
    past = windows.columns(range(deepest - 1, -1, -1), channels.both)
    R = windows.factor(np.concatenate([channels.constant, now[:-p], past, now[-p:]]))
    regressors = c * np.arange(1, deepest + 2) - p + 1
    penalty = 2 * p * (regressors + (p + 1) / 2) / np.maximum(count - regressors - p - 1, 1)
    return int((nested_logdets(R[-deepest * c - p :, -p:], c, count) + penalty).argmin())
