"""Simulation of [x[t+1]; y[t]] = graph(x[t], u[t]), and its derivatives by the graph's weights.

A row of `z` holds every node at one time: the n states, the inputs, a one, and then the units, of
which the last are the next states and the outputs. Edge e carries `weights[e] * z[source[e]]`, and
unit j sums the edges from `first[j]` to `first[j + 1]`, or multiplies the two nodes `factors[j]`.

The gradient is by the adjoint recursion (Werbos 1990), and the Jacobian by forward sensitivities
(Williams and Zipser 1989).
"""

import math

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.jit import kernel
from statefit.numerics.simd import LANES, fma, load, read, spread, store

SUM, TANH, PRODUCT = range(3)
"""The kinds of unit."""


@kernel
def simulate(
    kind: Array,
    first: Array,
    source: Array,
    factors: Array,
    weights: Array,
    z: Array,
    n: int,
    p: int,
) -> None:
    """Fill `z`, which comes with the first state, the inputs and the ones."""
    given, following = z.shape[1] - len(kind), z.shape[1] - n - p
    for t in range(len(z)):
        row = z[t]
        for j in range(len(kind)):
            total = 0.0
            for e in range(first[j], first[j + 1]):
                total += weights[np.uint64(e)] * row[source[np.uint64(e)]]
            if kind[j] == TANH:
                total = 1 - 2 / (math.exp(2 * total) + 1)
            elif kind[j] == PRODUCT:
                total = row[factors[j, 0]] * row[factors[j, 1]]
            row[given + j] = total
        if t + 1 < len(z):
            for i in range(n):
                z[t + 1, i] = row[following + i]


@kernel
def backpropagate(
    kind: Array,
    first: Array,
    source: Array,
    factors: Array,
    weights: Array,
    z: Array,
    n: int,
    by_outputs: Array,
    by_nodes: Array,
    by_weights: Array,
) -> None:
    """Add to `by_weights`, and leave the gradient by the first state at the head of `by_nodes`."""
    p = by_outputs.shape[1]
    given, following = z.shape[1] - len(kind), z.shape[1] - n - p
    for i in range(n):
        by_nodes[i] = 0.0
    for t in range(len(z) - 1, -1, -1):
        row = z[t]
        for i in range(n):
            by_nodes[following + i] = by_nodes[i]
        for i in range(p):
            by_nodes[following + n + i] = by_outputs[t, i]
        for i in range(following):
            by_nodes[i] = 0.0
        for j in range(len(kind) - 1, -1, -1):
            slope = by_nodes[given + j]
            if kind[j] == TANH:
                slope *= 1 - row[given + j] ** 2
            elif kind[j] == PRODUCT:
                by_nodes[factors[j, 0]] += slope * row[factors[j, 1]]
                by_nodes[factors[j, 1]] += slope * row[factors[j, 0]]
            for edge in range(first[j], first[j + 1]):
                e = np.uint64(edge)
                node = source[e]
                by_weights[e] += slope * row[node]
                by_nodes[node] += slope * weights[e]


@kernel
def sensitivities(
    kind: Array,
    first: Array,
    source: Array,
    factors: Array,
    weights: Array,
    z: Array,
    n: int,
    scale: Array,
    slopes: Array,
    now: Array,
    later: Array,
    jacobian: Array,
) -> None:
    """The outputs' derivatives times `scale` (samples, p), as the rows of `jacobian`.

    `now` has a padded row for each weight and then for each first state, with the derivatives of
    the states by it; it is carried on to the end. `later` is like it, and `slopes` has a padded row
    for each node; both are workspace.
    """
    p, edges = scale.shape[1], len(source)
    given, following = z.shape[1] - len(kind), z.shape[1] - n - p
    for t in range(len(z)):
        row = z[t]
        for c in range(0, n + p, LANES):
            for i in range(len(row)):
                store(slopes, i, c, spread(0.0))
            for i in range(c, min(c + LANES, n + p)):
                slopes[following + i, i] = 1.0
            for j in range(len(kind) - 1, -1, -1):
                slope = load(slopes, given + j, c)
                if kind[j] == TANH:
                    slope = fma(slope, 1 - row[given + j] ** 2, 0.0)
                elif kind[j] == PRODUCT:
                    for side in range(2):
                        node, other = int(factors[j, side]), row[factors[j, 1 - side]]
                        store(slopes, node, c, fma(slope, other, load(slopes, node, c)))
                for edge in range(first[j], first[j + 1]):
                    e = np.uint64(edge)
                    node = int(source[e])
                    store(slopes, node, c, fma(slope, weights[e], load(slopes, node, c)))
                    store(later, int(edge), c, fma(slope, row[source[e]], 0.0))
            for k in range(edges, len(later)):
                store(later, k, c, spread(0.0))
            for i in range(0, n - 1, 2):
                one, two = load(slopes, i, c), load(slopes, i + 1, c)
                for k in range(len(later)):
                    total = fma(one, read(now, k, i), load(later, k, c))
                    store(later, k, c, fma(two, read(now, k, i + 1), total))
            if n % 2:
                one = load(slopes, n - 1, c)
                for k in range(len(later)):
                    store(later, k, c, fma(one, read(now, k, n - 1), load(later, k, c)))
        for i in range(p):
            out, factor = jacobian[t * p + i], scale[t, i]
            for k in range(len(later)):
                out[k] = factor * read(later, k, n + i)
        now, later = later, now
    if len(z) % 2:
        for k in range(len(later)):
            for i in range(n):
                later[k, i] = now[k, i]
