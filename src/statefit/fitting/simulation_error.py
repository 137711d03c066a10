"""`focus="simulation"` for a nonlinear model: the dynamics that simulate best, then the noise.

The first stage fits the model without its process noise, with one free deviation per output. Its
errors are not white, so the covariance of its estimates is that of a Newton step on data simulated
with the noise that the second stage finds.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from statefit.compiler.dependence import depends_on
from statefit.compiler.tracing import symbols
from statefit.data.records import Data
from statefit.data.summary import summarise
from statefit.errors import ModelError, NumericalError
from statefit.fitting.fit import TWO_STAGES
from statefit.fitting.parametric_fit import ParametricFit
from statefit.fitting.uncertainty import Directions, Uncertainty, doubts
from statefit.models.distributions import Normal
from statefit.models.nonlinear import as_distribution, centre_of
from statefit.models.parameters import Fixed, Positive
from statefit.numerics.arrays import Array
from statefit.numerics.factors import root
from statefit.states.nonlinear_simulation import Simulator, private_rng
from statefit.states.shooting.method import Shooting
from statefit.states.shooting.profiled import Profiled, first_starts
from statefit.states.shooting.segments import Segments

_ERRORS = "simulation error"
_RUNS = 400


def _simulator(model: Any, data: Data) -> tuple[Any, list[str]]:
    """The model of the first stage, and the free parameters that have a say in it."""
    spread, observation = summarise(data).std[: data.n_outputs], model.observation

    def measured(x: Any, u: Any, p: Any, t: Any) -> Normal:
        return Normal(centre_of(as_distribution(observation(x, u, p, t))), p[_ERRORS])

    model.traced_for(data)
    declared = {**model.parameters, _ERRORS: Positive(0.3 * np.where(spread > 0, spread, 1.0))}
    bare = model.without_process_noise(declared, measured)
    traced, shaping = bare.traced_for(data), []
    noise = symbols("noise", traced.initial.noise_size)
    known = [x for x in traced.initial.from_normal(noise) if not depends_on(x, noise)]
    centres = [*known, *centre_of(traced.transition), *centre_of(traced.observation)]
    for name, one in model.parameters.items():
        if len(one.entries) and depends_on(centres, traced.theta[model.parameters.slices[name]]):
            shaping.append(name)
    if not shaping:
        raise ModelError("no free parameter changes the simulation; use the default focus")
    return _holding(bare, [name for name in model.parameters if name not in shaping]), shaping


def _holding(model: Any, names: list[str]) -> Any:
    return model.with_params(**{name: Fixed(model.parameters[name].value) for name in names})


def fit_simulation_error(
    model: Any, data: Data, method: Any, stderr: bool, solve: Callable[[Any, Any], ParametricFit]
) -> ParametricFit:
    """`history` follows the first stage, whose own criterion is its "loglik"."""
    bare, shaping = _simulator(model, data)
    first = solve(bare, Shooting("estimated"))
    moved = model.with_params(**{name: first.params[name] for name in shaping})
    second = first if first.interrupted else solve(_holding(moved, shaping), method)
    fitted = model.with_params(**{name: second.params[name] for name in model.parameters})
    last = second if first.converged and not second.converged else first
    uncertainty = Uncertainty.unknown(fitted.parameters)
    if stderr and not last.interrupted:
        uncertainty = _joined(fitted, _sandwich(first, fitted, data), second.uncertainty, shaping)
    own = doubts(first.uncertainty, first.model.parameters)
    warnings = [text for text in (*first.warnings, *second.warnings) if text not in own]
    warnings += doubts(uncertainty, fitted.parameters)
    return replace(
        second,
        model=fitted,
        estimator="Newton's method on the simulation error",
        status=last.status,
        message=last.message,
        n_params=fitted.parameters.n_free,
        _history={name: path for name, path in first.history.items() if name != _ERRORS},
        initial_states=first.initial_states,
        notes=tuple(dict.fromkeys((TWO_STAGES, *first.notes, *second.notes))),
        warnings=tuple(dict.fromkeys(warnings)),
        options={"focus": "simulation"},
        uncertainty=uncertainty,
    )


def _sandwich(first: ParametricFit, fitted: Any, data: Data) -> Uncertainty:
    bare = Shooting("estimated").gridded(_holding(first.model, [_ERRORS]), data)
    parameters, segments = bare.parameters, Segments(bare, data, False)
    with np.errstate(all="ignore"):
        profiled = Profiled(segments, parameters, [first_starts(segments, parameters.theta)])
        at = profiled.at(parameters.theta)
        scores = _simulated_scores(profiled, fitted, bare, data)
    z = parameters.coordinates()
    jacobian = parameters.constrain(z)[1][profiled.free]
    held = np.isin(np.array(parameters.labels)[parameters.entries], first.on_bound)
    directions = Directions(jacobian.T @ at.information @ jacobian, z, held)
    if len(directions.root):
        white = scores @ jacobian @ directions.root.T
        directions.root = root(np.atleast_2d(np.cov(white.T))) @ directions.root
    return directions.uncertainty(parameters, z)


def _simulated_scores(profiled: Profiled, fitted: Any, bare: Any, data: Data) -> Array:
    """The first stage's gradient at its estimate, on outputs simulated with all their noise."""
    segments, at, rng, scores = profiled.segments, profiled.best, private_rng(), []
    assert at is not None
    starts, r = segments.states(at.theta, at.starts), segments.size
    rows = np.concatenate(
        [
            bare.positions(record) + span[0]
            for record, span in zip(data.records, segments.spans, strict=True)
        ]
    )
    gaps = np.isnan(segments.y[rows])
    runs = [
        Simulator(fitted, record.read()[1], fitted.times(data, record), x0, noisy=True)
        for record, x0 in zip(data.records, starts, strict=True)
    ]
    for _ in range(_RUNS):
        segments.y[rows] = np.where(gaps, np.nan, np.concatenate([one.run(rng)[0] for one in runs]))
        shots = segments.shoot(at.theta, at.starts, tuple(profiled.free.tolist()))
        if np.isfinite(shots.value).all():
            g = shots.gradient
            scores.append(g[:, r:].sum(axis=0) + np.einsum("ki,kij->j", g[:, :r], at.slopes))
    if len(scores) < _RUNS / 2:
        raise NumericalError(
            "simulations with the fitted noise overflow, so they give no standard errors; pass"
            " stderr=False, or use the default focus"
        )
    return np.array(scores)


def _joined(model: Any, first: Uncertainty, second: Uncertainty, shaping: list[str]) -> Uncertainty:
    """The two stages, taken as independent."""
    size = model.parameters.size
    own = model.parameters.pack(
        [name in shaping] * p.value.size for name, p in model.parameters.items()
    )
    return Uncertainty(
        first.cov[:size, :size] + second.cov,
        np.vstack([first.flat[:, :size], second.flat]),
        np.where(own, first.stderr[:size], second.stderr),
        first.confounded + second.confounded,
        first.on_bound + second.on_bound,
    )
