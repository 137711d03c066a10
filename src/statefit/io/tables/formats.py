"""Which reader a file gets."""

import importlib
from pathlib import Path

from statefit.errors import DataError
from statefit.io.tables.table import Options, Table

# By name, so that only the libraries of the format at hand are imported.
READERS = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "spreadsheet"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".npy", ".npz"], "numpy_files"),
    ".mat": "mat_files",
}


def open_table(path: Path, options: Options) -> Table:
    reader = READERS.get(path.suffix.lower(), "text")
    try:
        if path.is_dir():
            raise DataError("it is a folder; name a file, or pass a list of files")
        if path.is_file() and not path.stat().st_size:
            raise DataError("it is empty; export it again")
        path.stat()
        return importlib.import_module(f"{__package__}.{reader}").read_table(path, options)
    except OSError as error:
        raise DataError(f"it cannot be opened ({error.strerror}); check the path") from None
