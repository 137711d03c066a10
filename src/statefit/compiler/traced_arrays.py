"""Arrays of expressions, on which indexing and NumPy's ufuncs stay symbolic."""

from collections.abc import Callable
from typing import Any

import numpy as np

from statefit.compiler import linalg
from statefit.compiler.graph import (
    LOGICAL,
    Expr,
    NumpyRules,
    Untraceable,
    Value,
    apply,
    rewrite,
    select,
)
from statefit.compiler.scalars import UFUNCS, less
from statefit.numerics.arrays import Array

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""Rules for NumPy's functions that cannot work on objects; `numpy_functions` enters them."""
COMPLEX = "complex numbers cannot be traced; write out the real and the imaginary parts"


class TracedArray(np.ndarray):
    """An object array of floats and expressions, on which ufuncs and comparisons stay symbolic."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return call_function(function, args, options)

    def __getitem__(self, index: Any) -> Any:
        if type(index) in (int, slice) or not is_traced(index):
            return super().__getitem__(index)
        parts = _decided(index if isinstance(index, tuple) else (index,))
        for k, part in enumerate(parts):
            if is_traced(part) and all(type(one) in (int, slice, Expr) for one in parts[:k]):
                rest, rows = (*parts[:k], *parts[k + 1 :]), np.moveaxis(objects(self), k, 0)
                if np.ndim(part) == 0:
                    return _taken(rows, _value(part))[rest] if rest else _taken(rows, _value(part))
                if not rest:
                    found = [_taken(rows, one) for one in objects(part).flat]
                    return traced_array(found).reshape(np.shape(part) + rows.shape[1:])
        return super().__getitem__(parts)

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(index) is Expr and self.ndim == 1:
            places = np.arange(len(self))
            index = (index == places) | (index == places - len(self))
        if isinstance(index, TracedArray) and index.shape == self.shape and np.ndim(value) == 0:
            index, value = ..., np.where(index, value, self)
        elif isinstance(value, np.ndarray) and isinstance(self[index], Expr | float | int):
            value = value.item()  # an object array would hold the array itself
        super().__setitem__(_decided(index), value)

    @property  # type: ignore[misc]
    def real(self) -> Any:
        return self

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        kind = np.dtype(dtype).kind
        if kind == "f":
            return self * 1.0
        if kind in "iub" and Expr in map(type, self.flat):
            return self != 0.0 if kind == "b" else np.trunc(self)
        return super().astype(dtype) if kind == "O" else np.asarray(self).astype(dtype)

    def round(self, decimals: Any = 0, out: Any = None) -> Any:
        return np.round(self, decimals)


def _value(item: Any) -> Value:
    if isinstance(item, np.ndarray) and item.ndim == 0:
        item = item.item()
    if type(item) is Expr:
        return item
    if isinstance(item, complex):
        raise Untraceable(COMPLEX)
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


def as_result(result: Any) -> Any:
    if isinstance(result, np.ndarray) and result.dtype == object:
        return result.view(TracedArray) if result.ndim else result.item()
    return type(result)(map(as_result, result)) if type(result) in (list, tuple) else result


def _add(a: Value, b: Value) -> Value:
    if type(a) is type(b) is Expr and a.op in LOGICAL and b.op in LOGICAL:
        raise Untraceable("a sum of comparisons is ambiguous; write a | b, or 1.0 * a + b to count")
    return apply("add", a, b)


def _are_matrices(a: Array, b: Array) -> bool:
    return {a.ndim, b.ndim} <= {1, 2} and a.shape[-1] == len(b)


def _is_boolean(given: Any, operand: Array) -> bool:
    """Whether NumPy would see truth values, which it adds by "or"."""
    if is_traced(given):
        return all(type(item) is Expr and item.op in LOGICAL for item in operand.flat)
    return np.asarray(given).dtype == bool


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    if method == "at" and ufunc.nin == 2:
        array, places, values = inputs
        for place, value in np.broadcast(places, objects(values)):
            array[place] = ufunc(array[place], value)
        return None
    name, operands = ufunc.__name__, [objects(given) for given in inputs]
    if name in ("divmod", "modf"):
        a, b = map(traced_array, (*operands, 1.0)[:2])
        return (a // b, a % b) if name == "divmod" else (np.fmod(a, b), np.trunc(a))
    (out,) = options.pop("out", (None,))
    options.pop("dtype", None)
    options.pop("casting", None)
    where = options.pop("where", True)
    if method == "at" or (where is not True and (out is None or method != "__call__")):
        raise Untraceable(f"this form of np.{name} cannot be traced; use np.where(condition, a, b)")
    summed = name in ("add", "matmul") and method == "__call__" and not all(map(is_traced, inputs))
    boolean = summed and all(map(_is_boolean, inputs, operands))
    constant = not any(Expr in map(type, operand.flat) for operand in operands)
    if constant and (name not in UFUNCS or name.startswith(("less", "greater", "equal", "not_"))):
        result = getattr(ufunc, method)(*(a.astype(float) for a in operands), **options)
        result = result if result.dtype == bool else objects(result)
    elif name == "matmul" and not options and _are_matrices(*operands):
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
        raise Untraceable(
            f"{name} cannot be traced; write it with NumPy's elementary functions, or tabulate it"
            " for np.interp or a spline"
        )
    result = as_result(result) != 0.0 if boolean else as_result(result)
    if out is None:
        return result
    out[...] = result if where is True else np.where(where, result, out)
    return out


def call_function(function: Any, args: Any, options: dict[str, Any]) -> Any:
    if function in FUNCTIONS:
        with np.errstate(all="ignore"):
            return as_result(FUNCTIONS[function](*args, **options))
    args = tuple(traced_array(a) if type(a) is Expr else a for a in args)
    host = np.empty(0)
    return as_result(host.__array_function__(function, (np.ndarray,), args, options))


def lookup(values: Array) -> Callable[[Value], Value]:
    """The function from an index to `values[index]`; past the end it gives the last value."""
    if Expr not in map(type, values):
        table = values.astype(float).tobytes()
        return lambda index: apply("lookup", index, table)

    def chosen(index: Value) -> Value:
        found = values[-1]
        for k in reversed(range(len(values) - 1)):
            found = select(less(index, k + 0.5), values[k], found)
        return found

    return chosen


def _taken(array: Array, index: Value) -> Any:
    """`array[index]` for a symbol. It is NaN where Python would raise an IndexError."""
    size = float(len(array))
    inside = apply("logical_and", less(index, size), less(-size - 0.5, index))
    index = select(less(index, 0.0), index + size, index)
    columns = array.reshape(len(array), -1).T
    found = [select(inside, lookup(column)(index), np.nan) for column in columns]
    return as_result(objects(found).reshape(array.shape[1:]))


def _is_mask(index: Any) -> bool:
    """Whether an index is an array of comparisons."""
    if not isinstance(index, np.ndarray) or index.dtype != object:
        return False
    return any(type(item) is Expr and item.op in LOGICAL for item in index.flat)


def _decided(index: Any) -> Any:
    """An index whose masks are plain. Each of their entries is a decision, as an `if` is."""
    if isinstance(index, tuple):
        return tuple(map(_decided, index))
    return np.array([*map(bool, index.flat)]).reshape(index.shape) if _is_mask(index) else index


Expr.numpy = NumpyRules(call_ufunc, call_function, traced_array)
