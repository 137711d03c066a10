"""CSV and its relatives, and tables separated by white space."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import chardet

from statefit.errors import DataError
from statefit.io.tables.cells import MONTHS
from statefit.io.tables.table import Options, Table
from statefit.io.tables.table_detection import HEAD, Layout, Row, find_layout, table_from_rows

COMPRESSED = (".gz", ".bz2", ".xz", ".zip", ".zst")
LARGE_BYTES = 1_000_000
"""Above this size pandas' parser repays the time that importing it takes; once it has been
imported, above a fiftieth of this."""

_SAMPLE_BYTES = 1_000_000
# Numbers with a few letters give no evidence between code pages: given all, detectors pick Big5.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_COMMENT = re.compile(r"\s*(#(?!N/?A|NV|[A-Z/0]+[!?])|%|//|```|sep=.$)[#% ]*")
_COMMA_NUMBER = r"-?(\d+(\.\d{3})*(,\d+)?(e[+-]\d+)?|\d{1,3}(,\d{3})+\.\d+)"
_COMMA_NUMBERS = re.compile(rf"\s*(({_COMMA_NUMBER}|nan?)(\s+|$))+", re.IGNORECASE)
_WORD = re.compile(r'"([^"]*)"|(\S+(?: [\[(][^\s\])]*[\])](?<=[^\d\s].))?)')
_CLOCK_THEN_NUMBER = re.compile(r"\d:\d\d([.,]\d+)? +-?\d+\.\d\S*, ")
_INNER_SPACE = re.compile(r"(?<=[^\s,;|]) +[^\s,;|]")
_SPACED_DATE = re.compile(rf"(?i)(\d )?({MONTHS})\w* (\d\d? )?|(?<=\d) (?=\d\d?:\d\d|[ap]m\b)")


def read_table(path: Path, options: Options) -> Table:
    compressed = path.suffix.lower() in COMPRESSED
    least = LARGE_BYTES // 50 if "pandas" in sys.modules else LARGE_BYTES
    content = _decompressed(path) if compressed else None if path.is_file() else path.read_bytes()
    with path.open("rb") if content is None else io.BytesIO(content) as file:
        text = _text(file, options.encoding)
        head = list(islice(text, options.skip_rows + HEAD))
        if options.header is None and (names := _labview_names(head)):
            options = replace(options, header=names)
        head = head[options.skip_rows :]
        delimiter = options.delimiter or _delimiter(head)
        rows = list(_rows(head, delimiter, options.skip_rows))
        layout = find_layout(rows, options, delimiter)
        guessed_comma = delimiter == "," and not options.delimiter
        doubt = _check_commas(head, layout, options) if guessed_comma else ""
        table = None
        large = (len(content) if content else path.stat().st_size) > least
        if large and not options.skip_footer and not (delimiter == " " and ", " in head[-1]):
            from statefit.io.tables.large_text import table_by_pandas

            table = table_by_pandas(
                content or path, text.encoding, delimiter, layout, rows, options
            )
        if table is None:
            rows += _rows(text, delimiter, options.skip_rows + HEAD)
            table = table_from_rows(rows, layout, options)
    return replace(table, comma_doubt=doubt)


def _decompressed(path: Path) -> bytes:
    from pandas.io.common import get_handle

    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as opened:
            return bytes(opened.handle.read())
    except Exception as error:  # Each format has errors of its own.
        raise DataError(f"it cannot be decompressed ({error}); unpack the table") from None


def _labview_names(lines: list[str]) -> int:
    """The number of the line with the names in a .lvm file, and otherwise 0."""
    if not lines or not lines[0].startswith("LabVIEW Measurement"):
        return 0
    return next((n for n, line in enumerate(lines, 1) if line.startswith("X_Value")), 0)


def _text(file: BinaryIO, encoding: str | None) -> io.TextIOWrapper:
    start = file.read(_SAMPLE_BYTES)
    file.seek(0)
    encoding = (
        encoding
        or chardet.detect(start, include_encodings=_ENCODINGS, max_bytes=_SAMPLE_BYTES)["encoding"]
    )
    if encoding is None:
        raise DataError(
            "it is not a text table; other formats go by their endings: .xlsx, .xls, .ods,"
            " .parquet, .npy, .npz and .mat"
        )
    try:
        return io.TextIOWrapper(file, encoding.replace("ascii", "utf-8"), errors="replace")
    except LookupError:
        raise DataError(f"encoding={encoding!r} is unknown; name one such as 'cp1251'") from None


def _delimiter(head: list[str]) -> str:
    sample = [line.strip(" \n") for line in head if line.strip() and not _COMMENT.match(line)]
    # The later half is clear of titles.
    text = "\n".join(sample[len(sample) // 2 :][-30:])
    if _CLOCK_THEN_NUMBER.search(text):  # Spaces part the stamp from values that commas part.
        return " "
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
            fields = _words((line.partition(" #")[0] + " ").replace(", ", " "))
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
