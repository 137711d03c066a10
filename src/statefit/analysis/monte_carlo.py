"""Fitting simulated data many times: the parametric bootstrap, and Monte Carlo studies."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from statefit.analysis.estimates import Estimate, Shapes, quantile
from statefit.analysis.evaluation import Evaluation
from statefit.analysis.feedback import Loop, shows_feedback
from statefit.analysis.intervals import (
    Function,
    check_basis_free,
    confint,
    derived,
    evaluate,
    widening,
)
from statefit.analysis.refitting import check_time_domain, data_of, efficient, refit, with_delays
from statefit.analysis.tabular import Tabular
from statefit.data.records import Data
from statefit.errors import ModelError, NumericalError, warn
from statefit.fitting.fit import Fit
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.newton import newton
from statefit.models.function_model import held
from statefit.models.greybox import GreyBox
from statefit.models.linear import LinearModel
from statefit.models.protocols import Model
from statefit.numerics.arrays import Array, Seed, frozen
from statefit.optimise.parallel import Outcomes, run_jobs, seeds
from statefit.optimise.progress import Progress
from statefit.states.arguments import check_count
from statefit.states.protocols import Source, model_and_method
from statefit.states.simulation import simulate

_MOST_RUNS = 10**6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Runs(Tabular):
    runs: int
    """How many gave a result."""
    failures: Mapping[int, str]
    """Why each of the others did not, by its number."""
    interrupted: bool

    def _remarks(self) -> list[str]:
        lines = [f"Interrupted after {self.runs} runs"] if self.interrupted else []
        return lines + ([f"Warning: {_failed(self.failures, self.runs)}"] if self.failures else [])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Bootstrap(_Runs, Estimate):
    """The fit's own values, with the deviation and the percentiles of the refitted ones."""

    samples: Any
    """Laid out like `value`, with a first axis for the runs."""
    bias: Any
    feedback: bool
    """Whether the recorded inputs answered the outputs, so that the whole loop was simulated."""

    def _title(self) -> str:
        return f"{super(_Runs, self)._title()} from {self.runs} bootstrap runs"

    def _remarks(self) -> list[str]:
        note = "The data show feedback, so the inputs were simulated too, by a fitted controller."
        return super()._remarks() + [note] * self.feedback


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Study(_Runs):
    """Fields are laid out like the quantity: a number, an array, or a dict of those."""

    truth: Any
    estimates: Estimate
    """What each run found, with a first axis for the runs."""
    bias: Any
    rmse: Any
    deviation: Any
    """Of the estimates."""
    stderr: Any
    """The median of the standard errors that the fits reported; it should match `deviation`."""
    coverage: Any
    """The share of the intervals that held the truth. A run without an interval is a miss."""

    def _title(self) -> str:
        return f"Study of {self.runs} runs, with {100 * self.estimates.level:g}% intervals"

    def _table(self) -> tuple[Any, dict[str, Any]]:
        shapes = Shapes.of(self.truth)
        names = ("truth", "bias", "rmse", "deviation", "stderr", "coverage")
        return shapes.labels, {name: shapes.flatten(getattr(self, name)) for name in names}


