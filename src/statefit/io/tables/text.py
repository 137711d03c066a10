"""CSV and its relatives, and tables separated by white space."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import chardet

from statefit.errors import DataError
from statefit.io.tables.cells import MONTHS
from statefit.io.tables.layout import HEAD, Layout, Row, find_layout, table_from_rows
from statefit.io.tables.table import Options, Table

BULK_BYTES = 1_000_000
"""Above this size pandas' parser repays the time that importing it takes; once it has been
imported, above a fiftieth of this."""

# Numbers with a few letters give no evidence between code pages: given all, detectors pick Big5.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_COMMENT = re.compile(r"\s*(#(?!N/?A|NV|[A-Z/0]+[!?])|%|//|```|sep=.$)[#%\s]*")
_COMMA_NUMBER = r"-?(\d+(\.\d{3})*(,\d+)?(e[+-]\d+)?|\d{1,3}(,\d{3})+\.\d+)"
_COMMA_NUMBERS = re.compile(rf"\s*(({_COMMA_NUMBER}|nan?)(\s+|$))+", re.IGNORECASE)
_WORD = re.compile(r'"([^"]*)"|(\S+(?: [\[(][^\s\])]*[\])](?<=[^\d\s].))?)')
_INNER_SPACE = re.compile(r"(?<=[^\s,;|]) +[^\s,;|]")
_SPACED_DATE = re.compile(rf"(\d )?({MONTHS})[a-z]* |(?<=\d) (?=\d\d?:\d\d|[ap]m\b)", re.IGNORECASE)


def read_table(path: Path, options: Options) -> Table:
    least = BULK_BYTES // 50 if "pandas" in sys.modules else BULK_BYTES
    large = path.stat().st_size > least and not options.skip_footer
    return (_read_in_bulk(path, options) if large else None) or _read_by_line(path, options)


def _read_by_line(path: Path, options: Options) -> Table:
    lines = _text(path.read_bytes(), options.encoding)
    head = _Head(list(islice(lines, options.skip_rows + HEAD)), options)
    rows = head.rows + list(_rows(lines, head.delimiter, options.skip_rows + HEAD))
    return replace(table_from_rows(rows, head.layout, options), comma_doubt=head.comma_doubt)


def _read_in_bulk(path: Path, options: Options) -> Table | None:
    """None where the file needs a closer look."""
    from statefit.io.tables.bulk import table_by_pandas

    with path.open("rb") as file:
        start = b"".join(islice(file, options.skip_rows + HEAD + 1))
    text = _text(start, options.encoding)
    head = _Head(list(islice(text, options.skip_rows + HEAD)), options)
    table = table_by_pandas(path, text.encoding, head.delimiter, head.layout, head.rows)
    return table and replace(table, comma_doubt=head.comma_doubt)


class _Head:
    """What the first lines say of how a file is written."""

    def __init__(self, lines: list[str], options: Options) -> None:
        if options.header is None and (names := _labview_names(lines)) > options.skip_rows:
            options = replace(options, skip_rows=names - 1, header=names)
        lines = lines[options.skip_rows :]
        self.delimiter = options.delimiter or _delimiter(lines)
        self.rows = list(_rows(lines, self.delimiter, options.skip_rows))
        self.layout = find_layout(self.rows, options, self.delimiter)
        guessed_comma = self.delimiter == "," and not options.delimiter
        self.comma_doubt = _check_commas(lines, self.layout, options) if guessed_comma else ""


def _labview_names(lines: list[str]) -> int:
    """The number of the line with the names in a .lvm file, and otherwise 0."""
    if not lines or not lines[0].startswith("LabVIEW Measurement"):
        return 0
    return next((n for n, line in enumerate(lines, 1) if line.startswith("X_Value")), 0)


def _text(raw: bytes, encoding: str | None) -> io.TextIOWrapper:
    detect = partial(chardet.detect, max_bytes=len(raw) or 1, include_encodings=_ENCODINGS)
    encoding = encoding or detect(raw)["encoding"]
    if encoding is None:
        raise DataError(
            "it is not a text table; other formats go by their endings: .xlsx, .xls, .ods,"
            " .parquet, .npy, .npz and .mat"
        )
    try:
        return io.TextIOWrapper(io.BytesIO(raw), encoding, errors="replace")
    except LookupError:
        raise DataError(f"encoding={encoding!r} is unknown; name one such as 'cp1251'") from None


def _delimiter(head: list[str]) -> str:
    sample = [line.strip(" \n") for line in head if line.strip() and not _COMMENT.match(line)]
    # The later half is clear of titles.
    text = "\n".join(sample[len(sample) // 2 :][-30:])
    candidates = [mark for mark in ",;\t|" if mark in text]
    if " " in text and _INNER_SPACE.search(_SPACED_DATE.sub("0", text) if candidates else text):
        candidates.append(" ")
    if len(candidates) < (1 if '"' in text else 2):
        return "".join(candidates)
    import clevercsv

    dialect = clevercsv.Sniffer().sniff(text, candidates)
    if dialect is None:
        raise DataError("its delimiter is unclear; state it, as in delimiter=';'")
    return dialect.delimiter or ""


def _rows(lines: Iterable[str], delimiter: str, skipped: int) -> Iterator[Row]:
    """One row for each line, so that a stray quote cannot swallow the lines after it."""
    for number, line in enumerate(lines, skipped + 1):
        comment = _COMMENT.match(line)
        line = line[comment.end() if comment else 0 :].strip("\n\N{BYTE ORDER MARK}")
        if not line.strip():
            fields = line.split(delimiter) if delimiter == "\t" and "\t" in line else []
        elif delimiter == " ":
            fields = _words(line.partition(" #")[0])
        elif '"' in line:
            fields = next(csv.reader([line], delimiter=delimiter or "\0", skipinitialspace=True))
        else:
            fields = line.split(delimiter) if delimiter else [line]
        labelled = line.startswith('"') and line.count('"') < 2 * len(fields)
        yield Row(number, fields, comment is not None, labelled)


def _words(line: str) -> list[str]:
    """Split at white space, but keep "oil temp" in quotes, and a name with its unit: time (s)."""
    if '"' in line or "(" in line or "[" in line:
        return [quoted or word for quoted, word in _WORD.findall(line)]
    return line.split()


def _check_commas(head: list[str], layout: Layout, options: Options) -> str:
    """Refuse lines such as 1,5 or 1,020.5 where the rest of the file suggests single numbers.

    Where nothing speaks for either reading, return the doubt: the chosen columns may settle it.
    """
    start = layout.first_line - 1 - options.skip_rows
    above, below = (
        [line for line in part if line.strip()] for part in (head[:start], head[start:])
    )
    lines = [line for line in below if not _COMMENT.match(line)]
    if not all(map(_COMMA_NUMBERS.fullmatch, lines)):
        return ""
    if above and not _COMMENT.match(above[-1]):
        doubt = "," not in above[-1]
    else:
        doubt = any(re.search(r",0\d|,\d+[eE\s]+\S", line) for line in below)
    message = (
        f"the commas in {lines[0].strip()!r} may be decimal marks or delimiters; pass"
        " delimiter=' ' for the first, or delimiter=',' for the second"
    )
    if doubt or options.decimal == ",":
        raise DataError(message)
    return "" if any(layout.names) or options.decimal else message
