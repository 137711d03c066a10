"""Compiled functions against NumPy on floats, and their derivatives against differences."""

import math
import re

import numba
import numpy as np
import pytest
from scipy import linalg, special

from statefit.compiler.calling import call
from statefit.compiler.derivatives import gradient, jacobian
from statefit.compiler.lowering import Compiled
from statefit.compiler.tracing import symbols, trace
from statefit.errors import ModelError

M = np.array([[1.0, 0.0, -2.0], [0.5, 3.0, 1.0], [0.0, 1.0, 1.0]])
KNOTS = np.linspace(-1, 1.2, 37)
POINTS = np.random.default_rng(0).uniform(-1.5, 1.5, (12, 3))


def unpacked(x):
    a, b, c = x
    return np.array([a * b, 1.0, c**3 - 2 / b])


def branching(x):
    if x[0] > 0 and x[1] < 0.5:
        return [math.sqrt(x[0]), max(x[1], x[2], 0)]
    return [min(x) if x[2] else 0.0, abs(x[1])]


def buffered(x):
    out = np.zeros(3)
    out[0] = math.sin(x[0]) + math.atan2(x[1], x[2])
    out[1:] += unpacked(x)[::2]
    return out


def in_place(x):
    out = np.zeros_like(x)
    out[0] = x[1]
    x *= 2
    x[x < 0] = 0
    return out + x


def asserting(x):
    assert x[0] < 10
    return x**2


