"""Values as JSON with a list of arrays, and back."""

import dataclasses
import math
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from statefit.analysis.sampling_distribution import moves_to_save
from statefit.data import timing
from statefit.data.records import Data, Record
from statefit.errors import DataError, ModelError
from statefit.fitting.fit import Fit
from statefit.io.saved import migrations, model_fields
from statefit.io.saved.archive import Archive, check_numbers
from statefit.io.saved.classes import saved_class, saved_fields
from statefit.models.continuous_linear import ContinuousLinearModel
from statefit.models.linear import LinearModel
from statefit.models.parameters import Parametric
from statefit.models.process import ProcessModel
from statefit.numerics.arrays import Array

_DATA = ("records", "dt", "timed", "several", "time_unit", "units")
_OWN_FORMS = ("LinearModel", "ContinuousLinearModel", "ProcessModel", "Parametric", "Data", "Date")
_UNKNOWN = "it holds {}, which this statefit does not know; upgrade statefit"


class Encoder:
    def __init__(self, with_data: bool) -> None:
        self.arrays: list[Array] = []
        self._with_data = with_data

    def encode(self, value: Any) -> Any:
        if isinstance(value, Enum | tuple) and _is_saved(type(value)):
            return self._typed(value)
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
        return self._typed(value)

    def _typed(self, value: Any) -> dict[str, Any]:
        kind, fields = self._fields(value)
        return {"type": kind, "fields": {name: self.encode(item) for name, item in fields.items()}}

    def _fields(self, value: Any) -> tuple[str, dict[str, Any]]:
        kind = type(value)
        if kind is LinearModel:
            return "LinearModel", value.fields()
        if isinstance(value, ContinuousLinearModel):
            return "ContinuousLinearModel", value.fields() | {"hold": value.hold}
        if isinstance(value, ProcessModel):
            return "ProcessModel", model_fields.process_fields(value)
        if isinstance(value, Parametric):
            return "Parametric", model_fields.parametric_fields(value)
        if kind is Data:
            if value.stored:
                raise DataError("these data stay in their own file; keep that, and read it again")
            return "Data", {name: getattr(value, name) for name in _DATA}
        if isinstance(value, timing.Origin):
            return "Date", _index_fields([value])
        if not _is_saved(kind):
            raise ModelError(
                f"a {kind.__name__} cannot be saved; save takes a fit, a model, a method or Data,"
                " and then the path"
            )
        if isinstance(value, Enum):
            return kind.__name__, {"name": value.name}
        fields = {name: getattr(value, own) for name, own in saved_fields(kind).items()}
        if isinstance(value, Fit):
            for name in ("loglik", "marginal_loglik", "information_terms"):
                fields[name] = getattr(value, name)
            if not self._with_data or (value.data and value.data.stored):
                fields["data"], fields["error_moves"] = None, moves_to_save(value)
        if kind is Record and value.index is not None:
            fields["index"] = _index_fields(value.index)
        return kind.__name__, fields


def _is_saved(kind: type) -> bool:
    return kind.__module__.startswith("statefit.") and saved_class(kind.__name__) is kind


def _index_fields(labels: Any) -> dict[str, Any]:
    import pandas

    from statefit.io.saved.indexes import index_fields

    return index_fields(pandas.Index(labels) if isinstance(labels, list) else labels)


def _as_index(samples: int, fields: dict[str, Any]) -> Any:
    from statefit.io.saved.indexes import as_index

    return as_index(samples, **fields)


@dataclasses.dataclass(frozen=True)
class Decoder:
    archive: Archive
    model: Any
    """The user's, for the functions that the file lacks."""

    def decode(self, value: Any) -> Any:
        match value:
            case list(items):
                return [self.decode(item) for item in items]
            case {"float": text}:
                return float(text)
            case {"array": number}:
                # Each is taken once, so that what is built from them grows only with the file.
                return self.archive.arrays.pop(number)
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"set": items}:
                return set(self.decode(items))
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"type": kind, "fields": fields}:
                if kind not in _OWN_FORMS:
                    saved_class(kind)  # This makes the classes of its fields known.
                decoded = {name: self.decode(item) for name, item in fields.items()}
                if self.archive.document["format"] == 1:
                    kind, decoded = migrations.from_format_1(kind, decoded)
                return self._build(kind, decoded)
            case dict():
                raise DataError(_UNKNOWN.format(f"a value marked {list(value)}"))
        return value

    def _build(self, kind: str, fields: dict[str, Any]) -> Any:
        if kind == "LinearModel":
            return model_fields.as_linear_model(fields)
        if kind == "ContinuousLinearModel":
            hold = fields.pop("hold")
            return ContinuousLinearModel(hold, **model_fields.as_linear_model(fields).fields())
        if kind == "ProcessModel":
            return model_fields.as_process_model(**fields)
        if kind == "Parametric":
            if (fields["n_inputs"] or 0) > self.archive.size:
                raise ValueError("a model has more inputs than the file has bytes")
            return model_fields.as_parametric(fields, self.model)
        if kind == "Data":
            return _as_data(**fields)
        if kind == "Date":
            return _as_index(1, fields)[0]
        if (built := saved_class(kind)) is None:
            raise DataError(_UNKNOWN.format(f"a {kind}"))
        if issubclass(built, Enum):
            return built[fields["name"]]
        names = saved_fields(built)
        if unknown := [name for name in fields if name not in names]:
            raise DataError(_UNKNOWN.format(f"a {kind} with a field {unknown[0]!r}"))
        if kind == "Record":
            check_numbers(fields["y"], fields["u"], fields["time"])
            samples = len(fields["y"])
            if fields["time"] is not None:
                fields["time"] = timing.as_times(fields["time"], samples)
            if fields["index"] is not None:
                fields["index"] = _as_index(samples, fields["index"])
        return built(**{names[name]: item for name, item in fields.items()})


def _as_data(
    records: tuple[Record, ...], dt: float | None, timed: bool, several: bool, **units: Any
) -> Data:
    first = records[0]
    checked = Data(
        [r.y for r in records],
        [r.u for r in records] if first.input_names else None,
        outputs=first.output_names,
        inputs=first.input_names,
    )
    pairs = zip(records, checked.records, strict=True)
    kept = [dataclasses.replace(saved, y=ready.y, u=ready.u) for saved, ready in pairs]
    step = None if dt is None else timing.checked_dt(dt)
    return checked.with_records(kept, dt=step, timed=timed, several=several).with_units(**units)
