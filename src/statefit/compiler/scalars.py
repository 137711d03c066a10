"""NumPy's and SciPy's ufuncs on single values, in terms of the graph's operations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from statefit.compiler.graph import OPERATIONS, Value, apply, select

add, subtract, multiply, divide = (
    partial(apply, op) for op in ("add", "subtract", "multiply", "divide")
)
exp, log, sqrt, lgamma = (partial(apply, op) for op in ("exp", "log", "sqrt", "lgamma"))
less, equal, unequal = (partial(apply, op) for op in ("less", "equal", "not_equal"))


def maximum(a: Value, b: Value) -> Value:
    return _extreme(a, b, less)


def minimum(a: Value, b: Value) -> Value:
    return _extreme(a, b, lambda kept, other: less(other, kept))


def _extreme(a: Value, b: Value, beaten: Callable[..., Value]) -> Value:
    """NaN in either argument comes through. At a tie with a constant, the variable wins."""
    if type(a) is float:
        a, b = b, a
    condition = beaten(a, b)
    if type(b) is not float or math.isnan(b):
        condition = apply("logical_or", condition, unequal(b, b))
    return select(condition, b, a)


def power(a: Value, b: Value) -> Value:
    if type(b) is not float or type(a) is float or abs(b) > 16 or (2 * b) % 1 != 0:
        return apply("power", a, b)
    if b < 0:
        return divide(1.0, power(a, -b))
    if b < 2:
        return multiply(a if b >= 1 else 1.0, sqrt(a) if b % 1 else 1.0)
    half = power(a, b // 2)
    return half * half * power(a, b % 2)


def sign(a: Value) -> Value:
    return select(less(0.0, a), 1.0, select(less(a, 0.0), -1.0, a - a))


def expit(a: Value) -> Value:
    """Written so that neither the value nor its derivative overflows."""
    negative = less(a, 0.0)
    small = exp(select(negative, a, -a))
    return select(negative, small, 1.0) / (1.0 + small)


def logaddexp(a: Value, b: Value) -> Value:
    first = less(b, a)
    return select(first, a, b) + apply("log1p", exp(select(first, b - a, a - b)))


def digamma(a: Value) -> Value:
    """For a > 0: ten steps of the recurrence, then the asymptotic series (error below 1e-13)."""
    shifted = a + 10.0
    small, series = divide(1.0, shifted * shifted), 0.0
    for coefficient in (1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) * small
    return log(shifted) - divide(0.5, shifted) - series - sum(divide(1.0, a + k) for k in range(10))


def gamma(a: Value) -> Value:
    """Below zero its sign alternates from pole to pole."""
    negative = apply(
        "logical_and", less(a, 0.0), unequal(apply("fmod", apply("floor", a), 2.0), 0.0)
    )
    size = exp(lgamma(a))
    return select(negative, -size, size)


def _log_beta(a: Value, b: Value) -> Value:
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def ndtr(a: Value) -> Value:
    return 0.5 * apply("erfc", a * -math.sqrt(0.5))


def log_ndtr(a: Value) -> Value:
    """Far below zero, by the asymptotic series (Abramowitz and Stegun, 26.2.12)."""
    small, series = divide(1.0, a * a), 1.0
    for k in (11.0, 9.0, 7.0, 5.0, 3.0, 1.0):
        series = 1.0 - k * small * series
    tail = log(divide(series, -a)) - 0.5 * (a * a + math.log(2 * math.pi))
    return select(
        less(a, -30.0), tail, select(less(a, 0.0), log(ndtr(a)), apply("log1p", -ndtr(-a)))
    )


def ndtri(p: Value) -> Value:
    """Abramowitz and Stegun's 26.2.23, and then two of Halley's steps."""
    upper = less(0.5, p)
    tail = select(upper, 1.0 - p, p)
    t = sqrt(-2.0 * log(tail))
    above = 2.515517 + t * (0.802853 + t * 0.010328)
    x = divide(above, 1.0 + t * (1.432788 + t * (0.189269 + t * 0.001308))) - t
    for _ in range(2):
        step = (ndtr(x) - tail) * math.sqrt(2 * math.pi) * exp(0.5 * x * x)
        x = x - divide(step, 1.0 + 0.5 * x * step)
    x = select(equal(tail, 0.0), -math.inf, x)
    return select(upper, -x, x)


def _floor_divide(a: Value, b: Value) -> Value:
    # Dividing out the exact remainder agrees with NumPy where a / b rounds up to a whole number.
    return apply("rint", divide(a - _remainder(a, b), b))


def _remainder(a: Value, b: Value) -> Value:
    rest = apply("fmod", a, b)
    return select(less(rest * b, 0.0), rest + b, rest)


UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, name) for name in OPERATIONS},
    **dict.fromkeys(("power", "float_power"), power),
    **dict.fromkeys(("positive", "conjugate"), lambda a: a),
    **dict.fromkeys(("logical_not", "invert"), lambda a: equal(a, 0.0)),
    **dict.fromkeys(("deg2rad", "radians"), lambda a: a * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda a: a * (180 / math.pi)),
    **dict.fromkeys(
        ("logical_xor", "bitwise_xor"), lambda a, b: unequal(equal(a, 0.0), equal(b, 0.0))
    ),
    "bitwise_and": partial(apply, "logical_and"),
    "bitwise_or": partial(apply, "logical_or"),
    "absolute": partial(apply, "fabs"),
    "greater": lambda a, b: less(b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "isnan": lambda a: unequal(a, a),
    "isinf": lambda a: equal(abs(a), math.inf),
    "isfinite": lambda a: less(abs(a), math.inf),
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: select(unequal(a, a), b, select(less(a, b), b, a)),
    "fmin": lambda a, b: select(unequal(a, a), b, select(less(b, a), b, a)),
    "clip": lambda a, low, high: minimum(maximum(a, low), high),
    "sign": sign,
    "copysign": lambda a, b: select(less(b, 0.0), -abs(a), abs(a)),
    "heaviside": lambda a, b: select(equal(a, 0.0), b, less(0.0, a)),
    "square": lambda a: a * a,
    "reciprocal": lambda a: divide(1.0, a),
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "exp2": lambda a: exp(a * math.log(2)),
    "log2": lambda a: log(a) / math.log(2),
    "log10": lambda a: log(a) / math.log(10),
    "logaddexp": logaddexp,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "expit": expit,
    "log_expit": lambda a: -logaddexp(0.0, -a),
    "logit": lambda a: log(divide(a, 1.0 - a)),
    "ndtr": ndtr,
    "log_ndtr": log_ndtr,
    "ndtri": ndtri,
    "erfinv": lambda a: ndtri(0.5 + 0.5 * a) * math.sqrt(0.5),
    "gamma": gamma,
    "beta": lambda a, b: exp(_log_beta(a, b)),
    "betaln": _log_beta,
    "signbit": lambda a: less(a, 0.0),
    "exp10": lambda a: exp(a * math.log(10)),
    "exprel": lambda a: select(less(abs(a), 1e-8), 1.0 + 0.5 * a, divide(apply("expm1", a), a)),
    "xlog1py": lambda a, b: apply("scale", a, apply("log1p", b)),
    "gammaln": lgamma,
    "psi": digamma,
    "xlogy": lambda a, b: apply("scale", a, log(b)),
}
