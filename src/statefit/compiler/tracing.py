"""Run a user's function on symbols, and make sure that the graph is that function.

Python's `if`, `max` and `min` work: the function is run once along each path, and the results are
joined by selections. Every trace is then compared with the function run on floats.
"""

import copy
import dataclasses
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from statefit.compiler import graph
from statefit.compiler.graph import Expr, Untraceable, Value
from statefit.compiler.rebinding import rebound
from statefit.compiler.traced_arrays import objects, traced_array
from statefit.errors import ModelError
from statefit.numerics.arrays import Array

Point = Mapping[str, Array]
"""Numbers for the symbols of each name."""

_MOST_PATHS, _MOST_DECISIONS = 256, 64
_OURS = os.path.dirname(os.path.dirname(__file__))
_point: ContextVar[Point | None] = ContextVar("point", default=None)


def symbols(name: str, *shape: int) -> Any:
    """An array of symbols; the same name gives the same ones. In the check of a trace, numbers."""
    point, indices = _point.get(), range(int(np.prod(shape)))
    if point is not None:
        return np.array([_number(point, name, i) for i in indices]).reshape(shape)
    return traced_array([graph.node("symbol", name, i) for i in indices]).reshape(shape)


def checking() -> bool:
    """Whether `symbols` gives trial numbers, at which a law's arguments may be out of range."""
    return _point.get() is not None


def _number(point: Point, name: str, index: int) -> float:
    # Symbols that the caller does not know of, such as a law's noise, lie between 0.1 and 0.9.
    return float(point[name][index]) if name in point else 0.1 + (0.37 + 0.61 * index) % 0.8


