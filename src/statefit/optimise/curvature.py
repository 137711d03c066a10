"""Curvature, meaning minus the Hessian, for objectives that give only gradients."""

import math
from collections.abc import Callable

import numpy as np
from scipy.linalg.lapack import dpotrf

from statefit.numerics.arrays import Array
from statefit.numerics.factors import symmetric


def differenced(
    gradient: Callable[[Array], Array | None],
    x: Array,
    here: Array | None = None,
    previous: Array | None = None,
) -> Array:
    """By differences of the gradient: forward if `here` is its value at x, else central.

    Each step is a small part of a standard error, judged from a `previous` curvature or by trial,
    so the parameters' scales do not matter. `gradient` gives None where it does not exist.
    """
    aim = 1e-3 if here is None else 1e-4
    known = np.zeros(len(x)) if previous is None else np.abs(previous.diagonal())
    columns = np.zeros((len(x), len(x)))
    for i, (value, diagonal) in enumerate(zip(x.tolist(), known.tolist(), strict=True)):
        # Where the objective is flat, a standard error says nothing about how far it stays smooth.
        longest = 1e-4 * max(abs(value), 1.0)
        step = min(aim / math.sqrt(diagonal), longest) if diagonal else 1e-6 * (abs(value) or 1.0)
        for _ in range(4):
            shift = np.zeros(len(x))
            shift[i] = step = (
                value + math.copysign(max(abs(step), 1e-11 * abs(value)), step)
            ) - value
            above = gradient(x + shift)
            below = gradient(x - shift) if here is None else here
            if above is None or below is None:
                step *= -1 if here is not None and step > 0 else 0.01
                continue
            columns[i] = (below - above) / (step * (1 if here is not None else 2))
            ideal = min(aim / math.sqrt(abs(columns[i, i]) or 1e-300), longest)
            if ideal / 300 < abs(step) < ideal * 30:
                break
            step = ideal
    # Where the two estimates of an entry disagree, the larger is rounding error.
    smaller = np.where(np.abs(columns) < np.abs(columns.T), columns, columns.T)
    return symmetric(np.where(np.abs(columns - columns.T) > np.abs(smaller), smaller, columns))


def scales(curvature: Array) -> Array:
    """Multipliers that bring the diagonal to one."""
    diagonal = np.abs(curvature.diagonal())
    return 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1.0))


def made_positive(curvature: Array) -> tuple[Array, Array | None]:
    """With its eigenvalues' signs dropped; and a direction that curves upward, if any does."""
    if not len(curvature) or not dpotrf(curvature)[1]:
        return curvature, None
    scale = scales(curvature)
    values, vectors = np.linalg.eigh(curvature * scale * scale[:, None])
    if values[0] >= 0:
        return curvature, None
    rows = vectors.T / scale
    upward = vectors[:, 0] * scale / np.sqrt(-values[0]) if values[0] < -1e-5 else None
    return rows.T @ (np.abs(values)[:, None] * rows), upward


def secant_update(curvature: Array, step: Array, fall: Array) -> Array:
    """BFGS, for a gradient that fell by `fall` over `step`; Powell's damping keeps it positive."""
    expected = curvature @ step
    old, new = step @ expected, step @ fall
    if not old > 0:
        return curvature
    if new < 0.2 * old:
        share = 0.8 * old / (old - new)
        fall, new = share * fall + (1 - share) * expected, 0.2 * old
    pair = np.array([fall, expected])
    return curvature + pair.T @ (pair * [[1 / new], [-1 / old]])
