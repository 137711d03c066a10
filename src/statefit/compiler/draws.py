"""Randomness in the graph: a stand-in for NumPy's generator whose draws are expressions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from statefit.compiler.graph import OPERATIONS, Untraceable, Value, apply
from statefit.compiler.traced_arrays import objects, traced_array
from statefit.compiler.tracing import symbols
from statefit.numerics import variates
from statefit.numerics.jit import c_function

VARIATES: dict[str, Any] = {
    f.__name__: f for f in (variates.draw_gamma, variates.draw_poisson, variates.draw_binomial)
}
"""Operations whose last argument is a uniform seed. They have no derivative."""
OPERATIONS.update(VARIATES)


@functools.cache
def _link(op: str) -> Any:
    """Make a variate callable from compiled code, as the C library's functions are."""
    import llvmlite.binding

    native = c_function(VARIATES[op])
    llvmlite.binding.add_symbol(op, native.address)
    return native


def variate(op: str, *arguments: Value) -> Value:
    """One of `VARIATES`, ready to be compiled."""
    _link(op)
    return apply(op, *arguments)


class Draws:
    """Has the common methods of `numpy.random.Generator`.

    Every draw is a function of fresh symbols, which gather in `normals` and `uniforms`.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix, self._used = prefix, {"normal": 0, "uniform": 0}

    @property
    def normals(self) -> Any:
        return symbols(self._prefix + "normal", self._used["normal"])

    @property
    def uniforms(self) -> Any:
        return symbols(self._prefix + "uniform", self._used["uniform"])

    def _fresh(self, kind: str, size: Any, *parameters: Any) -> Any:
        shape = np.broadcast_shapes(*map(np.shape, parameters)) if size is None else size
        start = self._used[kind]
        self._used[kind] += int(np.prod(shape))
        fresh = symbols(self._prefix + kind, self._used[kind])[start:].reshape(shape)
        return fresh if fresh.ndim else fresh.item()

    def _variate(self, op: str, size: Any, *parameters: Any) -> Any:
        arguments = [*parameters, self._fresh("uniform", size, *parameters)]
        draw: Callable[..., Any] = np.frompyfunc(functools.partial(variate, op), len(arguments), 1)
        result = traced_array(draw(*map(objects, arguments)))
        return result if result.ndim else result.item()

    def standard_normal(self, size: Any = None) -> Any:
        return self._fresh("normal", size)

    def random(self, size: Any = None) -> Any:
        return self._fresh("uniform", size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return loc + scale * self._fresh("normal", size, loc, scale)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return np.exp(self.normal(mean, sigma, size))

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return low + (high - low) * self._fresh("uniform", size, low, high)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return -scale * np.log(self._fresh("uniform", size, scale))

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        u = self._fresh("uniform", size, loc, scale)
        return loc + scale * np.where(u < 0.5, 1.0, -1.0) * np.log(2.0 * np.minimum(u, 1.0 - u))

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        u = self._fresh("uniform", size, loc, scale)
        return loc + scale * np.log(u / (1.0 - u))

    def standard_cauchy(self, size: Any = None) -> Any:
        return np.tan(np.pi * (self.random(size) - 0.5))

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        size = np.broadcast_shapes(np.shape(shape), np.shape(scale)) if size is None else size
        return scale * self._variate("draw_gamma", size, shape)

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        size = np.broadcast_shapes(np.shape(a), np.shape(b)) if size is None else size
        first = self.gamma(a, size=size)
        return first / (first + self.gamma(b, size=size))

    def standard_t(self, df: Any, size: Any = None) -> Any:
        return self._fresh("normal", size, df) / np.sqrt(self.gamma(df / 2.0, 2.0 / df, size))

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        return self._variate("draw_poisson", size, lam)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        return self._variate("draw_binomial", size, n, p)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        known = [k for k, v in vars(Draws).items() if callable(v) and not k.startswith("_")]
        raise Untraceable(f"rng.{name} cannot be traced; build the draw from {', '.join(known)}")
