"""`subspace`: a linear model from one factorisation, with no iteration."""

from concurrent.futures import Executor
from contextlib import nullcontext
from typing import Any

from statefit.data.records import as_data
from statefit.errors import warn
from statefit.fitting.frequency.continuous_fit import in_continuous_time, needs_spectra
from statefit.fitting.linear.imputation import analyse
from statefit.fitting.linear.request import Request, check_choice
from statefit.fitting.linear.subspace_fit import fit_at_order
from statefit.numerics.lapack import one_blas_thread
from statefit.states.kalman.predictor.long_records import condensed


def subspace(
    data: Any,
    order: int | None = None,
    *,
    horizon: int | tuple[int | None, int | None] | None = None,
    weighting: Any = None,
    feedthrough: bool | None = None,
    feedback: bool | None = None,
    stable: bool | None = None,
    offsets: bool = True,
    band: tuple[float, float] | None = None,
    continuous: bool | None = None,
    hold: str | None = None,
    executor: Executor | None = None,
) -> Any:
    """Estimate states from the past's projection on the future, then regress for the matrices.

    `horizon` is one length, or (past, future). `weighting` is "cca", "n4sid", "moesp", "ssarx", or
    matrices (Wf, Wp); by default "cca", or "ssarx" under feedback, where only that is consistent.
    See `identify` for the other options. The model is in innovations form.
    """
    if needs_spectra(data, band, continuous, hold):
        from statefit.fitting.frequency.black_box import fit_black_box

        options: dict[str, Any] = {"band": band, "continuous": continuous, "hold": hold}
        options |= {"horizon": horizon, "weighting": weighting, "feedback": feedback}
        return fit_black_box(
            data, order, feedthrough=feedthrough, stable=stable, max_iter=0, **options
        )
    data = as_data(data)
    request = Request.of(order, horizon, weighting, feedthrough, offsets, feedback)
    stable = check_choice(stable, "stable")
    if executor is not None:
        condensed(data, executor)
    # BLAS keeps small matrices to one thread by itself, and switching takes a tenth of their time.
    window = (request.past or 64) + (request.future or 64)
    small = window * (data.n_inputs + data.n_outputs) < 64
    with nullcontext() if small else one_blas_thread():
        fit = fit_at_order(data, analyse(data, request), request.order, stable)
    for warning in fit.warnings:
        warn(warning)
    return in_continuous_time(fit) if continuous or hold else fit
