"""`LinearModel`: a linear Gaussian state-space model in discrete time."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from statefit.data.metadata import KEYWORDS, HasMetadata, Metadata
from statefit.data.records import Data
from statefit.data.units import quantity
from statefit.errors import DataError, ModelError
from statefit.models.bases import balanced_basis, modal_basis
from statefit.models.diffuse_subspace import Modes
from statefit.models.initial_state import (
    WORDS,
    Diffuse,
    Implied,
    InitialState,
    as_diffuse,
    directions_of,
)
from statefit.models.matrices import Matrices, as_covariance, as_matrix, check_semidefinite
from statefit.numerics.arrays import Array, frozen
from statefit.numerics.factors import root
from statefit.numerics.resolvent import resolved
from statefit.numerics.riccati import steady_state

_FIELDS = ("A", "B", "C", "D", "Q", "R", "S", "x0", "P0", "u_offset", "y_offset")


class InnovationsForm(NamedTuple):
    """With white e of unit variance, and signals measured from their offsets:

        x[t+1] = A x[t] + B u[t] + G e[t]
        y[t]   = C x[t] + D u[t] + F e[t]

    F is the lower Cholesky factor of `innovation_cov`, and G is K F.
    """

    A: Array
    B: Array
    C: Array
    D: Array
    G: Array
    F: Array


class LinearModel(HasMetadata):
    """With cov([w; v]) = [[Q, S], [S', R]] and x[0] ~ N(x0, P0):

        x[t+1] = A x[t] + B (u[t] - u_offset) + w[t]
        y[t]   = C x[t] + D (u[t] - u_offset) + y_offset + v[t]

    Whatever is left out is zero. A covariance may be given as its diagonal, or as one variance.
    `P0` is a matrix, or "stationary", or "diffuse" (nothing is known of x[0]), or "estimated" (x0
    is fitted to each record, and the filter starts in its steady state), or "auto" (stationary for
    the stable modes that only noise drives, and diffuse for the rest). `diffuse=[0, 1]` makes those
    states diffuse, and leaves the others to a `P0` that is a matrix or stationary.
    """

    A: Array
    B: Array
    C: Array
    D: Array
    Q: Array
    R: Array
    S: Array
    x0: Array
    P0: Array | str
    diffuse: Diffuse | None = None
    u_offset: Array
    y_offset: Array

    def __init__(
        self,
        A: Any,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        Q: Any = None,
        R: Any = None,
        S: Any = None,
        x0: Any = None,
        P0: Any = "stationary",
        dt: float | None = None,
        *,
        diffuse: Any = None,
        u_offset: Any = None,
        y_offset: Any = None,
        output_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        time_unit: str | None = None,
        units: Mapping[str, str] | None = None,
        origin: Any = None,
    ) -> None:
        if A is None or C is None:
            raise ModelError("a LinearModel needs at least A and C")
        A = as_matrix(A, "A", None, None)
        n = len(A)
        if A.shape != (n, n) or not n:
            raise ModelError(f"A has shape {A.shape}, but must be square, with a row per state")
        C = as_matrix(C, "C", None, n)
        p = len(C)
        if not p:
            raise ModelError("C has no rows; give one for each output")
        if B is None:
            m = 0 if D is None else as_matrix(D, "D", p, None).shape[1]
        else:
            m = as_matrix(B, "B", n, None).shape[1]
        if isinstance(P0, str) and P0 not in WORDS:
            raise ModelError(f"P0 is {P0!r}; give a matrix or one of {', '.join(map(repr, WORDS))}")
        diffuse = as_diffuse(diffuse, n)
        vars(self).update(
            A=A,
            B=as_matrix(B, "B", n, m),
            C=C,
            D=as_matrix(D, "D", p, m),
            Q=as_covariance(Q, "Q", n),
            R=as_covariance(R, "R", p),
            S=as_matrix(S, "S", n, p),
            x0=_vector(x0, "x0", n),
            P0=P0 if isinstance(P0, str) else as_covariance(P0, "P0", n),
            diffuse=diffuse,
            u_offset=_vector(u_offset, "u_offset", m),
            y_offset=_vector(y_offset, "y_offset", p),
        )
        given: tuple[Any, ...] = dt, output_names, input_names, time_unit, units, origin
        vars(self)["metadata"] = Metadata(*given).checked(p, m)
        if S is not None and self.S.any():
            check_semidefinite(self.noise_cov, "[[Q, S], [S', R]]", "make S smaller")

    @classmethod
    def unchecked(cls, **fields: Any) -> "LinearModel":
        """A model from every field, each already in its final form. For estimators."""
        model = object.__new__(cls)
        for value in fields.values():
            if isinstance(value, np.ndarray):
                frozen(value)
        stated = {name: fields.pop(name) for name in KEYWORDS if name in fields}
        vars(model).update(fields, metadata=Metadata(**stated))
        return model

    def fields(self) -> dict[str, Any]:
        """The keywords that would build this model again."""
        names = _FIELDS if self.diffuse is None else (*_FIELDS, "diffuse")
        return {name: getattr(self, name) for name in names} | self.metadata.keywords()

    def replace(self, **changes: Any) -> "LinearModel":
        """A copy with some of the constructor's keywords changed."""
        return LinearModel(**self.fields() | changes)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"models are immutable; use model.replace({name}=...)")

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.fields(),)

    @property
    def order(self) -> int:
        return len(self.A)

    n_states = order

    @property
    def n_inputs(self) -> int:
        return self.B.shape[1]

    @property
    def n_outputs(self) -> int:
        return len(self.C)

    @cached_property
    def noise_cov(self) -> Array:
        """cov([w; v])"""
        n = self.order
        W = np.empty((n + self.n_outputs,) * 2)
        W[:n, :n], W[:n, n:], W[n:, :n], W[n:, n:] = self.Q, self.S, self.S.T, self.R
        return frozen(W)

    @cached_property
    def initial_state(self) -> InitialState:
        """What `P0` and `diffuse` say together."""
        n, automatic = self.order, isinstance(self.P0, str) and self.P0 == "auto"
        if automatic and self.diffuse is None:
            rows = Modes(self.A, self.B, self.Q).diffuse(self.A, self.B, self.Q)[0]
            return InitialState.partly_diffuse(rows, Implied.STATIONARY, follows_dynamics=True)
        rest = InitialState.of("stationary" if automatic else self.P0, n)
        if self.diffuse is None or not rest.is_proper:
            return rest
        return InitialState.partly_diffuse(directions_of(self.diffuse, n), rest.cov)

    @cached_property
    def poles(self) -> Array:
        """The eigenvalues of A, slowest first."""
        values = np.linalg.eigvals(self.A).astype(complex)
        return frozen(values[np.lexsort((-values.imag, -np.abs(values)))])

    @cached_property
    def _innovations(self) -> tuple[Array, Array]:
        steady = steady_state(np.vstack([self.A, self.C]), self.noise_cov)
        seen = steady.root @ self.C.T
        return frozen(steady.K), frozen(seen.T @ seen + self.R)

    @property
    def K(self) -> Array:
        """The steady-state gain of the predictor x[t+1] = A x[t] + B u[t] + K e[t]."""
        return self._innovations[0]

    @property
    def innovation_cov(self) -> Array:
        """The steady-state covariance of the one-step prediction error e."""
        return self._innovations[1]

    def innovations_form(self) -> InnovationsForm:
        """Outputs with the same distribution, from one white noise of unit variance for each."""
        F = frozen(_lower_root(self.innovation_cov))
        return InnovationsForm(self.A, self.B, self.C, self.D, frozen(self.K @ F), F)

    def impulse_response(self, samples: int = 100) -> Array:
        """D, C B, C A B, ...: shape (samples, outputs, inputs)."""
        response = np.empty((samples, *self.D.shape))
        response[:1] = self.D
        reached = self.B
        for t in range(1, samples):
            response[t], reached = self.C @ reached, self.A @ reached
        return response

    def step_response(self, samples: int = 100) -> Array:
        """The response to a unit step in each input: shape (samples, outputs, inputs)."""
        return self.impulse_response(samples).cumsum(axis=0)

    def frequency_response(self, frequencies: Any) -> Array:
        """At frequencies in cycles per unit time: complex, (frequencies, outputs, inputs)."""
        z = np.exp(2j * np.pi * self.dt * np.atleast_1d(frequencies))
        try:
            return self.C @ resolved(self.A, self.B, self.C[:0], z)[0] + self.D
        except np.linalg.LinAlgError:
            raise ModelError("one of the frequencies lies on a pole; leave it out") from None

    def transformed(self, T: Any) -> "LinearModel":
        """The same system with the state T x."""
        T = as_matrix(T, "T", self.order, self.order)
        try:
            back = np.linalg.inv(T)
        except np.linalg.LinAlgError:
            raise ModelError("T is singular; a change of basis must be invertible") from None
        return self._in_basis(T, back, T @ self.A @ back)

    def modal(self) -> "LinearModel":
        """The same system with a real, block-diagonal A, slowest mode first.

        A pair of poles a +/- b j has the block [[a, b], [-b, a]], and each mode's largest entry of
        C is 1. Poles too close to be parted, such as those of a delay, share a triangular block.
        """
        A, basis = modal_basis(self.A, self.C)
        return self._in_basis(np.linalg.inv(basis), basis, A)

    def balanced(self, noise: bool | None = None) -> "LinearModel":
        """The same system with both Gramians equal to `diag(hankel_singular_values(noise))`.

        `noise` says whether the unit-variance innovations count among the inputs; by default they
        do only if there are no others. States that do not decay are set apart, and come first.
        Those that are not reached or not seen come last.
        """
        basis = self._balancing(noise)[1]
        T = np.linalg.inv(basis)
        return self._in_basis(T, basis, T @ self.A @ basis)

    def hankel_singular_values(self, noise: bool | None = None) -> Array:
        """How much each state of `balanced` matters; infinite for one that does not decay."""
        return frozen(self._balancing(noise)[0])

    def _balancing(self, noise: bool | None) -> tuple[Array, Array]:
        noisy = not self.n_inputs if noise is None else noise
        B = np.hstack([self.B, self.innovations_form().G]) if noisy else self.B
        return balanced_basis(self.A, B, self.C)

    def _in_basis(self, T: Array, back: Array, A: Array) -> "LinearModel":
        def covariance(P: Array) -> Array:
            moved = T @ P @ T.T
            return 0.5 * (moved + moved.T)

        P0 = self.P0 if isinstance(self.P0, str) else covariance(self.P0)
        moved: dict[str, Any] = {"A": A, "B": T @ self.B, "C": self.C @ back, "S": T @ self.S}
        moved |= {"Q": covariance(self.Q), "x0": T @ self.x0, "P0": P0}
        if self.diffuse is not None:
            moved["diffuse"] = as_diffuse(T @ directions_of(self.diffuse, len(T)).T, len(T))
        return LinearModel.unchecked(**self.fields() | moved)

    def check_data(self, data: Data) -> None:
        """Refuse data whose sampling or channels are not this model's."""
        if data.dt is None:
            raise DataError(
                "the data are unevenly sampled, and a LinearModel has one interval; put them on a"
                " regular grid with NaN for missing outputs, or use GreyBox(continuous=True)"
            )
        self.metadata.check_interval(data)
        self.metadata.check_channels(data)

    def matrices(self, data: Data) -> Matrices:
        """The form that the filter takes."""
        self.check_data(data)
        return self._matrices

    @cached_property
    def _matrices(self) -> Matrices:
        n = self.order
        theta = np.empty((n + self.n_outputs, n + self.n_inputs + 1))
        theta[:n, :n], theta[:n, n:-1] = self.A, self.B
        theta[n:, :n], theta[n:, n:-1] = self.C, self.D
        theta[:, -1] = -theta[:, n:-1] @ self.u_offset
        theta[n:, -1] += self.y_offset
        return Matrices(theta[None], self.noise_cov[None], self.x0, self.initial_state)

    def __repr__(self) -> str:
        sizes = f"{self.order} states, {self.n_inputs} inputs, {self.n_outputs} outputs"
        return f"LinearModel({sizes}, dt={quantity(self.dt, self.time_unit)})"


def _restore(fields: dict[str, Any]) -> LinearModel:
    return LinearModel.unchecked(**fields)


def _lower_root(covariance: Array) -> Array:
    """The Cholesky factor, also of a singular matrix."""
    factor = np.transpose(np.linalg.qr(root(covariance), "r"))
    return factor * np.where(factor.diagonal() < 0, -1.0, 1.0)


def _vector(value: Any, name: str, size: int) -> Array:
    if value is not None and np.ndim(value) == 0:
        value = [value] * size
    return as_matrix(value, name, size, 1)[:, 0]
