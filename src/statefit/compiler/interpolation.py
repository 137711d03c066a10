"""Tables and splines of expressions.

A binary search finds the interval, and Horner's rule evaluates its polynomial,

    f(x) = sum_k c[k, i] (x - knots[i])^(K - k),    knots[i] <= x < knots[i + 1],

in the form of de Boor, A Practical Guide to Splines, chapter VII.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from statefit.compiler.graph import Value, select
from statefit.compiler.scalars import divide, less, minimum
from statefit.compiler.traced_arrays import as_result, lookup, objects, traced_array
from statefit.numerics.arrays import Array


def _interval(knots: Array, at: Value) -> Value:
    """The last knot that is not above `at`, or else the first. It may lie past the table's end."""
    knot, index = lookup(knots), 0.0
    for bit in reversed(range((len(knots) - 1).bit_length())):
        index = select(less(at, knot(index + 2.0**bit)), index, index + 2.0**bit)
    return index


def _each(rule: Callable[[Value], Any], x: Any) -> Any:
    found = objects([rule(at) for at in objects(x).flat])
    return as_result(found.reshape(np.shape(x) + found.shape[1:]))


def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side == "left":
        return len(a) - searchsorted(-traced_array(a)[::-1], -traced_array(v), "right")
    knots = objects([-math.inf, *objects(a)])
    return _each(lambda at: minimum(_interval(knots, at), len(knots) - 1.0), v)


def piecewise_polynomial(x: Any, knots: Any, coefficients: Any) -> Any:
    """`coefficients` are those of SciPy's `PPoly`. The first and the last piece go on for ever."""
    starts, coefficients = objects(knots)[: np.shape(coefficients)[1]], objects(coefficients)
    curves = np.moveaxis(coefficients.reshape(*coefficients.shape[:2], -1), 2, 0)

    def one(at: Value) -> Array:
        index, found = _interval(starts, at), []
        offset = at - lookup(starts)(index)
        for curve in curves:
            total: Value = 0.0
            for row in curve:
                total = total * offset + lookup(row)(index)
            found.append(total)
        return objects(found).reshape(coefficients.shape[2:])

    return _each(one, x)


def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x, knots, values = traced_array(x), traced_array(xp), traced_array(fp)
    if knots.ndim != 1 or knots.shape != values.shape:
        raise ValueError("np.interp needs xp and fp of one length")
    if period is not None:
        x, knots, left, right = x % abs(period), knots % abs(period), None, None
        order = np.argsort(objects(knots).astype(float))
        around = np.concatenate([order[-1:], order, order[:1]])
        shifts = np.concatenate([[-1.0], np.zeros(len(order)), [1.0]])
        knots, values = knots[around] + shifts * abs(period), values[around]
    slopes = np.append(np.diff(values) / np.diff(knots), 0.0)
    inside = piecewise_polynomial(x, knots, [slopes, values])
    above = np.where(knots[-1] < x, values[-1] if right is None else right, inside)
    return as_result(objects(np.where(x < knots[0], values[0] if left is None else left, above)))


def multilinear(point: Sequence[Value], grid: Sequence[Array], values: Array) -> Value:
    """Linear along each axis of a rectangular grid. The outer cells go on for ever."""
    table, corners = lookup(objects(values).ravel()), []
    for k, (at, axis) in enumerate(zip(point, map(objects, grid), strict=True)):
        index = minimum(_interval(axis[:-1], at), len(axis) - 2.0)
        low, high, step = (
            lookup(axis)(index),
            lookup(axis)(index + 1.0),
            values[(0,) * (k + 1)].size,
        )
        share = divide(at - low, high - low)
        corners.append([(index * step, 1.0 - share), ((index + 1.0) * step, share)])
    return sum(
        table(sum(place for place, _ in corner)) * math.prod(weight for _, weight in corner)
        for corner in itertools.product(*corners)
    )
