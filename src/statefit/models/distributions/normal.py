"""The normal distribution.

log p(y) = -|L^-1 (y - mean)|^2 / 2 - log det L - n log(2 pi) / 2,    cov = L L'
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.compiler import linalg
from statefit.compiler.derivatives import jacobian
from statefit.compiler.graph import Expr, Value
from statefit.compiler.traced_arrays import objects, traced_array
from statefit.compiler.tracing import checking
from statefit.errors import ModelError
from statefit.models.distributions.distribution import (
    HALF_LOG_2PI,
    Distribution,
    is_zero,
    log_magnitude,
    vector,
)


@dataclass(frozen=True, eq=False, init=False)
class Normal(Distribution):
    """`Normal(mean, std)` with independent entries, or `Normal(mean, cov=matrix)`.

    Scalars broadcast. A zero deviation, or a singular covariance, leaves entries without noise.
    """

    mean: Any
    chol: Any
    """A lower Cholesky factor of the covariance."""

    def __init__(self, mean: Any, std: Any = None, *, cov: Any = None) -> None:
        if (std is None) == (cov is None):
            raise ModelError("write Normal(mean, std) or Normal(mean, cov=matrix)")
        if cov is None and checking() and self._from_numbers(mean, std):
            return
        mean = vector(mean, "the mean of Normal")
        if cov is not None and objects(cov).ndim == 2:
            chol = _checked_factor(objects(cov))
        else:
            what = "std (give a matrix as cov=)" if cov is None else "cov"
            scale = vector(std if cov is None else cov, f"Normal's {what}")
            if not checking() and any(type(entry) is float and entry < 0 for entry in scale):
                raise ModelError(f"Normal needs a deviation of zero or more, not {scale.tolist()}")
            scale = np.repeat(scale, len(mean)) if len(scale) == 1 else scale
            chol = np.diag(scale if cov is None else np.sqrt(scale))
        if len(mean) not in (1, len(chol)):
            raise ModelError(f"Normal has {len(mean)} means but noise for {len(chol)} entries")
        vars(self).update(mean=mean + np.zeros(len(chol)), chol=traced_array(chol))

    def _from_numbers(self, mean: Any, std: Any) -> bool:
        """A shortcut for the check of a trace, which makes many."""
        try:
            mean, std = np.array(mean, float).ravel(), np.array(std, float).ravel()
            size = max(len(mean), len(std))
            vars(self).update(mean=mean + np.zeros(size), chol=np.eye(size) * std)
        except (TypeError, ValueError):
            return False
        return True

    @property
    def size(self) -> int:
        return len(self.mean)

    @property
    def gaussian_noise(self) -> bool:
        return True

    def from_normal(self, noise: Any) -> Any:
        return self.mean + self.chol @ noise

    @property
    def light_tails(self) -> bool:
        return True

    def log_density(self, value: Any, observed: Any = None) -> Value | None:
        if any(map(is_zero, np.diag(self.chol))):
            return None
        chol, error = self._observed_factor(observed), value - self.mean
        if observed is not None:
            error = np.where(observed, error, 0.0)
        white = traced_array(linalg.solve_lower(chol, error))
        terms = -0.5 * white**2 - log_magnitude(np.diag(chol)) - HALF_LOG_2PI
        return np.sum(terms if observed is None else np.where(observed, terms, 0.0))

    def information_factor(self, value: Any, observed: Any, x: Any) -> Any:
        chol = self._observed_factor(observed)
        slopes = np.where(observed[:, None], jacobian(self.mean, x), 0.0)
        by_mean = traced_array([linalg.solve_lower(chol, column) for column in slopes.T]).T
        by_scale = math.sqrt(2) * jacobian(log_magnitude(np.diag(chol)), x)
        return np.where(np.tile(observed, 2)[:, None], np.vstack([by_mean, by_scale]), 0.0)

    def _observed_factor(self, observed: Any) -> Any:
        """The Cholesky factor, with the missing entries made independent of the rest."""
        chol = self.chol
        if observed is None or all(map(is_zero, chol[np.tril_indices(self.size, -1)])):
            return chol
        both = np.outer(observed, observed)
        return linalg.cholesky(objects(np.where(both, chol @ chol.T, np.eye(self.size))))


def _checked_factor(cov: Any) -> Any:
    if cov.shape[0] != cov.shape[1]:
        raise ModelError(f"Normal needs a square cov, not one of shape {cov.shape}")
    chol = linalg.cholesky(objects((cov + cov.T) / 2.0))
    if Expr not in map(type, cov.flat):
        numbers, factor = cov.astype(float), chol.astype(float)
        scale = np.sqrt(np.abs(np.diag(numbers)))
        tolerance = 1e-6 * np.outer(scale, scale)
        if (np.abs(numbers - numbers.T) > tolerance).any():
            raise ModelError(f"Normal needs a symmetric cov, not {numbers.tolist()}")
        if not checking() and not (np.abs(factor @ factor.T - numbers) <= tolerance).all():
            raise ModelError(f"Normal needs a positive semidefinite cov, not {numbers.tolist()}")
    return chol
