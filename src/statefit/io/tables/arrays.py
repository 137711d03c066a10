"""NumPy's .npy and .npz files, and any collection of named arrays as a table."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from statefit.data import stored
from statefit.data.columns import looks_transposed
from statefit.errors import DataError
from statefit.io.tables.table import Column, Options, Table
from statefit.numerics.arrays import Array


def read_table(path: Path, options: Options) -> Table:
    try:
        if path.suffix.lower() == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                return table_from_arrays(dict(archive), options)
        content = np.lib.format.open_memmap(path, mode="r")
    except DataError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise DataError(
            "it is damaged, or holds Python objects, which are unsafe to load; save plain arrays"
            " of numbers with numpy.save or numpy.savez"
        ) from None
    if content.dtype.names:
        return table_from_arrays({name: content[name] for name in content.dtype.names}, options)
    if content.ndim not in (1, 2) or not content.size:
        raise DataError(f"it has shape {content.shape}; save an array of (samples, channels)")
    matrix = _samples_by_channels(content, options)
    if looks_transposed(matrix.shape):
        _refuse_shape("it", content.shape)
    table = Table([Column(None, partial(np.asarray, column)) for column in matrix.T])
    if matrix.nbytes <= stored.LARGE_BYTES or matrix.dtype.kind not in "fiub":
        return table
    return replace(table, stored=partial(stored.mapped_columns, matrix))


def table_from_arrays(arrays: Mapping[str, Any], options: Options, hint: str = "") -> Table:
    """A vector is a column, a matrix `y` gives `y[1]`, `y[2]`, ..., and a scalar is a constant."""
    columns, constants = [], {}
    for name, value in arrays.items():
        array = np.asarray(value)
        if array.size == 1 and array.dtype.kind in "fiub":
            constants[name] = float(array.item())
        elif array.size > 1:
            columns += _columns(name, array, options)
    if not columns:
        raise DataError(f"it holds no arrays of numbers{hint}")
    return Table(columns, constants, hint=hint)


def _columns(name: str, array: Array, options: Options) -> list[Column]:
    if array.ndim <= 2:
        matrix = _samples_by_channels(array, options)
        if matrix.shape[1] == 1:
            return [Column(name, partial(np.asarray, matrix[:, 0]))]
        if not looks_transposed(matrix.shape):
            return [
                Column(f"{name}[{number}]", partial(np.asarray, column), variable=name)
                for number, column in enumerate(matrix.T, 1)
            ]
    # An array that cannot be a signal is an obstacle only if it is chosen.
    return [Column(name, partial(_refuse_shape, repr(name), array.shape))]


def _samples_by_channels(array: Array, options: Options) -> Array:
    if array.size == max(array.shape):
        return array.reshape(-1, 1)
    return array.T if options.transpose else array


def _refuse_shape(what: str, shape: tuple[int, ...]) -> None:
    repair = "if time runs along its rows, pass transpose=True"
    raise DataError(
        f"{what} has shape {shape}, but should be (samples, channels); "
        + (repair if len(shape) == 2 else "save each record as a matrix of its own")
    )
