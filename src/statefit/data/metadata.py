"""What a model knows of its signals besides their dynamics: names, units and sampling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from statefit.data import calendars, timing, units
from statefit.data.columns import check_order
from statefit.data.records import Data, Record, default_names
from statefit.errors import DataError, ModelError
from statefit.numerics.arrays import Array

KEYWORDS = ("dt", "output_names", "input_names", "time_unit", "units", "origin")
_SAME_INTERVAL = 0.01
"""Clocks that differ by less than this share are taken to agree."""


@dataclass(frozen=True)
class Metadata:
    """None is unstated, and suits any data."""

    dt: float | None = None
    output_names: tuple[str, ...] | None = None
    input_names: tuple[str, ...] | None = None
    time_unit: str | None = None
    units: Mapping[str, str] = field(default_factory=dict)
    """By channel name."""
    origin: timing.Origin | None = None
    """The date at which `t` is zero."""

    @classmethod
    def of(cls, data: Data) -> "Metadata":
        dt = data.dt if data.timed else None
        return cls(dt, data.output_names, data.input_names, data.time_unit, data.units, data.origin)

    def keywords(self) -> dict[str, Any]:
        return dict(vars(self))

    def checked(self, n_outputs: int | None = None, n_inputs: int | None = None) -> "Metadata":
        """What a user gave, in its final form."""
        outputs = _names(self.output_names, "output_names", n_outputs)
        inputs = _names(self.input_names, "input_names", n_inputs)
        names = outputs or default_names("y", n_outputs or 0)
        names += inputs or default_names("u", n_inputs or 0)
        return Metadata(
            None if self.dt is None else timing.checked_dt(self.dt),
            outputs,
            inputs,
            units.time_unit(self.time_unit, timing.is_duration(self.dt)),
            units.channel_units(self.units, names),
            None if self.origin is None else timing.as_origin(self.origin),
        )

    def fitted_to(self, data: Data) -> "Metadata":
        """The data's sampling and units. Names and an origin that the model has, it keeps."""
        outputs = self.output_names or data.output_names
        inputs = self.input_names or data.input_names
        pairs = zip(outputs + inputs, data.output_names + data.input_names, strict=False)
        return Metadata(
            data.dt if data.timed else self.dt,
            outputs,
            inputs,
            data.time_unit or self.time_unit,
            {
                **self.units,
                **{ours: data.units[name] for ours, name in pairs if name in data.units},
            },
            data.origin if self.origin is None else self.origin,
        )

    def labelling(self, data: Data) -> Data:
        """Simulated data, with the model's units where they have none."""
        known = {**self.units, **data.units}
        kept = {name: known[name] for name in data.output_names + data.input_names if name in known}
        time_unit = data.time_unit or (self.time_unit if data.timed else None)
        return data.with_records(data.records, units=kept, time_unit=time_unit)

    def channels(self) -> str:
        """As in "heat (W) -> temp (K)"."""
        inputs, outputs = (
            ", ".join(units.labelled(name, self.units.get(name)) for name in names or ())
            for names in (self.input_names, self.output_names)
        )
        return f"{inputs} -> {outputs}" if inputs else outputs

    def has_interval(self, dt: float, time_unit: str | None = None) -> bool:
        """Whether `dt` is the model's interval, if it has one."""
        dt *= units.time_ratio(time_unit, self.time_unit)
        return self.dt is None or abs(dt / self.dt - 1) <= _SAME_INTERVAL

    def check_interval(self, data: Data) -> None:
        """For a model in discrete time, which holds at one interval only."""
        if not data.timed or data.dt is None or self.has_interval(data.dt, data.time_unit):
            return
        # A lone stamp has no interval, and a few working days do not show theirs.
        working = self.dt == calendars.WORKING_DAY and all(
            calendars.are_working_days(record.index) for record in data.records
        )
        if data.n_samples > len(data.records) and not working:
            ours = units.quantity(self.dt or 1.0, self.time_unit)
            raise DataError(
                f"the model has dt={ours} but the data have"
                f" dt={units.quantity(data.dt, data.time_unit)}; resample the data, or state both"
                " in the same unit"
            )

    def check_time_unit(self, data: Data) -> None:
        """For a model that reads the time, or whose rates are per unit of it."""
        if units.time_ratio(data.time_unit, self.time_unit) != 1:
            raise DataError(
                f"the model counts time in {self.time_unit} but the data count it in"
                f" {data.time_unit}; give the data's times in {self.time_unit}"
            )

    def check_channels(self, data: Data) -> None:
        check_order(self.output_names, data.output_names)
        check_order(self.input_names, data.input_names)


class HasMetadata:
    """The base of all models."""

    metadata: Metadata = Metadata()

    @property
    def dt(self) -> float:
        """The sampling interval; 1 if it was not stated."""
        return self.metadata.dt or 1.0

    @property
    def timed(self) -> bool:
        """Whether `dt` was stated. If not, the model suits data of any interval."""
        return self.metadata.dt is not None

    @property
    def output_names(self) -> tuple[str, ...] | None:
        return self.metadata.output_names

    @property
    def input_names(self) -> tuple[str, ...] | None:
        return self.metadata.input_names

    @property
    def time_unit(self) -> str | None:
        return self.metadata.time_unit

    @property
    def units(self) -> Mapping[str, str]:
        """The unit of each channel that has one, by name."""
        return self.metadata.units

    @property
    def origin(self) -> timing.Origin | None:
        """For a model fitted to dated records, the date at which `t` is zero."""
        return self.metadata.origin

    def times(self, data: Data, record: Record) -> Array:
        """The `t` of each sample of a record, as the model's functions receive it."""
        self.metadata.check_time_unit(data)
        if not data.timed:
            return data.times(record) * self.dt
        return data.times(record, self.origin)

    def fitted_to(self, data: Data) -> Self:
        """With the names, units, interval and origin of these data. Every `Fit` does this."""
        return self._with(self.metadata.fitted_to(data))

    def with_metadata(self, **changes: Any) -> Self:
        """A copy with another `dt`, `time_unit`, `units`, `origin` or names; None unsets one."""
        if unknown := [name for name in changes if name not in KEYWORDS]:
            raise ModelError(f"with_metadata takes {list(KEYWORDS)}, not {unknown}")
        sizes = (getattr(self, name, None) for name in ("n_outputs", "n_inputs"))
        return self._with(replace(self.metadata, **changes).checked(*sizes))

    def _with(self, metadata: Metadata) -> Self:
        if metadata == self.metadata:
            return self
        new = object.__new__(type(self))
        vars(new).update(vars(self), metadata=metadata)
        return new


def _names(names: Sequence[str] | None, what: str, count: int | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    if count is not None and len(names) != count:
        raise ModelError(f"{what} has {len(names)} entries; give {count}")
    return tuple(map(str, names))
