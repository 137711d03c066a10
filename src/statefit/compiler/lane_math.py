"""Elementary functions as arithmetic, so that they run in vector registers.

The C library takes one number at a time. These agree with it to a few units in the last place,
except that `exp` is zero below 1e-307, and that `lgamma` is off by up to 1e-14 near its zeros. They
stand on the three `BIT_OPERATIONS`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from statefit.compiler.graph import Value, apply, node, select

BIT_OPERATIONS = ("power_of_two", "mantissa", "exponent")
LONGEST_WALK = 600  # the mass of zero must not underflow
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# The first two parts are short, so that their multiples are exact.
_HALF_PI = (1.5707963109016418, 1.5893254712295857e-08, 6.123233995736766e-17)
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Even and odd terms go separately, which halves the chain of dependent operations."""
    square = x * x
    halves = []
    for terms in (coefficients[::2], coefficients[1::2]):
        total: Value = 0.0
        for coefficient in reversed(terms):
            total = total * square + coefficient
        halves.append(total)
    return halves[0] + x * halves[1]


def _expm1_near_zero(r: Value) -> Value:
    return r * _polynomial(r, [1 / math.factorial(k) for k in range(1, 14)])


def exp(x: Value) -> Value:
    k = apply("rint", x * (1 / math.log(2)))
    rest = _expm1_near_zero(x - k * _LN2_HIGH - k * _LN2_LOW)
    value = (rest * 2.0 + 2.0) * node("power_of_two", k - 1.0)
    return select(x < -707.0, 0.0, select(x > 710.0, math.inf, value))


def expm1(x: Value) -> Value:
    return select(abs(x) < 0.34, _expm1_near_zero(x), exp(x) - 1.0)


def _log_of_normal_float(x: Value, shift: Value = 0.0) -> Value:
    mantissa = node("mantissa", x)
    high = mantissa > math.sqrt(2)
    mantissa = select(high, 0.5 * mantissa, mantissa)
    k = node("exponent", x) + select(high, 1.0, 0.0) - shift
    s = (mantissa - 1.0) / (mantissa + 1.0)
    return k * math.log(2) + s * _polynomial(s * s, [2 / (2 * j + 1) for j in range(10)])


def log(x: Value) -> Value:
    tiny = x < 1e-300
    value = _log_of_normal_float(select(tiny, x * 2.0**60, x), select(tiny, 60.0, 0.0))
    value = select(x < math.inf, value, x)
    return select(x > 0.0, value, select(x == 0.0, -math.inf, math.nan))


def log1p(x: Value) -> Value:
    u = 1.0 + x
    return log(u) + select(abs(x) < 0.5, (x - (u - 1.0)) / u, 0.0)


def arctan(x: Value) -> Value:
    size = abs(x)
    far, middle = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    above = select(far, -1.0, select(middle, size - 1.0, size))
    r = above / select(far, size, select(middle, size + 1.0, 1.0))
    angle = r * _polynomial(r * r, [(-1) ** j / (2 * j + 1) for j in range(19)])
    angle = angle + select(far, math.pi / 2, select(middle, math.pi / 4, 0.0))
    return select(x < 0.0, -angle, angle)


def _turned(r: Value, quarters: Value) -> tuple[Value, Value]:
    """The sine and cosine of r + quarters * pi / 2, for |r| <= pi / 4."""
    sine = r * _polynomial(r * r, [(-1) ** j / math.factorial(2 * j + 1) for j in range(8)])
    cosine = _polynomial(r * r, [(-1) ** j / math.factorial(2 * j) for j in range(9)])
    quarter = quarters - 4.0 * apply("floor", 0.25 * quarters)
    odd = abs(quarter - 2.0) == 1.0
    sine, cosine = select(odd, cosine, sine), select(odd, sine, cosine)
    return select(quarter > 1.5, -sine, sine), select(abs(quarter - 1.5) < 1.0, -cosine, cosine)


