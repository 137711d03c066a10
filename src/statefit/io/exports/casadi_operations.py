"""The operations of the expression graph, in CasADi's terms."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from statefit.errors import ModelError

_RENAMED = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "add": "plus",
    "subtract": "minus",
    "multiply": "times",
    "divide": "rdivide",
    "less": "lt",
    "less_equal": "le",
    "logical_and": "logic_and",
    "logical_or": "logic_or",
    "select": "if_else",
}


def translator(casadi: Any) -> Callable[..., Any]:
    """The `operation` for `graph.rewrite`."""
    choose = casadi.if_else

    def rint(a: Any) -> Any:
        up = casadi.floor(a + 0.5)
        return up - casadi.logic_and(up - a == 0.5, casadi.fmod(up, 2) != 0)

    def lookup(index: Any, table: Any, first: int = 0) -> Any:
        """By bisection, since a scalar graph cannot index."""
        if len(table) == 1:
            return float(table[0])
        half = len(table) // 2
        upper = lookup(index, table[half:], first + half)
        return choose(index >= first + half, upper, lookup(index, table[:half], first))

    def is_number(a: Any) -> Any:
        """CasADi takes a == a for granted, so NaN needs another test."""
        return casadi.logic_or(a < 1, a > 0)

    built = {
        "equal": lambda a, b: is_number(a) if casadi.is_equal(a, b) else a == b,
        "not_equal": lambda a, b: 1 - is_number(a) if casadi.is_equal(a, b) else a != b,
        "negative": lambda a: -a,
        "cbrt": lambda a: casadi.sign(a) * casadi.fabs(a) ** (1 / 3),
        "trunc": lambda a: choose(a < 0, casadi.ceil(a), casadi.floor(a)),
        "rint": rint,
        "erfc": functools.partial(_erfc, casadi),
        "lgamma": functools.partial(_lgamma, casadi),
        "inverse": lambda a: choose(a != 0, 1 / a, 0),
        "scale": lambda a, b: choose(a != 0, a * b, 0),
        "lookup": lambda index, table: lookup(index, np.frombuffer(table)),
    }

    def operation(name: str, *args: Any) -> Any:
        function: Any = built.get(name) or getattr(casadi, _RENAMED.get(name, name), None)
        if function is None:
            raise ModelError(f"the model uses {name}, which has no counterpart in CasADi")
        return function(*(casadi.SX(a) if isinstance(a, float) else a for a in args))

    return operation


def _erfc(casadi: Any, a: Any) -> Any:
    """`1 - erf` cancels in the tail; there, Laplace's continued fraction (DLMF 7.9.1) serves."""
    x = fraction = casadi.fmax(a, 1.0)
    for k in range(60, 0, -1):
        fraction = x + 0.5 * k / fraction
    tail = casadi.exp(-x * x) / (math.sqrt(math.pi) * fraction)
    return casadi.if_else(a > 2, tail, 1 - casadi.erf(a))


def _lgamma(casadi: Any, a: Any) -> Any:
    """Stirling's series from twelve further on, and the reflection formula below zero."""
    x = casadi.if_else(a < 0, 1 - a, a)
    z = x + 12
    terms = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)
    series = sum(term / z ** (2 * k + 1) for k, term in enumerate(terms))
    value = (z - 0.5) * casadi.log(z) - z + 0.5 * math.log(2 * math.pi) + series
    value -= sum(casadi.log(x + k) for k in range(12))
    reflected = casadi.log(math.pi / casadi.fabs(casadi.sin(math.pi * a))) - value
    return casadi.if_else(a < 0, reflected, value)
