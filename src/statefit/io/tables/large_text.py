"""The rows of a large text table, parsed by pandas once its layout is known."""

import io
import string
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from statefit.io.tables import cells
from statefit.io.tables.frames import cells_of
from statefit.io.tables.table import Options, Table, choose
from statefit.io.tables.table_detection import Layout, Row, check_last_row

# Earlier versions round the last digit wrongly by default, and later ones have no such option.
_OLD_PANDAS = tuple(map(int, pandas.__version__.split(".")[:2])) < (3, 1)
_ROUNDING = {"float_precision": "round_trip"} if _OLD_PANDAS else {}


def table_by_pandas(
    source: Path | bytes,
    encoding: str,
    delimiter: str,
    layout: Layout,
    head: list[Row],
    options: Options,
) -> Table | None:
    """The table that reading by line would give, or None if its rows are irregular."""
    decimal, width = layout.table.decimal or ".", layout.width
    if delimiter == decimal:
        return None
    opened: Any = (
        partial(io.BytesIO, source) if isinstance(source, bytes) else partial(source.open, "rb")
    )
    rows = [row.cells for row in head if row.line >= layout.first_line][-1 - 1000 // width :]
    # Two of the options slow pandas down, so they are set only if the first rows call for them.
    seen = {cell for row in rows for cell in row}
    parse = partial(
        pandas.read_csv,
        compression=None,
        sep={" ": r"\s+", "": ";"}.get(delimiter, delimiter),
        header=None,
        skiprows=layout.first_line - 1,
        decimal=decimal,
        encoding=encoding,
        na_values={cell.strip() for cell in seen if cell.strip().lower() in cells.MISSING} or None,
        skipinitialspace=any(cell.startswith(" ") for cell in seen),
        skip_blank_lines=width > 1,
        **_ROUNDING,
    )
    # Left to guess the types piece by piece, pandas warns wherever the pieces differ. Dates are
    # always text, and it reads them five times faster untold. As labels, 1.1 is not 1.10.
    labels = dict(choose(layout.table, [options.by, options.names]))
    numeric = set(layout.valued) - set(labels)
    types = {
        n: float if n in numeric and None not in (cells.number(x, decimal) for x in column) else str
        for n, column in enumerate(zip_longest(*rows[-20:], fillvalue=""))
        if not cells.is_date(column[-1])
    }
    for settings in {"dtype": types}, {"low_memory": False}:
        with suppress(ValueError):
            frame = parse(opened() if isinstance(source, bytes) else source, **settings)
            break
    else:
        return None
    columns = [column for _, column in frame.items()]
    if len(columns) < width or any(column.notna().any() for column in columns[width:]):
        return None
    if _hides_lines(opened, columns, delimiter, layout):
        return None

    def line(row: int) -> int:
        with io.TextIOWrapper(opened(), encoding, errors="replace") as file:
            body = islice(enumerate(file, 1), layout.first_line - 1, None)
            kept = (number for number, text in body if text.strip() or width == 1)
            return next(islice(kept, row, None), layout.first_line + row)

    check_last_row([column.array[-1] for column in columns], lambda: line(len(frame) - 1), layout)
    return layout.filled([partial(cells_of, column) for column in columns[:width]], lines=line)


def _hides_lines(opened: Any, columns: list[Any], delimiter: str, layout: Layout) -> bool:
    """Whether pandas may have taken remarks for rows, padded short rows or joined lines."""
    first = columns[0]
    marks: tuple[str, ...] = ("#", "%", "//", "`")
    # A message with as many fields as the table turns every column into text.
    if 0 in layout.valued and all(columns[n].dtype.kind == "O" for n in layout.valued):
        marks += tuple(string.ascii_letters)
    if first.dtype.kind == "O" and first.astype(str).str.startswith(marks).any():
        return True
    padded = columns[layout.width - 1].hasnans
    blank = first.hasnans and np.all([column.isna() for column in columns], axis=0).any()
    if blank or (padded and delimiter in ("", " ")):
        return True

    def blocks() -> Iterator[bytes]:
        with opened() as file:
            list(islice(file, layout.first_line - 1))
            yield from iter(partial(file.read, 1 << 18), b"")

    def count(mark: str) -> int:
        return sum(int(np.count_nonzero(np.frombuffer(x, "u1") == ord(mark))) for x in blocks())

    # A quoted line break can only be in a column of text.
    worded = any(column.dtype.kind == "O" for column in columns)
    if worded and any(b'"' in block for block in blocks()) and count("\n") > len(first):
        return True
    return padded and count(delimiter) != len(first) * (len(columns) - 1)
