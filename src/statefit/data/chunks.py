"""One pass over records in chunks: here, through an executor, or on a Dask cluster."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from statefit.data.records import Record
from statefit.errors import ModelError
from statefit.numerics.arrays import frozen
from statefit.numerics.threads import thread_count


def piece(record: Record, start: int, stop: int) -> Record:
    """A chunk that reads nothing yet, and that pickles by path if its record does."""
    return replace(record, y=record.y[start:stop], u=record.u[start:stop], time=None, index=None)


def check_executor(executor: Any) -> None:
    if executor is not None and not isinstance(executor, Executor):
        raise ModelError(
            "executor must be a concurrent.futures executor, such as ProcessPoolExecutor() or a"
            f" Dask client's get_executor(), not {executor!r}"
        )


def map_pieces(
    function: Callable[..., Any], jobs: list[tuple[Any, ...]], executor: Executor | None = None
) -> Iterable[Any]:
    """`function(piece, ...)` for each job, in order. Whoever runs a job reads its piece.

    Dask arrays are computed by Dask, on the cluster if a client is active.
    """
    check_executor(executor)
    if any(hasattr(part, "__dask_graph__") for job in jobs for part in (job[0].y, job[0].u)):
        return _by_dask(function, jobs)
    if executor is not None:
        return executor.map(function, *zip(*jobs, strict=True))
    if len(jobs) < 4 or not any(job[0].stored for job in jobs):
        return (function(*job) for job in jobs)
    return _by_threads(function, jobs)


def _by_threads(function: Callable[..., Any], jobs: list[tuple[Any, ...]]) -> Iterable[Any]:
    # Each thread holds a chunk, so their number bounds the memory.
    with ThreadPoolExecutor(min(thread_count(), 4)) as pool:
        yield from pool.map(function, *zip(*jobs, strict=True))


def _by_dask(function: Callable[..., Any], jobs: list[tuple[Any, ...]]) -> Iterable[Any]:
    import dask

    for first in range(0, len(jobs), 64):
        tasks = []
        for record, *rest in jobs[first : first + 64]:
            names = record.output_names, record.input_names
            tasks.append(dask.delayed(_on_arrays)(function, record.y, record.u, names, *rest))
        yield from dask.compute(*tasks)


def _on_arrays(function: Callable[..., Any], y: Any, u: Any, names: Any, *rest: Any) -> Any:
    y, u = (frozen(np.ascontiguousarray(part, dtype=float).view()) for part in (y, u))
    record = Record(y, u, None, None, *names)
    record.check(y, u)
    return function(record, *rest)