FUNCTIONS = [
    unpacked,
    branching,
    buffered,
    in_place,
    asserting,
    lambda x: M @ x + x @ M + np.dot(M, x) + x.dot(x) + np.roll(x, 1)[::-1] + np.cross(x, M @ x),
    lambda x: [f(x / 2) for f in (np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan)],
    lambda x: [f(x / 2) for f in (np.sinh, np.cosh, np.tanh, np.arcsinh, np.arctanh, np.cbrt)],
    lambda x: [f(x + 3) for f in (np.log, np.log1p, np.log2, np.log10, np.sqrt, np.arccosh)],
    lambda x: [f(x) for f in (np.exp, np.expm1, np.exp2, np.square, np.reciprocal, np.sinc)],
    lambda x: [f(3 * x) for f in (np.floor, np.ceil, np.round, np.trunc, np.sign, np.abs)],
    lambda x: [f(x, x[::-1] + 0.1) for f in (np.hypot, np.arctan2, np.logaddexp, np.copysign)],
    lambda x: [f(x, 0.3) for f in (np.maximum, np.minimum, np.fmax, np.fmin, np.heaviside)],
    lambda x: [x % 0.4, x // 0.4, np.fmod(x, -0.4), 2.0 % x],
    lambda x: [(x + 2) ** k for k in (0, 1, 2.5, -3, 0.3, x)] + [2**x, x**5],
    lambda x: [f(x) for f in (special.expit, special.erf, special.erfc, special.ndtr)],
    lambda x: [special.gammaln(x + 1.6), special.xlogy(x, x + 2), special.logit(x / 4 + 0.5)],
    lambda x: np.where(x > 0, np.sqrt(x) * np.log(x), 0) + np.sqrt(np.maximum(x, 0) * 2),
    lambda x: np.where((x > 0) & ~(x > 1) | (x < -1), x, 2) + (x > 0) * x + np.sum(x > 0),
    lambda x: np.clip(x, -0.5, [1, 2, 0]) + np.clip(x[0], 0, None) + x.clip(0, 1),
    lambda x: [x.sum(), np.mean(x), x.max(), np.min(x), np.prod(x), np.cumsum(x)[1], np.var(x)],
    lambda x: np.interp(x, KNOTS, np.sin(5 * KNOTS)) + np.interp(x[0], [0, 1], [2, 3], left=-1),
    lambda x: np.interp([0.3, x[0]], [-1, 0, 1], x),
    lambda x: np.concatenate([x[:1], [1.0], np.hstack([x[0], x]), np.stack([x[1], x[2]])]),
    lambda x: np.outer(x, x).sum(axis=0) + np.diag(x) @ x + np.polyval([1, 2, 3], x[0]),
    lambda x: np.maximum(np.array([x[0], x[1]]), 0) + np.tanh(np.array([x[2], 1.0])),
    lambda x: np.maximum(np.array([x[0] + k / 20 for k in range(30)], dtype=float), 0),
    lambda x: np.linalg.solve(M + np.diag(x), x) + np.linalg.norm(x) + np.linalg.det(M * x),
    lambda x: np.linalg.inv(np.array([[0, x[0]], [x[1], 1.0]])),
    lambda x: np.linalg.cholesky(np.outer(x, x) + np.eye(3)),
    lambda x: np.select([x < 0, x < 1], [x, x**2], 5.0) + np.einsum("ij,j->i", M, x),
]


def traced(function):
    def flat(f):
        return np.ravel(np.array(f(symbols("x", 3))))

    return trace("f", function, flat, [{"x": x} for x in POINTS[:2]])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_and_both_derivatives(function):
    def direct(x):
        with np.errstate(all="ignore"):
            return np.ravel(function(x.copy())).astype(float)

    x, value = symbols("x", 3), traced(function)
    weights = np.linspace(1, 2, len(value))
    compiled = Compiled([x], [value, jacobian(value, x), gradient(value, x, weights)])
    for point, got, forward, reverse in zip(POINTS, *compiled(POINTS), strict=True):
        steps = 1e-6 * np.eye(3)
        slopes = np.transpose([direct(point + h) - direct(point - h) for h in steps]) / 2e-6
        np.testing.assert_allclose(got, direct(point), rtol=1e-11, atol=1e-13)
        np.testing.assert_allclose(forward, slopes, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(reverse, weights @ forward, rtol=1e-9, atol=1e-11)


def test_second_derivatives_ignore_branches_not_taken():
    x = symbols("x", 3)
    value = np.sum(np.where(x > 0, np.log(x) * x, 0.0) + np.sqrt(np.maximum(x, 0)))
    routes = [jacobian(gradient(value, x), x).sum(axis=0), gradient(jacobian(value, x), x)]
    for got in Compiled([x], routes)([4.0, -1.0, 0.0]):
        np.testing.assert_allclose(got, [1 / 4 - 1 / 32, 0, 0])


def test_overlapping_rows_make_a_recursion_that_kernels_can_call():
    x = symbols("x", 1)
    doubling, path = Compiled([x], [2 * x]), np.ones((5, 1))
    doubling.run(4, path, path[1:])
    assert path.ravel().tolist() == [1, 2, 4, 8, 16]
    numba.njit(lambda address, a: call(address, (a[4], a[0])))(doubling.address, path)
    assert path[0, 0] == 32


def wrapping(x):
    while x[0] > 1:
        x = x - 1
    return x


def swallowing(convert):
    """It differs from its trace only far from the points at which that is checked."""

    def function(x):
        try:
            return 2 * x if convert(x[0]) > 100 else x
        except Exception:
            return x

    return function


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (wrapping, r"(?s)while x\[0\] > 1:.*fixed length"),
        (lambda x: [1, 2][int(x[0])], r"(?s)test_compiler.py, line \d+.*2\]\[int.*NumPy array"),
        (lambda x: [complex(x[0])], r"(?s)complex\(x\[0\]\).*plain number"),
        (lambda x: special.j0(x), "j0 cannot be traced"),
        (lambda x: linalg.expm(np.diag(x)), r"(?s)linalg.expm.*(symbols|plain number)"),
        (lambda x: x[x > 0], "np.where in place of a mask"),
        (lambda x: (x > 0) + (x > 1), "ambiguous"),
        (lambda x: x if x[0] > 0 else x[:2], "shape of the result"),
        (lambda x: x + np.random.default_rng().normal(), "random numbers"),
        (lambda x: x if type(x[0]) is np.float64 else -x, "tests types"),
        (swallowing(lambda a: complex(a).real), "plain number"),
        (swallowing(lambda a: len(range(int(a)))), "plain integer"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_advice(function, message):
    with pytest.raises(ModelError) as caught:
        traced(function)
    # The error quotes the line of the table above, and with it the very words that are sought.
    assert re.search(message, re.sub(r', r?".*"\),', "", str(caught.value)))
