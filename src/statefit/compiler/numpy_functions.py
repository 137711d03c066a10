"""Rules for those of NumPy's functions that cannot work on arrays of expressions by themselves."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from statefit.compiler import linalg
from statefit.compiler.graph import Untraceable, select
from statefit.compiler.interpolation import interp, searchsorted
from statefit.compiler.traced_arrays import FUNCTIONS, as_result, objects, traced_array

_LARGEST = sys.float_info.max


def _where(condition: Any, *branches: Any) -> Any:
    if not branches:
        return np.nonzero(objects(condition).astype(bool))
    return as_result(np.frompyfunc(select, 3, 1)(*map(objects, (condition, *branches))))


def _select(condlist: Any, choicelist: Any, default: Any = 0.0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = _where(condition, choice, default)
    return default


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = traced_array(x)
    if ord not in (None, "fro") and x.ndim > 1 and not isinstance(axis, int):
        raise Untraceable("of the matrix norms, only the Frobenius norm can be traced")
    if ord == np.inf:
        return np.abs(x).max(axis=axis, keepdims=keepdims)
    order = 2.0 if ord in (None, "fro") else ord
    return ((x if order == 2 else np.abs(x)) ** order).sum(axis, keepdims=keepdims) ** (1 / order)


def _sinc(x: Any) -> Any:
    angle = np.pi * traced_array(x)
    return _where(np.abs(angle) < 1e-4, 1 - angle * angle / 6, np.sin(angle) / angle)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Any:
    return traced_array(
        np.broadcast_to(objects(fill_value), np.shape(a) if shape is None else shape)
    )


def _like(fill: float) -> Callable[..., Any]:
    return lambda a, *args, **options: _full_like(a, fill, *args, **options)


def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **options: Any) -> Any:
    x = as_result(objects(x))
    pieces = [piece(x, *args, **options) if callable(piece) else piece for piece in funclist]
    conditions = list(condlist) if isinstance(condlist, list | tuple) else [condlist]
    default = pieces.pop() if len(pieces) > len(conditions) else 0.0
    return _select(conditions[::-1], pieces[::-1], default)  # the last that holds wins


def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    given = traced_array(x)
    ends = _LARGEST if posinf is None else posinf, -_LARGEST if neginf is None else neginf
    found = _select([given != given, given == np.inf, given == -np.inf], [nan, *ends], given)
    if not copy and isinstance(x, np.ndarray):
        x[...] = found
    return found


def _without_nan(reduce: Callable[..., Any], neutral: float) -> Callable[..., Any]:
    def rule(a: Any, *args: Any, **options: Any) -> Any:
        a = traced_array(a)
        return reduce(traced_array(_where(a != a, neutral, a)), *args, **options)

    return rule


def _count_nonzero(a: Any, *args: Any, **options: Any) -> Any:
    return np.sum(traced_array(_where(a, 1.0, 0.0)), *args, **options)


def _nanmean(a: Any, *args: Any, **options: Any) -> Any:
    a = traced_array(a)
    return np.nansum(a, *args, **options) / _count_nonzero(a == a, *args, **options)


def _nanvar(a: Any, axis: Any = None, ddof: int = 0) -> Any:
    a = traced_array(a)
    squares = (a - _nanmean(a, axis, keepdims=True)) ** 2
    return np.nansum(squares, axis) / (_count_nonzero(a == a, axis) - ddof)


def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    a = traced_array(a).ravel() if axis is None else traced_array(a)
    return a[(slice(None),) * ((axis or 0) % a.ndim) + (indices,)]


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = traced_array(a), traced_array(b)
    near = (np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b) | (a == b)
    return near | (a != a) & (b != b) if equal_nan else near


def _sort(a: Any, axis: int | None = -1) -> Any:
    """By odd-even transposition, which needs no decisions (Knuth, volume 3, section 5.3.4)."""
    a = traced_array(a).ravel() if axis is None else traced_array(a)
    rows = np.moveaxis(a, axis or 0, 0)
    for turn in range(len(rows)):
        low, high = rows[turn % 2 : -1 : 2], rows[turn % 2 + 1 :: 2]
        low[...], high[...] = np.minimum(low, high), np.maximum(low, high)
    return a


def _median(a: Any, axis: int | None = None) -> Any:
    rows = np.moveaxis(_sort(a, axis), axis or 0, 0)
    return (rows[(len(rows) - 1) // 2] + rows[len(rows) // 2]) / 2.0


def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = objects(bins), "left" if right else "right"
    if edges[0] > edges[-1]:
        return len(edges) - searchsorted(edges[::-1], x, side)
    return searchsorted(edges, x, side)


def _gradient(f: Any, *args: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    if np.ndim(f) != 1:
        raise Untraceable("np.gradient can be traced for a 1-D array only; use np.diff")
    step = args[0] if args and np.ndim(args[0]) == 0 else 1.0
    grid = args if args and np.ndim(args[0]) else ()
    units: Any = np.eye(len(f))
    return np.gradient(units, *grid, axis=0, edge_order=edge_order) @ traced_array(f) / step


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    shares = np.linspace(0.0, 1.0, num, endpoint)
    return start + np.multiply.outer(shares, traced_array(stop) - traced_array(start))


def _inverse(a: Any) -> Any:
    return linalg.solve(objects(a), objects(np.eye(len(a))))


def _matrix_power(a: Any, n: int) -> Any:
    base, found = traced_array(a if n >= 0 else _inverse(a)), traced_array(np.eye(len(a)))
    for _ in range(abs(n)):
        found = found @ base
    return found


def _slogdet(a: Any) -> Any:
    determinant = linalg.determinant(objects(a))
    return np.sign(determinant), np.log(abs(determinant))


def _round(a: Any, decimals: int = 0) -> Any:
    return np.rint(traced_array(a) * 10.0**decimals) / 10.0**decimals


FUNCTIONS |= {
    np.where: _where,
    np.select: _select,
    np.piecewise: _piecewise,
    np.interp: interp,
    np.searchsorted: searchsorted,
    np.digitize: _digitize,
    np.sinc: _sinc,
    np.round: _round,
    np.around: _round,
    np.fix: lambda a: np.trunc(traced_array(a)),
    np.real: lambda a: a,
    np.zeros_like: _like(0.0),
    np.empty_like: _like(0.0),
    np.ones_like: _like(1.0),
    np.full_like: _full_like,
    np.linspace: _linspace,
    np.nan_to_num: _nan_to_num,
    np.nansum: _without_nan(np.sum, 0.0),
    np.nanprod: _without_nan(np.prod, 1.0),
    np.nancumsum: _without_nan(np.cumsum, 0.0),
    np.nanmean: _nanmean,
    np.nanvar: _nanvar,
    np.nanstd: lambda *args, **options: np.sqrt(_nanvar(*args, **options)),
    np.take: _take,
    np.nanmax: lambda a, axis=None, **options: np.fmax.reduce(traced_array(a), axis, **options),
    np.nanmin: lambda a, axis=None, **options: np.fmin.reduce(traced_array(a), axis, **options),
    np.count_nonzero: _count_nonzero,
    np.isclose: _isclose,
    np.allclose: lambda *args, **options: np.all(_isclose(*args, **options)),
    np.sort: _sort,
    np.median: _median,
    np.gradient: _gradient,
    np.linalg.norm: _norm,
    np.linalg.solve: lambda a, b: linalg.solve(objects(a), objects(b)),
    np.linalg.inv: _inverse,
    np.linalg.det: lambda a: linalg.determinant(objects(a)),
    np.linalg.slogdet: _slogdet,
    np.linalg.matrix_power: _matrix_power,
    np.linalg.cholesky: lambda a: linalg.cholesky(objects(a)),
}
