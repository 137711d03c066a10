"""Climbing from an innovations form to a maximum, and deciding whether it may be unstable."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from statefit.data.records import Data
from statefit.errors import ModelError, NumericalError
from statefit.fitting.fit import TWO_STAGES
from statefit.fitting.linear.initial import Volume
from statefit.fitting.linear.kalman_objective import KalmanObjective
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.linear.noise_floor import floor_notes
from statefit.fitting.linear.pole_constraints import pole_constraints
from statefit.fitting.linear.subspace_analysis import SubspaceAnalysis
from statefit.numerics.arrays import Array, frozen
from statefit.numerics.recursions import spectral_radius
from statefit.optimise.levenberg_marquardt import TOLERANCE, maximise
from statefit.optimise.progress import SILENT, Progress
from statefit.optimise.result import INTERRUPTED, Status
from statefit.states.kalman.predictor.innovations import EDGE, Innovations
from statefit.states.kalman.predictor.likelihood import (
    PredictionError,
    ScaledSignals,
    with_fitted_starts,
)
from statefit.states.scaling import Scaling
from statefit.states.verbs import loglik

MOST_PARAMETERS = 6_000
_MOST_START_PARAMETERS = 600
_UNSTABLE_EVIDENCE = 3.0
"""The gain in log-likelihood that an unstable model must show on a long record: a 1% test."""
_NEVER_FORGETS = (
    "the predictor has a pole on the unit circle, so its errors on other records may build up; to"
    " predict, lower the order or use initial='stationary'"
)


def is_affordable(n: int, data: Data) -> bool:
    """Whether Newton's method can handle this many states."""
    return (n + data.n_outputs) * (n + data.n_inputs + data.n_outputs) <= MOST_PARAMETERS


def check_focus(focus: str) -> bool:
    """Whether it asks for simulation."""
    if focus not in ("prediction", "simulation"):
        raise ModelError(f"focus must be 'prediction' or 'simulation', not {focus!r}")
    return focus == "simulation"


@dataclass(frozen=True, eq=False)
class LocalMaximum:
    """Where a climb ended."""

    form: Innovations
    values: list[float]
    status: Status
    message: str
    notes: tuple[str, ...] = ()
    errors: Array | None = None
    """For a simulation focus: the history of the outputs' geometric mean square error."""

    @property
    def value(self) -> float:
        return self.values[-1]

    @property
    def converged(self) -> bool:
        return self.status == Status.CONVERGED

    @property
    def interrupted(self) -> bool:
        return self.status == Status.INTERRUPTED

    @property
    def unstable(self) -> bool:
        return self.form.unstable

    def cut_short(self) -> "LocalMaximum":
        """As the result of a search that Ctrl-C ended."""
        return replace(self, status=Status.INTERRUPTED, message=INTERRUPTED)


