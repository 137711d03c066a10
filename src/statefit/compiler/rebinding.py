"""A second chance for functions that call `math` or write into `np.zeros(n)`.

Neither can accept a symbol. A copy of the function, and of the helpers that it names, gets
stand-ins for those two modules among its globals; the originals are left untouched.
"""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from statefit.compiler.graph import OPERATIONS, Expr, apply
from statefit.compiler.traced_arrays import is_traced, traced_array

_LIBRARIES = ("statefit", "numpy", "scipy")
_BUFFERS = (np.zeros, np.ones, np.empty, np.full, np.eye, np.zeros_like, np.empty_like)
_CONVERTERS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)


class _Module:
    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return rebound(getattr(self._module, name))


def rebound(thing: Any, copies: dict[int, Any] | None = None) -> Any:
    """What a traced function should see in place of `thing`."""
    copies = {} if copies is None else copies
    if any(thing is module for module in (np, np.linalg, math)):
        return _Module(thing)
    if isinstance(thing, functools.partial):
        return functools.partial(rebound(thing.func, copies), *thing.args, **thing.keywords)
    if isinstance(thing, types.MethodType):
        return functools.partial(rebound(thing.__func__, copies), thing.__self__)
    if not callable(thing) or isinstance(thing, type):
        return thing
    thing = getattr(thing, "py_func", thing)  # a helper compiled by Numba
    home = (getattr(thing, "__module__", None) or "").partition(".")[0]
    if home == "math":
        return _math_function(thing)
    if home == "numpy" or isinstance(thing, np.ufunc):
        return _NumpyFunction(thing)
    if isinstance(thing, types.FunctionType) and home not in _LIBRARIES:
        return copies.get(id(thing)) or _copy(thing, copies)
    return thing


def _copy(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    scope, old_cells = dict(function.__globals__), function.__closure__ or ()
    cells = tuple(types.CellType() for _ in old_cells)
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    copies[id(function)] = copy
    for name in _names(function.__code__) & scope.keys():
        scope[name] = rebound(scope[name], copies)
    for cell, old in zip(cells, old_cells, strict=True):
        cell.cell_contents = rebound(old.cell_contents, copies)
    return copy


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return set(code.co_names).union(*inner)


def _math_function(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__

    def call(*args: Any) -> Any:
        if not is_traced(args):
            return function(*args)
        values = [traced_array(a).item() for a in args]
        if name == "log" and len(values) == 2:
            return np.log(values[0]) / np.log(values[1])
        # The two libraries mean different things by "remainder".
        if isinstance(ufunc := getattr(np, name, None), np.ufunc) and name != "remainder":
            return ufunc(*values) if len(values) == ufunc.nin else function(*args)
        return apply(name, *values) if name in OPERATIONS else function(*args)

    return call


class _NumpyFunction:
    """A NumPy function whose arrays can hold symbols."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        function = self._function
        if function in _CONVERTERS and args and is_traced(args[0]):
            wanted = options.pop("dtype", args[1] if len(args) > 1 else float)
            args = (args[0], object if np.dtype(wanted) == float else wanted, *args[2:])
        result = function(*map(_viewed, args), **options)
        if type(result) is np.ndarray and (
            result.dtype == object or (function in _BUFFERS and result.dtype == float)
        ):
            return traced_array(result)
        return result


def _viewed(argument: Any) -> Any:
    """Make NumPy hand the call to us, also for a plain array or a flat list of expressions."""
    flat = isinstance(argument, list) and Expr in map(type, argument)
    if flat and not any(isinstance(item, np.ndarray | list | tuple) for item in argument):
        return traced_array(argument)
    return (
        traced_array(argument) if type(argument) is np.ndarray and is_traced(argument) else argument
    )
