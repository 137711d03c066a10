"""`NonlinearModel`: a state-space model stated as three NumPy functions that return laws."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np

from statefit.compiler.tracing import Point, evaluate, symbols, trace
from statefit.data.records import Data, Record
from statefit.errors import DataError, ModelError
from statefit.models.distributions import Distribution, Normal
from statefit.models.parameters import Parameters, Parametric
from statefit.models.traced import TracedModel, shared
from statefit.numerics.arrays import Array

StepFunction = Callable[[Any, Any, Any, Any], Distribution]

_MOST_TRIED = 32


class NonlinearModel(Parametric):
    """A state-space model whose laws are NumPy functions of named parameters:

        x[0]   ~ initial(p)
        x[t+1] ~ transition(x[t], u[t], p, t)
        y[t]   ~ observation(x[t], u[t], p, t)

    `x` and `u` are 1-D arrays, `p` holds the parameters by name, and `t` is in the data's time
    units. The functions are traced once, so what they close over is read once.
    """

    initial: Callable[[Any], Distribution]
    transition: StepFunction
    observation: StepFunction
    _initial_distribution: Distribution
    _traces: dict[int, TracedModel]
    _discrete = True

    def __init__(
        self,
        parameters: Mapping[str, Any],
        initial: Callable[[Any], Distribution],
        transition: StepFunction,
        observation: StepFunction,
    ) -> None:
        self._define(parameters, initial=initial, transition=transition, observation=observation)

    def _define(self, parameters: Mapping[str, Any], **functions: Any) -> None:
        for name, function in functions.items():
            if not callable(function):
                arguments = "p" if name == "initial" else "x, u, p, t"
                raise ModelError(f"{name} must be a function, as in lambda {arguments}: ...")
        vars(self).update(functions, parameters=Parameters(parameters), _traces={})
        law = trace(
            "initial", self.initial, lambda f: as_distribution(f(self._p())), parameter_points(self)
        )
        vars(self).update(_initial_distribution=law)
        # A model that needs inputs is traced when data say how many; its errors wait until then.
        with contextlib.suppress(ModelError):
            self.traced(0)

    @property
    def n_states(self) -> int:
        return self._initial_distribution.size

    def likely_inputs(self) -> int | None:
        """As many as the data that it has seen had, or else the fewest that its functions take."""
        if self._traces:
            return max(self._traces)
        for count in range(1, _MOST_TRIED):
            with suppress(ModelError):
                self.traced(count)
                return count
        return None

    def traced(self, n_inputs: int) -> TracedModel:
        """The model as expressions, for data with this many inputs."""
        if n_inputs not in self._traces:
            transition = self._traced_function(
                "transition", n_inputs, as_distribution, n_inputs + 1
            )
            observation = self._traced_function(
                "observation", n_inputs, as_distribution, n_inputs + 1
            )
            if transition.size != self.n_states:
                raise ModelError(
                    f"transition returned {transition.size} values, but initial gives the model"
                    f" {self.n_states} states; return one value per state from both"
                    f" (u has {n_inputs} entries in these data)"
                )
            traced = TracedModel(
                self._initial_distribution,
                transition,
                observation,
                n_inputs + 1,
                self.parameters.size,
            )
            self._traces[n_inputs] = shared(traced)
        return self._traces[n_inputs]

    def traced_for(self, data: Data) -> TracedModel:
        """The model as expressions, checked against the channels of `data`."""
        self.metadata.check_channels(data)
        traced = self.traced(data.n_inputs)
        if traced.n_outputs != data.n_outputs:
            raise DataError(
                f"observation returned {traced.n_outputs} values, but the data have"
                f" {data.n_outputs} outputs and {data.n_inputs} inputs; return one value per"
                " output, and put time on axis 0"
            )
        return traced

    def rows(self, data: Data, record: Record) -> tuple[Array, Array]:
        """A record as compiled code reads it: the outputs, and the `known` row of each step."""
        if self._discrete:
            self.metadata.check_interval(data)
        y, u = record.read()
        return np.ascontiguousarray(y), self.known_rows(u, self.times(data, record))

    def known_rows(self, u: Array, times: Array) -> Array:
        known = np.empty((len(u), u.shape[1] + 1))
        known[:, :-1], known[:, -1] = u, times
        return known

    def positions(self, record: Record) -> Array:
        """Which of a record's `rows` are its samples."""
        return np.arange(len(record))

    def without_process_noise(self, parameters: Mapping[str, Any], observation: Any) -> Self:
        """The same dynamics at the centre of their noise, with other outputs."""
        transition = self.transition

        def centred(*arguments: Any) -> Distribution:
            return Normal(centre_of(as_distribution(transition(*arguments))), 0.0)

        quiet = type(self)(parameters, self.initial, centred, observation)
        return quiet.with_metadata(**self.metadata.keywords())

    def _p(self) -> Any:
        return self.parameters.namespace(symbols("theta", self.parameters.size))

    def _traced_function(self, name: str, n_inputs: int, read: Any, width: int) -> Any:
        """`read` of the function's result. A `known` row has the inputs first and t last."""

        def call(function: StepFunction) -> Any:
            x, row = symbols("x", self.n_states), symbols("known", width)
            return read(function(x, row[:n_inputs], self._p(), row[-1]))

        try:
            return trace(name, getattr(self, name), call, self._points(width - 1))
        except ModelError as error:
            if isinstance(error.__cause__, IndexError | ValueError):
                sizes = f"x has {self.n_states} entries, and u has {n_inputs} in these data"
                raise ModelError(f"{error}\n({sizes})") from error.__cause__
            raise

    def _points(self, n_signals: int) -> Iterator[Point]:
        """States near the initial law's centre, and around zero with each sign."""
        rng, centre = np.random.default_rng(0), centre_of(self._initial_distribution)
        for k, point in enumerate(parameter_points(self)):
            x, u = (rng.uniform(0.1, 1.5, size) for size in (self.n_states, n_signals))
            if k < 2:
                x = evaluate(centre, point) * (0.9 + 0.2 * x) + 0.1 * x
            sign = -1 if k == 3 else 1
            yield {**point, "x": sign * x, "known": np.append(sign * u, 3.0 * k)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(states={self.n_states}, parameters={list(self.parameters)})"

    def _pickled_first(self) -> dict[str, Any]:
        return {"_traces": self._traces}


def parameter_points(model: Parametric) -> list[Point]:
    """The current values and three admissible neighbours, on which to check a trace."""
    parameters, rng = model.parameters, np.random.default_rng(0)
    z = parameters.coordinates()
    moves = rng.uniform(-0.2, 0.2, (3, len(z))) * np.where(z == 0, 1.0, np.minimum(np.abs(z), 1.0))
    thetas = [parameters.theta, *(parameters.constrain(z + move)[0] for move in moves)]
    return [{"theta": theta} for theta in thetas]


def centre_of(law: Distribution) -> Any:
    """A law's value without noise."""
    return law.from_normal(np.zeros(law.noise_size))


def as_distribution(result: Any) -> Distribution:
    if not isinstance(result, Distribution):
        raise ModelError(
            f"it must return a law, such as Normal(mean, std), not {type(result).__name__};"
            " without noise, write Normal(value, 0.0)"
        )
    return result
