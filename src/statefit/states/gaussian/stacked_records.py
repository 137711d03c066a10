"""Records laid end to end, so that thousands of short ones cost no more than one long one."""

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from statefit.data.records import Data
from statefit.errors import NumericalError
from statefit.models.nonlinear import NonlinearModel
from statefit.numerics.arrays import Array

_MOST_ENTRIES = 2**19
"""Of the covariances that a filter keeps for one batch, unless that is one record."""
_MOST_REMEMBERED = 2**22
_remembered: "WeakKeyDictionary[Data, dict[int, list[Batch]]]" = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Batch:
    """The outputs and the `known` rows of some records, and the row at which each ends."""

    y: Array
    known: Array
    ends: tuple[int, ...]

    @classmethod
    def of(cls, y: Array, known: Array) -> "Batch":
        """One record."""
        return cls(y, known, (len(y),))

    @cached_property
    def spans(self) -> list[slice]:
        return list(map(slice, (0, *self.ends), self.ends))

    @cached_property
    def first_rows(self) -> Array:
        return np.array([0, *self.ends[:-1]])

    @cached_property
    def last_rows(self) -> Array:
        return np.array(self.ends) - 1

    @cached_property
    def ages(self) -> Array:
        """For each row, how many of its record come before it."""
        lengths = self.last_rows + 1 - self.first_rows
        return np.arange(len(self.y)) - np.repeat(self.first_rows, lengths)

    def breakdown(self, row: int, what: str = "filter") -> NumericalError:
        return NumericalError(
            f"the {what} broke down at sample {self.ages[row]}: the model's functions or their"
            " derivatives overflow or are NaN there. Check their domain (a root or logarithm of a"
            " negative state, a negative variance), or start with parameters and a first state"
            " closer to the data"
        )


def batches(model: NonlinearModel, data: Data) -> list[Batch]:
    """All records, in order."""
    if len(data.records) == 1:
        return [Batch.of(*model.rows(data, data.records[0]))]
    most = _MOST_ENTRIES // (model.n_states + data.n_outputs) ** 2
    values = data.n_samples * (data.n_outputs + data.n_inputs)
    if type(model) is not NonlinearModel or values > _MOST_REMEMBERED:
        return _joined(model, data, most)
    known = _remembered.setdefault(data, {})  # such a model's rows follow from the data alone
    if most not in known:
        known[most] = _joined(model, data, most)
    return known[most]


def _joined(model: NonlinearModel, data: Data, most: int) -> list[Batch]:
    groups: list[list[tuple[Array, Array]]] = []
    room = 0
    for record in data.records:
        y, known = model.rows(data, record)
        if len(y) > room:
            groups.append([])
            room = most
        groups[-1].append((y, known))
        room -= len(y)
    return [
        Batch(
            np.concatenate(ys), np.concatenate(knowns), tuple(np.cumsum([*map(len, ys)]).tolist())
        )
        for ys, knowns in (zip(*group, strict=True) for group in groups)
    ]
