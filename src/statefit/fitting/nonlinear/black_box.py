"""`identify(nonlinear=...)`: from the linear fit to a nonlinear one, if that simulates better."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.data.summary import summarise
from statefit.errors import DataError, ModelError, silenced
from statefit.fitting.fit import TWO_STAGES
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.nonlinear.linear_start import Start, in_segments, scaled, splits, whitened
from statefit.fitting.nonlinear.noise_model import fitted_noise
from statefit.fitting.nonlinear.nonlinear_fit import NonlinearFit, StaticCurve
from statefit.fitting.nonlinear.simulation_error import mean_squares
from statefit.fitting.nonlinear.structures import STRUCTURES, Plant
from statefit.fitting.nonlinear.training import CHEAP, MOST_WEIGHTS, Candidate, Training
from statefit.models.black_box import BlackBoxModel, Equations
from statefit.models.constraints import Covariance, Fixed, Positive
from statefit.numerics.arrays import Array, frozen
from statefit.optimise.levenberg_marquardt import Stopping
from statefit.optimise.result import INTERRUPTED, Interruption, Status
from statefit.states.gaussian.ekf import EKF

_MOST_STARTS = 8
_EVIDENCE = 3.0
"""A held-out log-likelihood ratio that chance reaches under 5% of the time (Wasserman 2020)."""
_ENDINGS = {
    Status.CONVERGED: "the held-out error stopped falling",
    Status.MAX_ITER: "the held-out error was still falling at max_iter or the limit on work",
    Status.INTERRUPTED: INTERRUPTED,
}


def check_structure(nonlinear: Any, data: Data, **linear_only: Any) -> str:
    """The structure's name, before any work is spent on the linear model."""
    name = "network" if nonlinear is True else nonlinear
    if not isinstance(name, str) or (name := name.lower().replace("_", "-")) not in STRUCTURES:
        raise ModelError(f"nonlinear must be True or one of {list(STRUCTURES)}, not {nonlinear!r}")
    if not data.n_inputs:
        raise DataError("a nonlinear black box is fitted by simulation, so it needs inputs")
    if name == "wiener-hammerstein" and data.n_inputs * data.n_outputs > 1:
        raise ModelError(
            "a Wiener-Hammerstein model has one input and one output; use nonlinear=True"
        )
    for option in (option for option, given in linear_only.items() if given):
        raise ModelError(f"{option} is for a linear model; leave it out with nonlinear=")
    return name


def fit_black_box(
    linear: LinearFit, name: str, direct: bool, stopping: Stopping, rng: np.random.Generator
) -> NonlinearFit:
    """With `direct`, the inputs may reach the outputs within a sample."""
    model, data = linear.without_delays()
    p, summary = data.n_outputs, summarise(data)
    mean, std = summary.mean, np.where(summary.std > 0, summary.std, 1.0)
    used = in_segments(model, data)
    segments, start = scaled(model, used, mean, std)
    training = Training(segments, direct, stopping, rng)
    if not training.held.any():
        raise DataError("there are too few samples to hold some out; fit a linear model")
    with np.errstate(all="ignore"):
        plain = chosen = training.judged(training.wired(STRUCTURES["network"], start, 0))
        training.best = baseline = found = plain
        with Interruption() as stop:
            if not linear.interrupted:
                baseline = _best_linear(training, plain)
                _search(training, name, baseline)
        stopped = stop.happened or linear.interrupted
        if _is_better(training, training.best, baseline):
            chosen = found = training.best
        elif _is_better(training, baseline, plain):
            chosen = found = baseline
        with Interruption() as stop:
            if chosen is not plain and not stopped:
                chosen = training.finished(chosen)
        z = segments.simulate(chosen.graph, chosen.x)
        noise = partial(fitted_noise, chosen.graph, chosen.weights, z, segments)
        G, deviations = noise(quick=True)
        stopped |= stop.happened
        with Interruption() as stop:
            G, deviations = noise(quick=stopped)
    status = Status.INTERRUPTED if stopped or stop.happened else training.status

    def rmse(one: Candidate) -> Array:
        return frozen(std[:p] * mean_squares(training.errors(one, training.held), training.held) ** 0.5)

    limits = mean[p:] + std[p:] * np.array([segments.u.min(0), segments.u.max(0)])
    delays = linear.delays or (0,) * data.n_inputs
    equations = Equations(chosen.graph, model.order, mean, std, limits, delays)
    parameters = _parameters(chosen.weights, z[:, : model.order], G, deviations, sum(delays))
    result, own = BlackBoxModel(equations, parameters), linear.data
    assert own is not None
    whole = len(used) == len(own) and len(used.records) == len(own.records)
    return NonlinearFit(
        model=result,
        estimator="least simulation error with shrinkage",
        n_params=len(chosen.weights) - model.order * (model.order + 1) + G.size + p,
        data=own,
        n_observed=linear.n_observed,
        _loglik=partial(_loglik, result, own),
        _history={"loglik": frozen(np.array(chosen.values))} if chosen.values else None,
        method=EKF(),
        initial_states=frozen(chosen.states.copy()) if whole else None,
        status=status,
        message=_ENDINGS[status],
        notes=_notes(chosen, used, data),
        warnings=linear.warnings,
        structure=STRUCTURES[name].wording.format(chosen.size) if chosen.size else "linear",
        size=chosen.size,
        order=model.order,
        held_out_rmse=rmse(found),
        linear_rmse=rmse(baseline if found.size else found),
        curves=_curves(chosen, z, data, mean, std),
        outliers=linear.outliers,
    )


