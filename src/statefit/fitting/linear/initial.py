"""The `initial=` choice that `em`, `newton` and `identify` share."""

import numpy as np

from statefit.data.records import Data, Record
from statefit.errors import ModelError
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array

INITIAL_STATES = ("estimated", "shared", "stationary", "diffuse", "given")
_HEAD = 256
_MOST_PATTERNS = 1 << 18


def choose_initial(
    initial: str | None, data: Data, order: int, model: LinearModel | None = None
) -> str:
    """One of `LAWS`: the choice, checked, or the default for these records and this start."""
    records = len(data.records)
    if initial is None:
        if model is not None and isinstance(model.P0, str) and model.P0 == "diffuse":
            return "diffuse"
        # A start for each of many records adds parameters as fast as data, which biases the fit.
        return "shared" if records > max(30, 5 * order) else "estimated"
    if not isinstance(initial, str) or initial not in INITIAL_STATES:
        raise ModelError(f"initial must be one of {INITIAL_STATES}, not {initial!r}")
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
    up, or as a pole goes to zero while the first outputs are missing. Adding this term cancels
    both; models are then returned at the scale where it is zero.
    """

    def __init__(self, A: Array, C: Array, data: Data) -> None:
        n, self._zero = len(A), 0.0
        heads = [_head(record, n) for record in data.records]
        if len(heads) * C.size * n > _MOST_PATTERNS:
            heads = [np.broadcast_to(head.any(1, keepdims=True), head.shape) for head in heads]
        heads = [_deciding(head, n) for head in heads if head.any()]
        seen = np.ones((len(heads), max(map(len, heads), default=1) + 4 * n, len(C)), bool)
        for rows, head in zip(seen, heads, strict=True):
            # A record with fewer values than states absorbs only the directions that those show.
            rows[: len(head)], rows[len(head) :] = head, head.sum() >= n
        patterns, counts = np.unique(seen.reshape(len(seen), -1), axis=0, return_counts=True)
        self._seen = patterns[:, :, None]
        self._weights = counts[:, None] * (np.arange(n) < patterns.sum(1, keepdims=True))
        self._zero = self.term(A, C)[0]

    def term(self, A: Array, C: Array) -> tuple[float, Array]:
        """Its value, and its gradient by [A; C]."""
        n, seen = len(A), [C]
        for _ in range(self._seen.shape[1] // len(C) - 1):
            seen.append(seen[-1] @ A)
        left, sizes, right = np.linalg.svd(self._seen * np.vstack(seen), full_matrices=False)
        value = (self._weights * np.log(sizes + 1e-300)).sum() - self._zero
        by_stacked = (
            self._seen * (left * (self._weights / (sizes + 1e-300))[:, None]) @ right
        ).sum(0)
        by_seen = by_stacked.reshape(len(seen), -1, n)
        by_A, carried = np.zeros_like(A), by_seen[-1]
        for t in range(len(seen) - 2, -1, -1):
            by_A, carried = by_A + seen[t].T @ carried, by_seen[t] + carried @ A.T
        return float(value), np.vstack([by_A, carried])

    def stretch(self, A: Array, C: Array) -> float:
        """The factor by which to multiply the state."""
        return float(np.exp(self.term(A, C)[0] / self._weights.sum()))


def _head(record: Record, n: int) -> Array:
    """Which of the first outputs were measured; with n of them, if the record has so many."""
    length = _HEAD
    while (seen := ~np.isnan(record.read(0, length)[0])).sum() < n and length < len(record):
        length *= 4
    return seen


def _deciding(seen: Array, n: int) -> Array:
    """The first rows, until there are n values and every channel that has any has shown one."""
    enough = seen.sum(1).cumsum().searchsorted(min(n, seen.sum()))
    return seen[: max(int(enough), int(seen.argmax(0).max())) + 1]
