"""`newton` with a particle method."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.data.summary import observed_values
from statefit.errors import ModelError
from statefit.fitting.climb import status_of
from statefit.fitting.parametric_fit import ParametricFit, history
from statefit.fitting.stochastic.approach import (
    Trail,
    approach,
    follow_schedule,
    long_run,
    outer_products,
)
from statefit.fitting.stochastic.sampling import Sampler
from statefit.fitting.stochastic.settling import Settling
from statefit.fitting.uncertainty import Directions, Uncertainty, doubts
from statefit.numerics.arrays import Array, Seed, frozen
from statefit.optimise.levenberg_marquardt import check_stopping
from statefit.optimise.progress import Progress
from statefit.optimise.result import INTERRUPTED
from statefit.states.particle.particle_method import ParticleMethod, noisy_for

TOLERANCE = 0.002
"""The log-likelihood that Monte Carlo error may cost: an error of 0.063 standard errors."""
_CURVATURES = {"auto": long_run, "paper": outer_products}


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ParticleFit(ParametricFit):
    """A fit that also knows how much another seed would change it."""

    errors: Array
    loglik_error: float

    @property
    def mc_error(self) -> dict[str, Any]:
        """The Monte Carlo error of each estimate, in the user's units."""
        return self.model.parameters.named(self.errors)

    def _details(self) -> list[str]:
        named = [f"{k} {e:.2g}" for k, e in zip(self.labels, self.errors, strict=True) if e > 0]
        named.append(f"log-likelihood {self.loglik_error:.2g}")
        return [*super()._details(), f"Monte Carlo errors: {', '.join(named)}"]


def stochastic_fit(
    model: Any,
    data: Data,
    method: ParticleMethod,
    rng: Seed,
    *,
    max_iter: int | None = None,
    tol: float | None = None,
    stderr: bool = True,
    progress: bool | None = None,
    schedule: str | Callable[[int], float] | None = None,
    curvature: str = "auto",
    threads: int | None = None,
    patience: float = math.inf,
) -> ParticleFit:
    """`schedule` gives the length of step k in place of the damped steps; "paper" is k**-0.5.

    `curvature="paper"` steps by the paper's estimate. An infinite `tol` only gets near. After
    `patience` runs, the fit begins to accept a larger Monte Carlo error, and warns if it does.
    """
    if curvature not in _CURVATURES:
        raise ModelError(f'curvature must be "auto" or "paper", not {curvature!r}')
    if not (schedule in (None, "paper") or callable(schedule)):
        raise ModelError(f'schedule must be "paper" or a function of k, not {schedule!r}')
    tol = TOLERANCE if tol is None else tol
    if not tol > 0:
        raise ModelError(f"with particles, tol must be above zero, such as {TOLERANCE}, not {tol}")
    if max_iter is None:
        max_iter = 500 if schedule is None else 100
    check_stopping(max_iter, tol)
    parameters = model.parameters
    sampler, z = Sampler(model, data, method, rng, threads), parameters.coordinates()
    with Progress("newton", progress) as bar, np.errstate(all="ignore"):
        sampler.replan(z)
        start, trail = sampler.sample(z), Trail(bar, max_iter)
        trail.add(z, start.loglik)
        settling = Settling(sampler, trail, math.sqrt(2 * tol), stderr, schedule is None, patience)
        try:
            if not len(z):
                converged, message = True, "nothing is free to change"
            elif schedule is None:
                if max_iter and settling.plateaus.escape(start.loglik):
                    sampler.replan(trail.points[-1])
                    start = sampler.sample(trail.points[-1])
                approach(sampler, start, _CURVATURES[curvature], trail)
                converged, message = settling.run()
            else:
                lengths = schedule if callable(schedule) else lambda k: k**-0.5
                follow_schedule(sampler, start, _CURVATURES[curvature], lengths, trail)
                converged, message = settling.run()
        except KeyboardInterrupt:
            converged, message = False, INTERRUPTED
        z = trail.points[-1]
        if message == INTERRUPTED or settling.plateaus.held.any():
            sampler.replan(z, scores=False)
        loglik, warnings = sampler.loglik(z, 1 if message == INTERRUPTED else 4)
    theta, jacobian = parameters.constrain(z)
    fitted, uncertainty = parameters.with_theta(theta), Uncertainty.unknown(parameters)
    if stderr and settling.curvature is not None and (converged or schedule is not None):
        directions = Directions(settling.curvature, z, settling.plateaus.held != 0)
        uncertainty = directions.uncertainty(parameters, z)
    if not converged:
        warnings.append(f"the fit did not converge: {message}")
    if converged and settling.shortfall > 1.5:
        warnings.append(
            f"to save time, the fit stopped with {settling.shortfall:.2g} times the Monte Carlo"
            " error that it aims for; to go on, fit again from this model with"
            f" method=ParticleFilter({method.particles})"
        )
    if message != INTERRUPTED and noisy_for(data, 2 * loglik.error):
        warnings.append(
            f"the filter's log-likelihood varies by {2 * loglik.error:.2g} from run to run, so the"
            ' estimates may be biased; use more particles, with proposal="auto"'
        )
    notes = [f"{sampler.runs} runs of {sampler.method}"]
    warnings += method.score_doubts(sampler.method, sampler.plans, parameters)
    thetas = np.array([sampler.theta(point) for point in trail.points])
    given = {"schedule": schedule, "curvature": curvature} if schedule else {}
    return ParticleFit(
        model=model.with_parameters(fitted),
        estimator=f"Newton's method with {type(sampler.method).__name__}",
        status=status_of(converged, message),
        message=message,
        n_params=parameters.n_free,
        data=data,
        n_observed=observed_values(data),
        _loglik=float(loglik),
        _history=history(model, thetas, [*trail.logliks[:-1], float(loglik)]),
        method=sampler.method,
        notes=tuple(notes),
        warnings=(*warnings, *doubts(uncertainty, fitted)),
        options=given,
        uncertainty=uncertainty,
        errors=frozen(np.sqrt(np.abs(np.diag(jacobian @ settling.error_cov @ jacobian.T)))),
        loglik_error=loglik.error,
    )