def _loglik(model: BlackBoxModel, data: Data) -> float:
    with silenced():
        return float(EKF().loglik(model, data))


def _best_linear(training: Training, plain: Candidate) -> Candidate:
    """The likeliest linear model of a nonlinear system may be far from the best simulator."""
    if len(plain.weights) > MOST_WEIGHTS:
        raise ModelError(
            f"this order takes {len(plain.weights):,} weights, past the limit of {MOST_WEIGHTS:,}"
            " for a nonlinear black box; give a lower one"
        )
    return training.trained(plain, patience=1)


def _search(training: Training, name: str, linear: Candidate) -> None:
    structure, segments, n = STRUCTURES[name], training.segments, training.segments.order
    system = np.zeros_like(linear.wiring.plants[0].system)
    for (unit, _), source, weight in zip(
        linear.wiring.edges, linear.graph.source, linear.weights, strict=True
    ):
        system[linear.wiring.nodes[unit] - system.shape[1], source] = weight
    starts: list[Start] = [whitened(Plant(system, n), linear.states, segments, segments.u)[0]]
    if name == "wiener-hammerstein":
        starts = splits(starts[0].plants[0], segments, training.fitted, training.rng)
    for attempt in range(_MOST_STARTS if structure.random else 1):
        if attempt >= len(starts) and training.work.done > CHEAP:
            break
        training.grown(structure, starts[attempt % len(starts)])


def _is_better(training: Training, one: Candidate, other: Candidate) -> bool:
    return one.worth * training.held.sum() * np.log(other.error / one.error) > _EVIDENCE


def _parameters(weights: Array, x: Array, G: Array, noise: Array, waiting: int) -> dict[str, Any]:
    Q = G @ G.T
    Q += np.eye(len(Q)) * (1e-9 * np.trace(Q) + 1e-12 * noise.min() ** 2)
    return {
        "weights": weights,
        "Q": Covariance(Q),
        "noise": Positive(noise),
        "state_mean": Fixed(np.pad(x.mean(0), (0, waiting))),
        "state_std": Fixed(np.pad(x.std(0), (0, waiting), constant_values=1.0)),
    }


def _notes(chosen: Candidate, used: Data, data: Data) -> tuple[str, ...]:
    notes = [TWO_STAGES] if chosen.values else []
    if not chosen.size:
        notes.append("no nonlinearity did clearly better on held-out blocks, so this one is linear")
    if len(used) < len(data) or len(used.records) > len(data.records):
        notes.append(
            f"{len(used):,} of {len(data):,} samples were simulated, in {len(used.records)}"
            " segments with a first state each"
        )
    return tuple(notes)


def _curves(one: Candidate, z: Array, data: Data, mean: Array, std: Array) -> tuple[StaticCurve, ...]:
    wiring, p, curves = one.wiring, data.n_outputs, []
    places = {f"linear output {i}": i for i in range(p)}
    places |= {name: p + i for i, name in enumerate(wiring.inputs)}
    for argument, value in wiring.curves:
        node, zeros = wiring.nodes[argument], [0.0] * len(wiring.states + wiring.inputs)
        grid = np.linspace(z[:, node].min(), z[:, node].max(), 201)
        curve = np.array([grid, one.graph.nodes(one.weights, zeros, {node: grid})[wiring.nodes[value]]])
        name = argument
        if (k := places.get(argument)) is not None:
            name, curve = (data.output_names + data.input_names)[k], mean[k] + std[k] * curve
        curves.append(StaticCurve(name, *frozen(curve)))
    return tuple(curves)
