"""The plant within a model: its states without those of the noise, and its dead times."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import matrix_balance

from statefit.fitting.linear.delays import core_model
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.models.dead_time import DeadTimes, Path
from statefit.models.greybox import GreyBox
from statefit.models.process import ProcessModel
from statefit.numerics.arrays import Array

PADE_ORDER = 6
"""Its phase is within a degree for as long as the delay's own is under a full turn."""


class Layout(NamedTuple):
    """Of a model's states before those that hold delayed inputs."""

    names: tuple[str, ...]
    plant_order: int
    dead_times: DeadTimes | None
    theta: Array
    """The parameters that `dead_times` reads."""

    @classmethod
    def of(cls, source: Any, model: Any) -> "Layout":
        if isinstance(model, GreyBox):
            names = tuple(f"x{k + 1}" for k in range(model.order))
            names = model.state_names.labels if model.state_names else names
            order = model.plant_order if isinstance(model, ProcessModel) else model.order
            return cls(names, order, model.dead_times, model.parameters.theta)
        if not isinstance(source, LinearFit):
            return cls(
                tuple(f"x{k + 1}" for k in range(model.order)), model.order, None, np.zeros(0)
            )
        delays = source.delays or ()
        n = model.order - sum(delays)
        counts = {"x": source.order, "drift": source.drifts}
        counts["season"] = n - sum(counts.values())
        names = tuple(f"{word}{k + 1}" for word, count in counts.items() for k in range(count))
        rows = np.ones(n + model.n_outputs, bool)
        paths = tuple(Path(j, rows, None, d * model.dt) for j, d in enumerate(delays))
        return cls(
            names, source.order, DeadTimes(paths, n, False) if any(delays) else None, np.zeros(0)
        )


def undelayed(source: Any, model: Any) -> Any:
    """The model that takes its inputs already delayed."""
    if isinstance(source, LinearFit):
        return core_model(model, source.delays or ())
    new = model.with_parameters(model.parameters)
    vars(new)["dead_times"] = None
    return new


def pade(order: int) -> Array:
    """[[A, B], [C, D]] of the all-pass approximation of exp(-s), in balanced states."""
    k = np.arange(order + 1)
    bottom = np.array(
        [math.comb(order, i) * math.perm(2 * order - i, order - i) for i in range(order + 1)], float
    )
    system = np.eye(order + 1, k=1)
    system[order - 1, :order], system[order, order] = -bottom[:-1], (-1) ** order
    system[order, :order] = (bottom * ((-1.0) ** k - (-1) ** order))[:-1]
    return matrix_balance(system, permute=False)[0]


def with_pade(system: Array, n: int, layout: Layout, order: int) -> Array:
    """[[A, B], [C, D]] in continuous time, with `order` further states for each dead time.

    `n` may count further states than the layout's, which belong to every path.
    """
    assert layout.dead_times is not None
    dead, known = layout.dead_times, len(layout.names)
    late = [
        (path, time)
        for path, time in zip(dead.paths, dead.times(layout.theta), strict=True)
        if time
    ]
    extra, block = order * len(late), pade(order)
    rows = np.r_[:n, n + extra : len(system) + extra]
    found = np.zeros((len(system) + extra, system.shape[1] + extra))
    found[np.ix_(rows, np.r_[:n, n + extra : found.shape[1]])] = system
    for first, (path, time) in zip(range(n, n + extra, order), late, strict=True):
        column = system[:, n + path.input] * np.insert(path.rows, [known] * (n - known), True)
        states, given = np.arange(first, first + order), n + extra + path.input
        found[np.ix_(states, np.append(states, given))] = block[:order] / time
        found[np.ix_(rows, np.append(states, given))] += np.outer(
            column, block[order] - np.eye(order + 1)[order]
        )
    return found
