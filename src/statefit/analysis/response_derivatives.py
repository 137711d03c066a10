"""Derivatives of responses, in closed form and in blocks.

With X = inv(s I - A), C X B + D changes by [C X, I] [[dA, dB], [dC, dD]] [X B; I].
In time, the same product is the sensitivity recursion dx[t+1] = A dx[t] + dA x[t] + dB u[t].
"""

from itertools import pairwise

import numpy as np

from statefit.analysis.linear_system import System, system_matrix
from statefit.analysis.predictor_sensitivity import blocks
from statefit.errors import ModelError
from statefit.numerics.arrays import Array
from statefit.numerics.resolvent import resolved


def by_columns(system: System) -> Array:
    """The moves of [[A, B], [C, D]], with the shape (columns, rows, moves)."""
    return np.ascontiguousarray(system_matrix(system.moves).T)


def transfer_changes(moves: Array, reached: Array, seen: Array) -> Array:
    """(points, inputs, outputs, moves): of C inv(s I - A) B + D, for moves `by_columns`."""
    points, n, m = reached.shape
    pushed = reached.mT.reshape(-1, n) @ moves[:n].reshape(n, -1)
    pushed = pushed.reshape(points, m, *moves.shape[1:])
    pushed += moves[n:]
    changes = seen[:, None] @ pushed[:, :, :n]
    changes += pushed[:, :, n:]
    return changes


def integrator_slope(system: System) -> tuple[Array, Array]:
    """The residue of the slowest pole, per unit time, and its derivatives.

    It is Cauchy's integral of the response on a circle that holds this pole and its repeats alone,
    for which the trapezoidal rule converges geometrically.
    """
    poles = np.linalg.eigvals(system.A)
    distances = np.sort(np.abs(poles - (0.0 if system.continuous else 1.0)))
    others = distances[distances > 4 * distances[0] + 1e-9 * distances[-1]]
    if distances[0] > 1e-9 and len(distances) - len(others) > len(system.C):
        raise ModelError("no pole is much slower than the others, so this plant does not integrate")
    radius = 0.5 * others[0] if len(others) else 4 * distances[-1] or 1.0
    steps = radius * np.exp(2j * np.pi * (np.arange(48) + 0.5) / 48)
    reached, seen = resolved(system.A, system.B, system.C, steps + (not system.continuous))
    weights = steps / len(steps) / (1.0 if system.continuous else system.dt)
    changes = transfer_changes(by_columns(system).astype(complex), reached, seen)
    return np.tensordot(weights, system.C @ reached, 1).real, np.tensordot(
        weights, changes, 1
    ).T.real


def relative_stderr(
    system: System, reached: Array, seen: Array, value: Array, rates: Array, lags: Array
) -> Array:
    """Of the logarithm of the response: first of its magnitude, then of its phase.

    `rates` are the points in the s plane, and `lags` the derivatives of any dead times.
    """
    moves, stderr = by_columns(system).astype(complex), np.empty((2, *value.shape))
    inverse = 1 / np.where(value != 0, value, 1.0).mT[..., None]
    for part in blocks(len(value), 8 * moves[len(system.A) :].size):
        changes = transfer_changes(moves, reached[part], seen[part])
        changes *= inverse[part]
        relative = changes.transpose(3, 0, 2, 1)
        if lags.any():
            relative -= rates[part, None, None] * lags[:, None]
        stderr[:, part] = [system.stderr(x, 1.0) for x in (relative.real, relative.imag)]
    return stderr


def time_stderr(system: System, x: Array, u: Array, value: Array) -> Array:
    """From the states (samples, inputs, states) that the input `u` brings about on each input."""
    (_, m, n), count, stderr = x.shape, len(system.moves["A"]), np.empty(value.shape)
    moves = by_columns(system).mT
    drives, outputs = (part.reshape(n + m, -1) for part in np.split(moves, [n], 2))
    signals, A = np.concatenate([x, u[:, None, None] * np.eye(m)], 2), system.A.T.copy()
    carried = np.zeros((m * count, n))
    for part in blocks(len(x), count * (system.B.size + system.D.size)):
        rows = signals[part].reshape(-1, n + m)
        dx = np.concatenate([carried[None], (rows @ drives).reshape(-1, m * count, n)])
        for now, later in pairwise(dx):
            later += now @ A
        dy = dx[:-1].reshape(-1, n) @ system.C.T + (rows @ outputs).reshape(-1, len(system.C))
        changes = dy.reshape(-1, m, count, len(system.C)).transpose(2, 0, 3, 1)
        stderr[part], carried = system.stderr(changes, value[part]), dx[-1]
    return stderr
