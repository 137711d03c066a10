"""NumPy's .npy and .npz files, and any collection of named arrays as a table."""

import zipfile
from collections.abc import Mapping, Sequence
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
            with zipfile.ZipFile(path) as archive:
                members = {item.filename.removesuffix(".npy"): item for item in archive.infolist()}
                chosen = filter(options.may_choose, members)
                arrays = {name: _member(archive, members[name]) for name in chosen}
            return table_from_arrays(arrays, options, list(members))
        content = np.lib.format.open_memmap(path, mode="r")
    except (DataError, PermissionError):
        raise
    except Exception:  # NumPy parses the header as Python, with any error that this can give.
        raise DataError(
            "it is damaged, or holds Python objects, which are unsafe to load; save plain arrays"
            " of numbers with numpy.save or numpy.savez"
        ) from None
    if content.dtype.names:
        return table_from_arrays({name: content[name] for name in content.dtype.names}, options)
    if content.ndim not in (1, 2) or not content.nbytes:
        raise DataError(f"it has shape {content.shape}; save an array of (samples, channels)")
    matrix = _samples_by_channels(content, options)
    if looks_transposed(matrix.shape):
        _refuse_shape("it", content.shape)
    table = Table([Column(None, partial(np.asarray, x)) for x in matrix.T], rectangular=False)
    if matrix.nbytes <= stored.LARGE_BYTES or matrix.dtype.kind not in "fiub":
        return table
    return replace(table, stored=partial(stored.mapped_columns, matrix))


def _member(archive: zipfile.ZipFile, item: zipfile.ZipInfo) -> Array:
    """The array on the bytes that are there; `numpy.load` would allocate what the header claims."""
    check_size(item.filename, item.file_size, item.compress_size)
    with archive.open(item) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = header(file)
        return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if fortran else "C")


def check_size(name: str, declared: int, stored_bytes: int) -> None:
    if declared > 1100 * stored_bytes + 10_000:  # Deflate packs at most 1,032 bytes into one.
        raise DataError(f"{name!r} claims more data than the file holds; save it again")


def table_from_arrays(
    arrays: Mapping[str, Any], options: Options, variables: Sequence[str] = (), hint: str = ""
) -> Table:
    """A vector is a column, a matrix `y` gives `y[1]`, `y[2]`, ..., and a scalar is a constant."""
    columns, constants = [], {}
    for name, array in arrays.items():
        if array.size == 1 and array.dtype.kind in "fiub":
            constants[name] = float(array.item())
        elif array.size > 1 and array.nbytes:
            columns += _columns(name, array, options)
    if unread := [name for name in variables if not options.may_choose(name)]:
        hint = f"; its other variables are {unread[:40]}{hint}"
    if not columns and not unread and not constants:
        raise DataError(f"it holds no arrays of numbers{hint}")
    return Table(columns, constants, hint=hint, rectangular=False)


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