@dataclass(frozen=True, eq=False)
class Criterion:
    """One likelihood: the data, the initial law, and which parts of a model are free."""

    signals: ScaledSignals
    inputs: Array
    """The inputs whose effect can be estimated."""
    initial: str
    feedthrough: bool
    offsets: bool = True
    max_iter: int = 500
    tol: float = TOLERANCE
    progress: Progress = SILENT
    thorough: bool = False
    """Whether to make sure that a stationary point is no saddle."""
    hasty: bool = False
    """Whether climbs only compare starts, so that a costly curvature is not worth it."""

    @classmethod
    def of(cls, data: Data, analysis: SubspaceAnalysis, initial: str = "estimated") -> "Criterion":
        """With the survey's choices, on data whose gaps are still open."""
        signals, inputs = ScaledSignals(data, analysis.scaling), analysis.channels.inputs
        return cls(signals, inputs, initial, analysis.feedthrough, analysis.request.offsets)

    @property
    def data(self) -> Data:
        return self.signals.data

    @property
    def scaling(self) -> Scaling:
        return self.signals.scaling

    @property
    def chance_gain(self) -> float:
        """A gain in log-likelihood that a further state seldom makes by fitting noise."""
        return 2 * self.data.n_outputs + self.data.n_inputs + 10

    def affords(self, n: int) -> bool:
        return is_affordable(n, self.data)

    def free(self, form: Innovations) -> Array:
        """The mask of theta's entries that a climb may change."""
        n, m, p = form.sizes
        if not self.affords(n):
            raise ModelError(
                f"{n} states, {m} inputs and {p} outputs make {(n + p) * (n + m + p):,} entries,"
                f" past the limit of {MOST_PARAMETERS:,} for Newton's method; use em"
            )
        free = np.zeros((n + p, n + m + 1 + p), bool)
        free[:, :n], free[:n, -p:] = True, True
        free[:n, n + self.inputs], free[n:, n + self.inputs] = True, self.feedthrough
        # A stationary state has mean zero, so it cannot absorb a constant drive.
        free[:n, n + m], free[n:, n + m] = (
            self.offsets and self.initial != "stationary",
            self.offsets,
        )
        free[form.order : n, :-p], free[:n, form.order : n] = False, False
        return free

    def n_params(self, form: Innovations) -> int:
        n, p, used, drifts = form.order, self.data.n_outputs, len(self.inputs), form.drifts
        records = len(self.data.records)
        start = {"shared": n * (n + 3) // 2, "stationary": 0}.get(self.initial, n * records)
        outputs = p * (used * self.feedthrough + self.offsets) + p * (p + 1) // 2
        drifting = drifts * (2 * p - drifts + records - self.offsets)
        return n * (2 * p + used) + outputs + start + drifting

    def bic(self, summit: LocalMaximum) -> float:
        """BIC, but with each drift charged the critical value of a 1% test.

        A drift's variance lies on a boundary, where BIC's price does not apply. In simulations
        without drift, twice the gain passed 4.5 once in a hundred, and 6.5 more per further output.
        """
        form, price = summit.form, math.log(len(self.data))
        tests = sum(4.5 + 6.5 * (self.data.n_outputs - 1 - r) for r in range(form.drifts))
        starts = form.drifts * (len(self.data.records) - 1)
        return (self.n_params(form.output_error()) + starts) * price + tests - 2 * summit.value

    def amplification(self, form: Innovations) -> float:
        """Of a predictor with a pole on the unit circle, over the longest record; else zero."""
        longest = self.signals.longest
        on_edge = self.initial == "estimated" and spectral_radius(form.F) > 1 - 0.1 / longest
        return form.amplification(longest) if on_edge else 0.0

    def may_drift(self, form: Innovations) -> bool:
        return self.initial == "estimated" and self.offsets and form.drifts < self.data.n_outputs

    def at_scale_of(self, other: Innovations, form: Innovations) -> Innovations:
        """The form at the scale of state where its diffuse likelihood compares with `other`'s."""
        stretch = Volume(other.A, other.C, self.data).stretch(form.A, form.C)
        return form.transformed(stretch * np.eye(len(form.A)))

    def objective(
        self, form: Innovations, free: Array, simulation: bool = False
    ) -> PredictionError | KalmanObjective:
        initial = "estimated" if simulation else self.initial
        direct = initial == "estimated" and (self.signals.complete or simulation)
        if direct and form.starts.size <= _MOST_START_PARAMETERS:
            return PredictionError(
                self.signals, with_fitted_starts(self.signals, form), free, simulation, self.hasty
            )
        return KalmanObjective(self.signals, form, free, initial, simulation)

    def climb(
        self,
        form: Innovations,
        stable: bool = False,
        free: Array | None = None,
        simulation: bool = False,
    ) -> LocalMaximum:
        """To the nearest maximum; with `stable`, among poles on or inside the unit circle."""
        free = self.free(form) if free is None else free
        stable = stable or (self.initial == "stationary" and not simulation)
        if stable and not spectral_radius(form.plant) <= EDGE:
            form = form.within_circle()
        if self.initial == "stationary" and not simulation:
            form = form.at_rest(self.offsets)
        if not simulation:
            form = form.invertible()
        with np.errstate(all="ignore"):
            objective = self.objective(form, free, simulation)
        limits = pole_constraints(form, free, predictor=not simulation, plant=stable)
        ascent = maximise(
            objective,
            objective.start,
            max_iter=self.max_iter,
            tol=self.tol,
            constraints=limits,
            progress=self.progress,
            check_saddle=self.thorough,
        )
        point: Any = ascent.point
        notes = floor_notes(point.form.cov, self.signals.floor, self.data) if point.at_floor else ()
        return LocalMaximum(point.form, ascent.values, ascent.status, ascent.message, notes)

    def settle_stability(
        self, summit: LocalMaximum, stable: bool | None, rival: LocalMaximum | None = None
    ) -> LocalMaximum:
        """Keep an unstable model only if it is much likelier than the best one that is not.

        That is sought from this one, and from a stable `rival` that another start has led to.
        """
        if stable is False or summit.interrupted or not summit.unstable:
            return summit
        try:
            held = self.climb(summit.form, stable=True)
            if rival and rival.value > held.value and not held.interrupted:
                held = self.climb(rival.form, stable=True)
        except NumericalError:
            if stable:
                raise
            return summit
        gain = summit.value - held.value
        # With few samples to a parameter, a growing mode can fit the last of them by chance.
        crowding = self.n_params(summit.form) / self.signals.observed.sum()
        if stable is None and gain > _UNSTABLE_EVIDENCE * (1 + 20 * crowding):
            note = (
                f"the model is unstable; the best stable one is {gain:.4g} lower in log-likelihood"
            )
            return replace(summit, notes=(*summit.notes, note))
        note = f"poles are held within the unit circle, for a loss of {max(gain, 0):.3g}"
        # The history keeps to models that were no better, so that it still rises.
        before = [value for value in summit.values if value < held.values[0]]
        return replace(held, values=before + held.values, notes=(*held.notes, note))

    def simulate(self, form: Innovations, stable: bool) -> LocalMaximum:
        """Minimise the simulation error. The result has no noise model, and so no drifts."""
        if not len(self.inputs):
            raise ModelError("focus='simulation' needs inputs that vary; use the default focus")
        output_error, p = form.output_error(), self.data.n_outputs
        free = replace(self, initial="estimated").free(output_error)
        free[:, -p:] = False
        try:
            return self.climb(output_error, stable, free, simulation=True)
        except NumericalError:
            raise NumericalError(
                "simulating this unstable system overflows; use the default focus"
            ) from None

    def shape_noise(self, form: Innovations) -> LocalMaximum:
        """Fit only K, and how the drifts show."""
        p, free = self.data.n_outputs, np.zeros(form.theta.shape, bool)
        free[:-p, -p:], free[-p:, form.order : len(form.A)] = True, True
        return replace(self, max_iter=min(self.max_iter, 100), tol=max(self.tol, 1e-2)).climb(
            form, free=free
        )

    def with_noise_model(self, simulated: LocalMaximum, shaped: LocalMaximum) -> LocalMaximum:
        per_value = np.array(simulated.values) / self.signals.observed.sum()
        return replace(
            simulated,
            form=shaped.form,
            values=[*simulated.values[:-1], shaped.value],
            notes=(*simulated.notes, TWO_STAGES),
            errors=np.exp(-2 * per_value - 1) / (2 * np.pi),
        )

    def refit(self, form: Innovations, simulation: bool, stable: bool | None) -> LocalMaximum:
        """From this one start."""
        if not simulation:
            return self.settle_stability(self.climb(form), stable)
        stable = stable or (stable is None and spectral_radius(form.plant) <= 1)
        simulated = self.simulate(form, stable)
        shaped = self.shape_noise(simulated.form.with_drifts_of(form).with_cautious_gain())
        return self.with_noise_model(simulated, shaped)

    def fit(
        self,
        summit: LocalMaximum,
        u_offset: Array | None = None,
        notes: tuple[str, ...] = (),
        **fields: Any,
    ) -> LinearFit:
        """The result in the user's units; `fields` are further ones of `LinearFit`."""
        form, data, initial = summit.form, self.data, self.initial
        n = len(form.A)
        single = initial == "estimated" and len(form.starts) == 1
        x0, P0 = form.shared or ((form.starts[0], np.zeros((n, n))) if single else (None, initial))
        # Just inside the circle, drifts leave gains and continuous-time forms well defined.
        system = form.with_drift_pole(EDGE).system
        model, rest = self.scaling.model(system, form.noise_cov, x0, P0, data, u_offset)
        history = {"loglik": frozen(np.array(summit.values))}
        if summit.errors is not None:
            history["simulation_error"] = frozen(np.array(summit.errors))
        options: dict[str, Any] = {
            "initial": initial,
            "feedthrough": self.feedthrough,
            "offsets": self.offsets,
        }
        options |= {} if summit.errors is None else {"focus": "simulation"}
        options |= {"drifts": form.drifts} if form.drifts else {}
        if self.amplification(form) > 3:
            notes += (_NEVER_FORGETS,)
        return LinearFit(
            model=model,
            status=summit.status,
            message=summit.message,
            n_params=self.n_params(form),
            data=data,
            n_observed=int(self.signals.observed.sum()),
            _loglik=partial(loglik, model, data),
            _history=history,
            initial_states=frozen(form.starts - rest),
            feedthrough=self.feedthrough and data.n_inputs > 0,
            drifts=form.drifts,
            options=options,
            notes=(*notes, *summit.notes),
            **fields,
        )
