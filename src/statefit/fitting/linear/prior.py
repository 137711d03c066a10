"""What the default criterion adds to the log-likelihood of an innovations form.

A parameter that enters like a regression coefficient absorbs some of the noise, so the plain
likelihood sees a dip in the noise spectrum there, and answers with a pole of the predictor
F = A - K C on the unit circle. Let G_A be the Gramian of such regressors, and G_F that of the same
regressors after the predictor's filter. The terms are:

- for the first states and the offsets, -log(|G_F| / |G_A|) / 2, which integrates them out in any
  basis and units (Francke, Koopman and de Vos 2010). Under feedback they are fitted instead;
- for the gains and poles, -log(|G_A + G_F| / |2 G_A|) for each input and output. This has the slope
  of the restricted likelihood (Patterson and Thompson 1971) where the noise is white, but is
  bounded above, so that it cannot draw the plant's poles to the unit circle. The regressors are
  those of an input that is first-order autoregressive;
- for drifts, the logarithm of their size. That is what the restricted likelihood adds for a gain
  where drift is most of the noise, and the bounded term has no slope left;
- a prior that vanishes on the unit circle, -log(1 + sum over k > 0 of trace(F^k)^2) / 2. For one
  state it is log(1 - F^2) / 2. A stable plant has the same prior on A, since a pole on the circle
  turns the slightest error in B into a simulation that runs away.

None of them grows with the length of the record.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from statefit.numerics.arrays import Array
from statefit.numerics.gramians import Gramian
from statefit.optimise.objective import Curvature, Evaluated, Point
from statefit.states.kalman.predictor.innovations import Innovations
from statefit.states.kalman.predictor.likelihood import ScaledSignals


class Regressors(NamedTuple):
    """The first states, and the responses to a signal pole^t at any entry of B and D."""

    pole: float
    samples: int
    whole: float
    """The weight of their term."""
    first_states: float = 0.0
    """A further weight for the first states alone."""
    bounded: bool = False


def regressors_of(
    signals: ScaledSignals, inputs: Array, offsets: bool, first_states: bool
) -> list[Regressors]:
    """Without `first_states`, the likelihood has integrated those out itself."""
    lengths = [len(record) for record in signals.data.records]
    typical, longest = round(float(np.median(lengths))), max(lengths)
    groups = [Regressors(1.0, typical, offsets, len(lengths) * first_states - offsets)]
    share = 1 + signals.data.n_outputs / max(len(inputs), 1)
    poles = Counter(_persistence(signals)[inputs].tolist())
    return groups + [
        Regressors(pole, longest, 2 * share * count, bounded=True) for pole, count in poles.items()
    ]


def _persistence(signals: ScaledSignals) -> Array:
    """The inputs' correlations at lag 1, rounded so that similar inputs share their Gramians."""
    number = max(range(len(signals.data.records)), key=lambda r: len(signals.data.records[r]))
    u = signals.block(number, 0)[:, : signals.scaling.m]
    change = 0.5 * np.square(np.diff(u, axis=0)).sum(0) / np.maximum(np.square(u).sum(0), 1e-300)
    return 1 - 4.0 ** np.round(np.log(np.clip(change, 1 / len(u), 1)) / math.log(4))


class LogPrior:
    """An objective over an x that begins with the free entries of `form.theta`."""

    def __init__(self, form: Innovations, free: Array, regressors: list[Regressors]) -> None:
        self._form, self._free = form, free
        self._count = np.count_nonzero(free)
        self._driven = any(group.bounded for group in regressors)
        # Without inputs or drifts, a pole at 1 is how a stable model holds a trend.
        self.holds_plant = bool(regressors) and (self._driven or form.drifts > 0)
        # The start's covariance weighs the outputs. Its level cancels, and its shape hardly moves.
        self._weight = np.linalg.inv(form.cov + 1e-6 * form.cov.trace() * np.eye(len(form.cov)))
        # Nearly free of noise, a predictor can be so far from normal that its Gramians have no
        # digits left. Such data outweigh these terms anyway.
        with np.errstate(all="ignore"):
            terms = (_add_term(0 * form.theta, form, one, self._weight, 1) for one in regressors)
            self._regressors = regressors if math.isfinite(sum(terms)) else []

    def __call__(self, x: Array) -> Point:
        form, rows = self._form.with_entries(self._free, x[: self._count]), np.zeros((2, len(x)))
        barrier = np.zeros_like(form.theta)
        value, by_F = _inside_circle(form.moving_F)
        form.add_slope_by_F(barrier, by_F)
        if self.holds_plant:
            term, by_A = _inside_circle(form.plant)
            value += term
            barrier[: form.order, : form.order] += by_A
        by_theta = barrier.copy()
        for group in self._regressors if math.isfinite(value) else ():
            value += _add_term(by_theta, form, group, self._weight)
        if form.drifts and self._driven:
            value += _add_drift_term(by_theta, form, self._weight)
        rows[:, : self._count] = by_theta[self._free], barrier[self._free]
        return _PriorPoint(value, *rows)


class _Direction(NamedTuple):
    """One direction in the space of x, as `Coordinates`."""

    unit: Array

    def local(self, vectors: Array) -> Array:
        return vectors @ self.unit[:, None]

    def whole(self, components: Array) -> Array:
        return components * self.unit


