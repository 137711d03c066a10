"""Thin calls into LAPACK, for paths where NumPy's checks would cost more than the work."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


_limiting = threading.Lock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For estimators, which alternate small NumPy and SciPy calls, and for parallel jobs.

    Each library has a thread pool of its own, and the two spin against each other. A caller that
    finds the limit in force leaves it alone, or it would restore that limit for good. Only paired
    calls of threadpoolctl hand the control of OpenBLAS back to the user's other threads.
    """
    with ExitStack() as limit:
        with _limiting:
            if any(pool.get_num_threads() > 1 for pool in _blas().lib_controllers):
                limit.enter_context(_blas().limit(limits=1))
        yield
