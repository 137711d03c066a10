"""The sampling distribution of any fit, and that of a black box in particular."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from weakref import WeakKeyDictionary

import numpy as np

from statefit.analysis.predictor_sensitivity import PredictorSensitivity
from statefit.analysis.refitting import check_has_errors, data_of, with_delays, without_delays
from statefit.data.records import Data
from statefit.data.summary import summarise
from statefit.errors import StatefitError, silenced
from statefit.fitting.delta_method import ParametricDistribution, SamplingDistribution
from statefit.fitting.fit import Fit
from statefit.fitting.frequency.continuous_fit import ContinuousFit, plant_in_continuous_time
from statefit.fitting.frequency.frequency_fit import FrequencyFit
from statefit.fitting.linear.covariance import error_moves
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.parametric_fit import ParametricFit
from statefit.fitting.residual_sensitivity import Sensitivity
from statefit.fitting.sandwich import sandwich_factor
from statefit.models.dead_time import held_input
from statefit.models.linear import LinearModel
from statefit.models.matrices import Matrices
from statefit.models.protocols import Linear, Model
from statefit.numerics.arrays import Array
from statefit.numerics.factors import root

_STEP = 1e-3
"""For differences, in standard errors."""
_MOST_DIFFERENCES = 24
_FAR = 100.0
"""In deviations of the innovations: a constant so large that 1% of error in it would show."""
_MOST_SAVED = 2 * 10**6

Move = dict[str, Array]
"""A change of some of a model's "A", "B", "C", "D", "K", "R" and "constant", which is added to
[x[t+1]; y[t]]."""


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
        summary = summarise(data)
        self.moves["constant"] = self._centring(*np.split(summary.mean, [data.n_outputs]))
        factor = sandwich_factor(self.sensitivity(lambda model: model))
        if factor is not None:
            self._sandwich = factor
            self.moves = {k: np.tensordot(factor, stack, 1) for k, stack in self.moves.items()}
        constant = summary.std[data.n_outputs :] == 0
        unused = ~np.vstack([self.model.B, self.model.D]).any(0)
        unused &= ~(self.moves["B"].any((0, 1)) | self.moves["D"].any((0, 1)))
        unexcited = np.flatnonzero(constant & unused).tolist()
        for move in (move for j in unexcited for move in self._input_moves(j)):
            self.moves = {
                name: np.concatenate([stack, [move.get(name, 0 * stack[0])]])
                for name, stack in self.moves.items()
            }
        self.flat = np.eye(2 * len(unexcited), len(self.moves["A"]), self.size)

    def _centring(self, y: Array, u: Array) -> Array:
        """The constants that keep each move from shifting the predictions at these mean signals.

        Fitted offsets would follow the move in that way. With a pole near 1 they can lie very far
        from the data, and a move that held them would change every prediction.
        """
        model, moves = self.model, self.moves
        u, y = u - model.u_offset, y - model.y_offset
        forgetting = np.eye(model.order) - model.A + model.K @ model.C
        x = np.linalg.lstsq(forgetting, model.B @ u + model.K @ (y - model.D @ u))[0]
        shift = np.hstack([moves["A"] @ x + moves["B"] @ u, moves["C"] @ x + moves["D"] @ u])
        return -shift if self._fit.options.get("offsets", True) else 0 * shift

    def sensitivity(self, start: Callable[[Model], Model]) -> Sensitivity | None:
        """On the delayed inputs, so that a long delay costs nothing. `start` adapts each model."""

        def model_at(z: Array) -> Model:
            return start(self.predictor(self.move(z), delayed=True))

        found = Sensitivity.of(model_at, self.size, self._fit.without_delays()[1], None)
        if found is None or self.size <= _MOST_DIFFERENCES:
            return found
        return PredictorSensitivity(**vars(found), model=self.model, moves=self.moves)

    def _input_moves(self, j: int) -> list[Move]:
        """An input that never varied may have any effect: here, one that rounding just spares."""
        model = self.model
        row = np.eye(model.n_inputs)[j] / (1e-6 * (abs(model.u_offset[j]) or 1.0))
        effect = np.outer(np.sqrt(model.innovation_cov.diagonal()), row)
        return [{"B": np.linalg.pinv(model.C) @ effect}, {"D": effect}]

    @cached_property
    def level_and_scale(self) -> list[Move]:
        """Moves of one standard error in the noise's size, and in the offsets if they were fitted.

        In long records both are independent of the dynamics. What the data say of the offsets is
        that the mean innovation is zero, to within the error of a mean; a drift leaves no offset.
        """
        model, fit = self.model, self._fit
        samples, cov = fit.n_observed / model.n_outputs, model.innovation_cov
        moves = [{"R": np.sqrt(2 / samples) * cov}]
        if fit.drifts >= model.n_outputs or not fit.options.get("offsets", True):
            return moves
        rows = root(cov) / np.sqrt(samples)
        return moves + [{"constant": np.append(model.K @ row, row)} for row in rows]

    def move(self, lengths: Array) -> Move:
        used = np.flatnonzero(lengths)
        return {k: np.tensordot(lengths[used], stack[used], 1) for k, stack in self.moves.items()}

    def moved(self, move: Move, length: float = 1.0, delayed: bool = False) -> LinearModel:
        """In innovations form, without the constant. It may take the inputs `delayed` already."""
        model = self.model
        fields = model.fields() | {"K": model.K, "R": model.innovation_cov}
        fields |= {name: fields[name] + length * move[name] for name in move if name != "constant"}
        K = fields.pop("K")
        S = K @ fields["R"]
        model = LinearModel.unchecked(**fields | {"S": S, "Q": S @ K.T})
        return model if delayed else with_delays(self._fit, model)

    def predictor(self, move: Move, length: float = 1.0, delayed: bool = False) -> Linear:
        """Like `moved`, with the constant."""
        model, n = self.moved(move, length, delayed), self.model.order
        if "constant" not in move:
            return model
        by_x, by_y = np.split(move["constant"], [n])
        shift = np.abs(self.model.C) @ np.abs(by_x) + np.abs(by_y)
        if "A" in move and (shift > _FAR * np.sqrt(self.model.innovation_cov.diagonal())).any():
            # Only an integrator puts the offsets so far off, and the constant then fails to cancel.
            return self.moved({name: move[name] for name in "BDK"}, length, delayed)
        return _WithConstant(
            model, length * np.insert(move["constant"], [n] * (model.order - n), 0)
        )

    def on_delayed_inputs(self) -> "BlackBoxDistribution":
        """The same, whose models have no states for the delays."""
        other = copy(self)
        other._fit = replace(self._fit, delays=None)
        return other

    def relative_size(self, move: Move) -> float:
        """Roughly, how far a move takes the model's and the predictor's poles."""
        if "A" not in move:
            return 0.0
        model = self.model
        parts = move["A"], move["K"] @ model.C, model.K @ move["C"]
        return max(float(np.abs(part).max()) for part in parts)

    def model_at(self, z: Array) -> Linear:
        return self.predictor(self.move(z))

    def undetermined(self, length: float) -> list[Model]:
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


@dataclass(frozen=True)
class _WithConstant:
    model: LinearModel
    constant: Array

    def matrices(self, data: Data) -> Matrices:
        matrices = self.model.matrices(data)
        theta = matrices.theta.copy()
        theta[:, :, -1] += self.constant
        return replace(matrices, theta=theta)


class FrequencyDistribution(BlackBoxDistribution):
    """Of a black box whose moves are at hand. Its model may be in continuous time."""

    def __init__(self, model: LinearModel, moves: Mapping[str, Array]) -> None:
        self.model, self.moves, self._sandwich = model, dict(moves), None
        self.size = len(self.moves["A"])
        self.flat, self.level_and_scale = np.zeros((0, self.size)), []

    def moved(self, move: Move, length: float = 1.0, delayed: bool = True) -> LinearModel:
        fields = self.model.fields()
        return self.model.replace(**{k: fields[k] + length * change for k, change in move.items()})

    def on_delayed_inputs(self) -> "BlackBoxDistribution":
        return self

    def relative_size(self, move: Move) -> float:
        return 0.0

    def sampled_moves(self, dt: float) -> dict[str, Array]:
        """Of a continuous model's matrices, sampled with the inputs held."""
        A, B, moves = self.model.A, self.model.B, self.moves
        above, below = (
            zip(*map(held_input, A + h * moves["A"], B + h * moves["B"], repeat(dt)), strict=True)
            for h in (_STEP, -_STEP)
        )
        slopes = (np.subtract(*pair) / (2 * _STEP) for pair in zip(above, below, strict=True))
        return moves | dict(zip("AB", slopes, strict=True))


