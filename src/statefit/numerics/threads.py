"""Kernels side by side. They release the interpreter's lock, so threads suffice."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import numba

Job = TypeVar("Job")
Result = TypeVar("Result")


def thread_count() -> int:
    """The cores that this process may use, unless NUMBA_NUM_THREADS names fewer."""
    return numba.config.NUMBA_NUM_THREADS


def side_by_side(
    function: Callable[[Job], Result], jobs: Sequence[Job], safe: bool = True
) -> list[Result]:
    """The results in order; one after the other unless `safe`.

    Split work by its size alone, so that the number of cores does not change a result.
    """
    threads = min(thread_count(), len(jobs))
    if threads < 2 or not safe:
        return [function(job) for job in jobs]
    results: dict[int, Result] = {}
    waiting = iter(range(len(jobs)))

    def work() -> None:
        for number in waiting:
            results[number] = function(jobs[number])

    # A pool that lives for one call leaves nothing behind for a fork to break. The context
    # carries NumPy's error state, and whether warnings are silenced.
    with ThreadPoolExecutor(threads - 1) as pool:
        helpers = [pool.submit(copy_context().run, work) for _ in range(threads - 1)]
        work()
    for helper in helpers:
        helper.result()
    return [results[number] for number in range(len(jobs))]
