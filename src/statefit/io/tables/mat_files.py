"""MATLAB's .mat files, up to version 7.3, and the iddata objects that SciPy can load."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import matlab

from statefit.errors import DataError, StatefitError
from statefit.extras import require
from statefit.io.tables.numpy_files import check_size, table_from_arrays
from statefit.io.tables.table import Column, Options, Table

_EXPORT = (
    "; it holds an object, such as a timetable, a timeseries or a newer iddata, which only MATLAB"
    " can open. Export plain arrays there; for an iddata z: y = z.OutputData; u = z.InputData;"
    " Ts = z.Ts; save('plain.mat', 'y', 'u', 'Ts'). Then read with outputs='y', inputs='u', dt='Ts'"
)

Variables = Iterator[tuple[str, Any]]
"""Names with their arrays; None stands for an object that cannot be opened."""


def read_table(path: Path, options: Options) -> Table:
    try:
        with path.open("rb") as file:
            version, _ = matlab.matfile_version(file)
            names, variables = (_hdf5_file if version == 2 else _classic_file)(file, options)
        objects = {n: x for n, x in variables.items() if isinstance(x, matlab.MatlabObject)}
        arrays = {n: x for n, x in variables.items() if x is not None and n not in objects}
        if len(objects) > 1 and not arrays:
            first = next(iter(objects))
            raise DataError(
                f"it holds the iddata {list(objects)}; choose one, as in outputs={first!r}"
            )
        if len(objects) == 1 and not (arrays and options.outputs):
            return _iddata(*objects.popitem())
    except (StatefitError, PermissionError):
        raise
    except Exception as error:  # A false header or endless nesting can give any error.
        raise DataError(
            f"it is not a readable MATLAB file ({error}); save it again with save(..., '-v7')"
        ) from None
    closed = any(value is None for value in variables.values())
    return table_from_arrays(arrays, options, names, _EXPORT if closed else "")


def _classic_file(file: Any, options: Options) -> tuple[list[str], dict[str, Any]]:
    variables: dict[str, Any] = {}
    try:
        listed = matlab.whosmat(file)
    except TypeError:  # An opaque object has no shape, and SciPy names every one "None".
        names = [name for name, _ in matlab.varmats_from_mat(file) if name != "None"]
        listed, variables = [(name, (), "object") for name in names], {"None": None}
    listed = [entry for entry in listed if entry[0][:1].isalpha() and entry[2] != "sparse"]
    chosen = [entry for entry in listed if options.may_choose(entry[0])]
    # The channels of an iddata have names of their own.
    chosen = chosen or [entry for entry in listed if entry[2] == "object"]
    for name, shape, _ in chosen:
        check_size(name, math.prod(shape), file.seek(0, 2))
    content = matlab.loadmat(file, variable_names={entry[0] for entry in chosen})
    for name, _, _ in chosen:
        variables.update(_classic(name, content[name]))
    return [entry[0] for entry in listed], variables


def _classic(name: str, value: Any) -> Variables:
    if value is None or isinstance(value, matlab.MatlabOpaque | matlab.MatlabObject):
        yield name, value if getattr(value, "classname", "") == "iddata" else None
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


def _iddata(name: str, value: Any) -> Table:
    """Its experiments, one under another."""

    def entries(field: str, count: int = 0) -> list[Any]:
        content = value[field].item() if field in value.dtype.names else np.zeros(0)
        items = list(content.ravel()) if content.dtype.kind in "OU" else [content]
        return (items * count if len(items) < 2 else items) or items or [np.zeros(0)] * count

    def words(field: str, count: int) -> list[str]:
        return ["".join(map(str, np.ravel(item))).strip() for item in entries(field, count)]

    if words("Domain", 1)[0].lower().startswith("f"):
        raise DataError(f"{name!r} holds frequency-domain data; export the signals in time")
    if not all(lengths := [len(y) for y in entries("OutputData", 1)]):
        raise DataError(f"{name!r} has no outputs; choose another file or variable")
    columns, roles = [], dict[str, Any](inputs=[])
    for role, letter in (("Output", "y"), ("Input", "u")):
        signals = np.concatenate(entries(f"{role}Data", 1)).T
        labels = zip(*(words(role + x, len(signals)) for x in ("Name", "Unit")), strict=False)
        for n, (signal, (label, unit)) in enumerate(zip(signals, labels, strict=False), 1):
            variable = name if role == "Output" else None
            columns.append(Column(label or f"{letter}{n}", signal.copy, (), variable, unit))
            roles.setdefault(f"{role.lower()}s", []).append(len(columns))
    clocks = (entries(field, len(lengths)) for field in ("SamplingInstants", "Tstart", "Ts"))
    times = [
        np.ravel(written) if written.size else start.sum() + (step.sum() or 1.0) * np.arange(length)
        for length, written, start, step in zip(lengths, *clocks, strict=True)
    ]
    columns.append(Column("time", np.concatenate(times).copy, unit=words("TimeUnit", 1)[0]))
    columns.append(Column("experiment", np.repeat(np.arange(len(lengths)), lengths).copy))
    timed = all(step.sum() >= 0 for step in entries("Ts"))  # -1 leaves the interval unstated.
    roles["time"] = [len(columns) - 1] if timed else None
    roles["by"] = [len(columns)] if len(lengths) > 1 else None
    return Table(columns, roles=roles, rectangular=False)


def _hdf5_file(file: Any, options: Options) -> tuple[list[str], dict[str, Any]]:
    h5py = require("h5py", "files", "reading a version 7.3 .mat file")
    seen: set[Any] = set()

    def members(prefix: str, group: Any) -> Variables:
        for key in group:
            if not key.startswith("#") and options.may_choose(prefix + key):
                if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                    raise DataError(f"{prefix + key!r} is a link; save the data themselves")
                yield from contents(prefix + key, group[key])

    def contents(name: str, node: Any) -> Variables:
        marks = node.attrs
        if "MATLAB_object_decode" in marks:
            yield name, None
            return
        if marks.get("MATLAB_class") == b"char" or {"MATLAB_empty", "MATLAB_sparse"} & set(marks):
            return
        if node.id in seen:  # References could otherwise multiply a small file without end.
            raise DataError(f"{name!r} refers to data that were read already; save it again")
        seen.add(node.id)
        if isinstance(node, h5py.Group):
            yield from members(f"{name}.", node)
            return
        if node.external or node.is_virtual:
            raise DataError(f"{name!r} is stored in another file; save the data themselves")
        check_size(name, node.nbytes, min(node.id.get_storage_size(), node.file.id.get_filesize()))
        array = np.asarray(node[()])
        if array.dtype.kind == "O":
            for number, reference in enumerate(array.ravel(), 1):
                yield from contents(f"{name}{{{number}}}", node.file[reference])
        else:  # MATLAB stores columns first.
            yield name, (array["real"] + 1j * array["imag"] if array.dtype.names else array).T

    with h5py.File(file.name, "r") as root:
        return [key for key in root if not key.startswith("#")], dict(members("", root))
