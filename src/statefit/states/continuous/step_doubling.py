"""How many steps each interval between samples needs, by doubling them until the result settles.

The error of n steps is estimated by their difference from 2n steps (Hairer, Nørsett and Wanner,
Solving Ordinary Differential Equations I, section II.4).
"""

import math
from typing import Any

import numpy as np

from statefit.compiler.calling import call
from statefit.compiler.derivatives import jacobian
from statefit.compiler.lowering import Compiled
from statefit.compiler.tracing import symbols
from statefit.models.continuous import ContinuousModel
from statefit.models.distributions.distribution import at_zero_noise
from statefit.models.traced import TracedModel
from statefit.numerics.arrays import Array
from statefit.numerics.jit import kernel, subroutine

# In multiples of the tolerance: the error allowed as a share of the noise over an interval, and
# that allowed for taking a step's noise as Gaussian, which shrinks only as fast as the step.
_OF_NOISE, _OF_SHAPE = 1e3, 5e3
# Beyond this many steps the allowance grows with their number, so that a jump can meet it.
_MANY = 32.0
_ROUNDING, _OVERFLOW = 1e-13, 1e100


def _shape_errors(field: Any, noise: Any, x: Any) -> Any:
    """What one step's mean and variance miss because the drift and the diffusion bend."""

    def rates(state: Any) -> Any:
        return np.concatenate([field(state, 0.0), np.sum(noise(state, 0.0) ** 2, axis=1)])

    bends = sum(rates(x + move) + rates(x - move) - 2.0 * rates(x) for move in noise(x, 0.0).T)
    return np.where(np.isnan(bends), 0.0, 0.25 * bends)


class Probe:
    """A step that also carries the noise's covariance and `_shape_errors`, and a judge of it."""

    def __init__(self, traced: TracedModel, field: Any, noise: Any) -> None:
        x, n = traced.x, traced.n_states
        mean, cov = at_zero_noise(traced.transition)
        before, after = list(x), list(mean)
        if noise is not None:
            P, missed, F = symbols("P", n, n), symbols("missed", 2 * n), jacobian(mean, x)
            before += [*P.flat, *missed]
            faded = np.concatenate([F @ missed[:n], F**2 @ missed[n:]])
            after += [*(F @ P @ F.T + cov).flat, *(faded + _shape_errors(field, noise, x))]
        self.size = len(before)
        self._code = Compiled([before, traced.known, traced.theta], [after]), self._judge(x)
        self.addresses = np.array([part.address for part in self._code], np.int64)

    def _judge(self, x: Any) -> Compiled:
        """The error over its allowance; and the largest movements and variances so far."""
        n = len(x)
        coarse, fine = symbols("coarse", self.size), symbols("fine", self.size)
        largest, (tolerance, count) = symbols("largest", 2, n), symbols("settings", 2)
        moved, variance = np.abs(fine[:n] - x), np.zeros(n)
        errors = np.abs(coarse[:n] - fine[:n])
        allowed = (moved + 0.01 * largest[0]) * np.maximum(count / _MANY, 1.0)
        if self.size > n:
            rough, variance = (np.diag(z[n : -2 * n].reshape(n, n)) for z in (coarse, fine))
            scale = np.abs(variance) + 0.01 * largest[1] + (tolerance * allowed) ** 2
            errors = np.concatenate([errors, np.abs(rough - variance), np.abs(coarse[-2 * n :])])
            of_mean = allowed + _OF_NOISE * np.sqrt(scale), _OF_SHAPE * np.sqrt(scale)
            allowed = np.concatenate([of_mean[0], _OF_NOISE * scale, of_mean[1], _OF_SHAPE * scale])
        allowed = tolerance * allowed + 1e-300
        allowed[:n] += _ROUNDING * np.sqrt(count) * np.abs(x)
        verdict = [np.max(errors / allowed)], np.maximum(largest, np.array([moved, variance]))
        return Compiled([x, coarse, fine, largest, [tolerance, count]], verdict)


def probe_for(model: ContinuousModel, n_inputs: int) -> Probe:
    traced = model.traced(n_inputs)
    return traced.remembered(Probe, lambda: Probe(traced, *model.fields(n_inputs)))


@subroutine
def _cross(
    address: int, theta: Array, known: Array, ramps: int, count: int, x: Array, row: Array, z: Array
) -> None:
    for i in range(len(z)):
        z[i] = x[i] if i < len(x) else 0.0
    for i in range(len(row)):
        row[i] = known[i]
    row[-2] = length = known[-2] / count
    for step in range(count):
        for i in range(ramps):
            row[i] = known[i] + step * length * known[ramps + i]
        row[-1] = known[-1] + step * length
        call(address, (z, row, theta, z))
        if math.isnan(z[0]):
            return


@kernel
def _refine(
    addresses: Array,
    theta: Array,
    known: Array,
    states: Array,
    limits: tuple[int, int, int, int],
    work: tuple[Array, Array, Array, Array, Array, Array, Array],
    counts: Array,
    errors: Array,
) -> bool:
    ramps, least, most, budget = limits
    x, row, coarse, fine, largest, grown, settings = work
    settled, lost = least, False
    for t in range(len(counts)):
        if math.isfinite(states[t, 0]):
            lost = False
            for i in range(len(x)):
                x[i] = states[t, i]
        for i in range(len(x)):
            lost = lost or not abs(x[i]) < _OVERFLOW
        if not lost:
            count = least
            _cross(addresses[0], theta, known[t], ramps, count, x, row, coarse)
            while True:
                _cross(addresses[0], theta, known[t], ramps, 2 * count, x, row, fine)
                settings[1] = count
                call(addresses[1], (x, coarse, fine, largest, settings, errors[t:], grown))
                if errors[t] <= 1 or 2 * count > most:
                    break
                count, coarse, fine = 2 * count, fine, coarse
            lost = not math.isfinite(errors[t])
            if not lost:
                settled, largest, grown = count, grown, largest
                for i in range(len(x)):
                    x[i] = fine[i]
        counts[t] = settled
        budget -= settled
        if budget < 0:
            return False
    return True


def refine(
    model: ContinuousModel, u: Array, times: Array, states: Array, most: int, budget: int
) -> tuple[Array, Array] | None:
    """The steps for each interval, and its error over the allowance; None past `budget` steps.

    An interval starts from its row of `states`, or if that is NaN from the end of the one before.
    """
    probe, known, n = probe_for(model, u.shape[1]), model.known_rows(u, times), model.n_states
    counts, errors = np.ones(len(u) - 1, np.int64), np.zeros(len(u) - 1)
    limits = model.ramps(u.shape[1]), int(model.substeps or 1), int(model.substeps or most), budget
    sizes = n, known.shape[1], probe.size, probe.size, 2 * n, 2 * n
    work: Any = (*map(np.zeros, sizes), np.array([model.tolerance, 0.0]))
    theta, states = np.array(model.parameters.theta), np.array(states, order="C")
    known = np.ascontiguousarray(known)
    done = _refine(probe.addresses, theta, known, states, limits, work, counts, errors)
    return (counts, np.where(np.isnan(errors), np.inf, errors)) if done else None