class _PriorPoint(Evaluated):
    def __init__(self, value: float, gradient: Array, barrier: Array) -> None:
        super().__init__(value, gradient)
        self._barrier = barrier

    def curvature(self, exact: bool = False, redundant: bool = False) -> Curvature:
        """That of a logarithmic barrier. Beside the likelihood's, the rest is slight."""
        size = float(np.linalg.norm(self._barrier)) + 1e-300
        return Curvature(np.array([[4 * size**2]]), None, _Direction(self._barrier / size))


def _inside_circle(F: Array) -> tuple[float, Array]:
    """The prior and its gradient. The sum is that of f g / (1 - f g) over all pairs of poles."""
    real, imaginary = lapack.dgeev(F, compute_vl=False, compute_vr=False)[:2]
    poles = real + 1j * imaginary
    if not abs(poles).max() < 1:
        return -math.inf, 0 * F
    products = poles[:, None] * poles
    total = 1 + float((products / (1 - products)).sum().real)
    upper = poles[imaginary >= 0]
    resolvents = np.linalg.inv(np.eye(len(F)) - upper[:, None, None] * F.T)
    slope = (upper * (1 + (upper.imag > 0))) @ (resolvents @ resolvents).reshape(len(upper), -1)
    return -0.5 * math.log(total), slope.real.reshape(F.shape) / -total


def _add_term(
    by_theta: Array, form: Innovations, group: Regressors, weight: Array, tries: int = 4
) -> float:
    """Add the gradient of one group's term to `by_theta`, and return its value."""
    if not group.whole and not group.first_states:
        return 0.0
    n, (A, C) = len(form.A), _with_regressors(form, group.pole)
    F, weighted = A.copy(), weight @ C
    F[:n] -= form.K @ C
    plain, filtered = (Gramian(matrix, C.T @ weighted, group.samples) for matrix in (A, F))
    pair = np.array([plain.value, filtered.value])
    if group.bounded:
        pair[1] = 0.5 * (pair[0] + pair[1])
    value, slopes = 0.0, np.zeros_like(pair)
    for size, share in ((len(A), group.whole), (n, group.first_states)):
        for G, slope, sign in zip(pair, slopes, (share, -share), strict=True) if share else ():
            half_logdet, inverse = _factorised(G[:size, :size], tries)
            value += sign * half_logdet
            slope[:size, :size] += 0.5 * sign * inverse
    if group.bounded:
        slopes[1] *= 0.5
        slopes[0] += slopes[1]
    (by_A, by_Q), (by_F, more) = plain.pull_back(slopes[0]), filtered.pull_back(slopes[1])
    by_theta[:n, :n] += by_A[:n, :n] + by_F[:n, :n]
    by_theta[n:, :n] += 2 * weighted @ (by_Q + more)[:, :n] - form.K.T @ by_F[:n, :n]
    by_theta[:n, -len(C) :] -= by_F[:n] @ C.T
    return value


def _add_drift_term(by_theta: Array, form: Innovations, weight: Array) -> float:
    """The logarithm of the drifts' size, in any basis."""
    (n, _, p), drifts = form.sizes, slice(form.order, form.order + form.drifts)
    K, C = form.K[drifts], form.C[:, drifts]
    moved, shown = np.linalg.solve(weight, K.T).T, weight @ C
    (by_K, inverse), (by_C, other) = _factorised(moved @ K.T), _factorised(C.T @ shown)
    by_theta[drifts, -p:] += inverse @ moved
    by_theta[n:, drifts] += shown @ other
    return by_K + by_C


def _with_regressors(form: Innovations, pole: float) -> tuple[Array, Array]:
    """A and C with further states that generate the regressors beyond the first states.

    They enter along a complement of [A - pole I; C]. Any complement spans the same signals, so the
    gradient may treat it as constant; this one stays regular where A has that pole too.
    """
    n, order, p = len(form.A), form.order, len(form.cov)
    # A drift's first value is an offset already.
    known = order + form.drifts * (pole == 1)
    stacked = np.concatenate([form.A[:order, :known], form.C[:, :known]])
    stacked.flat[: order * known : known + 1] -= pole
    factors, scales = lapack.dgeqrf(stacked)[:2]
    entries = np.eye(order + p, order + p - known, -known)
    entries = (
        lapack.dormqr("L", "N", factors, scales, entries, 64 * (order + p))[0]
        if entries.size
        else entries
    )
    A = pole * np.eye(n + order + p - known)
    A[:n, :n], A[:order, n:] = form.A, entries[:order]
    return A, np.concatenate([form.C, entries[order:]], axis=1)


def _factorised(G: Array, tries: int = 4) -> tuple[float, Array]:
    """log|G| / 2 and the inverse. States that no output shows add the same to G_A and G_F."""
    for rounding in (1e-13, 1e-10, 1e-7, 1e-4)[:tries]:
        U, failed = lapack.dpotrf(G + np.diag(rounding * G.diagonal() + 1e-100))
        if not failed:
            break
    else:
        return math.nan, G
    Z = lapack.dtrtri(U)[0]
    return float(np.log(U.diagonal()).sum()), Z @ Z.T
