"""The one optimiser: damped Newton steps that see a value, a gradient and a curvature.

Values are log-likelihoods, so tolerances are absolute and mean the same for every problem.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from statefit.errors import ModelError, NumericalError
from statefit.fitting.curvature import differenced, made_positive, scales, secant_update
from statefit.fitting.progress import SILENT, Progress
from statefit.fitting.steps import ENTRIES, REACHED, Coordinates, Damped, Limits
from statefit.numerics.arrays import Array

TOLERANCE = 1e-4
INTERRUPTED = "interrupted; this is the best model so far"
_LEAST_DAMPING = 1e-10
_MOST_DAMPING = 1e12
_CORRECTIONS = 3
_RIDGE = 50
_WINDING = 8


class Point:
    """An objective at one x. Subclasses may compute `gradient` lazily, and supply curvatures."""

    value: float
    gradient: Array
    lasts = 1
    """For how many steps a curvature is carried by secant updates before it is worth a new one."""

    def curvatures(self, exact: bool) -> tuple[Array | None, Array | None]:
        """A positive semidefinite stand-in for minus the Hessian and, if `exact`, that itself.

        Either may be unknown. Without the first, the optimiser takes differences of the gradient.
        """
        return None, None

    def local_curvatures(
        self, exact: bool, winding: bool = False
    ) -> tuple[Coordinates, Array | None, Array | None]:
        """Coordinates that may leave out redundant directions, and the curvatures in those.

        `winding` says that the climb follows a curved valley, where redundancy gives steps room.
        """
        return ENTRIES, *self.curvatures(exact)


class Evaluated(Point):
    """A point that knows only its value and gradient."""

    def __init__(self, value: float, gradient: Array) -> None:
        self.value, self.gradient = value, gradient


Objective = Callable[[Array], Point]


@dataclass(frozen=True, eq=False)
class Ascent:
    """Where `maximise` ended, and how it got there."""

    x: Array
    point: Point
    converged: bool
    message: str
    path: list[Array]
    """Every accepted x, from the start on."""
    values: list[float]
    curvature: Array | None
    """The last curvature used, made positive. Pass it to `differenced` for standard errors."""

    @property
    def interrupted(self) -> bool:
        return self.message == INTERRUPTED


class Stopping(NamedTuple):
    """When a climb ends, and where it reports meanwhile: keywords of `maximise`."""

    max_iter: int = 500
    tol: float = TOLERANCE
    progress: Progress = SILENT


def check_stopping(max_iter: int, tol: float) -> None:
    if isinstance(max_iter, bool) or not isinstance(max_iter, int | np.integer) or max_iter < 0:
        raise ModelError(f"max_iter must be a whole number, not {max_iter!r}")
    if not tol >= 0:
        raise ModelError(f"tol must be a gain in log-likelihood, such as 1e-4, not {tol!r}")


def maximise(
    objective: Objective,
    start: Array,
    *,
    max_iter: int = 500,
    tol: float = TOLERANCE,
    limits: Limits | None = None,
    curvature: Array | None = None,
    thorough: bool = False,
    progress: Progress = SILENT,
) -> Ascent:
    """Climb from `start` until a full Newton step promises less than `tol`.

    The objective may answer with a value that is not finite, or raise `NumericalError`, where it
    does not exist. `start` must meet the `limits`. A rough `curvature` for the start saves the
    first differences. `thorough` asks for the exact curvature at the end, to rule out a saddle
    point. Ctrl-C returns the best point so far.
    """
    check_stopping(max_iter, tol)
    with np.errstate(all="ignore"):
        search = _Search(objective, np.array(start, float), limits, tol, thorough)
        try:
            converged, message = search.run(max_iter, progress, curvature)
        except KeyboardInterrupt:
            converged, message = False, INTERRUPTED
    (x, point), path = search.best, search.path
    return Ascent(x, point, converged, message, path, search.values, search.positive)


class _Search:
    """The state of one climb. `age` counts the steps since the curvature was last computed."""

    def __init__(
        self, objective: Objective, x: Array, limits: Limits | None, tol: float, thorough: bool
    ) -> None:
        self.objective, self.limits, self.tol = objective, limits, tol
        point = objective(x)
        if not (np.isfinite(point.value) and np.isfinite(point.gradient).all()):
            raise NumericalError(
                "the likelihood or its gradient is not finite at the starting values; start"
                " closer to the data, or with more noise"
            )
        self.best, self.path, self.values = (x, point), [x], [point.value]
        self.near = limits(x) if limits else None
        """The limits at the best point."""
        self.damping, self.age = 1e-6, 0
        self.positive: Array | None = None
        self.exact: Array | None = None
        self.upward: Array | None = None
        self.coordinates = ENTRIES
        self.by_differences = False
        self.wary = 0
        """Steps for which a recent failure slows the easing of the damping."""
        self.winding = 0
        """Steps for which the valley counts as curved, after a step fell short of its promise."""
        self.gain, self.thorough = np.inf, thorough

    def run(self, max_iter: int, progress: Progress, rough: Array | None) -> tuple[bool, str]:
        if not len(self.best[0]):
            return True, "nothing is free to change"
        if rough is None:
            self.refresh()
            if self.by_differences:
                self.damping = 1e-2  # far off, the Hessian's weak directions mislead
        else:
            self.positive, self.metric = made_positive(rough)[0], scales(rough) ** -2
            self.age, self.by_differences = 1, True
        while True:
            x, point = self.best
            model = self.damped(self.damping)
            step = model.step(point.gradient, self.near)
            promise = model.gain(point.gradient, step)
            if promise < self.tol:
                promise = self.full_promise(promise)
            if promise < self.tol:
                # A secant estimate can be too steep, and knows nothing of saddle points.
                travelled = self.values[-1] - self.values[-1 - min(self.age, len(self.values) - 1)]
                if self.age and (self.by_differences or self.age > 8 or travelled > 20 * len(x)):
                    self.refresh()
                    continue
                if self.thorough and not self.by_differences:
                    self.look_for_saddle()
                if self.upward is None or not self.leave_saddle():
                    return True, f"a Newton step would gain less than {self.tol:g}"
            elif self.on_ridge(promise):
                return True, f"the maximum is a flat ridge: {_RIDGE} steps gained less than 0.01"
            elif len(self.path) > max_iter:
                return False, f"stopped at max_iter={max_iter}, with about {promise:.2g} to gain"
            elif self.attempt(model, step):
                progress.step(f"log-likelihood {self.values[-1]:.10g}")
            elif self.age:
                self.refresh()
            elif self.damping > _MOST_DAMPING or self.lost_in_rounding(model, step):
                promise = self.full_promise(promise)
                if promise < max(self.tol, 1e-2):
                    return True, f"rounding hides the remaining gain of {promise:.1g}"
                return False, (
                    f"no step gains anything, though the gradient promises {promise:.2g}; the"
                    " likelihood is not smooth here, or the model has more parameters than the"
                    " data determine"
                )

    def on_ridge(self, promise: float) -> bool:
        """A mode that the data barely see can be moved for ever, for next to nothing."""
        enough, values = min(100 * self.tol, 0.01), self.values
        return (
            len(values) > _RIDGE and promise < enough and values[-1] - values[-1 - _RIDGE] < enough
        )

    def lost_in_rounding(self, model: Damped, step: Array) -> bool:
        point = self.best[1]
        return model.gain(point.gradient, step) < 1e-15 * abs(point.value) + 1e-13

    def try_at(self, x: Array) -> Point | None:
        try:
            point = self.objective(x)
        except (NumericalError, np.linalg.LinAlgError):
            return None
        return point if np.isfinite(point.value) else None

    def gradient_at(self, x: Array) -> Array | None:
        point = self.try_at(x)
        return point.gradient if point and np.isfinite(point.gradient).all() else None

    def refresh(self) -> None:
        """Compute the curvature anew."""
        x, point = self.best
        # Scoring has a few steps first. It crawls where the model does not fit the data.
        exact = len(self.path) > 4 and self.gain < 10
        previous = self.positive if self.coordinates is ENTRIES else None
        self.coordinates, information, self.exact = point.local_curvatures(exact, self.winding > 0)
        self.age, self.upward = 0, None
        self.by_differences = information is None or not np.isfinite(information).all()
        if information is None or self.by_differences:
            self.coordinates, self.exact = ENTRIES, None
            curvature = differenced(self.gradient_at, x, point.gradient, previous)
            information, self.upward = made_positive(curvature)
        self.positive, self.metric = information, scales(information) ** -2
        if self.exact is not None and self.near and self.near[0].max(initial=-1) > -REACHED:
            self.exact = self.exact + self.stiffening(*self.near)

    def stiffening(self, values: Array, rows: Array) -> Array:
        """Across a limit that holds the climb back, the objective may well curve upward.

        Steps do not go that way, so adding curvature there changes only its definiteness.
        """
        assert self.positive is not None
        model = Damped(self.positive, self.metric, max(self.damping, 1e-8), self.coordinates)
        if not model.positive:
            return np.zeros_like(self.positive)
        across = model.pressed(self.best[1].gradient, values, rows)
        return 100 * (across.T / (across**2 / self.metric).sum(1)) @ across

    def damped(self, damping: float) -> Damped:
        """From the exact curvature if this damping makes it positive, else from its stand-in."""
        assert self.positive is not None
        along = partial(Damped, metric=self.metric, coordinates=self.coordinates)
        if self.exact is not None and (model := along(self.exact, damping=damping)).positive:
            return model
        while not (model := along(self.positive, damping=damping)).positive:
            damping *= 10
            if damping > _MOST_DAMPING:
                return along(np.diag(self.metric), damping=self.damping)
        return model

    def full_promise(self, promise: float) -> float:
        """What an undamped step would gain."""
        if self.damping <= _LEAST_DAMPING:
            return promise
        gradient, model = self.best[1].gradient, self.damped(_LEAST_DAMPING)
        return model.gain(gradient, model.step(gradient, self.near))

    def land(self, model: Damped, x: Array) -> tuple[Array, Point | None]:
        """The objective at x, or at the nearest point within the limits."""
        target = model.within(x, self.limits) if self.limits and np.isfinite(x).all() else x
        if target is None or not np.isfinite(target).all():
            return x, None
        return target, self.try_at(target)

    def attempt(self, model: Damped, step: Array) -> bool:
        """Take the step if it climbs, and set the damping by how well the model foresaw it."""
        x, point = self.best
        promise = model.gain(point.gradient, step)
        target, new = self.land(model, x + step)
        foreseen = new is not None and new.value - point.value > 0.5 * promise
        self.winding = max(self.winding - 1, 0) if foreseen else _WINDING
        # In a curved valley a step runs up the side, and one more from there leads back down.
        for _ in range(0 if self.by_differences or self.age else _CORRECTIONS):
            if new is None or new.value - point.value > 0.5 * promise or len(self.path) < 3:
                break
            near = self.limits(target) if self.limits else None
            further, better = self.land(model, target + model.step(new.gradient, near))
            if better is None or not better.value > new.value:
                break
            target, new = further, better
        if new is None or not new.value > point.value or not np.isfinite(new.gradient).all():
            self.damping *= 10 if new else 100
            self.wary = 3
            return False
        self.gain = new.value - point.value
        ratio = self.gain / promise
        easing = 0.4 if self.wary and not self.by_differences else 0.1
        self.wary = max(self.wary - 1, 0)
        self.damping *= easing if ratio > 0.75 else 0.5 if ratio > 0.5 else 1 if ratio > 0.25 else 3
        self.damping = max(self.damping, _LEAST_DAMPING)
        self.accept(target, new)
        # A curvature from far below says nothing about here.
        stale = not self.by_differences and self.gain > 200 * len(x)
        if stale or self.age >= (max(len(x), 4) if self.by_differences else new.lasts):
            self.refresh()
        else:
            secant = np.array([target - x, point.gradient - new.gradient])
            self.positive = secant_update(model.curvature, *self.coordinates.local(secant))
            self.exact = None
        return True

    def accept(self, x: Array, point: Point) -> None:
        self.best, self.age = (x, point), self.age + 1
        self.near = self.limits(x) if self.limits else None
        self.path.append(x)
        self.values.append(point.value)

    def look_for_saddle(self) -> None:
        coordinates, exact, metric = self.coordinates, self.exact, self.metric
        if exact is None:
            coordinates, information, exact = self.best[1].local_curvatures(True)
            if information is None or exact is None:
                return
            metric = scales(information) ** -2
        if not Damped(exact, metric, 1e-4).positive:
            upward = made_positive(exact)[1]
            self.upward = None if upward is None else coordinates.whole(upward)

    def leave_saddle(self) -> bool:
        """Search along the direction that curves upward, both ways."""
        x, point = self.best
        assert self.upward is not None
        for length in 4.0 ** -np.arange(-1, 12):
            for target in (x + length * self.upward, x - length * self.upward):
                if self.limits and (self.limits(target)[0] > 0).any():
                    continue
                new = self.try_at(target)
                higher = new and new.value > point.value + max(self.tol, 1e-9)
                if new and higher and np.isfinite(new.gradient).all():
                    self.accept(target, new)
                    self.refresh()
                    return True
        return False
