"""Many independent jobs, here or on any `concurrent.futures` executor.

A job's result depends on its item alone, so give each one its own seed (`seeds`): then neither the
number of workers nor the order in which they finish can matter.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, Executor, Future, as_completed
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from statefit.data.chunks import check_executor
from statefit.errors import silenced
from statefit.numerics.arrays import Seed
from statefit.numerics.lapack import one_blas_thread
from statefit.numerics.seeds import generator_of
from statefit.optimise.progress import SILENT, Progress
from statefit.optimise.result import Interruption

# Many jobs travel in groups, because sending a task can cost more than a small fit.
_FEWEST_TASKS, _LARGEST_GROUP = 64, 16


@dataclass(frozen=True)
class Outcomes:
    """What became of each item, by its position. Those that Ctrl-C cut off are in neither."""

    results: Mapping[int, Any]
    failures: Mapping[int, str]
    interrupted: bool


def seeds(rng: Seed, count: int) -> list[np.random.SeedSequence]:
    """Independent seeds. Asking for more leaves the first ones as they were."""
    return np.random.SeedSequence(generator_of(rng).integers(1 << 63, size=2)).spawn(count)


def run_jobs(
    job: Callable[[Any], Any],
    items: Iterable[Any],
    executor: Executor | None = None,
    progress: Progress = SILENT,
) -> Outcomes:
    """Call `job` on each item. It may be a closure, also for other processes.

    An exception fails its own item only. Ctrl-C ends the run and keeps what is done; so does a
    result whose `interrupted` is true, which is kept as well. Jobs issue no `StatefitWarning`, so
    read `fit.warnings`.
    """
    check_executor(executor)
    numbered, done = list(enumerate(items)), _Done()
    with Interruption() as stop:
        if executor is None:
            with silenced():
                done.run(job, numbered, progress)
        else:
            _distribute(_Parcel(job), numbered, executor, done, progress)
    results, failures = (dict(sorted(part.items())) for part in (done.results, done.failures))
    return Outcomes(results, failures, done.interrupted or stop.happened)


@dataclass
class _Done:
    results: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)
    interrupted: bool = False

    def run(self, job: Callable[[Any], Any], numbered: list[Any], progress: Progress) -> None:
        for number, item in numbered:
            try:
                self.results[number] = result = job(item)
            except Exception as error:
                self.failures[number] = _described(error)
            else:
                if getattr(result, "interrupted", False) is True:
                    raise KeyboardInterrupt
            progress.step()

    def collect(self, future: Future[Any], numbered: list[Any]) -> None:
        try:
            part = future.result().content
        except (Exception, CancelledError) as error:  # the worker was lost, or the pickle failed
            self.failures.update((number, _described(error)) for number, _ in numbered)
        else:
            self.results.update(part.results)
            self.failures.update(part.failures)
            self.interrupted |= part.interrupted


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _distribute(
    job: "_Parcel", numbered: list[Any], executor: Executor, done: _Done, progress: Progress
) -> None:
    size = min(len(numbered) // _FEWEST_TASKS, _LARGEST_GROUP) or 1
    pending: dict[Future[Any], list[Any]] = {}
    try:
        for start in range(0, len(numbered), size):
            group = numbered[start : start + size]
            pending[executor.submit(_task, job, _Parcel(group))] = group
        for future in as_completed(list(pending)):
            done.collect(future, pending[future])
            for _ in pending.pop(future):
                progress.step()
            if done.interrupted:
                break
    finally:
        for future, group in pending.items():
            if not future.cancel() and future.done():
                done.collect(future, group)


def _task(job: "_Parcel", group: "_Parcel") -> "_Parcel":
    done = _Done()
    # Workers already fill the cores; BLAS threads on top of them would only wait for each other.
    with Interruption() as stop, silenced(), one_blas_thread():
        done.run(job.content, group.content, SILENT)
    done.interrupted = stop.happened
    return _Parcel(done)


class _Parcel:
    """Carries what the standard pickle refuses. Between threads it is never packed at all."""

    def __init__(self, content: Any) -> None:
        self.content = content

    @functools.cached_property
    def _packed(self) -> bytes:
        import cloudpickle

        return cloudpickle.dumps(self.content)

    def __getstate__(self) -> bytes:
        return self._packed

    def __setstate__(self, packed: bytes) -> None:
        import cloudpickle

        self.content, self._packed = cloudpickle.loads(packed), packed
