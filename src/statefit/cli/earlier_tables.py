"""Telling a CSV file that a command wrote from one of measurements.

A simulation has the very columns of a measurement, and CSV has no place for a mark. So the
checksum of each table that is written is kept, under the table's path, in the user's cache.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

import platformdirs

_RESULT_HEADER = re.compile(
    rb"(\xef\xbb\xbf)?(record,)?time,"
    rb"(?:([^,]+),\3_prediction\b|([^,]+),\4_std,\4_lower,\4_upper\b|x1,x1_std\b)"
)


def remember_table(path: Path) -> None:
    with suppress(OSError, RuntimeError):  # Without a cache, the next run asks for --overwrite.
        if path.is_file():
            _entry(path).parent.mkdir(parents=True, exist_ok=True)
            _entry(path).write_bytes(_checksum(path))


def is_earlier_table(path: Path) -> bool:
    """Whether it has columns that only results have, or is unchanged since it was written."""
    with path.open("rb") as file:
        if _RESULT_HEADER.match(file.read(4096)):
            return True
    try:
        return _entry(path).read_bytes() == _checksum(path)
    except (OSError, RuntimeError):
        return False


def _entry(path: Path) -> Path:
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    return platformdirs.user_cache_path("statefit", appauthor=False) / "tables" / name


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
