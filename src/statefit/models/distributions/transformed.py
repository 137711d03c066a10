"""`Transformed`: the distribution of a function of noise.

Where y = g(v) can be solved for v, the change of variables gives p(y) = p(v) |dv / dy|.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.compiler.dependence import depends_on
from statefit.compiler.derivatives import gradient
from statefit.compiler.draws import Draws
from statefit.compiler.graph import Expr, Value, apply, select
from statefit.compiler.traced_arrays import substitute, traced_array
from statefit.compiler.tracing import symbols
from statefit.errors import ModelError
from statefit.models.distributions.distribution import Distribution, on_symbols, vector


@dataclass(frozen=True, eq=False, init=False)
class Transformed(Distribution):
    """The distribution of `function(v)` for `v ~ noise`: noise that does not simply add.

    For example, `Transformed(lambda v: x * np.exp(v), Normal(0.0, p.sigma))`. `v` is a 1-D array
    of any length. The distribution has a density if each entry comes from its own entry of `v`,
    used once, by arithmetic, `exp` and `log`.
    """

    noise: Distribution
    value: Any
    """The function's result, in the symbols named "draw"."""

    def __init__(self, function: Callable[[Any], Any], noise: Distribution) -> None:
        if not callable(function) or not isinstance(noise, Distribution):
            raise ModelError(
                "write Transformed(function, distribution), as in (np.exp, Normal(0.0, 1.0))"
            )

        def call(f: Callable[[Any], Any]) -> Any:
            return vector(f(symbols("draw", noise.size)), "the result of Transformed")

        value = on_symbols("Transformed's function", function, call)
        self._made_from(function, noise)
        vars(self).update(noise=noise, value=value)

    @property
    def size(self) -> int:
        return len(self.value)

    @property
    def noise_size(self) -> int:
        return self.noise.noise_size

    @property
    def gaussian_noise(self) -> bool:
        return self.noise.gaussian_noise

    def from_draw(self, draw: Any) -> Any:
        return substitute(self.value, (symbols("draw", self.noise.size), draw))

    def from_normal(self, noise: Any) -> Any:
        return self.from_draw(self.noise.from_normal(noise))

    @property
    def continuous(self) -> bool:
        return self.noise.continuous

    def from_noise(self, noise: Any) -> Any:
        return self.from_draw(self.noise.from_noise(noise))

    def sample_noise(self, rng: Draws) -> Any:
        return self.noise.sample_noise(rng)

    def noise_log_density(self, noise: Any) -> Value:
        return self.noise.noise_log_density(noise)

    def noise_shape(self, noise: Any) -> tuple[Value, Any]:
        return self.noise.noise_shape(noise)

    def log_density(self, value: Any, observed: Any = None) -> Value | None:
        if self.size != self.noise.size or not self.noise.continuous:
            return None
        draw, result = symbols("draw", self.size), symbols("transformed", self.size)
        inverse = [_solved(*row, draw) for row in zip(self.value, draw, result, strict=True)]
        if any(entry is None for entry in inverse):
            return None
        log_jacobian = np.log(np.abs(gradient(inverse, result)))
        draw, log_jacobian = substitute([inverse, log_jacobian], (result, value))
        if (density := self.noise.log_density(draw, observed)) is None:
            return None
        seen = np.ones(self.size) if observed is None else observed
        unreachable = np.sum(np.where(seen * (draw != draw), 1.0, 0.0))
        return select(unreachable, -np.inf, density + np.sum(np.where(seen, log_jacobian, 0.0)))


# For each operation, its first and its second argument from the result and the other argument.
_INVERSES: dict[str, tuple[Callable[..., Value], ...]] = {
    "add": (lambda f, b: f - b, lambda f, a: f - a),
    "subtract": (lambda f, b: f + b, lambda f, a: a - f),
    "multiply": (lambda f, b: f / b, lambda f, a: f / a),
    "divide": (lambda f, b: f * b, lambda f, a: a / f),
    "negative": (lambda f: -f,),
    "exp": (lambda f: apply("log", f),),
    "log": (lambda f: apply("exp", f),),
}


def _solved(expr: Value, unknown: Expr, result: Value, draw: Any) -> Value | None:
    """The `unknown` at which `expr` equals `result`, found by undoing one operation at a time."""
    while expr is not unknown:
        if type(expr) is not Expr or expr.op not in _INVERSES:
            return None
        random = [k for k, arg in enumerate(expr.args) if depends_on(traced_array(arg), draw)]
        if len(random) != 1:
            return None
        others = [arg for k, arg in enumerate(expr.args) if k != random[0]]
        expr, result = expr.args[random[0]], _INVERSES[expr.op][random[0]](result, *others)
    return result
