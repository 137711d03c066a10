"""Parquet files, read whole or, when large, a range of rows at a time."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from pandas.io.parquet import get_engine

from statefit.data import stored
from statefit.errors import DataError
from statefit.extras import require
from statefit.io.tables.frames import cells_of
from statefit.io.tables.table import SAMPLED, Column, Options, Table
from statefit.numerics.arrays import Array


def read_table(path: Path, options: Options) -> Table:
    with _opened(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        if not rows:
            raise DataError("it has no rows; export it again")
        if 8 * rows * len(schema) <= stored.LARGE_BYTES:
            return _table([file.read()])
        start = next(file.iter_batches(SAMPLED))

    def column(name: str) -> Array:
        with _opened(path) as file:
            return _table([file.read([name])]).columns[0].load()

    def excerpts() -> list[Table]:
        # Only a column that may hold labels is worth a pass over the file.
        if all(str(kind).startswith(("float", "double", "timestamp")) for kind in schema.types):
            return [_table([start])]
        with _opened(path) as file:
            batches = file.iter_batches(1 + rows // SAMPLED)
            return [_table([start]), _table(batch.take([0]) for batch in batches)]

    def on_disk(positions: list[int], epoch: Any = None) -> stored.StoredColumns | None:
        fields = [schema.field(position) for position in positions]
        kinds = "float", "double", "half", "int", "uint", "bool"
        if epoch is None and not all(str(field.type).startswith(kinds) for field in fields):
            return None
        source = _RowReader(path.resolve(), [field.name for field in fields], epoch)
        return stored.StoredColumns(source, range(rows), len(fields))

    def dates(position: int) -> tuple[stored.StoredColumns | None, Any]:
        if not str(schema.field(position).type).startswith("timestamp"):
            return None, None
        first = start[position][:1]
        return on_disk([position], first.to_numpy(False)[0]), first.to_pandas().iloc[0]

    columns = [Column.headed(name, partial(column, name)) for name in schema.names]
    return Table(columns, stored=on_disk, stored_dates=dates, excerpts=cache(excerpts))


def _table(pieces: Iterable[Any]) -> Table:
    frame = pandas.concat(piece.to_pandas(ignore_metadata=True) for piece in pieces)
    return Table([Column.headed(name, partial(cells_of, x)) for name, x in frame.items()])


def _open(path: Path) -> Any:
    parquet = require("pyarrow.parquet", "files", "reading Parquet")
    get_engine("pyarrow")  # It teaches Arrow the types of pandas, such as periods.
    # Buffering keeps memory bounded even where the whole file is one row group.
    return parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with _open(path) as file:
            yield file
    except (ValueError, OSError) as error:
        raise DataError(f"it is not a readable Parquet file ({error}); save it again") from None


class _RowReader:
    """Rows of some columns. Parquet decodes only forwards, so a pass resumes where it stopped."""

    def __init__(self, path: Path, names: list[str], epoch: Any = None) -> None:
        self._path, self._names, self._epoch = path, names, epoch
        self._lock = threading.Lock()
        self._batches: Iterator[Any] = iter(())
        self._held = np.zeros((0, len(names)))
        self._first = 0
        self._group_starts: Array | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _RowReader, (self._path, self._names, self._epoch)

    def __call__(self, start: int, stop: int) -> Array:
        with self._lock:
            self._seek(start)
            end = self._first + len(self._held)
            pieces = [self._held[start - self._first :]]
            while end < stop:
                batch = next(self._batches, None)
                if batch is None:
                    raise DataError(f"{self._path} has lost rows since it was read; read it again")
                if end + len(batch) > start:
                    parts = [batch[name].to_numpy(zero_copy_only=False) for name in self._names]
                    if self._epoch is not None:
                        parts = [(part - self._epoch) / np.timedelta64(1, "s") for part in parts]
                    pieces.append(np.array(parts, float).T[max(start - end, 0) :])
                end += len(batch)
            self._held, self._first = np.concatenate(pieces), start
            return self._held[: stop - start].copy()

    def _seek(self, start: int) -> None:
        """Reopen at the row group of `start`, unless reading on gets there as fast."""
        if self._group_starts is not None and start >= self._first:
            group_start = self._group_starts[self._group_starts <= start][-1]
            if group_start <= self._first + len(self._held):
                return
        file = _open(self._path)
        sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        self._group_starts = np.cumsum([0, *sizes])
        group = int(np.searchsorted(self._group_starts, start, "right")) - 1
        self._batches = file.iter_batches(1 << 16, range(group, len(sizes)), self._names)
        self._held, self._first = self._held[:0], int(self._group_starts[group])
