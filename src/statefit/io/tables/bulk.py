"""The rows of a large text table, parsed by pandas once its layout is known."""

import mmap
import warnings
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from statefit.io.tables import cells
from statefit.io.tables.layout import Layout, Row, check_last_row
from statefit.io.tables.table import Table

# Earlier versions round the last digit wrongly by default, and later ones have no such option.
_OLD_PANDAS = tuple(map(int, pandas.__version__.split(".")[:2])) < (3, 1)
_ROUNDING = {"float_precision": "round_trip"} if _OLD_PANDAS else {}
_SAMPLED_CELLS = 1000


def table_by_pandas(
    path: Path, encoding: str, delimiter: str, layout: Layout, head: list[Row]
) -> Table | None:
    """The table that reading by line would give, or None if its rows are irregular."""
    if delimiter == "," and layout.decimal == ",":
        return None
    # Two of the options slow pandas down, so they are set only if the first rows call for them.
    seen = {cell for row in head[-1 - _SAMPLED_CELLS // layout.width :] for cell in row.cells}
    spellings = {cell.strip() for cell in seen if cell.strip().lower() in cells.MISSING}
    try:
        with warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
            frame = pandas.read_csv(
                path,
                compression=None,
                sep={" ": r"\s+", "": ";"}.get(delimiter, delimiter),
                header=None,
                skiprows=layout.first_line - 1,
                decimal=layout.decimal or ".",
                # pandas parses on several cores only under this name.
                encoding="utf-8" if encoding == "ascii" else encoding,
                na_values=spellings or None,
                skipinitialspace=any(cell.startswith(" ") for cell in seen),
                skip_blank_lines=layout.width > 1,
                **_ROUNDING,
            )
    except (pandas.errors.ParserError, pandas.errors.EmptyDataError, UnicodeError):
        return None
    columns, width = [column for _, column in frame.items()], layout.width
    if len(columns) < width or any(column.notna().any() for column in columns[width:]):
        return None
    if _hides_lines(path, columns, delimiter, layout):
        return None
    lines = _LineNumbers(path, encoding, layout)
    check_last_row([column.array[-1] for column in columns], lambda: lines[len(frame) - 1], layout)
    named = [layout.column(n, partial(_cells, columns[n])) for n in range(width)]
    return Table(named, lines=lines, decimal=layout.decimal, hint=layout.hint)


@dataclass(frozen=True)
class _LineNumbers:
    """The line that a row stands on, which is looked up only for an error message."""

    path: Path
    encoding: str
    layout: Layout

    def __getitem__(self, row: int) -> int:
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            body = islice(enumerate(file, 1), self.layout.first_line - 1, None)
            kept = (number for number, line in body if line.strip() or self.layout.width == 1)
            return next(islice(kept, row, None), self.layout.first_line + row)


def _hides_lines(path: Path, columns: list[Any], delimiter: str, layout: Layout) -> bool:
    """Whether pandas may have taken comments for rows, padded short rows or joined lines."""
    first = columns[0]
    if first.dtype.kind == "O" and first.astype(str).str.startswith(("#", "%", "//", "`")).any():
        return True
    padded = columns[layout.width - 1].hasnans
    if padded and (delimiter in ("", " ") or (first.hasnans and _has_blank_row(columns))):
        return True
    # A quoted line break can only be in a column of text.
    worded = any(column.dtype.kind == "O" for column in columns)
    if not (padded or worded):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw:
        start = sum(map(len, islice(file, layout.first_line - 1)))
        if worded and raw.find(b'"', start) >= 0 and _count(raw, start, "\n") > len(first):
            return True
        return padded and _count(raw, start, delimiter) != len(first) * (len(columns) - 1)


def _has_blank_row(columns: list[Any]) -> bool:
    return bool(np.logical_and.reduce([pandas.isna(column.array) for column in columns]).any())


def _count(raw: mmap.mmap, start: int, character: str) -> int:
    codes, step = np.frombuffer(raw, np.uint8, offset=start), 1 << 18
    blocks = (codes[at : at + step] for at in range(0, len(codes), step))
    return sum(int(np.count_nonzero(block == ord(character))) for block in blocks)


def _cells(column: Any) -> Any:
    """Text stays in pandas' own array, from which dates are parsed without a loop in Python."""
    if isinstance(column.dtype, pandas.StringDtype):
        return column.fillna("").str.strip().array
    return column.to_numpy()
