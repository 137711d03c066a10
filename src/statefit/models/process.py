"""Process models: for each input and output, a transfer function such as

    gain (zero s + 1) exp(-dead_time s) / ((time_constant s + 1) (time_constant_2 s + 1))

An underdamped pair is time_constant^2 s^2 + 2 damping time_constant s + 1, and an integrator one
more factor s. Each output adds white `noise`, a level that may `drift` as a random walk, and up to
two lags of stationary `disturbance`.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from statefit.models.constraints import Positive
from statefit.models.dead_time import DeadTimes, Path
from statefit.models.greybox import GreyBox
from statefit.models.parameters import Parameters

MOST_PATHS = 64
DISTURBANCE = ("disturbance", "disturbance_time", "disturbance_damping")


class Form(NamedTuple):
    """What every path consists of."""

    poles: int
    zeros: int
    delay: bool
    integrator: bool
    underdamped: bool

    @property
    def order(self) -> int:
        return self.poles + self.integrator

    @property
    def whole_delay(self) -> bool:
        """An output that jumps does not show at what time between two samples it did."""
        return self.delay and self.zeros == self.order

    @property
    def lags(self) -> tuple[str, ...]:
        count = self.poles - self.underdamped
        return ("time_constant", "time_constant_2", "time_constant_3")[:count]

    @property
    def names(self) -> tuple[str, ...]:
        """Of a path's parameters."""
        optional = ("damping",) * self.underdamped + ("zero",) * self.zeros
        return ("gain", *self.lags, *optional, *("dead_time",) * self.delay)

    def realised(self, values: Mapping[str, Any]) -> list[list[Any]]:
        """[[A, B], [C, D]] of a chain of lags, whose states are in the output's unit."""
        n, times = self.order, [values[name] for name in self.lags]
        rows: list[list[Any]] = [[0.0] * (n + 1) for _ in range(n)]
        source, size, first = n, values["gain"], 0
        if self.underdamped:
            rate = 1 / times.pop(0)
            rows[0][:2], rows[0][n] = [-2 * values["damping"] * rate, -rate], size * rate
            rows[1][0], source, size, first = rate, 1, 1.0, 2
        for k, time in enumerate(times, first):
            rows[k][k], rows[k][source], source, size = -1 / time, size / time, k, 1.0
        if self.integrator:
            rows[-1][source] = size
        output = [values["zero"] * entry for entry in rows[-1]] if self.zeros else [0.0] * (n + 1)
        output[n - 1] = output[n - 1] + 1.0
        return [*rows, output]

    def formula(self, values: Mapping[str, float]) -> str:
        """As in "1.8 exp(-23.4 s) / (60 s + 1)"."""
        top = [_short(values["gain"])] + [f"({_short(values.get('zero', 0))} s + 1)"] * self.zeros
        if late := values.get("dead_time", 0.0):
            top.append(f"exp(-{_short(late)} s)")
        bottom = [f"({_short(values[name])} s + 1)" for name in self.lags]
        if self.underdamped:
            time = values["time_constant"]
            bottom[0] = f"({_short(time**2)} s^2 + {_short(2 * values['damping'] * time)} s + 1)"
        bottom = ["s"] * self.integrator + bottom
        return f"{' '.join(top)} / " + (f"({' '.join(bottom)})" if bottom[1:] else bottom[0])


def _short(value: float) -> str:
    return f"{float(f'{value:.{3 + (abs(value) >= 100)}g}'):g}"


def disturbance_dynamics(order: int, values: Sequence[Any]) -> tuple[list[list[Any]], Any]:
    """A, and the intensity of the noise on the last state, from the values of `DISTURBANCE`.

    The first state is the disturbance. Each has the stationary variance `disturbance` squared.
    """
    variance, rate = values[0] ** 2, 1 / values[1]
    if order == 1:
        return [[-rate]], 2 * rate * variance
    return [[0.0, rate], [-rate, -2 * values[2] * rate]], 4 * values[2] * rate * variance


