"""The search for one output's paths and noise: scan, refine, and scan again."""

import math
from dataclasses import dataclass, replace

import numpy as np

from statefit.fitting.process.likelihood import Coordinates, Likelihood, ProcessPoint, Values
from statefit.fitting.process.starts import QUICKEST, scan, trial_shapes
from statefit.numerics.arrays import Array
from statefit.optimise.levenberg_marquardt import Stopping, maximise
from statefit.optimise.multistart import multistart
from statefit.optimise.result import Optimum, Status, Stopped

LEAST_NOISE = 1e-7
_SLOWEST = 100
"""In lengths of the record."""
_ROUGH = Stopping(6, 0.5)
_ANSWERED = 4.0
"""In deviations; an open loop passes it once in five thousand fits."""
_COLOURED = 2.6
"""The 1% point of the normal distribution, for sums of residual correlations."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution(Stopped):
    values: Values
    coordinates: Coordinates
    optimum: Optimum
    idle: frozenset[int]
    """The inputs that show no effect. Only their gains are fitted."""
    bounds: tuple[Array, Array]
    faint: bool = False
    """Whether noise alone might explain the effect of a sole input."""

    @property
    def value(self) -> float:
        return self.optimum.value

    @property
    def point(self) -> ProcessPoint:
        assert isinstance(self.optimum.point, ProcessPoint)
        return self.optimum.point

    @property
    def misfits(self) -> bool:
        return _is_coloured(self.point.parts.residuals)

    @property
    def vanished(self) -> Array:
        """Over `Values.vector`: the white noise or drift, if there is none to speak of."""
        vague = np.isin(self.coordinates.names, ("noise", "drift"))
        exact = self.optimum.x < self.bounds[0] + 1e-3
        return self._spread(vague & (exact | (self.point.information.diagonal() < 0.01)))

    @property
    def on_bound(self) -> Array:
        """Likewise: time constants and dampings at an end of their range."""
        near = np.abs(np.array(self.bounds) - self.optimum.x).min(0) < 1e-3
        return self._spread(near & self.coordinates.logarithmic)

    def _spread(self, marks: Array) -> Array:
        found = self.coordinates.free.copy()
        found[found] = marks
        return found


class Search:
    def __init__(
        self, likelihood: Likelihood, drift: bool | None, coloured: bool | None, stopping: Stopping
    ) -> None:
        self.likelihood, self.form, self.stopping = likelihood, likelihood.form, stopping
        self.drift, self.coloured = drift, coloured
        self.inputs = len(likelihood.records[0].u)
        self.faint = False
        self.best: Solution | None = None
        """What is in hand if the user interrupts."""

    def run(self) -> Solution:
        rows = [self._resting(j) for j in range(self.inputs)]
        values = Values(np.array(rows), np.zeros(5)).with_noise(0.1, 0.1)
        idle = frozenset(range(self.inputs))
        for j in self._strongest_first(values):
            idle -= {j}
            found = self._best_of(scan(self.likelihood, values, j, 2 * self.form.order - 1), idle)
            values = found.values
        found = self._with_noise(self._scanned_again(found))
        if found.values.colour:
            found = self._scanned_again(found)
        found = self._without_idle_paths(found)
        found = self._solve(found.values, found.idle, self.stopping)
        return replace(self._settled(found), faint=self.faint)

    def _resting(self, j: int) -> Array:
        shapes = trial_shapes(self.form, self.likelihood.longest, j)
        return shapes[len(shapes) // 2] * (np.array(self.form.names) != "gain")

    def _strongest_first(self, values: Values) -> list[int]:
        def likelihood(j: int) -> float:
            return self.likelihood(scan(self.likelihood, values, j, 1)[0]).value

        return sorted(range(self.inputs), key=likelihood)[::-1] if self.inputs > 1 else [0]

    def _best_of(self, starts: list[Values], idle: frozenset[int]) -> Solution:
        def solve(start: Values) -> Solution:
            return self._solve(start, idle, _ROUGH)

        if starts[1:]:
            found = multistart(solve, starts, lambda one: one.value).best
            if found.interrupted:
                raise KeyboardInterrupt
            starts = [found.values]
        return self._solve(starts[0], idle, Stopping(30, 0.02))

    def _scanned_again(self, found: Solution) -> Solution:
        """With the fitted noise, and the other paths in place, a better delay may show."""
        late = self.form.names.index("dead_time") if self.form.delay else 0
        for _ in range(3):
            before = found.value
            for j in range(self.inputs):
                starts = scan(self.likelihood, found.values, j, 1 + (self.form.order > 1), True)
                if len(self.form.names) < 4 and self.inputs == 1:
                    here = found.values.paths[j, late]
                    starts = [one for one in starts if abs(one.paths[j, late] - here) > 1]
                if starts and (other := self._best_of(starts, found.idle)).value > found.value:
                    found = other
            if found.value < before + 1:
                break
        return found

    def _with_noise(self, found: Solution) -> Solution:
        """Add lags of disturbance while the residuals are correlated and BIC agrees."""
        best, price = found, 0.5 * math.log(self.likelihood.observed)
        for order in (1, 2) if self.coloured is not False else ():
            forced = bool(self.coloured) and order == 1
            looped = order == 1 and self._answered(best)
            if not (forced or looped or best.misfits):
                break
            white, drift = found.values.noise[:2]
            size, r = math.hypot(white, drift), found.point.parts.residuals
            peak = np.convolve(np.abs(np.fft.rfft(r))[1:] ** 2, np.ones(5), "same").argmax() + 1
            shapes: list[tuple[float, ...]] = [(1.0,), (4.0,), (20.0,)]
            if order == 2:
                shapes = [(len(r) / (2 * np.pi * peak), damping) for damping in (0.05, 0.5)]
                shapes += [(2.0, 1.0), (8.0, 1.0)]
            starts = [
                best.values.with_noise(0.5 * size, 0.05 * size, factor * size, *shape)
                for shape in shapes
                for factor in (1, 3, 9)
            ]
            starts.sort(key=lambda one: -self.likelihood(one).value)
            # Under feedback a wrong noise biases the paths, so they need new starts too.
            rescanned = [self._rescanned(best.values, time) for time in (2.0, 15.0) if looped]
            other = self._best_of(starts[:2] + rescanned, found.idle)
            added = np.count_nonzero(other.values.noise[2:]) - np.count_nonzero(
                best.values.noise[2:]
            )
            if forced or other.value > best.value + added * price:
                best = other
        return best

    def _answered(self, found: Solution) -> bool:
        """Whether an input's changes follow the residuals, within three samples."""
        r = found.point.parts.residuals
        changes = np.hstack([np.diff(one.u, prepend=0.0) for one in self.likelihood.records])
        sums = [changes[:, k:] @ r[: len(r) - k] for k in range(3)]
        return bool((np.square(sums) > _ANSWERED**2 * (changes**2).sum(1) * (r @ r) / len(r)).any())

    def _rescanned(self, values: Values, time: float) -> Values:
        values = values.with_noise(0.1, 0.02, 1.0, time)
        for j in range(self.inputs):
            values = scan(self.likelihood, values, j, 1, True)[0]
        return values

    def _without_idle_paths(self, found: Solution) -> Solution:
        """Noise alone gains half a unit for each parameter, and the log of the delays tried.

        A sole input is the point of the test, so its path stays, and is only marked.
        """
        likelihood = self.likelihood
        price = 0.5 * len(self.form.names) + math.log(likelihood.longest)
        for j in range(self.inputs):
            without = found.values.with_path(j, self._resting(j))
            # Wald's statistic spares a clear effect the second fit.
            place = np.flatnonzero(found.coordinates.names == "gain")[j]
            wald = found.values.paths[j, 0] ** 2 * found.point.information[place, place]
            if not wald > 20 * price:
                other = self._solve(without, found.idle | {j}, _ROUGH)
                if other.value > found.value - price:
                    found, self.faint = (other, False) if self.inputs > 1 else (found, True)
        return found

    def _settled(self, found: Solution) -> Solution:
        """Without a drift that adds nothing, and with the rest at their best beside a kink."""
        white, drift, *rest = found.values.noise
        if drift and self.drift is None:
            without = found.values.with_noise(white, 0.0, *rest)
            if self.likelihood(without).value > found.value - 0.01:
                found = self._solve(without, found.idle, self.stopping)
        if found.status != Status.STALLED or "dead_time" not in found.coordinates.names:
            return found
        paths = found.values.paths.copy()
        kinks = np.abs(paths[:, -1] - paths[:, -1].round()) < 0.01
        paths[kinks, -1] = paths[kinks, -1].round()
        held = self._solve(replace(found.values, paths=paths), found.idle, self.stopping, kinks)
        whole = self._solve(held.values, found.idle, Stopping(0))
        optimum = found.optimum.moved(whole.optimum.x, whole.point)
        return replace(whole, optimum=optimum).stopped(held.status, held.message)

    def _solve(
        self, values: Values, idle: frozenset[int], stopping: Stopping, held: Array | None = None
    ) -> Solution:
        free, noise = np.ones(values.paths.shape, bool), values.noise.copy()
        free[list(idle), 1:] = False
        if self.form.whole_delay:
            free[:, -1] = False
        elif held is not None:
            free[held, -1] = False
        noise[1] *= self.drift is not False
        values = Values(values.paths, noise)
        x = Coordinates(self.likelihood, values, np.append(free, noise > 0))
        low, high = self._bounds(x)
        rows = np.vstack([-np.eye(len(low)), np.eye(len(low))])

        def constraints(at: Array) -> tuple[Array, Array]:
            excess = np.append(low - at, at - high)
            return excess[excess > -np.inf], rows[excess > -np.inf]

        found = maximise(
            x,
            np.clip(x.start, low, high),
            constraints=constraints,
            step_bound=lambda _: np.where(x.logarithmic, 2.0, np.inf),
            max_iter=min(stopping.max_iter, self.stopping.max_iter),
            tol=stopping.tol,
            progress=self.stopping.progress,
        )
        solution = Solution(
            values=x.values(found.x),
            coordinates=x,
            optimum=found,
            idle=idle,
            bounds=(low, high),
            status=found.status,
            message=found.message,
        )
        if self.best is None or solution.value > self.best.value:
            self.best = solution
        if found.interrupted:
            raise KeyboardInterrupt
        return solution

    def _bounds(self, x: Coordinates) -> tuple[Array, Array]:
        longest = self.likelihood.longest
        times, dampings = (QUICKEST, _SLOWEST * longest), (1e-4, 1e3)
        ranges = dict.fromkeys([*self.form.lags, "disturbance_time"], np.log(times))
        ranges |= dict.fromkeys(["damping", "disturbance_damping"], np.log(dampings))
        ranges |= dict.fromkeys(["noise", "drift", "disturbance"], np.log([LEAST_NOISE, 1e3]))
        ranges["dead_time"] = np.array([0.0, longest])
        low, high = np.array([ranges.get(name, (-np.inf, np.inf)) for name in x.names]).T
        return low, high


def _is_coloured(r: Array) -> bool:
    """By the first correlations, and by Box and Pierce's sum of squares of 25."""
    lags = np.arange(1, min(26, len(r) // 2))
    scores = np.array([r[k:] @ r[:-k] for k in lags]) / (r @ r + 1e-300) * math.sqrt(len(r))
    excess = (scores @ scores - len(lags)) / math.sqrt(2 * len(lags))
    return bool(max(excess, *np.abs(scores[:2])) > _COLOURED)
