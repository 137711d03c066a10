"""A rough fit of a model without process noise to stretches of the records."""

import contextlib
from typing import Any

import numpy as np

from statefit.compiler.dependence import depends_on
from statefit.compiler.derivatives import gradient
from statefit.compiler.lowering import Compiled
from statefit.compiler.tracing import symbols, values_of
from statefit.errors import NumericalError
from statefit.fitting.surface import Informed, Surface
from statefit.models.constraints import Fixed
from statefit.models.nonlinear import centre_of
from statefit.models.parameters import Parameters
from statefit.models.traced import TracedModel
from statefit.numerics.arrays import Array
from statefit.optimise.levenberg_marquardt import maximise
from statefit.optimise.objective import Point
from statefit.optimise.result import Optimum
from statefit.states.shooting.profiled import Profile, Profiled
from statefit.states.shooting.segments import Segments

_STEPS_PER_ROUND = 5


class _Stretches(Surface):
    def __init__(self, parameters: Parameters, profiled: Profiled) -> None:
        self._prepare(parameters, profiled)

    def _evaluate(self, z: Array) -> Point:
        theta, jacobian = self.parameters.constrain(z)
        found, jacobian = self._function.at(theta), jacobian[self._function.free]
        information = jacobian.T @ found.information @ jacobian
        return Informed(found.value, found.gradient @ jacobian, information)


def _ascended(surface: Surface, tol: float, steps: int) -> Optimum:
    z = surface.parameters.coordinates()
    ascent = maximise(surface, z, max_iter=steps, tol=tol, constraints=surface.limits)
    if ascent.interrupted:
        raise KeyboardInterrupt
    return ascent


def _output_density(traced: TracedModel) -> tuple[Compiled, list[bool]]:
    """Sums the outputs' log-density and its gradient; and which of theta move their centre."""
    y, total = symbols("y", traced.n_outputs), symbols("total", 1 + traced.n_theta)
    density = traced.observation.log_density(y, y == y)
    terms = total + np.concatenate([[density], gradient(density, traced.theta)])
    centres = [
        *values_of(traced.initial),
        *centre_of(traced.transition),
        *centre_of(traced.observation),
    ]
    shaping = [depends_on(centres, entry) for entry in traced.theta]
    return Compiled([traced.x, y, traced.known, traced.theta, total], [terms]), shaping


def _with_best_noise(
    parameters: Parameters, segments: Segments, v: Array, tol: float
) -> Parameters:
    """With the outputs' noise fitted to these simulations.

    A joint step from too little noise gains so much by adding some that it may spoil all else.
    """
    density, shaping = segments.traced.program(_output_density)
    seen = ~np.isnan(segments.y).all(axis=1)
    rows = segments.path(parameters.theta, v)[seen], segments.y[seen], segments.known[seen]

    def likelihood(theta: Array) -> tuple[float, Array]:
        total = np.zeros(1 + len(theta))
        density.run(len(rows[0]), *rows, theta, total, total)
        return total[0], total[1:]

    held = {k: Fixed(p.value) for k, p in parameters.items() if any(shaping[parameters.slices[k]])}
    surface = Surface.of(parameters.with_values(held), likelihood)
    return parameters.with_theta(surface.parameters.constrain(_ascended(surface, tol, 50).x)[0])


def climbed(
    model: Any, segments: Segments, guesses: list[Array], tol: float, steps: int
) -> Profile | None:
    """The best point within about so many steps; None if the simulation fails from the start."""
    parameters, settled, best = model.parameters, 0.1 * tol / len(segments.spans), None
    v = segments.fit_starts(parameters.theta, guesses, settled)[0]
    with contextlib.suppress(NumericalError):
        for left in range(steps, -_STEPS_PER_ROUND, -_STEPS_PER_ROUND):
            parameters = _with_best_noise(parameters, segments, v, tol)
            profiled = Profiled(segments, parameters, [v], settled)
            most = int(np.clip(left, 0, _STEPS_PER_ROUND))
            converged = _ascended(_Stretches(parameters, profiled), tol, most).converged
            assert profiled.best is not None
            before, best = best, profiled.best
            parameters, v = parameters.with_theta(best.theta), best.starts
            if converged or (before is not None and best.value - before.value < 10 * tol):
                break
    return best
