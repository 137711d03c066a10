"""From one start to a maximum over named parameters, and the real curvature there."""

import numpy as np

from statefit.fitting.surface import Informed, ScoreSurface, Surface
from statefit.fitting.uncertainty import Directions
from statefit.numerics.arrays import Array
from statefit.optimise.curvature import differenced
from statefit.optimise.levenberg_marquardt import check_stopping, maximise
from statefit.optimise.progress import Progress
from statefit.optimise.result import INTERRUPTED, Optimum, Status

_FAR_OFF = 0.5  # a promised gain above which a score without a likelihood of its own is not trusted
_CLEAR = 1e-2  # a least scaled eigenvalue above which the optimiser's own differences are enough
_ON_KINK = 0.1  # a promised gain
_MOST_ESCAPES, _MOST_SCORE_STEPS = 10, 20


def _is_on_kink(ascent: Optimum) -> bool:
    """There the gradient does not vanish, but it promises next to nothing."""
    if not isinstance(ascent.point, Informed):
        return False
    white = Directions(ascent.point.curvature()[0], ascent.x).root @ ascent.point.gradient
    return bool(0.5 * white @ white < _ON_KINK)


def status_of(converged: bool, message: str) -> Status:
    if message == INTERRUPTED:
        return Status.INTERRUPTED
    return Status.CONVERGED if converged else Status.STALLED


class Climb:
    """Runs the optimiser, and checks what it cannot see: bounds, ridges, and saddles at the end."""

    def __init__(self, surface: Surface, max_iter: int, tol: float, progress: Progress) -> None:
        check_stopping(max_iter, tol)
        self.surface, self._progress = surface, progress
        self._max_iter, self._tol = max_iter, tol
        self.path = [surface.parameters.coordinates()]
        self.converged, self.message = False, INTERRUPTED
        self.directions: Directions | None = None
        self.held = np.zeros(len(self.path[0]), bool)
        """The coordinates that ended on a bound."""

    @property
    def status(self) -> Status:
        return status_of(self.converged, self.message)

    def run(self, curvature_wanted: bool) -> None:
        try:
            with np.errstate(all="ignore"):
                ascent = self._ascend()
                if curvature_wanted and not ascent.interrupted and len(ascent.x):
                    self._examine(ascent)
        except KeyboardInterrupt:
            if not self.surface.visited:
                raise
            self.converged, self.message = False, INTERRUPTED

    def _maximise(self, tol: float, most: int | None = None) -> Optimum:
        left = max(self._max_iter + 1 - len(self.path), 0)
        left = left if most is None else min(left, most)
        self.surface.restart()
        ascent = maximise(
            self.surface,
            self.path[-1],
            max_iter=left,
            tol=tol,
            constraints=self.surface.limits,
            progress=self._progress,
        )
        self.path += ascent.path[1:]
        self.converged = ascent.converged
        self.message = ascent.message.replace(f"max_iter={left},", f"max_iter={self._max_iter},")
        stuck = not (ascent.converged or ascent.interrupted) and len(ascent.path) <= left
        if stuck and _is_on_kink(ascent):
            self.converged = True
            self.message = (
                "the maximum is on a kink of the likelihood, where no step gains anything"
            )
        return ascent

    def _ascend(self) -> Optimum:
        surface = self.surface
        if isinstance(surface, ScoreSurface):
            # Far off, the score may not point uphill; the likelihood's own gradient always does.
            for following, most in (("likelihood", _MOST_SCORE_STEPS), ("root", None)):
                if (ascent := self._maximise(max(self._tol, _FAR_OFF), most)).interrupted:
                    return ascent
                surface.phase = following
        for _ in range(_MOST_ESCAPES):
            ascent = self._maximise(self._tol)
            self.held = np.zeros(len(ascent.x), bool)
            if ascent.interrupted or len(self.path) > self._max_iter:
                return ascent
            if (better := self._check_bounds(ascent)) is None:
                return ascent
            self.path.append(better)
        return self._maximise(self._tol)

    def _check_bounds(self, ascent: Optimum) -> Array | None:
        """Mark the coordinates that are on a bound, or return a better point further in.

        Near a bound the transform flattens the likelihood, whether or not the bound is the best.
        """
        slack = 10 * max(self._tol, 1e-6)
        for i in self.surface.logarithmic:
            assert ascent.curvature is not None
            if ascent.curvature[i, i] > 1:
                continue
            level = []
            for sign in (-1, 1):
                best, gain = None, 0.0
                for distance in (1, 2, 3, 4, *range(6, 42, 2)):
                    z = ascent.x + sign * distance * (np.arange(len(ascent.x)) == i)
                    point = self.surface.probe(z)
                    # Where the model breaks down on the way, the last level stands for the bound.
                    if point is None and distance > 4:
                        break
                    change = -np.inf if point is None else point.value - ascent.point.value
                    best, gain = (z, change) if change > max(gain, slack) else (best, gain)
                    if change < gain - slack:
                        break
                if best is not None:
                    return best
                level.append(change >= -slack)
            self.held[i] = level[0] != level[1]
        return None

    def _examine(self, ascent: Optimum) -> None:
        z, gradient, curvature = ascent.x, ascent.point.gradient, ascent.curvature
        if isinstance(ascent.point, Informed):
            self.directions = Directions(ascent.point.curvature()[0], z, self.held)
            return
        assert curvature is not None
        directions = Directions(curvature, z, self.held)
        clear = ascent.converged and directions.least > _CLEAR
        # Along a curved ridge the curvature vanishes only where the gradient does, so each of the
        # two is refined with the other's help.
        for _ in range(1 if clear else 3):
            if ascent.converged:
                z, gradient = self._polished(z, gradient, directions, 1e-9 if clear else 1e-18)
            if clear:
                break
            curvature = differenced(self.surface.gradient, z, previous=curvature)
            directions = Directions(curvature, z, self.held)
            if not ascent.converged or directions.least > _CLEAR:
                break
        if z is not ascent.x:
            self.path[max(len(self.path) - 1, 1) :] = [z]
        self.directions = directions
        if self.converged and not directions.is_maximum:
            self.converged = False
            self.message = "this is a saddle point or a kink, not a maximum; try other starts"
        elif self.converged and self._is_rough(z, directions):
            self.converged, self.directions = False, None
            self.message = (
                "the likelihood is rough here, as where the model is chaotic; try other starts, or"
                " a particle method"
            )

    def _is_rough(self, z: Array, directions: Directions) -> bool:
        """Whether a tiny standard error is belied by a value that hardly falls over its length."""
        if not len(directions.root) or not (abs(move := directions.root[-1]) < 1e-6 * abs(z)).all():
            return False
        points = [self.surface.probe(z + way * move) for way in (-1, 0, 1)]
        before, here, after = (point.value if point else -np.inf for point in points)
        return bool(abs(2 * here - before - after) < 0.05)

    def _polished(
        self, z: Array, gradient: Array, directions: Directions, goal: float
    ) -> tuple[Array, Array]:
        """Newton steps within the determined directions, for as long as the gradient shrinks."""
        root = directions.root
        if directions.least <= _CLEAR:
            # A weak direction may be a ridge whose curvature is not yet seen to vanish.
            root = root[np.linalg.norm(root / directions.scale, axis=1) < 30]
        for _ in range(6):
            white = root @ gradient
            if not goal < white @ white < 0.1:
                break
            moved = z + white @ root
            new = self.surface.gradient(moved)
            if new is None or np.linalg.norm(root @ new) >= np.linalg.norm(white):
                break
            z, gradient = moved, new
        return z, gradient
