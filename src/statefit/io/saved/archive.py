"""The container: a ZIP file with one JSON document and arrays in NumPy's format."""

import io
import json
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from statefit.errors import DataError
from statefit.io.atomic import FilePath, replacing
from statefit.numerics.arrays import Array, frozen
from statefit.version import version

FORMAT = 1
_DOCUMENT = "statefit.json"
DAMAGED = "it is damaged or incomplete ({}); restore it from a copy, or save it again"
_BROKEN = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError, OSError)


def write_archive(path: FilePath, document: dict[str, Any], arrays: Sequence[Array]) -> None:
    head = {"format": FORMAT, "written_by": f"statefit {version()}", "arrays": len(arrays)}
    # Indenting is for readers of small files, and takes json's slow encoder.
    text = json.dumps(head | document, allow_nan=False, indent=1 if len(arrays) < 100 else None)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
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


def read_archive(path: FilePath) -> tuple[dict[str, Any], list[Array]]:
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise DataError(f"it cannot be opened ({error.strerror}); check the path") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            document = json.loads(archive.read(_DOCUMENT))
            if document["format"] > FORMAT:
                raise DataError(
                    f"it has format {document['format']}, from {document.get('written_by')}, and"
                    f" this statefit reads formats up to {FORMAT}; upgrade statefit"
                )
            # Reading a member whole checks its checksum before NumPy trusts its header.
            members = (io.BytesIO(archive.read(f"{n}.npy")) for n in range(document["arrays"]))
            return document, [frozen(np.lib.format.read_array(member)) for member in members]
    except DataError:
        raise
    except (*_BROKEN, TypeError) as error:
        if is_archive(path):
            raise DataError(DAMAGED.format(error)) from None
        raise DataError(
            "it was not written by statefit's save, or is damaged; measurements are opened with"
            " read, and a .mat model with from_mat"
        ) from None
