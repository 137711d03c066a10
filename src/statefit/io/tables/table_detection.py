"""Finding the table among parsed rows: titles, names and units above it, blank rows in it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from statefit.errors import DataError
from statefit.io.tables import cells
from statefit.io.tables.header import UNIT, stated_intervals, stated_units
from statefit.io.tables.table import Column, Options, Table

HEAD = 400
"""How many rows are searched for the start of the table."""

_SAMPLED_ROWS, _SAMPLED_CELLS = 40, 400

_FLAWED = re.compile(r".*\d\W\d.*|#.+|\W+\d+\W*|\d+\W+")
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average)\b")


class Row(NamedTuple):
    line: int
    cells: Sequence[Any]
    comment: bool = False
    labelled: bool = False
    """Whether the first cell is in quotes, and others are not."""


@dataclass(frozen=True)
class Layout:
    first_line: int
    width: int
    """The columns up to the last that has a name or an entry."""
    names: list[str]
    valued: list[int]
    """The columns that hold numbers or dates."""
    table: Table
    """All that the first rows say; its columns are still empty."""

    def filled(self, loaders: list[Callable[[], Any]], **rest: Any) -> Table:
        pairs = zip(self.table.columns, loaders, strict=False)
        columns = [replace(column, load=cache(load)) for column, load in pairs]
        return replace(self.table, columns=columns, **rest)


def find_layout(head: Sequence[Row], options: Options, delimiter: str = "") -> Layout:
    """Judge from the first rows where the data begin and what the columns are called."""
    head = [row for row in head if _used(row)]
    rows = [row for row in head if not row.comment and row.line > (options.header or 0)]
    # Of a wide table, fewer rows say as much.
    count = max(min(_SAMPLED_ROWS, _SAMPLED_CELLS // len(rows[-1].cells)), 8) if rows else 0
    sample = [row for row in rows[-count:] if "value" in map(cells.kind, row.cells)]
    if not sample:
        raise DataError(
            "it has no rows of numbers; if it should, state its delimiter=, encoding= or skip_rows="
        )
    width = Counter(len(row.cells) for row in reversed(sample)).most_common(1)[0][0]
    sample = [row for row in sample if len(row.cells) == width]
    counts = map(Counter, zip(*map(_kinds, sample), strict=True))
    valued = [n for n, count in enumerate(counts) if count["value"] > count["text"]]
    first = _first_data_row(rows, valued, width, options)
    above = [row for row in head if row.line < first.line]
    intervals = stated_intervals(list(map(_texts, above)))
    if intervals and options.header is None:  # It may stand to the right of the names.
        cut = max(map(_used, sample))
        above = [Row(row.line, row.cells[:cut], row.comment) for row in above]
    short = _lacks_one_name(above, width)
    if short and (0 not in valued or all(row.labelled for row in sample)):
        above[-1] = Row(above[-1].line, ["", *above[-1].cells])  # R leaves its row names unnamed.
    headers = _headers(above, valued, width, options)
    stated = (options.transpose or options.names) and not options.values and not headers
    across = stated or cells.is_time_axis(first.cells, calendar=bool(headers))
    if across and options.header is None and "text" in _kinds(first):
        return find_layout(head, replace(options, header=first.line), delimiter)
    used = max(map(_used, chain(sample, headers[:1])))
    # A stated header may name last columns that most rows leave out, such as LabVIEW's comments.
    named = max(width, _used(headers[0])) if options.header else width
    texts = [[*_texts(row), *[""] * named][:named] for row in headers]
    decimal = options.decimal or cells.decimal_mark([c for row in sample for c in row.cells])
    if not decimal and delimiter == ";":
        decimal = _semicolon_decimal([row for row in rows if row.line >= first.line])
    titles = [row.line for row in above if not row.comment and not headers]
    hint = (
        f"; line {titles[-1]} does not have a name for each, so choose by number" if titles else ""
    )
    if hint and short:
        hint = (
            f"; line {titles[-1]} has {width - 1} names for them. If the first column holds row"
            " names, as R writes them, name it too, or choose the columns by number"
        )
    names = texts[0] if texts else [""] * width
    # Blank rows right below a header may be samples, like blank rows anywhere else.
    line = above[-1].line + 1 if headers and not headers[0].comment else first.line
    below = [_texts(row) for row in above if headers and row.line > headers[0].line]
    columns, units = [], stated_units(list(map(_texts, above)), below)
    for n, (name, unit, cell) in enumerate(zip_longest(names, units[:named], sample[-1].cells)):
        column = Column.headed(name or "", list, unit or cells.quantity(cell)[1])
        aliases = (header[n] for header in texts[1:] if header[n])
        columns.append(replace(column, aliases=(*aliases, *column.aliases)))
    table = Table(columns, decimal=decimal, hint=hint, intervals=intervals)
    return Layout(line, min(used, width), names, valued, table)


def _lacks_one_name(above: list[Row], width: int) -> bool:
    if not above or above[-1].comment or any(len(row.cells) == width for row in above[-4:]):
        return False
    return width > 1 and _kinds(above[-1]) == ["text"] * (width - 1)


def _semicolon_decimal(rows: list[Row]) -> str | None:
    """Semicolons come from places that write 1,234 for a fraction, and may write 1.234 for 1234."""
    if mark := cells.decimal_mark([cell for row in rows for cell in row.cells]):
        return mark
    for column in zip_longest(*(row.cells for row in rows), fillvalue=""):
        pointed = [cell for cell in column if "." in cell and cells.number(cell, ".") is not None]
        grouped = all(cells.number(cell, ",") is not None for cell in pointed)
        if pointed and grouped and any(cell.strip().isdecimal() for cell in column):
            raise DataError(
                f"the point in {pointed[0]!r} may mark decimals or thousands; say which with"
                " decimal='.' or decimal=','"
            )
        if pointed:
            return None
    return ","


def _first_data_row(rows: list[Row], valued: list[int], width: int, options: Options) -> Row:
    def entries(row: Row) -> list[str]:
        kinds = _kinds(row)
        return [kinds[n] for n in valued if n < len(kinds)]

    start = next(
        (
            n
            for n, row in enumerate(rows)
            if len(row.cells) > max(valued, default=0)
            and "value" in entries(row)
            and "text" not in entries(row)
        ),
        0,
    )
    # A flawed or empty first row is still data, to be reported like any other.
    begin = start
    while begin and _may_be_data(entries(rows[begin - 1]), rows[begin - 1].cells):
        begin -= 1
    if options.header is not None:
        while begin and (not options.header or _spoilt(rows[begin - 1], width)):
            begin -= 1
        return rows[begin]
    if begin > 1 and _spoilt(rows[begin - 1], width) and _fills(rows[begin - 2], valued, width):
        raise _doubt(rows[begin - 1])
    if begin and _fills(rows[begin - 1], valued, width):
        return rows[begin]
    counting = _texts(rows[start])[:width]
    if width > 1 and counting == ["", *map(str, range(width - 1))]:
        return rows[min(start + 1, len(rows) - 1)]  # The header of an unnamed pandas table.
    doubtful = [row for row in rows[begin:start] if "text" in entries(row)]
    if width > 1 and counting == [*map(str, range(width))]:
        doubtful = [rows[start]]
    if doubtful and _used(doubtful[-1]) > max(valued, default=0):
        raise _doubt(doubtful[-1])
    return rows[rows.index(doubtful[-1]) + 1 if doubtful else begin]


def _spoilt(row: Row, width: int) -> bool:
    """Whether a row without values holds damaged numbers. It would otherwise pass for units."""
    texts = _texts(row)[: _used(row)]
    return all(map(_FLAWED.fullmatch, [" ".join(texts)] if width == 1 else texts))


def _doubt(row: Row) -> DataError:
    return DataError(
        f"line {row.line}, {list(row.cells)[:6]}, may be names, a title or data; pass"
        f" header={row.line} for names, skip_rows={row.line} for a title, or for data header= with"
        " the line of the names, 0 if there is none"
    )


def _may_be_data(kinds: list[str], row: Sequence[Any]) -> bool:
    dashes = all(set(str(cell).strip()) <= {"-"} for cell in row)  # A rule, or no units.
    return "value" in kinds or ("missing" in kinds and "text" not in kinds and not dashes)


def _fills(row: Row, valued: list[int], width: int) -> bool:
    """Whether the row has an entry above the columns of values. An index column may go unnamed."""
    kinds = _kinds(row)
    named = [n < len(kinds) and kinds[n] != "blank" for n in valued if n or len(valued) == 1]
    return _used(row) <= width and len(kinds) > max(valued, default=0) and all(named)


def _headers(above: list[Row], valued: list[int], width: int, options: Options) -> list[Row]:
    """The row of names, then the rows of units or groups around it."""
    if options.header is not None:
        stated = [row for row in above if row.line == options.header]
        if options.header and not stated:
            raise DataError(f"header={options.header} points at a line that is empty or skipped")
        return stated
    rows = [row for row in above if not row.comment][-4:]
    full = [row for row in rows if _fills(row, valued, width)]
    if not full:
        # Some names may be blank; NumPy and MATLAB write theirs in a comment.
        full = [row for row in rows if 1 < _used(row) <= width == len(row.cells)]
        full = full or [
            row
            for row in above[-2:]
            if row.comment and _fills(row, valued, width) and "value" not in _kinds(row)
        ]

    def likeness(row: Row) -> tuple[bool, int, bool]:
        names = [text.lower() for text in _texts(row) if text]
        sentence = row is not full[-1] and len(names) == 1 and " " in names[0]
        return not sentence and not any(map(UNIT.fullmatch, names)), len(set(names)), not sentence

    return sorted(full, key=likeness, reverse=True)


def table_from_rows(rows: list[Row], layout: Layout, options: Options) -> Table:
    body = [row for row in rows if row.line >= layout.first_line and not row.comment]
    for _ in range(options.skip_footer + 1):
        # In a table of one column, pandas writes a missing value as a quoted empty cell.
        while body and not _used(body[-1]) and list(body[-1].cells) != [""]:
            body.pop()
        last = body.pop() if body else None
    if last is None:
        raise DataError(f"skip_footer={options.skip_footer} leaves no rows")
    width, blank = layout.width, []
    # An empty line is a row only where a missing value would look the same.
    body = [row for row in [*body, last] if row.cells or width == 1]
    for n, row in enumerate(body):
        if len(row.cells) == width and row.cells[-1] != "" and not str(row.cells[0])[:1].isalpha():
            continue
        used = _used(row)
        ragged = len(row.cells) < width or (used > width and len(row.cells) > len(layout.names))
        if not used or _is_message(row, ragged, layout, options):
            blank += [n] if width > 1 or used or not row.cells else []
            body[n] = Row(row.line, [""] * width)
        elif ragged:
            raise DataError(
                f"line {row.line} has {len(row.cells)} fields where the table has {width}; mend"
                " the line, or " + ("pass skip_footer=1" if row is last else "state the delimiter=")
            )
    check_last_row(body[-1].cells, lambda: last.line, layout)
    width = max(width, *(_used(row) for row in body if len(row.cells) > width), 0)
    loaders: list[Any] = [partial(_cells, body, n) for n in range(width)]
    return layout.filled(loaders, lines=lambda row: body[row].line, blank=blank)


def _is_message(row: Row, ragged: bool, layout: Layout, options: Options) -> bool:
    """A message is text, after a stamp at most. One that breaks the table may hold numbers."""
    if not ragged and (layout.width == 1 or 0 not in layout.valued or options.missing):
        return False
    worded = cells.kind(row.cells[0]) == "text"
    if ragged:
        kinds = _kinds(row)
        stamped = "text" in kinds[_used(row) - 1 :] and "value" not in kinds[1:]
        return stamped or (worded and 0 in layout.valued)
    if worded and cells.text(row.cells[0]) == layout.names[0]:
        # The names again: only the times can show whether the same record goes on.
        return bool(options.time) and _texts(row) == layout.names
    return worded and "value" not in _kinds(row)


def check_last_row(row: Sequence[Any], line: Callable[[], int], layout: Layout) -> None:
    """A row of totals would pass for a sample whenever the column with its label is not chosen."""
    for n, cell in enumerate(row):
        labels = n == 0 and n in layout.valued and layout.width > 1
        if cells.kind(cell) == "text" and (labels or _SUMMARY.match(cell.strip().lower())):
            raise DataError(
                f"line {line()}, the last, has {cell.strip()!r} and does not look like a sample;"
                " correct it, or leave it out with skip_footer=1"
            )


def _cells(body: list[Row], n: int) -> Any:
    return np.array([row.cells[n] if n < len(row.cells) else "" for row in body], object)


def _texts(row: Row) -> list[str]:
    return [cells.text(cell) for cell in row.cells]


def _kinds(row: Row) -> list[str]:
    return [cells.kind(cell) for cell in row.cells]


def _used(row: Row) -> int:
    """The number of cells up to the last that is not blank."""
    count = len(row.cells)
    while count and not str(row.cells[count - 1]).strip():
        count -= 1
    return count
