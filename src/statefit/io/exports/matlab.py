"""To and from MATLAB, as plain arrays under the names that its `idss` uses."""

import io
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from statefit.data.metadata import KEYWORDS
from statefit.data.records import default_names
from statefit.data.units import TIME_UNITS
from statefit.errors import ModelError, warn
from statefit.io.exports.system import COMPLEX, System, as_model, channel_names, linear_model_of
from statefit.io.writing import FilePath, replacing
from statefit.models.initial_state import directions_of
from statefit.models.linear import LinearModel
from statefit.models.matrices import as_covariance, as_matrix

_RENAMED = {"u_offset": "InputOffset", "y_offset": "OutputOffset"}
_MATRICES = (*"ABCDQRS", "x0", "P0", "diffuse", *_RENAMED)
_WRITTEN = (
    *(_RENAMED.get(name, name) for name in _MATRICES),
    *("Ts", "K", "NoiseVariance", "TimeUnit", "InterSample"),
    *("InputName", "OutputName", "InputUnit", "OutputUnit"),
)
_PARAMETERS = ("ParameterName", "ParameterValue", "ParameterStdErr")
_DELAYS = ("InputDelay", "OutputDelay", "InternalDelay", "IODelay", "ioDelay", "ioDelayMatrix")
_HOLDS = {"zero": "zoh", "linear": "foh"}
_PLAIN = (
    "in MATLAB, write its arrays: [A, B, C, D, K] = idssdata(sys); Ts = sys.Ts;"
    " NoiseVariance = sys.NoiseVariance; InputDelay = sys.InputDelay; TimeUnit = sys.TimeUnit;"
    " save('plain.mat', 'A', 'B', 'C', 'D', 'K', 'Ts', 'NoiseVariance', 'InputDelay', 'TimeUnit',"
    " '-v7')"
)


def to_mat(model: Any, path: FilePath, *, dt: float | None = None, overwrite: bool = False) -> None:
    """Write a linear fit or model to a .mat file. `dt` samples a continuous model.

    Without `overwrite`, only a file that `to_mat` wrote is replaced.
    """
    from scipy.io import savemat

    linear = linear_model_of(model, dt)
    variables = {
        _RENAMED.get(name, name): value
        for name, value in linear.fields().items()
        if name not in KEYWORDS and value is not None
    }
    if "diffuse" in variables:  # as columns, which need no word on where numbering starts
        variables["diffuse"] = directions_of(variables["diffuse"], linear.order).T
    for role, names in zip(("Input", "Output"), channel_names(linear), strict=True):
        variables[f"{role}Name"] = _cells(names)
        variables[f"{role}Unit"] = _cells([linear.units.get(name, "") for name in names])
    for name in ("x0", "InputOffset", "OutputOffset"):
        variables[name] = variables[name][:, None]
    if linear.time_unit:
        variables["TimeUnit"] = TIME_UNITS[linear.time_unit][0] + "s"
    if isinstance(linear, LinearModel):
        variables["Ts"] = linear.dt if linear.timed else -1.0
        variables |= {"K": linear.K, "NoiseVariance": linear.innovation_cov}
    else:
        variables |= {"Ts": 0.0, "InterSample": _HOLDS[linear.hold]}
        if linear.dead_times:
            variables["IODelay"] = linear.dead_times.by_channel(linear.parameters.theta)
    if hasattr(model, "params"):
        variables["ParameterName"] = _cells(list(model.params))
        variables["ParameterValue"] = _cells(list(model.params.values()))
    if hasattr(model, "stderr"):
        variables["ParameterStdErr"] = _cells(list(model.stderr.values()))
    content = io.BytesIO()
    savemat(content, variables, oned_as="column")
    with replacing(path, None if overwrite else is_exported_model) as file:
        file.write(content.getvalue())


def is_exported_model(path: Path) -> bool:
    """Whether a file has the variables that `to_mat` writes, and no others."""
    from scipy.io import whosmat

    try:
        with path.open("rb") as file:
            names = {name for name, *_ in whosmat(file)}
    except _unreadable():
        return False
    return {*"ABCDQRS", "Ts", "P0"} <= names <= {*_WRITTEN, *_PARAMETERS, "IODelay"}


def _unreadable() -> tuple[type[Exception], ...]:
    from scipy.io.matlab import MatReadError

    return (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        NotImplementedError,
        zlib.error,
        MatReadError,
    )


def _cells(items: Any) -> Any:
    cells = np.empty((len(items), 1), object)
    for place, item in enumerate(items):
        cells[place, 0] = item
    return cells


