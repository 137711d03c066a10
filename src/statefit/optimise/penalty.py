"""An objective plus a log-prior or a penalty, which is itself an objective of the same vector."""

from functools import cached_property, partial

import numpy as np

from statefit.numerics.arrays import Array
from statefit.optimise.curvature import differenced, made_positive
from statefit.optimise.objective import Curvature, Objective, Point, gradient_at


def penalised(objective: Objective, penalty: Objective | None) -> Objective:
    """Their sum, so a penalty is negative where it discourages. See `unpenalised` for its parts."""
    if penalty is None:
        return objective
    return lambda x: PenalisedPoint(objective(x), penalty, x)


def unpenalised(point: Point) -> Point:
    """The point of the objective beneath all penalties."""
    return unpenalised(point.base) if isinstance(point, PenalisedPoint) else point


class PenalisedPoint(Point):
    def __init__(self, base: Point, penalty: Objective, x: Array) -> None:
        self.base, self.added, self._penalty, self._x = base, penalty(x), penalty, x
        self.value = base.value + self.added.value
        self.terms, self.error, self.secant_steps = base.terms, base.error, base.secant_steps

    @cached_property
    def gradient(self) -> Array:  # type: ignore[override]
        return self.base.gradient + self.added.gradient

    def curvature(self, exact: bool = False, redundant: bool = False) -> Curvature | None:
        if (base := self.base.curvature(exact, redundant)) is None:
            return None
        added = self.added_curvature
        rows = base.coordinates.local(added.coordinates.whole(np.eye(len(added.information))))
        hessian = added.information if added.exact is None else added.exact
        return Curvature(
            base.information + rows.T @ added.information @ rows,
            None if base.exact is None else base.exact + rows.T @ hessian @ rows,
            base.coordinates,
            base.metric,
        )

    @cached_property
    def added_curvature(self) -> Curvature:
        """The penalty's own, or else by differences."""
        if (given := self.added.curvature(exact=True)) is not None:
            return given
        found = differenced(partial(gradient_at, self._penalty), self._x, self.added.gradient)
        return Curvature(made_positive(found)[0], found)
