"""The distinct time steps of unevenly sampled data."""

from weakref import WeakKeyDictionary

import numpy as np

from statefit.data.records import Data
from statefit.numerics.arrays import Array, frozen

_known: WeakKeyDictionary[Data, tuple[Array, tuple[Array, ...]]] = WeakKeyDictionary()


def distinct_steps(data: Data) -> tuple[Array, tuple[Array, ...]]:
    """The steps, the median one first; and for each record, which one follows each sample.

    A record's last sample, which has no successor, gets the median step.
    """
    if data not in _known:
        times = [data.times(record) for record in data.records]
        rounding = 2 * max(np.spacing(np.abs(t).max()) for t in times)
        every = np.concatenate([np.diff(t) for t in times])
        # Lone samples have no step, and any will do for what follows them.
        steps, which = _merged(every if len(every) else np.ones(1), rounding)
        typical = np.partition(which, len(which) // 2)[len(which) // 2]
        swap = np.arange(len(steps))
        swap[[0, typical]] = typical, 0
        parts = np.split(swap[which[: len(every)]], np.cumsum([len(t) - 1 for t in times])[:-1])
        _known[data] = frozen(steps[swap]), tuple(frozen(np.append(part, 0)) for part in parts)
    return _known[data]


def _merged(every: Array, rounding: float) -> tuple[Array, Array]:
    """Like `np.unique`, but steps that differ only by the rounding of their stamps count as one."""
    values, which = np.unique(every, return_inverse=True)
    begins = np.append(True, np.diff(values) > rounding)
    first = np.flatnonzero(begins)
    spans = np.maximum.reduceat(values, first) - values[first]
    # A long chain of near neighbours is real jitter.
    begins |= (spans > 2 * rounding)[begins.cumsum() - 1]
    which = (begins.cumsum() - 1)[which]
    return np.bincount(which, every) / np.bincount(which), which