def map_arrays(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to matching arrays or values in dicts, lists, tuples and dataclasses."""
    first = trees[0]
    if all(isinstance(tree, np.ndarray | Expr | float) for tree in trees):
        if len({np.shape(tree) for tree in trees}) == 1:
            return function(*trees)
    elif all(type(tree) is type(first) for tree in trees):
        if dataclasses.is_dataclass(first) and not isinstance(first, type):
            new, names = copy.copy(first), [field.name for field in dataclasses.fields(first)]
            fields = [{name: getattr(tree, name) for name in names} for tree in trees]
            vars(new).update(map_arrays(function, *fields))
            return new
        if isinstance(first, dict) and all(tree.keys() == first.keys() for tree in trees):
            return {k: map_arrays(function, *(tree[k] for tree in trees)) for k in first}
        if isinstance(first, list | tuple) and len(set(map(len, trees))) == 1:
            return type(first)(map_arrays(function, *row) for row in zip(*trees, strict=True))
        if not isinstance(first, dict | list | tuple) and all(tree == first for tree in trees):
            return first
    raise Untraceable("the kind or shape of the result must not depend on the arguments' values")


def values_of(tree: Any) -> list[Value]:
    """Every float and expression in a traced result."""
    found: list[Value] = []
    map_arrays(lambda part: found.extend(objects(part).flat), tree)
    return found


def evaluate(tree: Any, point: Point) -> Any:
    """A traced result with numbers for its symbols. It interprets the graph, so it is slow."""
    numbers = iter(graph.rewrite(values_of(tree), lambda s: _number(point, *s.args)))
    return map_arrays(
        lambda part: np.fromiter(numbers, float, np.size(part)).reshape(np.shape(part)), tree
    )


def trace(name: str, function: Any, call: Callable[[Any], Any], points: Iterable[Point]) -> Any:
    """The result of `call(function)`, with expressions in its arrays.

    `call` makes its arguments with `symbols` and returns what `map_arrays` can walk. `points`
    are admissible numbers for the symbols, on which the trace is checked.
    """
    with np.errstate(all="ignore"):
        try:
            result = _unrefused(lambda: call(function))
        except Exception:
            try:
                result = _unrefused(lambda: call(rebound(function)))
            except Exception as error:
                raise ModelError(_explanation(name, function, error)) from error
        for point in points:
            _check(name, function, call, result, point)
    return result


def _unrefused(run: Callable[[], Any]) -> Any:
    """A function that catches a refusal takes another path on symbols than on numbers."""
    refusals: list[Untraceable] = []
    token = graph.refusals.set(refusals)
    try:
        result = _all_paths(run)
    finally:
        graph.refusals.reset(token)
    for refusal in refusals:
        # NumPy itself asks whether an operand is an integer, and that refusal leaves no frame.
        frames = traceback.extract_tb(refusal.__traceback__)
        if len(frames) > 1 or refusal.args[0] != graph.NEEDS_INTEGER:
            raise refusal
    return result


def _all_paths(run: Callable[[], Any]) -> Any:
    paths = 0

    def explore(forced: list[bool]) -> Any:
        """The joined results of all paths that begin with these answers; None if all assert."""
        nonlocal paths
        paths += 1
        asked: dict[str, tuple[Expr, bool]] = {}

        def decide(condition: Expr) -> bool:
            if condition.key not in asked:
                if paths > _MOST_PATHS or len(asked) >= _MOST_DECISIONS:
                    raise Untraceable(
                        f"more than {_MOST_PATHS} paths or {_MOST_DECISIONS} decisions depend on"
                        " the arguments. Use np.where, np.maximum or np.clip in place of if, max"
                        " and min, and give each loop a fixed length"
                    )
                answer = forced[len(asked)] if len(asked) < len(forced) else True
                asked[condition.key] = condition, answer
            return asked[condition.key][1]

        token = graph.decide.set(decide)
        try:
            result = run()
        except AssertionError:
            if not asked:
                raise
            result = None
        finally:
            graph.decide.reset(token)
        conditions, answers = [c for c, _ in asked.values()], [a for _, a in asked.values()]
        for depth in reversed(range(len(forced), len(asked))):
            result = _joined(conditions[depth], result, explore([*answers[:depth], False]))
        return result

    if (result := explore([])) is None:
        raise Untraceable("an assertion fails whatever the arguments are")
    return result


def _joined(condition: Expr, taken: Any, other: Any) -> Any:
    """A path that ends in a failed assertion gives NaN, which every method reports."""
    if taken is None and other is None:
        return None
    if taken is None or other is None:
        nan = map_arrays(lambda a: np.full(np.shape(a), np.nan), other if taken is None else taken)
        taken, other = (nan if part is None else part for part in (taken, other))
    return map_arrays(lambda a, b: np.where(condition, a, b), taken, other)


def _check(name: str, function: Any, call: Callable[[Any], Any], result: Any, point: Point) -> None:
    token = _point.set(point)
    try:
        direct = np.array(values_of(call(function)), dtype=float)
    except ModelError as error:
        raise ModelError(_explanation(name, function, error)) from error
    except (ArithmeticError, AssertionError, TypeError, ValueError, Warning):
        return  # the point lies outside the function's domain, or it works on symbols only
    finally:
        _point.reset(token)
    traced = np.array(values_of(evaluate(result, point)))
    if direct.shape == traced.shape:
        finite = np.isfinite(direct)
        rounding = 1e-11 * np.abs(direct[finite]).max(initial=0.0)
        if np.allclose(traced[finite], direct[finite], rtol=1e-7, atol=rounding):
            return
    raise ModelError(
        f"{name}{_place(function)} gives {direct[:6]} on numbers, but {traced[:6]} when traced."
        " It must depend on its arguments alone: return a law instead of drawing random numbers,"
        " keep nothing between calls, and do not test types or catch exceptions"
    )


def _place(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return "" if code is None else f" ({code.co_filename}, line {code.co_firstlineno})"


def _explanation(name: str, function: Any, error: BaseException) -> str:
    """The user's own line, and what went wrong there."""
    home = getattr(getattr(function, "__code__", None), "co_filename", None)
    libraries = (_OURS, *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")))
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.filename == home or not f.filename.startswith(libraries)]
    where = f"{_place(function)}: "
    if own:
        where = f" at {own[-1].filename}, line {own[-1].lineno}:\n    {own[-1].line}\n"
    cause = error.__cause__ if isinstance(error.__cause__, Untraceable) else error
    if isinstance(cause, Untraceable):
        return f"{name} cannot be traced{where}{cause}"
    if isinstance(cause, ModelError):
        return f"{name} failed{where}{cause}"
    text = f"{name} failed{where}{type(cause).__name__}: {cause}"
    if any(word in str(cause) for word in ("Expr", "object", "'O'", "ufunc", "as indices")):
        text += (
            "\nThe arguments are symbols, not numbers: use NumPy's arithmetic and elementary"
            " functions, np.where in place of masks, and np.interp for tables"
        )
    return text