def _sine_and_cosine(x: Value) -> tuple[Value, Value]:
    quarters = apply("rint", x * (2 / math.pi))
    for part in _HALF_PI:
        x = x - quarters * part
    return _turned(x, quarters)


def tanh(x: Value) -> Value:
    small = expm1(-2.0 * abs(x))
    return select(x < 0.0, small, -small) / (small + 2.0)


def power(a: Value, b: Value) -> Value:
    size = select(a == 1.0, 1.0, exp(apply("scale", b, log(abs(a)))))
    half = 0.5 * b
    odd = select(apply("floor", b) == b, -size, math.nan)
    return select(a < 0.0, select(apply("floor", half) == half, size, odd), size)


def lgamma(x: Value) -> Value:
    """Stirling's series, after eight steps of the recurrence; below zero, by reflection."""
    size = select(x < 0.0, 1.0 - x, x)
    small = size < 8.0
    shifted = select(small, size + 8.0, size)
    steps = select(small, math.prod(size + k for k in range(8)), 1.0)
    inverse = 1.0 / shifted
    series = inverse * _polynomial(inverse * inverse, _STIRLING)
    value = (shifted - 0.5) * (log(shifted) - 1.0) + series + (math.log(2 * math.pi) - 1) / 2
    sine = abs(_sine_and_cosine(math.pi * (x - apply("rint", x)))[0])
    value = value - log(select(x < 0.0, steps * math.pi / sine, steps))
    return select(x < 0.0, -value, value)


def normal_pair(first: Value, second: Value) -> tuple[Value, Value]:
    """Two standard normal numbers from two uniform ones (Box and Muller)."""
    radius = apply("sqrt", -2.0 * _log_of_normal_float(first))
    quarters = apply("rint", 4.0 * second)
    sine, cosine = _turned((4.0 * second - quarters) * (math.pi / 2), quarters)
    return radius * sine, radius * cosine


def _walk_from(log_mass: Value, valid: Value, first: Value, fall: Value) -> list[Value]:
    far = select(valid, log_mass < -float(LONGEST_WALK), 0.0)
    return [far, select(valid, exp(log_mass), 1.0), first, fall]


def _poisson_walk(rate: Value) -> list[Value]:
    valid = (rate >= 0.0) & (rate < math.inf)
    return [*_walk_from(-rate, valid, rate, 0.0), select(valid, 0.0, math.nan), 1.0]


def _binomial_walk(n: Value, p: Value) -> list[Value]:
    """It counts whichever is rarer, successes or failures."""
    valid = (n >= 0.0) & (n < math.inf) & (apply("floor", n) == n) & (p >= 0.0) & (p <= 1.0)
    flipped = p > 0.5
    rare = select(flipped, 1.0 - p, p)
    odds, origin = rare / (1.0 - rare), select(valid, select(flipped, n, 0.0), math.nan)
    start = _walk_from(n * log1p(-rare), valid, n * odds, odds)
    return [*start, origin, select(flipped, -1.0, 1.0)]


def walk(
    count: Value, u: Value, mass: Value, k: Value, share: Value, *recurrence: Value
) -> list[Value]:
    """A step to the u-quantile, from the `mass` of k. Gives these three anew, and if it moved."""
    first, fall = recurrence
    moves = u > mass
    return [select(moves, k + 1.0, count), u - mass, mass * ((first - k * fall) * share), moves]


WALKS: dict[str, Callable[..., Any]] = {
    "draw_poisson": _poisson_walk,
    "draw_binomial": _binomial_walk,
}
"""Each gives whether a count is too far to walk to, the mass of zero, the two numbers that `walk`
takes, and the origin and the direction of the count."""
EXPANSIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (exp, expm1, log, log1p, arctan, tanh, lgamma)},
    "power": power,
    "sin": lambda x: _sine_and_cosine(x)[0],
    "cos": lambda x: _sine_and_cosine(x)[1],
    "tan": lambda x: apply("divide", *_sine_and_cosine(x)),
}
