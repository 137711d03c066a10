"""To and from MATLAB, as plain arrays under the names that its `idss` uses."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from statefit.errors import ModelError
from statefit.io.atomic import FilePath, replacing
from statefit.io.exports.system import System, as_model, channel_names, linear_model_of
from statefit.models.linear import LinearModel

_RENAMED = {
    "u_offset": "InputOffset",
    "y_offset": "OutputOffset",
    "input_names": "InputName",
    "output_names": "OutputName",
}
_PLAIN = (
    "in MATLAB, write its arrays: [A, B, C, D, K] = idssdata(sys); Ts = sys.Ts;"
    " NoiseVariance = sys.NoiseVariance; save('plain.mat', 'A', 'B', 'C', 'D', 'K', 'Ts',"
    " 'NoiseVariance', '-v7')"
)


def to_mat(model: Any, path: FilePath, *, dt: float | None = None) -> None:
    """Write a linear fit or model to a .mat file. `dt` samples a continuous model."""
    from scipy.io import savemat

    linear = linear_model_of(model, dt)
    fields = linear.fields()
    fields["input_names"], fields["output_names"] = map(_cells, channel_names(model, linear))
    interval = linear.metadata.dt or -1.0
    fields = {k: v for k, v in fields.items() if k not in ("dt", "time_unit", "units", "origin")}
    variables = {_RENAMED.get(name, name): value for name, value in fields.items()}
    for name in ("x0", "InputOffset", "OutputOffset"):
        variables[name] = variables[name][:, None]
    variables["Ts"] = 0.0
    if isinstance(linear, LinearModel):
        variables |= {"Ts": interval, "K": linear.K, "NoiseVariance": linear.innovation_cov}
    if hasattr(model, "params"):
        variables["ParameterName"] = _cells(list(model.params))
        variables["ParameterValue"] = _cells(list(model.params.values()))
    if hasattr(model, "stderr"):
        variables["ParameterStdErr"] = _cells(list(model.stderr.values()))
    content = io.BytesIO()
    savemat(content, variables, oned_as="column")
    with replacing(path) as file:
        file.write(content.getvalue())


def _cells(items: Any) -> Any:
    cells = np.empty((len(items), 1), object)
    for place, item in enumerate(items):
        cells[place, 0] = item
    return cells


def from_mat(path: FilePath, dt: float | None = None, **options: Any) -> Any:
    """A model from a .mat file with A, C and Ts, and any other variables that `to_mat` writes.

    The options are `from_control`'s.
    """
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        with Path(path).expanduser().open("rb") as file:
            found = loadmat(file, mat_dtype=True)
    except (OSError, ValueError, IndexError, NotImplementedError, MatReadError) as error:
        raise ModelError(f"{path} cannot be read ({error}); {_PLAIN}") from None
    if missing := [name for name in ("A", "C", "Ts") if not np.size(found.get(name, ()))]:
        raise ModelError(f"{path} has no variable {missing[0]}; {_PLAIN}")
    plain = LinearModel(**{name: found[name] for name in "ABCD" if np.size(found.get(name, ()))})
    given = {name: found.get(_RENAMED.get(name, name), ()) for name in plain.fields()}
    fields = {name: value for name, value in given.items() if np.size(value)}
    for name in ("A", "B", "C", "D", "dt"):
        fields.pop(name, None)
    for name in {"input_names", "output_names"} & set(fields):
        names = ["".join(np.ravel(cell)) for cell in fields[name].flat]
        fields[name] = names if all(names) else None
    if "P0" in fields and fields["P0"].dtype.kind == "U":
        fields["P0"] = fields["P0"].item()
    if "R" not in fields and "NoiseVariance" in found:
        fields |= {"K": found.get("K"), "innovation_cov": found["NoiseVariance"]}
    interval = float(found["Ts"].item())
    if interval < 0:  # MATLAB's word for discrete, with no interval stated
        interval = 1.0 if dt is None else dt
    system = System(plain.A, plain.B, plain.C, plain.D, interval)
    return as_model(system, dt, **fields | options)
