"""Signals that stay on disk, and travel to other processes as a path."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from statefit.errors import DataError
from statefit.numerics.arrays import Array

LARGE_BYTES = 64_000_000
"""Files with more data than this are read in chunks."""

CHUNK = 1 << 20
"""Samples in a chunk, for passes that need nothing else in memory."""


@dataclass(frozen=True, eq=False)
class StoredColumns:
    """A (samples, channels) array. Slicing samples reads nothing; `numpy.asarray` reads."""

    source: Callable[[int, int], Array]
    """Gives the rows from `start` to `stop`. It must pickle."""
    rows: range
    channels: int
    dtype = np.dtype(float)
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.channels

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.step in (None, 1):
            return replace(self, rows=self.rows[key])
        rows, *rest = key if isinstance(key, tuple) else (key,)
        if isinstance(rows, slice) and rows.step in (None, 1):
            return np.asarray(self[rows])[:, *rest]
        if isinstance(rows, int | np.integer):
            row = self.rows[rows]
            return self.source(row, row + 1)[0, *rest]
        return np.asarray(self)[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        block = self.source(self.rows.start, self.rows.stop) if self.rows else np.zeros(self.shape)
        return block.astype(dtype or float, copy=False)


@dataclass(frozen=True, eq=False)
class _MappedRows:
    matrix: Array
    positions: list[int]

    def __call__(self, start: int, stop: int) -> Array:
        return np.take(np.asarray(self.matrix[start:stop]), self.positions, axis=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _MappedRows, (by_path(self.matrix), self.positions)


def mapped_columns(matrix: Array, positions: list[int]) -> Any:
    """Columns of a memory map: a view if they are adjacent, and never a copy."""
    first, count = positions[0], len(positions)
    if positions == list(range(first, first + count)):
        return matrix[:, first : first + count]
    return StoredColumns(_MappedRows(matrix, positions), range(len(matrix)), count)


def memory_map(array: Any) -> np.memmap | None:
    """The memory map that this array is a view of, if any."""
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and array.base is not None else None


def by_path(array: Any) -> Any:
    """What to pickle in place of an array: for a view of a file, the place where it lies."""
    root = memory_map(array)
    if root is None or not array.size or root.mode == "c":  # Mode c keeps changes off the disk.
        return array
    if root.filename is None or not os.path.exists(root.filename):
        return array
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _Place((os.fspath(root.filename), offset, array.dtype, array.shape, array.strides))


@dataclass(frozen=True)
class _Place:
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_again, self.arguments


def _map_again(
    path: str, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Array:
    try:
        return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)
    except (OSError, TypeError, ValueError):
        raise DataError(
            f"{path} is missing or shorter than it was; every process needs it at that path"
        ) from None
