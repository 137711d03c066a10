"""Values as JSON with a list of arrays, and back. Only the types named here are ever built."""

import dataclasses
import importlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from statefit.data.records import Data, Record
from statefit.data.timing import Origin, is_duration
from statefit.errors import DataError, ModelError
from statefit.fitting.fit import Fit
from statefit.io.saved import models
from statefit.models.linear import LinearModel
from statefit.models.parameters import Parametric
from statefit.numerics.arrays import Array
from statefit.optimise.result import Status

# Files name a dataclass and not its module, so a class may move without breaking them.
DATACLASSES = {
    "Fit": "fitting.fit",
    "LinearFit": "fitting.linear.linear_fit",
    "SubspaceFit": "fitting.subspace",
    "ParametricFit": "fitting.parametric_fit",
    "ParticleFit": "fitting.stochastic.fit",
    "Uncertainty": "fitting.uncertainty",
    "Kalman": "states.kalman.method",
    "EKF": "states.gaussian.ekf",
    "UKF": "states.gaussian.ukf",
    "GaussNewton": "states.gaussian.gauss_newton",
    "ParticleFilter": "states.particle.filter",
    "FFBSi": "states.particle.ffbsi",
    "FixedLag": "states.particle.fixed_lag",
    "Shooting": "states.shooting.method",
    "Record": "data.records",
}
_UNKNOWN = "it holds {}, which this statefit does not know; upgrade statefit"


def _saved_fields(kind: type) -> dict[str, str]:
    """From each field's name in the file to its name in the class."""
    fields = dataclasses.fields(kind)
    return {f.name.lstrip("_"): f.name for f in fields if f.init and f.metadata.get("saved", True)}


class Encoder:
    def __init__(self, with_data: bool) -> None:
        self.arrays: list[Array] = []
        self._with_data = with_data

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.arrays.append(value)
            return {"array": len(self.arrays) - 1}
        if isinstance(value, list | tuple):
            items = [self.encode(item) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, set | frozenset):
            return {"set": [self.encode(item) for item in sorted(value)]}
        if isinstance(value, Mapping):
            return {"dict": [[self.encode(k), self.encode(v)] for k, v in value.items()]}
        kind, fields = self._fields(value)
        return {"type": kind, "fields": {name: self.encode(item) for name, item in fields.items()}}

    def _fields(self, value: Any) -> tuple[str, dict[str, Any]]:
        kind = type(value)
        if isinstance(value, Origin):
            return "Duration" if is_duration(value) else "Date", {"iso": value.isoformat()}
        if kind is LinearModel:
            return "LinearModel", value.fields()
        if isinstance(value, Parametric):
            return "Parametric", models.parametric_fields(value)
        if kind is Data:
            if value.stored:
                raise DataError("these data stay in their own file; keep that, and read it again")
            return "Data", {
                k: getattr(value, k)
                for k in ("records", "dt", "timed", "several", "time_unit", "units")
            }
        if kind.__module__ != f"statefit.{DATACLASSES.get(kind.__name__)}":
            raise ModelError(
                f"a {kind.__name__} cannot be saved; save takes a fit, a model, a method or Data,"
                " and then the path"
            )
        fields = {name: getattr(value, own) for name, own in _saved_fields(kind).items()}
        if isinstance(value, Fit):
            fields["loglik"] = value.loglik
            if not self._with_data or (value.data and value.data.stored):
                fields["data"] = None
        if kind is Record and value.index is not None:
            from statefit.io.saved.indexes import index_fields

            fields["index"] = index_fields(value.index)
        return kind.__name__, fields


@dataclasses.dataclass(frozen=True)
class Decoder:
    arrays: list[Array]
    model: Any
    """The user's, for the functions that the file lacks."""

    def decode(self, value: Any) -> Any:
        match value:
            case list(items):
                return [self.decode(item) for item in items]
            case {"float": text}:
                return float(text)
            case {"array": number}:
                return self.arrays[number]
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"set": items}:
                return set(self.decode(items))
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"type": kind, "fields": fields}:
                return self._build(kind, {k: self.decode(item) for k, item in fields.items()})
            case dict():
                raise DataError(_UNKNOWN.format(f"a value marked {list(value)}"))
        return value

    def _build(self, kind: str, fields: dict[str, Any]) -> Any:
        if kind in ("Date", "Duration"):
            import pandas

            return (pandas.Timestamp if kind == "Date" else pandas.Timedelta)(fields["iso"])
        if kind == "LinearModel":
            return models.as_linear_model(fields)
        if kind == "Parametric":
            return models.as_parametric(fields, self.model)
        if kind == "Data":
            return _as_data(**fields)
        if kind not in DATACLASSES:
            raise DataError(_UNKNOWN.format(f"a {kind}"))
        built = getattr(importlib.import_module(f"statefit.{DATACLASSES[kind]}"), kind)
        names = _saved_fields(built)
        if issubclass(built, Fit):
            fields["status"] = _status(fields)
        if unknown := [name for name in fields if name not in names]:
            raise DataError(_UNKNOWN.format(f"a {kind} with a field {unknown[0]!r}"))
        if kind == "Record" and fields["index"] is not None:
            from statefit.io.saved.indexes import as_index

            fields["index"] = as_index(**fields["index"])
        return built(**{names[name]: item for name, item in fields.items()})


def _status(fields: dict[str, Any]) -> Status:
    """Fits saved by 0.1.0 have a flag and a message in its place."""
    if "status" in fields:
        return Status(fields["status"])
    if fields.pop("converged"):
        return Status.CONVERGED
    if fields["message"].startswith("interrupted"):
        return Status.INTERRUPTED
    return Status.MAX_ITER if "max_iter" in fields["message"] else Status.STALLED


def _as_data(records: tuple[Record, ...], **sampling: Any) -> Data:
    first = records[0]
    checked = Data(
        [r.y for r in records],
        [r.u for r in records] if first.input_names else None,
        outputs=first.output_names,
        inputs=first.input_names,
    )
    pairs = zip(records, checked.records, strict=True)
    kept = [dataclasses.replace(saved, y=ready.y, u=ready.u) for saved, ready in pairs]
    return checked.with_records(kept, **sampling)