def bootstrap(
    fit: Fit,
    function: Function | None = None,
    level: float = 0.95,
    *,
    runs: int = 500,
    rng: Seed = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Simulate the fitted model on the same inputs, times and gaps, and refit each simulation.

    `function` is as for `derived`; without it, the result is for the free parameters. Runs that
    fail or do not converge are left out, and named in `failures`. Under feedback the inputs answer
    the simulated outputs as they did the measured ones; that needs a linear model and even samples.
    Where coloured residuals widened the fit's standard errors, the samples are widened alike.
    """
    quantile(level)
    check_time_domain(fit)
    fit = efficient(fit)
    model, data, starts = fit.model, data_of(fit), fit.initial_states
    value = evaluate(model, function)
    shapes = Shapes.of(value)
    if isinstance(fit, LinearFit):
        model, data = fit.without_delays()
        starts = None if starts is None else starts[:, : model.order]

    head = data[:100]
    one, other = (_as_data(simulate(model, head, x0=starts, rng=seed)) for seed in (0, 1))
    if np.array_equal(one.records[0].y, other.records[0].y):
        raise ModelError("the model has no noise to simulate; give it a measurement noise to fit")

    def quantity(one: Any) -> Array:
        return shapes.flatten(evaluate(with_delays(fit, one), function))

    if isinstance(model, LinearModel) and not fit.options.get("fixed"):
        check_basis_free(model, quantity, 1e-5 * np.abs(quantity(model)).max(initial=0))

    feedback = shows_feedback(Evaluation(model, data, fit.method, fit))
    draw = Loop(model, data).simulated if feedback else partial(_simulated, model, data)

    def run(seed: Seed) -> Any:
        generator = np.random.default_rng(seed)
        simulated = _with_gaps(draw(starts, generator), data)
        return quantity(_usable(refit(fit, model, simulated, generator)).model)

    outcomes = _repeat("bootstrap", run, runs, rng, executor, progress)
    samples, centre = np.array(list(outcomes.results.values())), shapes.flatten(value)
    # The simulated noise is the model's, so it lacks any colour that the residuals have.
    factor = widening(fit, function, shapes)
    samples = samples + (factor - 1) * (samples - samples.mean(0))
    low, high = np.quantile(samples, [0.5 - level / 2, 0.5 + level / 2], axis=0, method="weibull")
    return Bootstrap(
        *map(shapes.restore, (centre, samples.std(0, ddof=1), low, high)),
        level=level,
        samples=shapes.restore(samples),
        bias=shapes.restore(samples.mean(0) - centre),
        feedback=feedback,
        **_counts(outcomes),
    )


def study(
    model: Source,
    u: Any,
    estimate: Callable[[Data], Fit] | None = None,
    function: Function | None = None,
    level: float = 0.95,
    *,
    runs: int = 200,
    rng: Seed = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Study:
    """How well an experiment and an estimator would do if `model` were true.

    Each run simulates `model` on `u`, as `simulate` does, and fits the result with
    `estimate(data)`: by default `newton` from the true model. It then takes `derived(fit,
    function)`, or without a function `confint(fit)`, and compares with the true values.
    """
    model, method = model_and_method(model)
    model = held(model)
    quantile(level)
    if estimate is None or isinstance(model, LinearModel):
        evaluate(model, function)  # so that a mistake shows before the runs
    made = simulate(model, u)
    plan = u if isinstance(u, Data) else _as_data(made)
    gaps = plan.n_outputs == _as_data(made).n_outputs

    def run(seed: Seed) -> Any:
        generator = np.random.default_rng(seed)
        data = _simulated(model, plan, None, generator)
        data = _with_gaps(data, plan) if gaps else data
        fit = estimate(data) if estimate else newton(model, data, method, generator, progress=False)
        fit = _usable(fit)
        found = confint(fit, level) if function is None else derived(fit, function, level)
        return isinstance(fit.model, LinearModel), found

    outcomes = _repeat("study", run, runs, rng, executor, progress)
    black_box, found = zip(*outcomes.results.values(), strict=True)
    true = model.to_linear(plan) if black_box[0] and isinstance(model, GreyBox) else model
    shapes = Shapes.of(found[0].value)
    if function is not None:
        truth = shapes.flatten(evaluate(true, function))
    else:
        known = model.parameters.namespace()
        truth = shapes.flatten({name: known[name] for name in found[0].value})
    value, stderr, low, high = (
        np.array([shapes.flatten(getattr(one, part)) for one in found])
        for part in ("value", "stderr", "low", "high")
    )
    summaries = {
        "truth": truth,
        "bias": value.mean(0) - truth,
        "rmse": np.sqrt(np.mean((value - truth) ** 2, axis=0)),
        "deviation": value.std(0, ddof=1),
        "stderr": np.median(np.where(np.isnan(stderr), np.inf, stderr), axis=0),
        "coverage": ((low <= truth) & (truth <= high)).mean(0),
    }
    return Study(
        estimates=Estimate(*map(shapes.restore, (value, stderr, low, high)), level=level),
        **{name: shapes.restore(part) for name, part in summaries.items()},
        **_counts(outcomes),
    )


def _as_data(made: Any) -> Data:
    if not isinstance(made, list):
        return made.data
    return made[0].data.with_records([one.data.records[0] for one in made], several=True)


def _simulated(model: Model, plan: Data, starts: Any, rng: np.random.Generator) -> Data:
    data = _as_data(simulate(model, plan, x0=starts, rng=rng))
    if not all(np.isfinite(record.y).all() for record in data.records):
        raise NumericalError("the simulation overflowed; an unstable model needs its feedback")
    return data


def _with_gaps(data: Data, plan: Data) -> Data:
    pairs = zip(data.records, plan.records, strict=True)
    return data.with_records(
        [replace(new, y=frozen(np.where(np.isnan(old.y), np.nan, new.y))) for new, old in pairs]
    )


def _usable(fit: Fit) -> Fit:
    if not isinstance(fit, Fit):
        raise ModelError(f"estimate must return a fit, not {type(fit).__name__}")
    if fit.interrupted:
        raise KeyboardInterrupt
    if not fit.converged:
        raise NumericalError(f"the fit did not converge: {fit.message}")
    return fit


def _repeat(
    title: str, run: Any, runs: int, rng: Seed, executor: Executor | None, show: bool | None
) -> Outcomes:
    if not 2 <= check_count(runs, "runs") <= _MOST_RUNS:
        raise ModelError(f"runs must lie between 2 and {_MOST_RUNS:,}, not {runs:,}")
    with Progress(title, show, runs) as progress:
        outcomes = run_jobs(run, seeds(rng, runs), executor, progress)
    if len(outcomes.results) < 2:
        if outcomes.interrupted:
            raise KeyboardInterrupt
        raise NumericalError(_failed(outcomes.failures, len(outcomes.results)))
    if outcomes.failures:
        warn(_failed(outcomes.failures, len(outcomes.results)))
    return outcomes


def _failed(failures: Mapping[int, str], good: int) -> str:
    first = next(iter(failures.values()))
    return f"{len(failures)} of {good + len(failures)} runs failed and are left out; first: {first}"


def _counts(outcomes: Outcomes) -> dict[str, Any]:
    runs = len(outcomes.results)
    return {"runs": runs, "failures": outcomes.failures, "interrupted": outcomes.interrupted}
