"""MATLAB's .mat files, up to version 7.3."""

import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import matlab

from statefit.errors import DataError
from statefit.extras import require
from statefit.io.tables.arrays import table_from_arrays
from statefit.io.tables.table import Options, Table

_EXPORT = (
    "; it holds a MATLAB object, such as an iddata, timetable or timeseries, which only MATLAB can"
    " open. Export plain arrays there; for an iddata z: y = z.OutputData; u = z.InputData;"
    " Ts = z.Ts; save('plain.mat', 'y', 'u', 'Ts'). Then read with outputs='y', inputs='u', dt='Ts'"
)

Variables = Iterator[tuple[str, Any]]
"""Names with their arrays; None stands for an object."""


def read_table(path: Path, options: Options) -> Table:
    try:
        with path.open("rb") as file:
            version, _ = matlab.matfile_version(file)
        variables = dict(_hdf5_file(path) if version == 2 else _classic_file(path))
    except (matlab.MatReadError, ValueError, TypeError, IndexError, OSError, zlib.error) as error:
        raise DataError(
            f"it is not a readable MATLAB file ({error}); save it again with save(..., '-v7')"
        ) from None
    arrays = {name: value for name, value in variables.items() if value is not None}
    return table_from_arrays(arrays, options, _EXPORT if len(arrays) < len(variables) else "")


def _classic_file(path: Path) -> Variables:
    with warnings.catch_warnings():
        # SciPy gives every object the same name, and warns of the repeats.
        warnings.filterwarnings("ignore", "Duplicate variable name")
        content = matlab.loadmat(path, appendmat=False)
    for name, value in content.items():
        if not name.startswith("__"):
            yield from _classic(name, value)


def _classic(name: str, value: Any) -> Variables:
    if isinstance(value, matlab.MatlabOpaque | matlab.MatlabObject):
        yield name, None
    elif not isinstance(value, np.ndarray):
        return
    elif value.dtype.names:
        for number, item in enumerate(value.ravel("F"), 1):
            owner = name if value.size == 1 else f"{name}({number})"
            for field in value.dtype.names:
                yield from _classic(f"{owner}.{field}", item[field])
    elif value.dtype.kind == "O":
        for number, item in enumerate(value.ravel("F"), 1):
            yield from _classic(f"{name}{{{number}}}", item)
    elif value.dtype.kind in "fiubc":
        yield name, value


def _hdf5_file(path: Path) -> Variables:
    h5py = require("h5py", "files", "reading a version 7.3 .mat file")
    with h5py.File(path, "r") as file:
        for name, node in file.items():
            if not name.startswith("#"):
                yield from _hdf5(name, node)


def _hdf5(name: str, node: Any) -> Variables:
    marks = node.attrs
    is_text = marks.get("MATLAB_class") == b"char"
    if "MATLAB_object_decode" in marks:
        yield name, None
    elif is_text or "MATLAB_empty" in marks or "MATLAB_sparse" in marks:
        return
    elif not hasattr(node, "dtype"):
        for field, child in node.items():
            yield from _hdf5(f"{name}.{field}", child)
    elif node.dtype.kind == "O":
        for number, reference in enumerate(node[()].ravel(), 1):
            yield from _hdf5(f"{name}{{{number}}}", node.file[reference])
    else:
        array = node[()].T  # MATLAB stores columns first.
        yield name, array["real"] + 1j * array["imag"] if array.dtype.names else array
