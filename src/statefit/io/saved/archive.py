"""The container: a ZIP file with one JSON document and arrays in NumPy's format."""

import io
import json
import math
import os
import tokenize
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from statefit.errors import DataError
from statefit.io.writing import FilePath
from statefit.numerics.arrays import Array, frozen
from statefit.version import version

FORMAT = 2
_DOCUMENT = "statefit.json"
DAMAGED = "it is damaged or incomplete ({}); restore it from a copy, or save it again"
_BROKEN = (
    *(zipfile.BadZipFile, KeyError, ValueError, TypeError, EOFError, RuntimeError, OSError),
    *(OverflowError, SyntaxError, tokenize.TokenError),  # from NumPy's reading of a header
)


class Archive(NamedTuple):
    document: dict[str, Any]
    arrays: dict[int, Array]
    size: int
    """Of the file, in bytes."""


def write_archive(file: BinaryIO, document: dict[str, Any], arrays: Sequence[Array]) -> None:
    head = {"format": FORMAT, "written_by": f"statefit {version()}", "arrays": len(arrays)}
    # Indenting is for readers of small files, and takes json's slow encoder.
    text = json.dumps(head | document, allow_nan=False, indent=1 if len(arrays) < 100 else None)
    with zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so the same fit gives the same bytes.
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), text)
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def is_archive(path: FilePath) -> bool:
    """Whether a file begins like a saved one, whatever became of its end."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.seekable() and file.read(30 + len(_DOCUMENT))[30:] == _DOCUMENT.encode()
    except OSError:
        return False


def read_archive(path: FilePath, with_arrays: bool = True) -> Archive:
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise DataError(f"it cannot be opened ({error.strerror}); check the path") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            size = os.fstat(file.fileno()).st_size
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                archive.getinfo(_DOCUMENT)
                raise DataError(
                    "its members are compressed, which save never does; use the original file"
                )
            if sum(max(m.file_size, m.compress_size) for m in archive.infolist()) > size:
                raise ValueError("its members are larger than the file")
            document = json.loads(archive.read(_DOCUMENT))
            if document["format"] > FORMAT:
                raise DataError(
                    f"it has format {document['format']}, from {document.get('written_by')}, and"
                    f" this statefit reads formats up to {FORMAT}; upgrade statefit"
                )
            numbers = range(document["arrays"] if with_arrays else 0)
            # Reading a member whole checks its checksum before its header is trusted.
            arrays = {n: _array(archive.read(f"{n}.npy"), size) for n in numbers}
            return Archive(document, arrays, size)
    except DataError:
        raise
    except _BROKEN as error:
        if is_archive(path):
            raise DataError(DAMAGED.format(error)) from None
        raise DataError(
            "it was not written by statefit's save, or is damaged; measurements are opened with"
            " read, and a .mat model with from_mat"
        ) from None


def _array(content: bytes, longest: int) -> Array:
    """NumPy would allocate what the header states before it finds that the values are not there."""
    member, formats = io.BytesIO(content), np.lib.format
    first = formats.read_magic(member) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if first else formats.read_array_header_2_0)(
        member
    )
    stated = math.prod(shape) * dtype.itemsize
    # An empty array has no values to bound its other axes.
    extent = math.prod(max(length, 1) for length in shape)
    if stated != len(content) - member.tell() or extent > longest:
        raise ValueError(f"an array does not have the shape {shape} that its header states")
    member.seek(0)
    return frozen(formats.read_array(member, allow_pickle=False))


def check_numbers(*values: Any) -> None:
    """Numbers are stored as arrays. NumPy would pad each entry of a list to its longest text."""
    if not all(isinstance(value, np.ndarray | int | float | None) for value in values):
        raise ValueError("something else stands in the place of an array")
