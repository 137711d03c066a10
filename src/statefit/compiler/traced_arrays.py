"""Arrays of expressions, and the part of NumPy that cannot work on objects by itself."""

from collections.abc import Callable
from typing import Any

import numpy as np

from statefit.compiler import linalg
from statefit.compiler.graph import LOGICAL, Expr, Untraceable, Value, apply, rewrite, select
from statefit.compiler.scalars import UFUNCS, less
from statefit.numerics.arrays import Array


class TracedArray(np.ndarray):
    """An object array of floats and expressions, on which ufuncs and comparisons stay symbolic."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return call_function(function, args, options)

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, TracedArray) and index.shape == self.shape and np.ndim(value) == 0:
            index, value = ..., np.where(index, value, self)
        elif isinstance(value, np.ndarray) and isinstance(self[index], Expr | float | int):
            value = value.item()  # an object array would hold the array itself
        super().__setitem__(index, value)

    @property  # type: ignore[misc]
    def real(self) -> Any:
        return self

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        return self * 1.0 if dtype in (float, np.float64) else super().astype(dtype)


def _value(item: Any) -> Value:
    if isinstance(item, np.ndarray) and item.ndim == 0:
        item = item.item()
    if type(item) is Expr:
        return item
    if not isinstance(item, int | float | np.integer | np.floating | np.bool_):
        raise TypeError(f"expected real numbers in a regular array, not {item!r}")
    return float(item)


def objects(given: Any) -> Array:
    """A new plain object array, each of whose items is a float or an expression."""
    source = np.array(given, dtype=object, order="C")
    items = source.ravel().tolist()
    if {*map(type, items)} <= {float, Expr}:
        return source
    return np.fromiter(map(_value, items), object, len(items)).reshape(source.shape)


def traced_array(given: Any) -> Any:
    return objects(given).view(TracedArray)


def is_traced(given: Any) -> bool:
    """Whether a value, array or nested list is, or may hold, an expression."""
    if isinstance(given, list | tuple):
        return any(map(is_traced, given))
    return type(given) is Expr or (isinstance(given, np.ndarray) and given.dtype == object)


def substitute(values: Any, *pairs: tuple[Any, Any]) -> Any:
    """`values` with each (symbols, replacements) pair put in."""
    if not all(type(s) is Expr for symbols, _ in pairs for s in objects(symbols).flat):
        raise TypeError("numbers cannot be replaced, as in the check of a trace")
    new = {
        symbol.key: value
        for symbols, replacements in pairs
        for symbol, value in np.broadcast(objects(symbols), objects(replacements))
    }
    values = objects(values)
    return traced_array(rewrite(values.flat, lambda s: new.get(s.key, s))).reshape(values.shape)


def _wrapped(result: Any) -> Any:
    if isinstance(result, np.ndarray) and result.dtype == object:
        return result.view(TracedArray) if result.ndim else result.item()
    return type(result)(map(_wrapped, result)) if type(result) in (list, tuple) else result


def _add(a: Value, b: Value) -> Value:
    if type(a) is type(b) is Expr and a.op in LOGICAL and b.op in LOGICAL:
        raise Untraceable("a sum of comparisons is ambiguous; write a | b, or 1.0 * a + b to count")
    return apply("add", a, b)


def _are_matrices(a: Array, b: Array) -> bool:
    return {a.ndim, b.ndim} <= {1, 2} and a.shape[-1] == len(b)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    name, operands = ufunc.__name__, [objects(given) for given in inputs]
    (out,) = options.pop("out", (None,))
    options.pop("dtype", None)
    options.pop("casting", None)
    if options.pop("where", True) is not True or method == "at":
        raise Untraceable(f"this form of np.{name} cannot be traced; use np.where(condition, a, b)")
    if name == "matmul" and not options and _are_matrices(*operands):
        a, b = operands
        result = linalg.product(np.atleast_2d(a), np.atleast_2d(b.T).T)
        result = result.reshape(a.shape[:-1] + b.shape[1:])
    elif name in ("matmul", "vecdot", "matvec", "vecmat"):
        result = ufunc(*operands, **options)
    elif name in UFUNCS:
        rule = _add if (name, method) == ("add", "__call__") else UFUNCS[name]
        if method == "reduce" and ufunc.identity is not None:
            options.setdefault("initial", float(ufunc.identity))
        scalar = np.frompyfunc(rule, ufunc.nin, 1, identity=None)
        with np.errstate(all="ignore"):
            result = getattr(scalar, method)(*operands, **options)
    else:
        raise Untraceable(f"{name} cannot be traced; write it with NumPy's elementary functions")
    if out is None:
        return _wrapped(result)
    out[...] = result
    return out


def call_function(function: Any, args: Any, options: dict[str, Any]) -> Any:
    if function in _FUNCTIONS:
        with np.errstate(all="ignore"):
            return _wrapped(_FUNCTIONS[function](*args, **options))
    args = tuple(traced_array(a) if type(a) is Expr else a for a in args)
    host = np.empty(0)
    return _wrapped(host.__array_function__(function, (np.ndarray,), args, options))


def _where(condition: Any, a: Any, b: Any) -> Any:
    return np.frompyfunc(select, 3, 1)(objects(condition), objects(a), objects(b))


def _select(condlist: Any, choicelist: Any, default: Any = 0.0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = _where(condition, choice, default)
    return default


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    knots, values = objects(xp), objects(fp)
    if knots.ndim != 1 or knots.shape != values.shape:
        raise ValueError("np.interp needs xp and fp of one length")
    slopes = objects(np.append(np.diff(traced_array(values)) / np.diff(traced_array(knots)), 0.0))
    knot, value, slope = map(_table, (knots, values, slopes))

    def one(at: Value) -> Value:
        index: Value = 0.0
        for bit in reversed(range((len(knots) - 1).bit_length())):  # a binary search, unrolled
            index = select(less(at, knot(index + 2.0**bit)), index, index + 2.0**bit)
        inside = value(index) + slope(index) * (at - knot(index))
        above = select(less(knots[-1], at), values[-1] if right is None else _value(right), inside)
        return select(less(at, knots[0]), values[0] if left is None else _value(left), above)

    return np.frompyfunc(one, 1, 1)(objects(x))


def _table(values: Array) -> Callable[[Value], Value]:
    """The function from an index to `values[index]`; past the end it gives the last value."""
    if Expr not in map(type, values):
        table = values.astype(float).tobytes()
        return lambda index: apply("lookup", index, table)
    return lambda index: _value(
        _select([less(index, k + 0.5) for k in range(len(values))], values, values[-1])
    )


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


def _like(fill: float) -> Callable[..., Any]:
    def create(a: Any, dtype: Any = None, shape: Any = None) -> Array:
        return objects(np.full(np.shape(a) if shape is None else shape, fill))

    return create


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.select: _select,
    np.interp: _interp,
    np.sinc: _sinc,
    np.round: lambda a, decimals=0: np.rint(traced_array(a) * 10.0**decimals) / 10.0**decimals,
    np.zeros_like: _like(0.0),
    np.empty_like: _like(0.0),
    np.ones_like: _like(1.0),
    np.linalg.norm: _norm,
    np.linalg.solve: lambda a, b: linalg.solve(objects(a), objects(b)),
    np.linalg.inv: lambda a: linalg.solve(objects(a), objects(np.eye(len(a)))),
    np.linalg.det: lambda a: linalg.determinant(objects(a)),
    np.linalg.cholesky: lambda a: linalg.cholesky(objects(a)),
}
