"""Thin calls into LAPACK, for paths where NumPy's checks would cost more than the work."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack
from threadpoolctl import ThreadpoolController

from statefit.numerics.arrays import Array


def upper_root(matrix: Array) -> Array | None:
    """The upper-triangular U with U'U = matrix, or None unless that is positive definite."""
    root, failed = lapack.dpotrf(matrix.T, lower=True)
    return None if failed else root.T


def solve_upper(root: Array, right: Array, transposed: bool = False) -> Array:
    """inv(U) right, or inv(U') right, for an upper-triangular U."""
    if not right.size:
        return right
    return blas.dtrsm(1.0, root.T, right.T, side=1, lower=1, trans_a=transposed).T


def triangular_factor(rows: Array) -> Array:
    """The R of a QR factorisation, with a positive diagonal."""
    R: Any = np.linalg.qr(rows, "r")
    return R * np.where(R.diagonal() < 0, -1.0, 1.0)[:, None]


@cache
def _pools() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


_lock = threading.Lock()
_holders: set[object] = set()
_process_wide: dict[Any, int] = {}
"""The thread counts that the last holder to leave restores."""


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For estimators, which alternate small NumPy and SciPy calls, and for parallel jobs.

    Each library has a thread pool of its own, and the two spin against each other. With POSIX or
    Windows threads, OpenBLAS has one count for the process. Other builds may have one for each
    calling thread, so there each caller restores what it changed.
    """
    holder, own = object(), {}
    try:
        with _lock:
            _holders.add(holder)
            for pool in _pools():
                if (count := pool.get_num_threads()) > 1:
                    shared = getattr(pool, "threading_layer", None) == "pthreads"
                    (_process_wide if shared else own)[pool] = count
                    pool.set_num_threads(1)
        yield
    finally:
        with _lock:
            _holders.discard(holder)
            if not _holders:
                own |= _process_wide
                _process_wide.clear()
            for pool, count in own.items():
                pool.set_num_threads(count)
