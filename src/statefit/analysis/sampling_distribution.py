"""The sampling distribution of any fit, and that of a black box in particular."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from statefit.analysis.predictor_sensitivity import PredictorSensitivity
from statefit.analysis.refitting import data_of, with_delays, without_delays
from statefit.data.records import Data
from statefit.data.summary import summarise
from statefit.errors import StatefitError
from statefit.fitting.delta_method import ParametricDistribution, SamplingDistribution
from statefit.fitting.fit import Fit
from statefit.fitting.linear.covariance import error_moves
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.parametric_fit import ParametricFit
from statefit.fitting.residual_sensitivity import Sensitivity
from statefit.fitting.sandwich import sandwich_factor
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array

_STEP = 1e-3
"""For differences, in standard errors."""
_MOST_DIFFERENCES = 24
_MOST_SAVED = 2 * 10**6

Move = dict[str, Array]
"""A change of some of a model's "A", "B", "C", "D", "K", "R" and "y_offset"."""


class BlackBoxDistribution(SamplingDistribution):
    """Its parameters are the lengths of `moves`: those of z, and then the open ones.

    They describe only what does not depend on the state basis.
    """

    def __init__(self, fit: LinearFit) -> None:
        self._fit = replace(fit)  # A copy, so that the cache below lets the original go.
        self.model = without_delays(fit)
        self._sandwich: Array | None = None
        if fit.error_moves is None:
            self._estimate(data_of(fit))
        else:
            self.moves = dict(fit.error_moves)
            self.flat = self.moves.pop("flat")
            self.size = len(self.moves["A"]) - len(self.flat)

    def _estimate(self, data: Data) -> None:
        self.moves = error_moves(self._fit)
        self.size = len(self.moves["A"])
        factor = sandwich_factor(
            self.quickest(Sensitivity.of(self.model_at, self.size, data, None))
        )
        if factor is not None:
            self._sandwich = factor
            self.moves = {k: np.tensordot(factor, stack, 1) for k, stack in self.moves.items()}
        constant = summarise(data).std[data.n_outputs :] == 0
        unused = ~np.vstack([self.model.B, self.model.D]).any(0)
        unused &= ~(self.moves["B"].any((0, 1)) | self.moves["D"].any((0, 1)))
        unexcited = np.flatnonzero(constant & unused).tolist()
        for move in (move for j in unexcited for move in self._input_moves(j)):
            self.moves = {
                name: np.concatenate([stack, [move.get(name, 0 * stack[0])]])
                for name, stack in self.moves.items()
            }
        self.flat = np.eye(2 * len(unexcited), len(self.moves["A"]), self.size)

    def quickest(self, differenced: Sensitivity | None) -> Sensitivity | None:
        """The same sensitivity, in closed form where there are many parameters."""
        if differenced is None or self.size <= _MOST_DIFFERENCES:
            return differenced
        delays = self._fit.delays or ()
        return PredictorSensitivity(
            **vars(differenced), model=self.model, moves=self.moves, delays=delays
        )

    def _input_moves(self, j: int) -> list[Move]:
        """An input that never varied may have any effect: here, one that rounding just spares."""
        model = self.model
        row = np.eye(model.n_inputs)[j] / (1e-6 * (abs(model.u_offset[j]) or 1.0))
        effect = np.outer(np.sqrt(model.innovation_cov.diagonal()), row)
        return [{"B": np.linalg.pinv(model.C) @ effect}, {"D": effect}]

    @cached_property
    def level_and_scale(self) -> list[Move]:
        """Moves of one standard error in the noise's size, and in the offsets if they were fitted.

        In long records both are independent of the dynamics. A constant d in the outputs reaches
        the innovations as (I - C inv(I - A + K C) K) d, which gives the offsets' information.
        """
        model, fit = self.model, self._fit
        samples, cov = fit.n_observed / model.n_outputs, model.innovation_cov
        moves = [{"R": np.sqrt(2 / samples) * cov}]
        if "y_offset" in self.moves or not fit.options.get("offsets", True):
            return moves
        std = np.sqrt(np.where(cov.diagonal() > 0, cov.diagonal(), 1.0))
        predictor = np.eye(model.order) - model.A + model.K @ model.C
        passed = np.eye(len(cov)) - model.C @ np.linalg.lstsq(predictor, model.K)[0]
        values, vectors = np.linalg.eigh(cov / std / std[:, None])
        # An integrator absorbs a constant, which then changes no forecast.
        U, gains, Vt = np.linalg.svd(passed * std / std[:, None])
        inverse = Vt.T / np.where(gains > 1e-6, gains, np.inf) @ U.T
        rows = (inverse @ vectors * np.sqrt(np.maximum(values, 0) / samples)).T * std
        return moves + [{"y_offset": row} for row in rows]

    def move(self, lengths: Array) -> Move:
        used = np.flatnonzero(lengths)
        return {k: np.tensordot(lengths[used], stack[used], 1) for k, stack in self.moves.items()}

    def moved(self, move: Move, length: float = 1.0) -> LinearModel:
        """Like the fit's own model, in innovations form."""
        model = self.model
        fields = model.fields() | {"K": model.K, "R": model.innovation_cov}
        fields |= {name: fields[name] + length * change for name, change in move.items()}
        K = fields.pop("K")
        S = K @ fields["R"]
        return with_delays(self._fit, LinearModel.unchecked(**fields | {"S": S, "Q": S @ K.T}))

    def model_at(self, z: Array) -> LinearModel:
        return self.moved(self.move(z))

    def undetermined(self, length: float) -> list[LinearModel]:  # type: ignore[override]
        return [self.model_at(length * row) for row in self.flat]

    def standardised(self, changes: Array) -> Array:
        return changes[: self.size]

    def _by_likelihood(self, changes: Array) -> Array | None:
        if self._sandwich is None:
            return None
        return np.tensordot(np.linalg.inv(self._sandwich), self.standardised(changes), 1)

    def derivatives(self, function: Callable[[LinearModel], Array]) -> Array:
        """The `changes` of a function of the model."""
        return np.array([self.slope(function, self.move(z)) for z in np.eye(len(self.moves["A"]))])

    def slope(self, function: Callable[[LinearModel], Array], move: Move) -> Array:
        above, below = (function(self.moved(move, length)) for length in (_STEP, -_STEP))
        return (above - below) / (2 * _STEP)

    @property
    def widened(self) -> bool:
        return self._sandwich is not None


_black_boxes: WeakKeyDictionary[Fit, BlackBoxDistribution] = WeakKeyDictionary()


def distribution_of(fit: Fit) -> ParametricDistribution | BlackBoxDistribution:
    if isinstance(fit, ParametricFit):
        return ParametricDistribution(fit)
    assert isinstance(fit, LinearFit)
    if fit not in _black_boxes:
        _black_boxes[fit] = BlackBoxDistribution(fit)
    return _black_boxes[fit]


def moves_to_save(fit: Fit) -> Mapping[str, Array] | None:
    """What gives a black box its intervals without its data; None if too much, or not known."""
    if fit.data is None or not isinstance(fit, LinearFit):
        return fit.error_moves
    model = without_delays(fit)
    rows = model.order + model.n_outputs
    if fit.n_params * rows * (rows + model.n_inputs) > _MOST_SAVED:
        return None
    try:
        around = distribution_of(fit)
    except (StatefitError, np.linalg.LinAlgError):
        return None
    assert isinstance(around, BlackBoxDistribution)
    return around.moves | {"flat": around.flat}