def from_mat(path: FilePath, dt: float | None = None, **options: Any) -> Any:
    """A model from a .mat file with A, C and Ts, and any other variables that `to_mat` writes.

    A descriptor matrix E is divided out. The options are `from_control`'s.
    """
    found = _variables(path)
    if "E" in found:
        found |= _explicit(found)
    plain = LinearModel(**{name: found.get(name) for name in "ABCD"})
    interval = as_matrix(found["Ts"], "Ts", 1, 1).item()
    theirs = {name: _RENAMED.get(name, name) for name in _MATRICES[4:]}
    fields = {name: found[variable] for name, variable in theirs.items() if variable in found}
    if "P0" in fields and fields["P0"].dtype.kind == "U":
        fields["P0"] = fields["P0"].item()
    fields |= _labels(found, plain)
    if not interval and "InterSample" in found:
        holds = {word: hold for hold, word in _HOLDS.items()}
        stated = set(_texts(found["InterSample"]))
        if "hold" not in options and (len(stated) > 1 or not stated <= set(holds)):
            raise ModelError(f"{path} has InterSample {sorted(stated)}; choose one with hold=")
        fields["hold"] = holds.get(stated.pop())
    if "NoiseVariance" in found and "R" not in fields and not {"Q", "R", "noise"} & set(options):
        if interval or dt is not None:
            fields |= {"K": found.get("K"), "innovation_cov": found["NoiseVariance"]}
        else:
            warn(
                "the K and NoiseVariance of a continuous model need a sampling interval, so this"
                " model has no noise; give dt=, or Q= and R="
            )
    # A negative Ts is MATLAB's word for discrete, with no interval stated.
    system = System(plain.A, plain.B, plain.C, plain.D, None if interval < 0 else interval)
    return as_model(system, dt, **fields | options)


def _variables(path: FilePath) -> dict[str, Any]:
    """Those that describe a model and are not empty."""
    from scipy.io import loadmat

    wanted = (*_WRITTEN, *_DELAYS, "E")
    try:
        with Path(path).expanduser().open("rb") as file:
            stored = loadmat(file, variable_names=wanted)
    except _unreadable() as error:
        raise ModelError(f"{path} cannot be read ({error}); {_PLAIN}") from None
    found = {}
    for name in wanted:
        value = stored.get(name, np.zeros(0))
        if not isinstance(value, np.ndarray):
            raise ModelError(f"{name} in {path} is sparse; in MATLAB, save full({name})")
        if value.dtype.kind == "c" and value.imag.any():
            raise ModelError(COMPLEX.format(f"{name} in {path}"))
        if value.size:
            found[name] = value.real.astype(float) if value.dtype.kind in "biufc" else value
    if missing := [name for name in ("A", "C", "Ts") if name not in found]:
        raise ModelError(f"{path} has no variable {missing[0]}; {_PLAIN}")
    for name in _DELAYS:
        if name in found and as_matrix(found[name], name, None, None).any():
            raise ModelError(
                f"{path} has an {name}, which A, B, C and D do not include; in MATLAB, turn it into"
                " states first: sys = absorbDelay(sys), after c2d for a continuous model"
            )
    return found


def _explicit(found: dict[str, Any]) -> dict[str, Any]:
    """From E x[t+1] = A x[t] + B u[t] + w[t], and likewise in continuous time."""
    n = len(found["A"])
    E = as_matrix(found["E"], "E", n, n)
    sizes = np.abs(E).max(axis=1, keepdims=True)
    if not sizes.all() or np.linalg.matrix_rank(E / sizes) < n:
        raise ModelError(
            "E is singular, so some equations are algebraic; in MATLAB, remove them first:"
            " sys = ss(sys, 'explicit')"
        )
    inverse = np.linalg.inv(E)
    moved = {k: inverse @ as_matrix(found[k], k, n, None) for k in "ABKS" if k in found}
    if "Q" in found:
        moved["Q"] = inverse @ as_covariance(found["Q"], "Q", n) @ inverse.T
    return moved


def _labels(found: dict[str, Any], plain: LinearModel) -> dict[str, Any]:
    labels: dict[str, Any] = {"units": {}}
    for role, letter, count in (("Output", "y", plain.n_outputs), ("Input", "u", plain.n_inputs)):
        names, units = (_texts(found.get(role + part, ())) for part in ("Name", "Unit"))
        if names and all(names):
            labels[f"{role.lower()}_names"] = names
        if len(units) == count:
            known = labels.get(f"{role.lower()}_names", default_names(letter, count))
            labels["units"] |= dict(zip(known, units, strict=False))
    if "TimeUnit" in found:
        labels["time_unit"] = "".join(_texts(found["TimeUnit"]))
    return labels


def _texts(value: Any) -> list[str]:
    """Of a cell array, or of the rows of a character array."""
    return ["".join(map(str, np.ravel(cell))).rstrip(" ") for cell in np.ravel(value)]
