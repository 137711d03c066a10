"""Tables that hold several series: long tables, panels, and time along the header."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from statefit.data.grid import as_floats
from statefit.errors import DataError
from statefit.io.tables import cells
from statefit.io.tables.dates import stamps_of
from statefit.io.tables.table import Choice, Column, Options, Table, choose, folded
from statefit.numerics.arrays import Array

_CLOCK = re.compile(r"(t|ms|s|secs?|seconds|millis|year|day|week)\b.*|.*(time|date).*")
_CALENDAR = re.compile(r"mo\b|.*(month|quarter|qtr|season|period|day|dow\b|hour|min|sec).*")
_VALUES = ("value", "_value", "state", "reading")
_OVERLAP = 0.1
"""Rows that go back over earlier times are strays below this share, and further series above."""


def widened(table: Table, options: Options) -> tuple[Table, Options]:
    """The table with a row for each time and a column for each channel, and how to read that."""
    if not table.rectangular:
        return table, options
    names = [column.name for column in table.columns]
    stated = options.transpose or (options.names and not options.values)
    seen = options.header is None and not options.time and cells.is_time_axis(names)
    labels = [n for n, name in enumerate(names) if cells.kind(name or "") != "value"]
    labels = [n for n in labels if _is_text(table, n, 0)] if seen else labels
    if stated or (seen and labels):
        if not stated and not options.by:
            label = names[labels[0]] or str(labels[0] + 1)
            raise DataError(
                f"time runs along its header; to read each row as a channel, pass names={label!r}"
                f" and choose the outputs among its entries, or for a record of each, by={label!r}"
            )
        table, options = _melted(table, options)
    if options.values and not options.names:
        raise DataError("values= goes with names=, the column that names each row's channel")
    if not table.stored or options.names:
        refuse_joined(table, options)
    if not options.names:
        return table, options
    time, values = choose(table, options.time) or _clocks(table), choose(table, options.values)
    if len(values) != 1 or not time or (len(time) > 1 and not options.time):
        raise DataError(
            f"a long table needs its time= and one column of values=; {table.listing()}"
        )
    return _pivoted(table, options, time, values[0].position)


def group_numbers(table: Table, keys: list[Choice], rows: Array) -> Array:
    """For each of the rows, the number of its labels, in order of first appearance."""
    numbers = np.zeros(len(rows), int)
    for position, _ in keys:
        import pandas

        codes, labels = pandas.factorize(table.entries(position, rows))
        merged, labels = pandas.factorize(np.array(list(map(cells.text, labels)), object))
        codes = np.append(merged, -1)[codes]  # 7, 7.0 and ' 7' are one label.
        for row in rows[np.isin(codes, [-1, *np.flatnonzero(labels == "")])]:
            raise DataError(f"{table.cell(position, row)} is empty; fill it in")
        numbers = pandas.factorize(numbers * len(labels) + codes)[0] if numbers.any() else codes
    return numbers


def _is_text(table: Table, position: int, row: int) -> bool:
    return cells.kind(table.columns[position].load()[row]) == "text"


def _melted(table: Table, options: Options) -> tuple[Table, Options]:
    """The long table with a row for each cell under a time."""
    dated = [column for column in table.columns if cells.kind(column.name or "") == "value"]
    labels = [column for column in table.columns if cells.kind(column.name or "") != "value"]
    if not labels or len(dated) < 2:
        raise DataError(
            "its header has no times beside a column of names; for a long table, pass both names="
            f" and values=; {table.listing()}"
        )
    rows = table.filled_rows()
    values = np.array([np.asarray(column.load()[rows], object) for column in dated]).T
    stamps = np.tile(np.array([column.name for column in dated], object), len(rows))
    rows = np.repeat(rows, len(dated))
    columns = [replace(column, load=column.load()[rows].copy) for column in labels]
    columns += [Column("time", stamps.copy), Column("value", values.ravel)]
    options = replace(
        options, time=[len(labels) + 1], names=options.names or (None if options.by else [1])
    )
    role: Any = {"values" if options.names else "outputs": [len(labels) + 2]}
    return table.derived(columns, rows), replace(options, **role)


def _pivoted(
    table: Table, options: Options, time: list[Choice], values: int
) -> tuple[Table, Options]:
    """Unlike `pandas.pivot`, this fills and parses only the channels that are then chosen."""
    rows, by, names = table.filled_rows(), choose(table, options.by), choose(table, options.names)
    stamps, entries = stamps_of(table, time, options, rows), table.entries(values, rows)
    channel, times = group_numbers(table, names, rows), as_floats(stamps)
    record = group_numbers(table, by, rows)
    order = np.lexsort((channel, times, record))
    # Two values of a channel at one time stay two rows, as they would be in a wide table.
    new = np.diff(times[order]).astype(bool) | np.diff(record[order]).astype(bool)
    new = np.append(True, new | (np.diff(channel[order]) == 0))
    wide_rows, firsts = np.cumsum(new) - 1, order[new]

    def load(number: int) -> Array:
        signal, mine = np.full(len(firsts), np.nan), np.flatnonzero(channel[order] == number)
        own = order[mine]
        signal[wide_rows[mine]] = cells.as_numbers(
            entries[own], table.decimal, options.missing, lambda n: table.cell(values, rows[own[n]])
        )
        return signal

    columns = []
    for number, row in enumerate(np.unique(channel, return_index=True)[1]):
        name = " ".join(cells.text(table.columns[n].load()[rows[row]]) for n, _ in names)
        unit = cells.quantity(entries[row])[1] or table.columns[values].unit
        columns.append(Column(name, partial(load, number), unit=unit))
    keys = list(range(len(columns) + 1, len(columns) + len(by) + 2))
    columns += [replace(table.columns[n], load=table.entries(n, rows)[firsts].copy) for n, _ in by]
    columns.append(replace(table.columns[time[0].position], load=stamps[firsts].copy))
    options = replace(options, by=keys[:-1], time=keys[-1:], date_format=None)
    return table.derived(columns, rows[firsts]), options


def _clocks(table: Table) -> list[Choice]:
    return [
        Choice(n, column.name)
        for n, column in enumerate(table.columns)
        if _CLOCK.fullmatch(folded(column.name)) or cells.is_date(column.load()[0])
    ]


def refuse_joined(table: Table, options: Options) -> None:
    """The first rows show short series, and rows from all over the table long ones."""
    if table.rectangular and options.by != []:
        rows = table.filled_rows()
        for stride in {1, 1 + len(rows) // 1000}:
            _refuse_joined(table, options, rows[::stride][:1000])


def _refuse_joined(table: Table, options: Options, rows: Array) -> None:
    """Refuse series that would be joined end to end or mixed, judging by these rows.

    The sign is that time goes back over itself, but not among the rows that share some label. Where
    channels take turns at times of their own, it is that the values jump whenever the label does.
    """
    time, keys = choose(table, options.time), choose(table, [options.by, options.names])
    clocks = time or _clocks(table)
    names = {n: folded(c.name) for n, c in enumerate(table.columns) if n not in dict(clocks + keys)}
    others = [n for n, name in names.items() if not _CALENDAR.match(name)]
    known, found = group_numbers(table, keys, rows), []
    for clock in ([time] if time else [[choice] for choice in clocks]) if others else ():
        with suppress(DataError):
            found.append(as_floats(stamps_of(table, clock, options, rows)))
    overlap, times = min(
        ((_overlap(x, known), x) for x in found), key=itemgetter(0), default=(0, rows)
    )
    if not found or (overlap < _OVERLAP and (options.names or len(others) > 5)):
        return
    others = [n for n in others if not cells.is_date(table.columns[n].load()[0])]
    measured = [n for n in others if not _is_text(table, n, rows[len(rows) // 2])]
    measured.sort(key=lambda n: names[n] in _VALUES)
    for key in others if overlap >= _OVERLAP or len(measured) == 1 else ():
        labels, codes = np.unique(np.asarray(table.entries(key, rows), str), return_inverse=True)
        groups, rest = known * len(labels) + codes, [n for n in measured if n != key]
        if overlap >= _OVERLAP:
            apart = _overlap(times, groups) <= _OVERLAP * overlap
        else:
            apart = bool(rest) and _take_turns(table.entries(rest[0], rows), groups)
        if apart and 1 < len(labels) <= len(rows) / 2:
            long = rest and not options.names and (len(rest) == 1 or key not in measured)
            raise _several_series(table, options, key, labels, rest[-1] if long else None)


def _several_series(
    table: Table, options: Options, key: int, labels: Array, values: int | None
) -> DataError:
    name, value = (table.columns[n].name or str(n + 1) for n in (key, values or 0))
    by = ",".join([*map(str, options.by or []), name])
    advice = [f"if they are subjects or runs (a panel), pass by={by!r} for a record of each"]
    if values is not None:
        long = f"pass names={name!r} and values={value!r}, and choose the outputs among them"
        advice.insert(not _is_text(table, key, 0), f"if they are channels (a long table), {long}")
    return DataError(
        f"it holds several series, which {table.label(key)} tells apart ({', '.join(labels[:3])}"
        f"{', ...' * (len(labels) > 3)}); {'; '.join(advice)}; if they are one record, pass by=''"
    )


def _overlap(times: Array, groups: Array) -> float:
    """The share of rows that do not move time on within their group, oldest first or newest."""
    order = np.argsort(groups, kind="stable")
    ranks, offsets = np.unique(times, return_inverse=True)[1][order], groups[order] * len(times)
    reached = (np.maximum.accumulate(offsets + sign * ranks) for sign in (1, -1))
    return min(np.count_nonzero(np.diff(latest) == 0) for latest in reached) / len(times)


def _take_turns(entries: Any, groups: Array) -> bool:
    values = np.array([cells.number(cell, ".") for cell in entries], float)
    values, groups = values[np.isfinite(values)], groups[np.isfinite(values)]
    order = np.argsort(groups, kind="stable")
    jumps, own = (np.abs(np.diff(x)).sum() for x in (values, values[order]))
    return bool(np.count_nonzero(np.diff(groups)) >= _OVERLAP * len(groups) and jumps > 3 * own)
