import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import statefit as sf
from statefit.errors import warn
from statefit.optimise.parallel import run_jobs, seeds


def test_results_and_failures_do_not_depend_on_the_executor():
    def job(seed):
        warn("a doubt that must not fail the job")
        value = np.random.default_rng(seed).random()
        if value < 0.1:
            raise sf.NumericalError("unlucky")
        return value

    alone = run_jobs(job, seeds(0, 150))
    assert sorted([*alone.results, *alone.failures]) == list(range(150))
    assert set(alone.failures.values()) == {"NumericalError: unlucky"}
    spawn = multiprocessing.get_context("spawn")
    for executor in (ThreadPoolExecutor(3), ProcessPoolExecutor(2, spawn)):
        with executor:
            shared = run_jobs(job, seeds(0, 150), executor)
        assert shared == alone
        assert list(shared.results) == list(alone.results)


def test_seeds_extend_and_leave_a_seed_sequence_unchanged():
    source = np.random.SeedSequence(1)
    few, more = (
        [np.random.default_rng(seed).random() for seed in seeds(source, count)] for count in (2, 3)
    )
    assert few == more[:2]
    assert len(set(more)) == 3


def test_ctrl_c_keeps_what_is_done():
    def job(item):
        if item == 3:
            raise KeyboardInterrupt
        return item

    outcomes = run_jobs(job, range(10))
    assert outcomes.interrupted
    assert outcomes.results == {0: 0, 1: 1, 2: 2}
    assert not outcomes.failures


def test_a_fit_that_caught_ctrl_c_ends_the_run():
    release = threading.Event()

    def job(item):
        if item > 2:
            release.wait(10)
        return SimpleNamespace(interrupted=item == 2)

    assert list(run_jobs(job, range(9)).results) == [0, 1, 2]
    with ThreadPoolExecutor(1) as executor:
        outcomes = run_jobs(job, range(9), executor)
        release.set()
    assert outcomes.interrupted
    assert list(outcomes.results) == [0, 1, 2]


def test_a_number_is_not_an_executor():
    with pytest.raises(sf.ModelError, match="ProcessPoolExecutor"):
        run_jobs(abs, [1], executor=4)