class ProcessModel(GreyBox):
    """Its states are those of each path, output by output, and then those of the noise."""

    form: Form
    colours: tuple[int, ...]
    """The order of each output's disturbance."""
    plant_order: int
    """How many states the paths have."""

    def __init__(self, form: Form, colours: tuple[int, ...], parameters: Mapping[str, Any]) -> None:
        m = np.size(parameters["u_offset"].value)
        function, states = partial(_matrices, form, colours, m), _state_names(form, colours, m)
        super().__init__(function, parameters, continuous=True, states=states)
        vars(self).update(form=form, colours=colours, plant_order=len(colours) * m * form.order)
        if form.delay:
            paths, first = [], self.parameters.slices["dead_time"].start
            for k, (i, j) in enumerate(np.ndindex(len(colours), m)):
                rows = np.arange(self.order + len(colours))
                own = (rows // form.order == k) & (rows < self.plant_order)
                paths.append(Path(j, own | (rows == self.order + i), first + k))
            vars(self)["dead_times"] = DeadTimes(tuple(paths), self.order, True)

    @classmethod
    def of(
        cls, form: Form, colours: tuple[int, ...], declared: Mapping[str, Any]
    ) -> "ProcessModel":
        """Quicker than the constructor, because models of one shape share their trace."""
        parameters = Parameters(declared)
        shapes = tuple((name, one.value.shape) for name, one in parameters.items())
        return _template(form, colours, shapes).with_parameters(parameters)

    def formulas(self) -> dict[tuple[int, int], str]:
        """By output and input."""
        shape = self.n_outputs, self.n_inputs
        values = {name: np.reshape(self.params[name], shape) for name in self.form.names}
        return {
            at: self.form.formula({name: value[at] for name, value in values.items()})
            for at in ((i, j) for i in range(shape[0]) for j in range(shape[1]))
        }

    def __repr__(self) -> str:
        if len(found := self.formulas()) == 1:
            return found[0, 0]
        return f"ProcessModel({self.n_inputs} inputs, {self.n_outputs} outputs)"


@lru_cache(32)
def _template(form: Form, colours: tuple[int, ...], shapes: tuple[Any, ...]) -> ProcessModel:
    return ProcessModel(form, colours, {name: Positive(np.ones(shape)) for name, shape in shapes})


def _state_names(form: Form, colours: tuple[int, ...], m: int) -> list[str]:
    """With several paths, each name ends in the numbers of its output and input."""
    stages = [f"lag{k + 1}" for k in range(form.poles)] + ["integral"] * form.integrator
    if form.underdamped:
        stages[:2] = ["rate", "swing"]
    several, outputs = len(colours) * m > 1, range(1, len(colours) + 1)
    names = [
        stage + f"_{i}_{j + 1}" * several for i in outputs for j in range(m) for stage in stages
    ]
    for i, colour in zip(outputs, colours, strict=True):
        noise = [
            "level",
            *["slope"] * form.integrator,
            *("disturbance", "disturbance_rate")[:colour],
        ]
        names += [name + f"_{i}" * several for name in noise]
    return names


def _matrices(form: Form, colours: tuple[int, ...], m: int, p: Any) -> dict[str, Any]:
    def entry(name: str, k: int) -> Any:
        return p[name] if np.ndim(p[name]) == 0 else np.ravel(p[name])[k]

    outputs, size = len(colours), form.order
    level = outputs * m * size
    n = level + outputs * (1 + form.integrator) + sum(colours)
    system: list[list[Any]] = [[0.0] * (n + m) for _ in range(n + outputs)]
    Q, diffuse = [0.0] * n, list[int]()

    def place(block: list[list[Any]], rows: Sequence[int], columns: Sequence[int]) -> None:
        for row, entries in zip(rows, block, strict=True):
            for column, value in zip(columns, entries, strict=True):
                system[row][column] = value

    for i, colour in enumerate(colours):
        for j in range(m):
            states = range((k := i * m + j) * size, (k + 1) * size)
            block = form.realised({name: entry(name, k) for name in form.names})
            place(block, [*states, n + i], [*states, n + j])
            diffuse += states
        system[n + i][level], Q[level] = 1.0, entry("drift", i) ** 2
        first = level + 1 + form.integrator
        if form.integrator:  # The inputs at which it balances are not known: a slope is.
            system[level][level + 1] = 1.0
        if colour:
            values = [entry(name, i) for name in DISTURBANCE[: colour + 1]]
            block, Q[first + colour - 1] = disturbance_dynamics(colour, values)
            place(block, range(first, first + colour), range(first, first + colour))
            system[n + i][first] = 1.0
        diffuse += range(level, first)
        level = first + colour
    found: dict[str, Any] = {"A": [row[:n] for row in system[:n]], "Q": Q}
    found |= {"B": [row[n:] for row in system[:n]], "D": [row[n:] for row in system[n:]]}
    found |= {"C": [row[:n] for row in system[n:]], "u_offset": p.u_offset, "y_offset": p.y_offset}
    found["R"] = [entry("noise", i) ** 2 for i in range(outputs)]
    return found | {"P0": "stationary", "diffuse": diffuse}
