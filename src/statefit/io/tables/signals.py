"""From a table to `Data`: giving columns their roles, and checking their values."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from statefit.data import timing
from statefit.data.preparation import Fill, fill_inputs
from statefit.data.records import Data, Record, default_names
from statefit.errors import DataError
from statefit.io.tables import cells
from statefit.io.tables.dates import as_stamps
from statefit.io.tables.sampling import Stretch, sampled
from statefit.io.tables.table import Choice, Column, Table, choose, folded
from statefit.numerics.arrays import Array

NO_OUTPUTS: Any = object()
"""As the outputs, reads inputs and times alone; the `Data` then has one output of zeros."""


@dataclass(frozen=True)
class Request:
    """The arguments of `read` that say what to make of a table."""

    outputs: list[Any] | None
    inputs: list[Any] | None
    time: list[Any] | None
    dt: float | str | None
    fill: Fill | None
    stamps: str
    blank_rows: str | None
    date_format: str | None
    missing: tuple[str, ...]


class _Roles(NamedTuple):
    outputs: list[Choice]
    inputs: list[Choice]
    time: list[Choice]

    def data(self, y: Any, u: Any, dt: float | None, time: Any = None) -> Data:
        outputs, inputs = _names(self.outputs, "y"), _names(self.inputs, "u")
        if not outputs:
            y, outputs = np.zeros(len(u)), ["y1"]
        return Data(y, u, dt if time is None else None, time=time, outputs=outputs, inputs=inputs)


def data_from_table(table: Table, request: Request) -> Data:
    time, inputs = choose(table, request.time), choose(table, request.inputs)
    outputs: list[Choice] = []
    if request.outputs != [NO_OUTPUTS]:
        outputs = choose(table, request.outputs)
    elif not inputs and not time:
        raise DataError(f"say which columns are the inputs= or the time=; {table.listing()}")
    named = [choice.position for choice in (*outputs, *inputs, *time)]
    # A first column with another role than output implies a second.
    implied = request.outputs is None and bool(named)
    if table.comma_doubt and not any(named) and not implied:
        raise DataError(table.comma_doubt)
    if not outputs and request.outputs != [NO_OUTPUTS]:
        outputs = _left_over(table, [*time, *inputs], request)
    positions = [choice.position for choice in (*outputs, *inputs)]
    position, uses = max(Counter(positions).items(), key=itemgetter(1), default=(0, 0))
    if uses > 1:
        raise DataError(f"{table.label(position)} is chosen twice; give each column one role")
    roles, dt = _Roles(outputs, inputs, time), _interval(table, request)
    data = _on_disk(table, roles, dt, request)
    return _in_memory(table, roles, dt, request) if data is None else data


def _left_over(table: Table, taken: list[Choice], request: Request) -> list[Choice]:
    """The outputs, where none are named, provided that nothing else could be meant."""
    used = {choice.position for choice in taken}
    rest = [Choice(n, column.name) for n, column in enumerate(table.columns) if n not in used]
    rest = [choice for choice in rest if not choice.name or choice.name != request.dt]
    if not rest or (len(rest) > 1 and request.inputs is None):
        raise DataError(f"say which columns are the outputs; {table.listing()}")
    for choice in rest if len(rest) > 1 else ():
        start = table.stored([choice.position]) if table.stored else None
        if start is None:
            start = _numbers(table, choice.position, request)
        values = np.asarray(start[:1000]).ravel()
        values = values[~np.isnan(values)]
        if (values[1:] > values[:-1]).all():
            raise DataError(
                f"{table.label(choice.position)} may be a time, a counter or a constant; say which"
                f" columns are the outputs; {table.listing()}"
            )
    return rest


def _interval(table: Table, request: Request) -> float | None:
    dt = request.dt
    if not isinstance(dt, str) or cells.number(dt, ".") is not None:
        return None if dt is None else timing.checked_dt(dt)
    for name, value in table.constants.items():
        if folded(name) == folded(dt):
            return timing.checked_dt(value)
    values = np.unique([_numbers(table, choice.position, request) for choice in choose(table, dt)])
    values = values[~np.isnan(values)]
    if len(values) != 1:
        raise DataError(f"dt={dt!r} must hold one number; a column of stamps goes in time=")
    return timing.checked_dt(values[0])


def _on_disk(table: Table, roles: _Roles, dt: float | None, request: Request) -> Data | None:
    """A large file stays where it is, unless its values or its rows have to change."""
    if table.stored is None or request.fill or request.missing or request.date_format:
        return None
    y, u, time = (table.stored([c.position for c in role]) if role else None for role in roles)
    if y is None or (roles.inputs and u is None):
        return None
    start = 0.0
    if roles.time:
        if time is None and table.stored_dates:
            time = table.stored_dates(roles.time[0].position)
        step = None if time is None or len(roles.time) > 1 else timing.stored_step(time)
        if time is None or step is None or abs((dt or step) - step) > timing.EVEN * step:
            return None
        dt, start = dt or step, float(np.asarray(time[:1]).item())
    data = roles.data(y, u, dt)
    record = replace(data.records[0], start=start)
    return data.with_records([record], several=request.stamps == "split")


def _in_memory(table: Table, roles: _Roles, dt: float | None, request: Request) -> Data:
    table = _without_spacers(table, request.blank_rows, timed=bool(roles.time))
    channels = [choice.position for choice in (*roles.outputs, *roles.inputs)]
    signals = [_numbers(table, position, request) for position in channels]
    clock = [table.columns[choice.position].load() for choice in roles.time]
    positions = [*channels, *(choice.position for choice in roles.time)]
    lengths = dict(zip(positions, map(len, [*signals, *clock]), strict=True))
    if len(set(lengths.values())) > 1:
        sizes = ", ".join(f"{table.label(n)} has {length}" for n, length in lengths.items())
        raise DataError(f"the columns differ in their numbers of samples: {sizes}")
    count = len(roles.outputs)
    for number, (position, signal) in enumerate(zip(channels, signals, strict=True)):
        _check_signal(table, position, signal, gaps_allowed=number < count or bool(request.fill))
    stretches = [Stretch(np.stack(signals).T if signals else np.zeros((len(clock[0]), 0)), None)]
    if clock:
        place = _placer(table, roles.time[0].position)
        stamps = as_stamps(clock, table.decimal, request.date_format, place)
        gaps_allowed = not roles.inputs or bool(request.fill)
        stretches, dt = sampled(
            Stretch(stretches[0].values, stamps), dt, request.stamps, gaps_allowed, table.place
        )
    records: list[Record] = []
    for values, time in stretches:
        u = values[:, count:]
        if request.fill and roles.inputs:
            u = fill_inputs(u, request.fill, time=time)
        data = roles.data(values[:, :count], u, dt, time)
        records += data.records
    return data.with_records(records, dt=dt or data.dt, several=request.stamps == "split")


def _without_spacers(table: Table, blank_rows: str | None, timed: bool) -> Table:
    """With a time column, leaving out a blank row loses nothing: the stamps show any gap."""
    if not table.blank or table.lines is None or (blank_rows == "gap" and not timed):
        return table
    if blank_rows is None and not timed:
        raise DataError(
            f"{table.place(table.blank[0])} is blank, which may be a missing sample or just a"
            " space; pass blank_rows='gap' or blank_rows='skip', or name the time= column"
        )
    blank = set(table.blank)

    def kept(items: Any) -> list[Any]:
        return [item for row, item in enumerate(items) if row not in blank]

    def cells_of(column: Column) -> list[Any]:
        return kept(column.load())

    columns = [replace(column, load=partial(cells_of, column)) for column in table.columns]
    return replace(table, columns=columns, lines=kept(table.lines), blank=())


def _check_signal(table: Table, position: int, signal: Array, gaps_allowed: bool) -> None:
    if len(signal) and np.isfinite(signal).all():
        return
    place, gaps = _placer(table, position), np.isnan(signal)
    if gaps.all():
        raise DataError(f"{table.label(position)} has no values; choose another")
    if np.isinf(signal).any():
        row = int(np.isinf(signal).argmax())
        raise DataError(f"{place(row)} is infinite; correct it, or pass missing='{signal[row]}'")
    if not gaps_allowed:
        raise DataError(
            f"{place(int(gaps.argmax()))} has no value, and inputs cannot have gaps"
            f" ({gaps.sum()} here); fill them with fill='hold' or fill='linear'"
        )


def _numbers(table: Table, position: int, request: Request) -> Array:
    column = table.columns[position].load()
    return cells.as_numbers(column, table.decimal, request.missing, _placer(table, position))


def _placer(table: Table, position: int) -> Callable[[int], str]:
    return lambda row: f"{table.label(position)}, {table.place(row)},"


def _names(choices: list[Choice], letter: str) -> list[str]:
    defaults = default_names(letter, len(choices))
    return [choice.name or default for choice, default in zip(choices, defaults, strict=True)]
