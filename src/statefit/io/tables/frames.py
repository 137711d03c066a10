"""pandas objects as tables."""

from functools import partial
from typing import Any

import numpy as np
import pandas

from statefit.data.timing import as_dates, is_dated
from statefit.errors import DataError
from statefit.io.tables import cells
from statefit.io.tables.table import Column, Options, Table


def read_table(frame: Any, options: Options) -> Table:
    """The levels of the index follow the columns, and the last dated or spare one is the time."""
    frame, index = pandas.DataFrame(frame), frame.index
    if frame.empty:
        raise DataError("the table is empty")
    items = [(cells.text(name), column) for name, column in frame.items()]
    chosen = [*(options.outputs or []), *(options.inputs or []), *(options.time or [])]
    if labels := [n for n in chosen if not isinstance(n, str) and n in frame.columns]:
        raise DataError(f"{labels[0]} may be a column's label or its number; put a label in quotes")
    keys, times = ",".join(map(str, (options.by or []) + (options.names or []))).split(","), []
    for n, name in enumerate(index.names):
        level, name = index.get_level_values(n), f"level_{n}" if name is None else str(name)
        dated = is_dated(as_dates(level))
        if (dated or index.nlevels > 1 or index.name) and name not in frame:
            items.append((name, level))
            if name not in keys and (dated or (index.nlevels > 1 and level.dtype.kind in "fiu")):
                times.append((dated, len(items)))
    columns = [Column.headed(name, partial(cells_of, column)) for name, column in items]
    return Table(columns, roles={"time": [max(times)[1]]} if times else {})


def cells_of(column: Any) -> Any:
    """Text stays in pandas' own array, from which dates are parsed without a loop in Python."""
    column = pandas.Series(np.asarray(column) if column.dtype == "category" else column)
    if isinstance(column.dtype, pandas.StringDtype):
        return column.fillna("").str.strip().array
    if is_dated(dates := as_dates(column)):
        return (
            pandas.DatetimeIndex(dates) if getattr(dates.dtype, "tz", None) else np.asarray(dates)
        )
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return column.to_numpy()
    if column.dtype.kind in "fiub":
        return column.to_numpy(
            column.dtype.numpy_dtype if column.dtype.kind == "f" else float, na_value=np.nan
        )
    return column.to_numpy(object, na_value="")
