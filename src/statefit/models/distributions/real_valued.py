"""Distributions on the real line and on its positive half."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.compiler.draws import Draws
from statefit.models.distributions.distribution import HALF_LOG_2PI, Distribution, log_magnitude
from statefit.models.distributions.entrywise import Entrywise, each


class _Continuous(Entrywise):
    @property
    def continuous(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class StudentT(_Continuous):
    """`loc + scale * t`, where t has `df` degrees of freedom.

    The Kalman-type methods take its variance as at most `5 * scale**2`, since it may be infinite.
    """

    df: Any
    loc: Any = 0.0
    scale: Any = 1.0

    def _check(self) -> None:
        self._require_positive("df", "scale")

    def moments(self) -> tuple[Any, Any]:
        df = np.maximum(self.df, 2.5)
        return self.loc, self.scale * np.sqrt(df / (df - 2.0))

    def _terms(self, value: Any) -> Any:
        df, z = self.df, (value - self.loc) / self.scale
        constant = each("lgamma", (df + 1.0) / 2.0) - each("lgamma", df / 2.0)
        constant = constant - 0.5 * np.log(math.pi * df)
        return constant - log_magnitude(self.scale) - (df + 1.0) / 2.0 * np.log1p(z * z / df)

    def _draw(self, rng: Draws) -> Any:
        return self.loc + self.scale * rng.standard_t(self.df)

    def noise_shape(self, noise: Any) -> tuple[Any, Any]:
        unit = self.scale / self.moments()[1]
        df, squares = self.df, (noise / unit) ** 2
        # Near zero, a little wider than the slope asks for, to cover the distribution's shoulders.
        scales = unit * np.sqrt((df + 2.0 + squares) / (df + 1.0))
        return -0.5 * np.sum((df + 1.0) * np.log1p(squares / df)), scales

    def _information(self, value: Any) -> list[tuple[Any, Any]]:
        # The weights of reweighted least squares: an outlier says little about the location.
        df, z = self.df, (value - self.loc) / self.scale
        return [
            (self.loc, np.sqrt((df + 1.0) / (df + z * z)) / self.scale),
            (log_magnitude(self.scale), np.sqrt(2.0 * df / (df + 3.0))),
        ]


@dataclass(frozen=True, eq=False)
class Laplace(_Continuous):
    """The density `exp(-|y - loc| / scale) / (2 * scale)`."""

    loc: Any = 0.0
    scale: Any = 1.0

    def _check(self) -> None:
        self._require_positive("scale")

    def moments(self) -> tuple[Any, Any]:
        return self.loc, math.sqrt(2) * self.scale

    def noise_shape(self, noise: Any) -> tuple[Any, Any]:
        size = np.sqrt(2.0 * noise * noise + 2.0)
        return -np.sum(size), np.sqrt(0.5 * size)

    def _terms(self, value: Any) -> Any:
        return -np.abs((value - self.loc) / self.scale) - log_magnitude(self.scale) - math.log(2)

    def _draw(self, rng: Draws) -> Any:
        return rng.laplace(self.loc, self.scale)

    def _information(self, value: Any) -> list[tuple[Any, Any]]:
        distance = np.maximum(np.abs((value - self.loc) / self.scale), 1.5)
        return [
            (self.loc, 1.0 / (self.scale * np.sqrt(distance))),
            (log_magnitude(self.scale), np.ones(self.size)),
        ]


@dataclass(frozen=True, eq=False)
class LogNormal(_Continuous):
    """The distribution whose logarithm is `Normal(mu, sigma)`."""

    mu: Any = 0.0
    sigma: Any = 1.0

    sample_noise, noise_log_density = Distribution.sample_noise, Distribution.noise_log_density

    def _check(self) -> None:
        self._require_positive("sigma")

    @property
    def gaussian_noise(self) -> bool:
        return True

    @property
    def light_tails(self) -> bool:
        return True

    def from_normal(self, noise: Any) -> Any:
        return np.exp(self.mu + self.sigma * noise)

    def moments(self) -> tuple[Any, Any]:
        mean = np.exp(self.mu + 0.5 * self.sigma**2)
        return mean, mean * np.sqrt(np.expm1(self.sigma**2))

    def _terms(self, value: Any) -> Any:
        z = (np.log(value) - self.mu) / self.sigma
        terms = -0.5 * z * z - np.log(value) - log_magnitude(self.sigma) - HALF_LOG_2PI
        return np.where(value <= 0.0, -np.inf, terms)

    def _draw(self, rng: Draws) -> Any:
        return rng.lognormal(self.mu, self.sigma)

    def _information(self, value: Any) -> list[tuple[Any, Any]]:
        by_scale = np.full(self.size, math.sqrt(2))
        return [(self.mu, 1.0 / self.sigma), (log_magnitude(self.sigma), by_scale)]


@dataclass(frozen=True, eq=False)
class Gamma(_Continuous):
    """The gamma distribution with mean `shape * scale`, as in NumPy."""

    shape: Any
    scale: Any = 1.0

    def _check(self) -> None:
        self._require_positive("shape", "scale")

    def moments(self) -> tuple[Any, Any]:
        return self.shape * self.scale, np.sqrt(self.shape) * self.scale

    def noise_shape(self, noise: Any) -> tuple[Any, Any]:
        """Gaussian below the mean, so that no guide has to stop at zero."""
        above = np.maximum(noise, 0.0) / np.sqrt(self.shape)
        terms = self.shape * (np.log1p(above) - above) - 0.5 * np.minimum(noise, 0.0) ** 2
        return np.sum(terms), np.sqrt(1.0 + above)

    def _terms(self, value: Any) -> Any:
        terms = (self.shape - 1.0) * np.log(value) - value / self.scale
        terms = terms - self.shape * np.log(self.scale) - each("lgamma", self.shape)
        return np.where(self.shape > 0.0, np.where(value <= 0.0, -np.inf, terms), np.nan)

    def _draw(self, rng: Draws) -> Any:
        return rng.gamma(self.shape, self.scale)
