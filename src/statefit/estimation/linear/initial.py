"""The `initial=` choice that `em`, `newton` and `identify` share."""

import numpy as np

from statefit.data.records import Data
from statefit.errors import ModelError
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array

LAWS = ("estimated", "shared", "stationary", "diffuse", "given")


def choose_law(
    initial: str | None, data: Data, order: int, model: LinearModel | None = None
) -> str:
    """One of `LAWS`: the choice, checked, or the default for these records and this start."""
    records = len(data.records)
    if initial is None:
        if model is not None and isinstance(model.P0, str) and model.P0 == "diffuse":
            return "diffuse"
        # A start for each of many records adds parameters as fast as data, which biases the fit.
        return "shared" if records > max(30, 5 * order) else "estimated"
    if not isinstance(initial, str) or initial not in LAWS:
        raise ModelError(f"initial must be one of {LAWS}, not {initial!r}")
    if initial == "shared" and records <= order:
        raise ModelError(
            f"initial='shared' estimates P0, which needs more records than the {order} states;"
            f" with {records} the likelihood has no maximum. Use initial='estimated'"
        )
    if initial == "given":
        if model is None:
            raise ModelError(
                "initial='given' needs a model to take x0 and P0 from; use newton or em"
            )
        return model.P0 if isinstance(model.P0, str) else initial
    return initial


def shared_law(starts: Array, spread: Array) -> tuple[Array, Array]:
    """A first x0 and P0, from each record's fitted start and a covariance that keeps P0 regular."""
    x0 = starts.mean(0)
    return x0, (starts - x0).T @ (starts - x0) / len(starts) + spread


class Volume:
    """Fixes the scale of the state for a diffuse start.

    A flat prior has no units, so a diffuse likelihood grows without bound as the state is scaled
    up. Adding this term cancels that; models are then returned at the scale where it is zero.
    """

    def __init__(self, A: Array, C: Array, data: Data) -> None:
        n, self._zero = len(A), 0.0
        # A record with fewer values than states absorbs only the directions that those values show.
        sparse = [np.flatnonzero(~np.isnan(r.read()[0])) for r in data.records if not r.stored]
        sparse = [seen for seen in sparse if len(seen) < n]
        self._groups = [(np.arange((4 * n + 1) * len(C)), len(data.records) - len(sparse))]
        self._groups += [(seen, 1) for seen in sparse if len(seen)]
        self._zero = self.term(A, C)[0]

    def term(self, A: Array, C: Array) -> tuple[float, Array]:
        """Its value, and its gradient by [A; C]."""
        n, seen = len(A), [C]
        for _ in range(max(rows[-1] for rows, _ in self._groups) // len(C)):
            seen.append(seen[-1] @ A)
        stacked, value = np.vstack(seen), -self._zero
        by_stacked = np.zeros_like(stacked)
        for rows, count in self._groups:
            left, sizes, right = np.linalg.svd(stacked[rows], full_matrices=False)
            value += count * np.log(sizes + 1e-300).sum()
            by_stacked[rows] += count * (left / (sizes + 1e-300)) @ right
        by_seen = by_stacked.reshape(len(seen), -1, n)
        by_A, carried = np.zeros_like(A), by_seen[-1]
        for t in range(len(seen) - 2, -1, -1):
            by_A, carried = by_A + seen[t].T @ carried, by_seen[t] + carried @ A.T
        return float(value), np.vstack([by_A, carried])

    def stretch(self, A: Array, C: Array) -> float:
        """The factor by which to multiply the state."""
        directions = sum(count * min(len(rows), len(A)) for rows, count in self._groups)
        return float(np.exp(self.term(A, C)[0] / directions))
