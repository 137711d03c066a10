"""`starts=`: further starting models, and the best of the fits from them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.fitting.fit import Fit
from statefit.models.linear import LinearModel
from statefit.models.parameters import Parametric
from statefit.numerics.arrays import Seed
from statefit.numerics.recursions import spectral_radius
from statefit.numerics.seeds import generator_of
from statefit.optimise.multistart import multistart
from statefit.optimise.progress import Progress
from statefit.states.arguments import check_count

Starts = int | Sequence[Mapping[str, Any]]


def starting_models(
    model: LinearModel | Parametric, starts: Starts, rng: Seed, fixed: Any
) -> list[LinearModel | Parametric]:
    """The model itself comes first. `fixed` is the option of a `LinearModel`."""
    if isinstance(starts, Sequence) and all(isinstance(start, Mapping) for start in starts):
        changed = model.replace if isinstance(model, LinearModel) else model.with_params
        return [model, *(changed(**start) for start in starts)]
    if (count := check_count(starts, "starts (or a list of dicts)")) == 1:
        return [model]
    generator = generator_of(0 if rng is None else rng)
    if isinstance(model, LinearModel):
        return [model, *(_moved_matrices(model, fixed, generator) for _ in range(count - 1))]
    return [model, *(_moved_parameters(model, generator) for _ in range(count - 1))]


def _moved_parameters(model: Parametric, rng: np.random.Generator) -> Parametric:
    parameters, z = model.parameters, model.parameters.coordinates()
    deviations = np.where(parameters.logarithmic | (z == 0), 1.5, 1.5 * np.abs(z))
    theta = parameters.transform(z + deviations * rng.normal(size=len(z)))[0]
    return model.with_parameters(parameters.with_theta(theta))


def _moved_matrices(model: LinearModel, fixed: Any, rng: np.random.Generator) -> LinearModel:
    """Entries change by random factors, so units do not matter; the slowest pole keeps its size.

    A matrix with any fixed entry stays.
    """
    held = [one[:1] for one in ([fixed] if isinstance(fixed, str) else fixed or ())]
    moved = {
        name: getattr(model, name) * rng.normal(1.0, 1.0, getattr(model, name).shape)
        for name in "ABC"
        if name not in held
    }
    if "A" in moved and (radius := spectral_radius(moved["A"])) > 0:
        moved["A"] *= spectral_radius(model.A) / radius
    return model.replace(**moved)


def best_of(
    solve: Callable[[Any], Fit],
    models: list[Any],
    data: Data,
    executor: Executor | None,
    show: bool | None,
) -> Fit:
    """The fits travel without their data."""
    with Progress("starts", show, len(models)) as progress:
        found = multistart(
            lambda model: replace(solve(model), data=None), models, criterion, executor, progress
        )
    notes = [f"{found.ties} of {len(models)} starts reached the highest likelihood"]
    notes += [f"start {number} failed: {text}" for number, text in found.failures.items()]
    if found.best.interrupted:
        notes.append(f"interrupted after {len(found.results)} starts")
    return replace(found.best, data=data, notes=(*found.best.notes, *notes))


def criterion(fit: Fit) -> float:
    """What was maximised, also with a penalty or a focus on simulation."""
    if "simulation_error" in fit.history:
        return -0.5 * fit.n_observed * float(np.log(fit.history["simulation_error"][-1]))
    return float(fit.history["loglik"][-1])
