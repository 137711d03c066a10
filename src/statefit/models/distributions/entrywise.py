"""What the distributions with independent entries from one family have in common."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from statefit.compiler.derivatives import jacobian
from statefit.compiler.draws import Draws
from statefit.compiler.graph import Value, apply
from statefit.compiler.traced_arrays import objects, traced_array
from statefit.compiler.tracing import checking
from statefit.errors import ModelError
from statefit.models.distributions.distribution import Distribution, vector


def each(op: str, *arrays: Any) -> Any:
    """One of the graph's operations, entry by entry."""
    return traced_array(np.frompyfunc(partial(apply, op), len(arrays), 1)(*map(objects, arrays)))


@dataclasses.dataclass(frozen=True, eq=False)
class Entrywise(Distribution):
    """Every field is a number or a 1-D array; they broadcast to one length."""

    def __post_init__(self) -> None:
        kind = type(self).__name__
        given = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        arrays = {name: vector(value, f"{kind}'s {name}") for name, value in given.items()}
        lengths = {name: len(array) for name, array in arrays.items()}
        size = max(lengths.values())
        if not set(lengths.values()) <= {1, size}:
            raise ModelError(f"the arguments of {kind} need one length, not {lengths}")
        vars(self).update({name: array + np.zeros(size) for name, array in arrays.items()})
        if not checking():
            self._check()

    def _require(self, name: str, holds: Callable[[float], bool], wording: str) -> None:
        for entry in getattr(self, name):
            if type(entry) is float and not holds(entry):
                raise ModelError(f"{type(self).__name__}'s {name} must be {wording}, not {entry:g}")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            self._require(name, lambda entry: 0 < entry < np.inf, "finite and above zero")

    @abstractmethod
    def _check(self) -> None:
        """Refuse constant arguments that are out of range."""

    @abstractmethod
    def moments(self) -> tuple[Any, Any]:
        """The mean and the standard deviation."""

    @abstractmethod
    def _terms(self, value: Any) -> Any:
        """The log-density of each entry; NaN if the arguments are out of range."""

    @abstractmethod
    def _draw(self, rng: Draws) -> Any: ...

    def _information(self, value: Any) -> list[tuple[Any, Any]]:
        """Pairs of a feature of the distribution and the root of the information about it."""
        mean, std = self.moments()
        return [(mean, each("inverse", std))]

    @property
    def size(self) -> int:
        return len(getattr(self, dataclasses.fields(self)[0].name))

    def from_normal(self, noise: Any) -> Any:
        mean, std = self.moments()
        return mean + std * noise

    def sample(self, rng: Draws) -> Any:
        return self._draw(rng)

    def sample_noise(self, rng: Draws) -> Any:
        mean, std = self.moments()
        return (self._draw(rng) - mean) / std if self.continuous else self._draw(rng)

    def noise_log_density(self, noise: Any) -> Value:
        return np.sum(self._terms(self.from_normal(noise)) + np.log(self.moments()[1]))

    def log_density(self, value: Any, observed: Any = None) -> Value:
        terms = self._terms(traced_array(value))
        return np.sum(terms if observed is None else np.where(observed, terms, 0.0))

    def information_factor(self, value: Any, observed: Any, x: Any) -> Any:
        blocks = [factor[:, None] * jacobian(f, x) for f, factor in self._information(value)]
        return np.vstack([np.where(observed[:, None], block, 0.0) for block in blocks])
