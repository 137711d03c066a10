"""How the one-step errors of a fit change with its parameters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from statefit.analysis.delta_method import Spread, black_box_spread
from statefit.analysis.evaluation import Evaluation
from statefit.analysis.refitting import with_delays
from statefit.data.records import Data
from statefit.errors import StatefitError
from statefit.fitting.fit import Fit
from statefit.fitting.parametric_fit import ParametricFit
from statefit.fitting.subspace import SubspaceFit
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array
from statefit.states.results import Prediction
from statefit.states.verbs import choose_method

_MOST_SLOPES = 2 * 10**7
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_RECORDS = 1000, 20_000, 40


@dataclass(frozen=True)
class Slopes:
    """How the errors of a stretch of the data change along moves of one standard error."""

    data: Data
    errors: list[Array]
    changes: Array
    """(outputs, moves, samples of all records), in single precision."""
    share: float
    """Of all samples."""
    bias: float
    """A rough square of the bias, in standard errors, that fitting many first states causes."""


def slopes(evaluation: Evaluation, seed: int) -> Slopes | None:
    """None unless the model maximises the likelihood of these data, and has standard errors."""
    fit, whole = evaluation.fit, evaluation.data
    if fit is None or isinstance(fit, SubspaceFit) or fit.options.get("focus") == "simulation":
        return None
    samples = _MOST_SLOPES // (max(fit.n_params, 1) * whole.n_outputs)
    if samples < min(_FEWEST_SAMPLES, len(whole)):
        return None
    records = whole.records[:: -(-len(whole.records) // _MOST_RECORDS)]
    data = whole.with_records(records)[: max(min(samples, _MOST_SAMPLES) // len(records), 100)]
    method = choose_method(fit.model, data, evaluation.method, seed)
    # A particle filter is not smooth in the parameters, so it needs long steps.
    step = 1.0 if hasattr(method, "particles") else 1e-3

    def predictions(build: Callable[[], Any]) -> list[Prediction]:
        return method.predict(Evaluation(build(), data, method, fit).restarted, data, 1, seed)

    try:
        base, *moves = _neighbours(fit, step)
        errors, here = Evaluation(base(), data, method, fit).errors(seed), predictions(base)
    except StatefitError:
        return None
    if not moves:
        return None
    mean, std = (np.concatenate([getattr(one, part) for one in here]) for part in ("mean", "std"))
    seen = np.isfinite(np.concatenate(errors))
    scale = seen / (step * np.where(seen, std, 1.0))
    changes = np.zeros((data.n_outputs, len(moves), len(data)), np.float32)
    for number, move in enumerate(moves):
        try:
            moved = np.concatenate([one.mean for one in predictions(move)])
        except StatefitError:  # past a bound: leaving a move out only makes the tests cautious
            continue
        with np.errstate(all="ignore"):
            slope = np.where(seen, (mean - moved) * scale, 0.0)
        # A move off the edge of the predictor's stability has no slope.
        if np.abs(slope).max() < 10:
            changes[:, number] = slope.T
    fitted = fit.initial_states if fit.options.get("initial") == "estimated" else None
    bias = 0.0 if fitted is None else fitted.size**2 / (4 * fit.n_observed)
    return Slopes(data, errors, changes, len(data) / len(whole), bias)


def _neighbours(fit: Fit, step: float) -> Iterator[Callable[[], Any]]:
    """Builders of the fitted model, and then of that model after each move."""
    if isinstance(fit, ParametricFit):
        parameters, rows = fit.model.parameters, Spread.of(fit).root
        assert rows is not None

        def at(theta: Array) -> Any:
            return fit.model.with_parameters(parameters.with_theta(theta))

        yield lambda: fit.model
        usable = rows[np.isfinite(rows).all(1) & rows.any(1)]
        yield from (partial(at, parameters.theta + step * row) for row in usable)
        return
    found = black_box_spread(fit)

    def along(move: dict[str, Array]) -> LinearModel:
        return with_delays(fit, found.moved(move, step))

    yield partial(along, {})
    yield from (partial(along, found.move(number)) for number in range(len(found)))
