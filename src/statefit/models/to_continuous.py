"""From a sampled system to one in continuous time."""

import numpy as np
from scipy.linalg import block_diag, expm, logm

from statefit.errors import ModelError, warn
from statefit.numerics.arrays import Array
from statefit.numerics.decoupling import schur_part, split

Four = tuple[Array, Array, Array, Array]
_ZERO = 1e-12


def by_logarithm(A: Array, B: Array, C: Array, D: Array, dt: float) -> Four:
    """The system that gives the same samples when its inputs are held between them."""
    whole = schur_part(A)
    if np.abs(whole.eigenvalues).min() < _ZERO or np.linalg.cond(whole.block) > 1e15:
        raise ModelError(
            "A has a pole at zero, as a delay gives, which no continuous system has; export"
            " fit.without_delays()[0], or approximate with continuous='tustin'"
        )
    negative, others = split(whole, lambda z: (z.real < 0) & (np.abs(z.imag) <= 1e-6 * -z.real))
    if k := len(negative.block):
        # A negative pole has no real logarithm, but two equal ones are a half turn.
        warn(
            f"{k} of the poles are real and negative; in continuous time each becomes a pair at the"
            " Nyquist frequency, and the state basis changes"
        )
        half_turn = np.kron([[0, np.pi], [-np.pi, 0]], np.eye(k))
        paired = np.kron(np.eye(2), _logarithm(-negative.block)) + half_turn
        basis = np.hstack([others.basis, negative.basis])
        rates = block_diag(_logarithm(others.block), paired)
        B = np.pad(np.linalg.solve(basis, B), ((0, k), (0, 0)))
        C = np.pad(C @ basis, ((0, 0), (0, k)))
    else:
        rates = whole.basis @ _logarithm(whole.block) @ np.linalg.inv(whole.basis)
    n = len(rates)
    held = expm(np.block([[rates, np.eye(n)], [np.zeros((n, 2 * n))]]))[:n, n:]
    return rates / dt, np.linalg.solve(held, B) / dt, C, D


def _logarithm(block: Array) -> Array:
    return logm(block).real if len(block) else block


def by_tustin(A: Array, B: Array, C: Array, D: Array, dt: float) -> Four:
    """The bilinear map z = (1 + s dt / 2) / (1 - s dt / 2)."""
    if np.abs(np.linalg.eigvals(A) + 1).min() < _ZERO:
        raise ModelError("Tustin's method sends a pole at -1 to infinity; use continuous=True")
    identity = np.eye(len(A))
    inverse = np.linalg.inv(A + identity)
    rate = 2 / dt
    return rate * inverse @ (A - identity), rate * inverse @ B, 2 * C @ inverse, D - C @ inverse @ B