_black_boxes: WeakKeyDictionary[Fit, BlackBoxDistribution] = WeakKeyDictionary()


def distribution_of(fit: Fit) -> ParametricDistribution | BlackBoxDistribution:
    if isinstance(fit, ParametricFit):
        return ParametricDistribution(fit)
    check_has_errors(fit)
    if isinstance(fit, FrequencyFit):
        return FrequencyDistribution(fit.model, fit.error_moves or {})
    if isinstance(fit, ContinuousFit):
        return _black_boxes.get(fit) or _black_boxes.setdefault(fit, _in_continuous_time(fit))
    assert isinstance(fit, LinearFit)
    if fit not in _black_boxes:
        _black_boxes[fit] = BlackBoxDistribution(fit)
    return _black_boxes[fit]


def _in_continuous_time(fit: ContinuousFit) -> FrequencyDistribution:
    around, n, dt = distribution_of(fit.sampled), fit.sampled.order, fit.model.dt
    assert isinstance(around, BlackBoxDistribution)
    here, changes = around.model.fields(), []
    with silenced():
        for move in map(around.move, np.eye(len(around.moves["A"]))):
            above, below = (
                plant_in_continuous_time({k: here[k] + h * move[k] for k in "ABCD"}, n, dt)
                for h in (_STEP, -_STEP)
            )
            changes.append({k: (above[k] - below[k]) / (2 * _STEP) for k in "ABCD"})
    found = FrequencyDistribution(fit.model, {k: np.array([c[k] for c in changes]) for k in "ABCD"})
    found.size, found.flat = around.size, around.flat
    return found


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
