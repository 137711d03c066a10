"""Local coordinates for theta = [[A, B, c, K], [C, D, d, 0]] that leave out changes of basis.

Of the (n + p) n entries of [A; C], n^2 directions only change the state's basis, and n more of
[c; d] only move its origin. They make the curvature needlessly large and, away from a maximum,
indefinite. With an observability Gramian O, the condition A'O dA + C' dC = 0 excludes just those
(the tangent space of an output-normal form), so these columns of theta move in p directions only.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.lapack import upper_root
from statefit.numerics.recursions import lyapunov, spectral_radius
from statefit.states.kalman.predictor.innovations import Innovations

_ALWAYS = 300
"""Free entries from which these coordinates save so much arithmetic that they always pay."""
_DISCOUNT = 0.98
"""Keeps the Gramian finite, and the condition effective, for poles on or past the unit circle."""


class Columns(NamedTuple):
    """Some columns of theta, which change by `span @ Z`."""

    places: Array
    span: Array
    picked: Array
    """Where the coordinates are in the flattened Z."""

    @classmethod
    def of(cls, free: Array) -> "Columns":
        """Each free entry on its own."""
        places = np.flatnonzero(free.any(0))
        return cls(places, np.eye(len(free)), np.flatnonzero(free.take(places, 1)))


@dataclass(frozen=True, eq=False)
class LocalCoordinates:
    """Orthonormal coordinates for changes of theta's `free` entries, by groups of columns."""

    free: Array
    groups: tuple[Columns, ...]

    @classmethod
    def of_entries(cls, free: Array) -> "LocalCoordinates":
        """The free entries themselves, in the order of `theta[free]`."""
        return cls(free, (Columns.of(free),))

    @classmethod
    def around(cls, form: Innovations, free: Array) -> "LocalCoordinates | None":
        """None if the basis is not free, or if the outputs do not show every state."""
        n, p = form.order, len(form.cov)
        rows = np.r_[:n, len(form.A) : len(free)]
        if not free[rows, :n].all():
            return None
        A, C = form.plant, form.C[:, :n]
        A = A * (discount := _DISCOUNT / max(spectral_radius(A), 1.0))
        gramian = lyapunov(A.T, C.T @ C)
        if gramian is None or (root := upper_root(gramian)) is None:
            return None
        if (root.diagonal() ** 2 < 1e-10 * gramian.diagonal()).any():
            return None
        span = np.zeros((len(free), p))
        span[rows] = np.linalg.qr(np.vstack([discount * gramian @ A, C]), "complete")[0][:, n:]
        tied, constant = np.arange(free.shape[1]) < n, -p - 1
        tied[constant] = free[rows, constant].all()
        places = np.flatnonzero(tied)
        charted = Columns(places, span, np.arange(p * len(places)))
        return cls(free, (charted, Columns.of(free & ~tied)))

    @property
    def size(self) -> int:
        return sum(len(group.picked) for group in self.groups)

    def local(self, vectors: Array) -> Array:
        """For an x that begins with `theta[free]`; its further entries are coordinates too."""
        count = np.count_nonzero(self.free)
        theta = np.zeros((*vectors.shape[:-1], *self.free.shape))
        theta[..., self.free] = vectors[..., :count]
        return np.concatenate([self.slopes(theta), vectors[..., count:]], axis=-1)

    def whole(self, components: Array) -> Array:
        stack, used = components.shape[:-1], 0
        theta = np.zeros((*stack, *self.free.shape))
        for places, span, picked in self.groups:
            Z = np.zeros((*stack, span.shape[1] * len(places)))
            Z[..., picked] = components[..., used : (used := used + len(picked))]
            theta[..., places] = span @ Z.reshape(*stack, span.shape[1], len(places))
        return np.concatenate([theta[..., self.free], components[..., used:]], axis=-1)

    def moves(self) -> tuple[Array, Array]:
        """For each coordinate, the change of one column of theta, and which column that is."""
        spans, columns = [], []
        for group in self.groups:
            i, j = np.divmod(group.picked, len(group.places))
            spans.append(group.span[:, i])
            columns.append(group.places[j])
        return np.concatenate(spans, axis=1), np.concatenate(columns)

    def slopes(self, by_theta: Array) -> Array:
        """Gradients by the coordinates, from a stack of gradients by theta."""
        stack, parts = by_theta.shape[:-2], []
        for places, span, picked in self.groups:
            by_Z = span.T @ by_theta.take(places, -1)
            parts.append(by_Z.reshape(*stack, span.shape[1] * len(places)).take(picked, -1))
        return np.concatenate(parts, axis=-1)

    def straight(self, left: Array, right: Array) -> Array:
        """The Hessian of the sum over q of trace(change' left[q] change right[q]')."""

        def block(g: Columns, h: Columns) -> Array:
            by_columns = right.take(g.places, 1).take(h.places, 2)
            return _outer(g.span.T @ left @ h.span, by_columns).transpose(0, 2, 1, 3)

        return self._hessian(block)

    def crossed(self, left: Array, right: Array) -> Array:
        """The Hessian of the sum over q of trace(change left[q] change right[q]')."""

        def block(g: Columns, h: Columns) -> Array:
            first, second = left.take(g.places, 1) @ h.span, g.span.T @ right.take(h.places, 2)
            return _outer(first, second).transpose(2, 0, 1, 3)

        return self._hessian(block)

    def _hessian(self, block: Callable[[Columns, Columns], Array]) -> Array:
        def picked(g: Columns, h: Columns) -> Array:
            whole = block(g, h)
            whole = whole.reshape(whole.shape[0] * whole.shape[1], whole.shape[2] * whole.shape[3])
            return whole.take(g.picked, 0).take(h.picked, 1)

        rows = [np.concatenate([picked(g, h) for h in self.groups], axis=1) for g in self.groups]
        half = np.concatenate(rows)
        return half + half.T


def coordinates_for(form: Innovations, free: Array, redundant: bool) -> LocalCoordinates | None:
    """Local coordinates, where they pay.

    In a curved valley they take more steps: in them, a weak mode moves only by upsetting others.
    """
    return None if redundant and free.sum() <= _ALWAYS else LocalCoordinates.around(form, free)


def _outer(a: Array, b: Array) -> Array:
    """The sum of the outer products of two stacks of matrices."""
    return (a.reshape(len(a), -1).T @ b.reshape(len(b), -1)).reshape(*a.shape[1:], *b.shape[1:])
