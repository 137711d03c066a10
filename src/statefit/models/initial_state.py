"""`InitialState`: what is known of a linear model's first state.

    x[0] = x0 + D'd + e,    e ~ N(0, P)

The rows of D are the directions that nothing is known of. Their coefficients d are diffuse, which
is to say integrated out under a flat prior, or else fitted to each record (Durbin and Koopman, Time
Series Analysis by State Space Methods, chapter 5).
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from statefit.errors import ModelError
from statefit.numerics.arrays import Array, frozen

WORDS = ("auto", "stationary", "diffuse", "estimated")
"""What users may give for `P0` in place of a matrix."""

Diffuse = tuple[int, ...] | Array
"""The numbers of some states, or a matrix (n, d) whose columns span some directions."""


class Implied(Enum):
    """A covariance P that follows from the model's other matrices."""

    STATIONARY = auto()
    """That of the states outside D, which the noise sustains."""
    STEADY_STATE = auto()
    """That of the predicted state, which the filter settles to."""


@dataclass(frozen=True, eq=False)
class InitialState:
    cov: Array | Implied
    unknown: Array
    """D, with orthonormal rows: shape (d, n)."""
    integrated: bool = True
    follows_dynamics: bool = False
    """Whether D is an invariant subspace of A that holds B, and turns when they change."""
    regressors: tuple[int, ...] | None = None
    """The only rows of D to estimate, where the outputs cannot tell the others from them."""

    @classmethod
    def of(cls, P0: "InitialState | Array | str", n: int) -> "InitialState":
        """From a covariance, a word other than "auto", or "free": fitted, and then certain."""
        if isinstance(P0, InitialState):
            return P0
        return _named(P0, n) if isinstance(P0, str) else cls(P0, _named("stationary", n).unknown)

    @classmethod
    def partly_diffuse(
        cls, unknown: Array, rest: Array | Implied, follows_dynamics: bool = False
    ) -> "InitialState":
        d, n = unknown.shape
        if d == n:
            return _named("diffuse", n)
        return cls(rest, unknown, follows_dynamics=follows_dynamics and d > 0)

    @property
    def is_proper(self) -> bool:
        """Whether every state has a distribution."""
        return not len(self.unknown)

    @property
    def is_diffuse(self) -> bool:
        """Whether some states are."""
        return self.integrated and not self.is_proper

    @property
    def is_fitted(self) -> bool:
        return not self.integrated

    @property
    def is_stationary(self) -> bool:
        """Whether every state is."""
        return self.is_proper and self.cov is Implied.STATIONARY

    @property
    def is_given(self) -> bool:
        """Whether the model states x0 and a covariance for every state."""
        return self.is_proper and not isinstance(self.cov, Implied)

    @cached_property
    def projector(self) -> Array:
        """I - D'D, which takes the unknown directions out of a state."""
        return frozen(np.eye(self.unknown.shape[1]) - self.unknown.T @ self.unknown)

    def keywords(self) -> dict[str, Any]:
        """`P0`, and `diffuse` where it is needed, as `LinearModel` takes them."""
        d, n = self.unknown.shape
        if d == n:
            return {"P0": "diffuse" if self.integrated else "estimated"}
        rest = "stationary" if isinstance(self.cov, Implied) else self.cov
        return {"P0": rest} | ({"diffuse": as_diffuse(self.unknown.T, n)} if d else {})


@lru_cache(maxsize=64)
def _named(word: str, n: int) -> InitialState:
    every, none, zero = frozen(np.eye(n)), frozen(np.zeros((0, n))), frozen(np.zeros((n, n)))
    return {
        "stationary": InitialState(Implied.STATIONARY, none),
        "diffuse": InitialState(zero, every),
        "estimated": InitialState(Implied.STEADY_STATE, every, integrated=False),
        "free": InitialState(zero, every, integrated=False),
    }[word]


def as_diffuse(value: Any, n: int) -> Diffuse | None:
    """A user's `diffuse=`, checked. Directions along the axes become the states' numbers."""
    if value is None:
        return None
    try:
        given = np.atleast_1d(np.array(value))
    except ValueError:
        given = np.array([None])
    if given.ndim == 1 and (given.dtype.kind in "iu" or not given.size):
        if ((given < 0) | (given >= n)).any():
            raise ModelError(f"diffuse is {value!r}, but the states are numbered 0 to {n - 1}")
        return tuple(sorted(set(given.tolist())))
    if given.ndim == 2 and given.dtype.kind in "iuf" and len(given) == n:
        sizes = np.linalg.norm(given, axis=0)
        usable = np.isfinite(sizes).all() and sizes.all()
        if usable and np.linalg.matrix_rank(given / sizes) == len(sizes):
            touched = np.flatnonzero(given.any(axis=1))
            axes = len(touched) == len(sizes)
            return tuple(touched.tolist()) if axes else frozen(given.astype(float))
    raise ModelError(
        f"diffuse must list the numbers of states, such as [0, 1], or be a matrix of {n} rows with"
        f" independent columns; not {value!r}"
    )


def directions_of(diffuse: Diffuse, n: int) -> Array:
    """Orthonormal rows."""
    if isinstance(diffuse, tuple):
        return frozen(np.eye(n)[list(diffuse)])
    return frozen(np.linalg.qr(diffuse)[0].T.copy())
