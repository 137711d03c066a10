"""Distributions on the whole numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.compiler.draws import Draws
from statefit.models.distributions.distribution import log_magnitude
from statefit.models.distributions.entrywise import Entrywise, each


class _Counts(Entrywise):
    @property
    def light_tails(self) -> bool:
        return True


def _on_counts(value: Any, terms: Any, admissible: Any) -> Any:
    whole = (value >= 0.0) & (np.floor(value) == value)
    terms = np.where(whole, terms - each("lgamma", value + 1.0), -np.inf)
    return np.where(admissible, terms, np.nan)


@dataclass(frozen=True, eq=False)
class Poisson(_Counts):
    """Counts with mean and variance `rate`."""

    rate: Any

    def _check(self) -> None:
        self._require("rate", lambda rate: rate >= 0, "zero or more")

    def moments(self) -> tuple[Any, Any]:
        return self.rate, np.sqrt(self.rate)

    def _terms(self, value: Any) -> Any:
        terms = each("scale", value, log_magnitude(self.rate)) - self.rate
        return _on_counts(value, terms, self.rate >= 0.0)

    def _draw(self, rng: Draws) -> Any:
        return rng.poisson(self.rate)


@dataclass(frozen=True, eq=False)
class NegativeBinomial(_Counts):
    """Counts with this `mean` and the variance `mean + mean**2 / dispersion`."""

    mean: Any
    dispersion: Any

    def _check(self) -> None:
        self._require("mean", lambda mean: mean >= 0, "zero or more")
        self._require_positive("dispersion")

    def moments(self) -> tuple[Any, Any]:
        return self.mean, np.sqrt(self.mean + self.mean**2 / self.dispersion)

    def _terms(self, value: Any) -> Any:
        k = self.dispersion
        terms = each("lgamma", value + k) - each("lgamma", k) - value * np.log(k)
        terms = terms + each("scale", value, log_magnitude(self.mean))
        terms = terms - (value + k) * np.log1p(self.mean / k)
        return _on_counts(value, terms, self.mean >= 0.0)

    def _draw(self, rng: Draws) -> Any:
        return rng.poisson(rng.gamma(self.dispersion, self.mean / self.dispersion))


@dataclass(frozen=True, eq=False)
class Binomial(_Counts):
    """The successes in `n` trials, each with probability `p`."""

    n: Any
    p: Any

    def _check(self) -> None:
        self._require("n", lambda n: n >= 0 and n % 1 == 0, "a whole number")
        self._require("p", lambda p: 0 <= p <= 1, "between 0 and 1")

    def moments(self) -> tuple[Any, Any]:
        return self.n * self.p, np.sqrt(self.n * self.p * (1.0 - self.p))

    def _terms(self, value: Any) -> Any:
        failures = self.n - value
        terms = each("lgamma", self.n + 1.0) - each("lgamma", failures + 1.0)
        terms = terms + each("scale", value, np.log(self.p))
        terms = terms + each("scale", failures, np.log1p(-self.p))
        terms = np.where(failures < 0.0, -np.inf, terms)
        return _on_counts(value, terms, (self.p >= 0.0) & (self.p <= 1.0))

    def _draw(self, rng: Draws) -> Any:
        return rng.binomial(self.n, self.p)
