"""`em`: expectation maximisation for linear models."""

from concurrent.futures import Executor
from typing import Any

from statefit.data.records import as_data
from statefit.errors import ModelError, warn
from statefit.fitting.linear.expectation_maximisation import run_em
from statefit.fitting.linear.linear_fit import LinearFit
from statefit.fitting.linear.problem import Problem
from statefit.models.linear import LinearModel
from statefit.numerics.lapack import one_blas_thread
from statefit.optimise.levenberg_marquardt import Stopping, check_stopping
from statefit.optimise.progress import Progress
from statefit.states.kalman.predictor.long_records import condensed
from statefit.states.protocols import Source, model_and_method


def em(
    model: Source,
    data: Any,
    *,
    max_iter: int = 1000,
    tol: float = 1e-3,
    accelerate: bool = True,
    initial: str | None = None,
    feedthrough: bool | None = None,
    offsets: bool = True,
    fixed: Any = None,
    diagonal: Any = None,
    correlated: bool | None = None,
    local: bool = False,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> LinearFit:
    """Alternate the Kalman smoother with a regression on its states. The likelihood never falls.

    `fixed` names matrices or entries that keep their values, as in ["Q", "C[0, 0]"], or maps names
    to masks. `diagonal` is "Q", "R" or both. `correlated` says whether S is estimated; by default
    it is, unless A, B, C, Q or R is constrained.
    See `identify` for `initial`, `feedthrough` and `offsets`.

    An accelerated run that ends with a weak mode, and has no entries fixed, also tries the starts
    of `identify`. `local=True` keeps to the nearest maximum.
    """
    model = model_and_method(model)[0]
    if not isinstance(model, LinearModel):
        raise ModelError("em fits a LinearModel; for a model with named parameters use newton")
    check_stopping(max_iter, tol)
    data = as_data(data)
    condensed(data, executor)
    with one_blas_thread(), Progress("em", progress) as bar:
        problem = Problem.of(
            model, data, initial, feedthrough, offsets, fixed, diagonal, correlated, prior=False
        )
        fit = run_em(model, problem, Stopping(max_iter, tol, bar), accelerate, local)
    for warning in fit.warnings:
        warn(warning)
    return fit
