"""The simulation error of a graph as an `Objective`, with its Gauss-Newton curvature.

    value = -worth / 2 * sum over outputs of count * log(mean square error)
            - sum(precision * (x - centre)^2) / 2

x holds the weights and then each segment's first state. `worth` is the share of an independent
value that one of the correlated errors counts for.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from statefit.models.black_box import Graph
from statefit.numerics import recurrent
from statefit.numerics.arrays import Array
from statefit.numerics.simd import padded
from statefit.numerics.threads import side_by_side
from statefit.optimise.objective import Curvature, Point

_FLOOR = 1e-18
"""Of a mean square error, so that data without noise have a maximum."""
_ROWS_PER_WEIGHT = 64
"""A curvature from so many rows is right to about an eighth, which is enough for a step."""
_BLOCK = 256
_JOBS = 4
_METRIC = 1e8
"""Levenberg's damping, alike for all weights: Marquardt's lets saturated units run away."""


@dataclass(frozen=True, eq=False)
class Segments:
    """Scaled signals end to end, in parts that are each simulated from a state of their own."""

    y: Array
    u: Array
    edges: Array
    order: int
    memory: int
    """Samples after which the linear model has forgotten a state."""

    @cached_property
    def slices(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise(self.edges.tolist())]

    def simulate(self, graph: Graph, x: Array) -> Array:
        """Every node at every sample."""
        n, m, edges = self.order, self.u.shape[1], len(graph.source)
        z = np.empty((len(self.u), n + m + 1 + len(graph.kind)))
        z[self.edges[:-1], :n], z[:, n : n + m], z[:, n + m] = x[edges:].reshape(-1, n), self.u, 1
        weights = x[:edges].copy()
        for part in self.slices:
            recurrent.simulate(*graph, weights, z[part], n, self.y.shape[1])
        return z

    def outputs(self, graph: Graph, x: Array) -> Array:
        return self.simulate(graph, x)[:, -self.y.shape[1] :]

    def errors(self, z: Array, scored: Array) -> Array:
        return np.where(scored, self.y - z[:, -self.y.shape[1] :], 0.0)


def mean_squares(errors: Array, scored: Array) -> Array:
    return np.einsum("ti,ti->i", errors, errors) / np.maximum(scored.sum(0), 1) + _FLOOR


@dataclass
class Work:
    """Counts operations, so that a bound on them gives one answer on every machine."""

    done: float = 0.0
    curvatures: int = 0


@dataclass(frozen=True, eq=False)
class SimulationError:
    segments: Segments
    graph: Graph
    scored: Array
    """(samples, outputs): which errors count."""
    centre: Array
    precision: Array
    worth: float = 1.0
    work: Work = field(default_factory=Work)

    def __call__(self, x: Array) -> "Simulated":
        return Simulated(self, x)

    @cached_property
    def counts(self) -> Array:
        return self.scored.sum(0)

    @property
    def pass_cost(self) -> float:
        """Of one simulation, in edges; a unit costs as much as 15."""
        return len(self.scored) * (len(self.graph.source) + 15.0 * len(self.graph.kind))

    @property
    def sample_cost(self) -> float:
        """Of one sample's curvature, whose arithmetic is vectorised."""
        n, p, edges = self.segments.order, len(self.counts), len(self.graph.source)
        return edges * ((n + 4) * (n + p + 2) / 4 + p * edges / 20)

    @cached_property
    def stride(self) -> int:
        """Long records give their curvature from one window in so many."""
        enough = min(_ROWS_PER_WEIGHT * len(self.graph.source), 2**15) / len(self.counts)
        return max(int(len(self.scored) / max(enough, 4 * self.window)), 1)

    @property
    def secant_steps(self) -> int:
        """Where a curvature costs many gradients, secant updates carry it for as many steps."""
        passes = self.sample_cost * len(self.scored) / self.stride / self.pass_cost
        return max(int(passes / 4), 1) if self.stride > 1 else 1

    @property
    def step_cost(self) -> float:
        curvature = self.sample_cost * len(self.scored) / self.stride
        steps = self.secant_steps
        return (curvature + (6 + 2 * steps) * self.pass_cost) / steps

    @property
    def window(self) -> int:
        return min(max(2 * self.segments.memory, 512), 2048)

    def windows(self) -> list[tuple[int, slice, int]]:
        """The segment, samples and weight of each; they take turns from one call to the next."""
        found, turn = [], self.work.curvatures
        for number, part in enumerate(self.segments.slices):
            length = self.window if self.stride > 1 else part.stop
            for start in range(part.start, part.stop, length):
                samples, turn = slice(start, min(start + length, part.stop)), turn + 1
                if start == part.start:
                    found.append((number, samples, 1))
                elif turn % self.stride == 0:
                    found.append((number, samples, self.stride))
        return found


