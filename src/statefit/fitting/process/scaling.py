"""From the solutions for scaled signals to one process model in the user's units."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from statefit.data.records import Data
from statefit.data.summary import summarise
from statefit.fitting.process.likelihood import NOISE, SIGNED
from statefit.fitting.process.search import Solution
from statefit.fitting.uncertainty import Directions, Uncertainty
from statefit.models.constraints import Bounded, Fixed, Free, Positive
from statefit.models.process import Form, ProcessModel
from statefit.numerics.arrays import Array


class Scales(NamedTuple):
    y: Array
    u: Array
    y_mean: Array
    u_first: Array
    dt: float

    @classmethod
    def of(cls, data: Data) -> "Scales":
        summary, p = summarise(data), data.n_outputs
        first = data.records[0].read(0, 1)[1][0]
        return cls(summary.std[:p], summary.std[p:], summary.mean[:p], first, data.dt or 1.0)

    def factors(self, form: Form, i: int) -> Array:
        """The user's unit of each entry of output i's `Values.vector`."""
        paths = np.tile([1.0 if n == "damping" else self.dt for n in form.names], (len(self.u), 1))
        paths[:, 0] = self.y[i] / self.u / self.dt**form.integrator
        return np.append(paths, [self.y[i], self.y[i] / np.sqrt(self.dt), self.y[i], self.dt, 1.0])

    def log_volume(self, found: list[Solution]) -> float:
        """What the scaling of the outputs adds to the marginal log-likelihood."""
        counts = []
        for likelihood in (one.coordinates.likelihood for one in found):
            unknown = len(self.u) * likelihood.form.poles + 1 + likelihood.form.integrator
            counts.append(likelihood.observed - unknown * len(likelihood.records))
        return float(np.log(self.y) @ counts)


def model_and_uncertainty(
    found: list[Solution], scales: Scales
) -> tuple[ProcessModel, Uncertainty]:
    form, p, m = found[0].coordinates.likelihood.form, len(found), len(scales.u)
    colours = tuple(one.values.colour for one in found)
    factors = np.array([scales.factors(form, i) for i in range(p)])
    orders = np.array([_slowest_first(one) for one in found])
    vectors = factors * [one.values.vector for one in found]
    fitted = np.array([one.coordinates.free & ~one.vanished for one in found])
    # For each parameter, where its entries are among those of all outputs' vectors.
    places = orders + vectors.shape[1] * np.arange(p)[:, None]
    paths = places[:, : -len(NOISE)].reshape(p, m, -1)
    where = dict(zip(form.names, np.moveaxis(paths, 2, 0), strict=True))
    kept = 2 + max(colours) + any(colours)
    where |= dict(zip(NOISE[:kept], places[:, -len(NOISE) :].T, strict=False))

    def shaped(value: Array) -> Any:
        return value.item() if p * m == 1 else value

    if form.delay:  # The optimiser keeps a rounding error inside its bounds.
        late = where["dead_time"]
        vectors.flat[late] = np.where(
            vectors.flat[late] < 1e-8 * scales.dt, 0.0, vectors.flat[late]
        )
    declared: dict[str, Free] = {}
    for name, at in where.items():
        value = shaped(vectors.ravel()[at])
        sized = Positive if np.all(value > 0) else partial(Bounded, low=0.0)
        declaration = Free(value) if name in SIGNED else sized(value)
        declared[name] = declaration.holding(~fitted.ravel()[at].ravel())
    u_offset, y_offset = _operating_point(found, scales, vectors.ravel()[where["gain"]])
    declared |= {"u_offset": Fixed(shaped(u_offset)), "y_offset": Fixed(shaped(y_offset))}
    model = ProcessModel.of(form, colours, declared)

    information = np.zeros((vectors.size,) * 2)
    for i, one in enumerate(found):
        x = one.coordinates
        at = i * vectors.shape[1] + np.flatnonzero(x.free)
        slopes = np.where(x.logarithmic, 1.0, factors[i, x.free])
        information[np.ix_(at, at)] = one.point.information / np.outer(slopes, slopes)
    at = np.concatenate([at.ravel() for at in where.values()])[model.parameters.entries]
    bound = np.concatenate([one.on_bound for one in found])[at]
    z = model.parameters.coordinates()
    directions = Directions(information[np.ix_(at, at)], z, bound)
    return model, directions.uncertainty(model.parameters, z)


def _slowest_first(found: Solution) -> Array:
    """The order of the entries of its vector that sorts each path's real time constants."""
    form, paths = found.coordinates.likelihood.form, found.values.paths
    order = np.arange(found.values.vector.size)
    if not form.underdamped:
        lags = order[: paths.size].reshape(paths.shape)[:, 1 : 1 + form.poles]
        lags[:] = np.take_along_axis(lags, np.argsort(-paths[:, 1 : 1 + form.poles]), 1)
    return order


def _operating_point(found: list[Solution], scales: Scales, gains: Array) -> tuple[Array, Array]:
    """The first inputs and their level; for an integrator, the inputs at which it balances."""
    levels = scales.y[:, None] * [one.point.parts.levels for one in found]
    inputs, likelihood = scales.u_first, found[0].coordinates.likelihood
    if likelihood.form.integrator:
        slopes = levels[:, 1] / (likelihood.longest * scales.dt)
        inputs = inputs - np.linalg.lstsq(gains, slopes)[0]
    return inputs, scales.y_mean + levels[:, 0]