class Simulated(Point):
    def __init__(self, objective: SimulationError, x: Array) -> None:
        self._objective, self._x, self.secant_steps = objective, x, objective.secant_steps
        self._weights = x[: len(objective.graph.source)].copy()
        self.nodes = objective.segments.simulate(objective.graph, x)
        self.errors = objective.segments.errors(self.nodes, objective.scored)
        self.variances = mean_squares(self.errors, objective.scored)
        fit = objective.worth * objective.counts @ np.log(self.variances)
        self.value = -0.5 * float(fit + objective.precision @ (x - objective.centre) ** 2)
        objective.work.done += objective.pass_cost

    @cached_property
    def gradient(self) -> Array:  # type: ignore[override]
        objective, z, n = self._objective, self.nodes, self._objective.segments.order
        by_outputs = self.errors * (objective.worth / self.variances)
        by_nodes, by_weights, by_starts = np.empty(z.shape[1]), np.zeros(len(self._weights)), []
        for part in objective.segments.slices:
            recurrent.backpropagate(
                *objective.graph, self._weights, z[part], n, by_outputs[part], by_nodes, by_weights
            )
            by_starts.append(by_nodes[:n].copy())
        objective.work.done += objective.pass_cost
        prior = objective.precision * (self._x - objective.centre)
        return np.concatenate([by_weights, *by_starts]) - prior

    def curvature(self, exact: bool = False, redundant: bool = False) -> Curvature:
        return Curvature(self.information, metric=np.full(len(self._x), _METRIC))

    @cached_property
    def information(self) -> Array:
        objective = self._objective
        windows = objective.windows()
        samples = sum(part.stop - part.start for _, part, _ in windows)
        objective.work.curvatures += 1
        objective.work.done += samples * objective.sample_cost + len(self._x) ** 3 / 20
        jobs = [windows[k::_JOBS] for k in range(min(_JOBS, len(windows)))]
        return sum(side_by_side(self._summed, jobs), np.diag(objective.precision))

    def _summed(self, windows: list[tuple[int, slice, int]]) -> Array:
        """J'J over these windows, from blocks of J that stay in the cache."""
        objective, segments = self._objective, self._objective.segments
        n, p, edges = segments.order, len(self.variances), len(self._weights)
        slopes, later = padded(self.nodes.shape[1], n + p), padded(edges + n, n + p)
        rows, total = np.empty((_BLOCK * p, edges + n)), np.zeros((len(self._x),) * 2)
        for number, part, weight in windows:
            now, products = padded(edges + n, n + p), np.zeros((edges + n,) * 2)
            if part.start == segments.edges[number]:
                now[edges:, :n] = np.eye(n)
            scale = objective.scored[part] * np.sqrt(weight * objective.worth / self.variances)
            for start in range(0, len(scale), _BLOCK):
                z, factors = self.nodes[part][start:][:_BLOCK], scale[start:][:_BLOCK]
                recurrent.sensitivities(
                    *objective.graph, self._weights, z, n, factors, slopes, now, later, rows
                )
                products += rows[: factors.size].T @ rows[: factors.size]
                now[np.abs(now) < 1e-30] = 0.0  # Subnormal numbers are slow.
            own = slice(edges + number * n, edges + (number + 1) * n)
            total[:edges, :edges] += products[:edges, :edges]
            total[own, :edges] += products[edges:, :edges]
            total[:edges, own] += products[:edges, edges:]
            total[own, own] += products[edges:, edges:]
        return total
