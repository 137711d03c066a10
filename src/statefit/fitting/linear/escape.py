"""Leaving a local maximum, for estimators that climb from one start."""

from dataclasses import replace

import numpy as np

from statefit.errors import DataError, ModelError, NumericalError
from statefit.fitting.linear.best import best_summit
from statefit.fitting.linear.criterion import Criterion, LocalMaximum
from statefit.fitting.linear.imputation import analyse
from statefit.fitting.linear.request import Request
from statefit.numerics.factors import inverse_root
from statefit.numerics.recursions import lyapunov, spectral_radius
from statefit.states.kalman.adjoint import gradient
from statefit.states.kalman.predictor.innovations import Innovations

_WORTH_LEAVING = 0.05
_RECORDS, _SAMPLES = 50, 5_000
_FADING = 0.95
"""Bounds the memory of a predictor with a pole on the unit circle."""


def escaped(criterion: Criterion, summit: LocalMaximum, stable: bool | None) -> LocalMaximum:
    """The maximum that `identify` finds, if this one has a weak mode and that one is higher."""
    form = summit.form
    if not summit.converged or form.drifts or not _has_weak_mode(criterion, form):
        return summit
    request = Request(form.order, feedthrough=criterion.feedthrough, offsets=criterion.offsets)
    try:
        analysis = analyse(criterion.data, request, criterion.scaling)
        _, other = best_summit(replace(criterion, thorough=False), analysis, False, stable)
        if criterion.initial == "diffuse" and not other.interrupted:
            other = criterion.refit(criterion.at_scale_of(form, other.form), False, stable)
    except (DataError, ModelError, NumericalError):
        return summit  # subspace starts need longer records than a climb does
    except KeyboardInterrupt:
        return summit.cut_short()
    gain = other.value - summit.value
    # Short of a maximum, a diffuse value may come from a start that the data hardly determine.
    if not gain > _WORTH_LEAVING or (criterion.initial == "diffuse" and not other.converged):
        return summit.cut_short() if other.interrupted else summit
    note = (
        f"the maximum nearest the start had a weak mode; other starts led {gain:.3g} higher, in a"
        " new basis (local=True keeps to the nearest)"
    )
    values = summit.values + [value for value in other.values if value > summit.value]
    return replace(other, values=values, notes=(*other.notes, note))


def _has_weak_mode(criterion: Criterion, form: Innovations) -> bool:
    """Whether some state adds little more to the predictions than one fitted to noise would.

    The sum of squares that it adds, in innovations, is about twice its gain in log-likelihood for
    each step that the predictor remembers. With gaps, fewer pairs of samples bear on it.
    """
    n, data = form.order, criterion.data
    sample = data.with_records(data.records[:_RECORDS])[:_SAMPLES]
    matrices = criterion.scaling.matrices(form.system, form.noise_cov, form.starts[0], "free")
    gram = criterion.scaling.standard_gradient(gradient(matrices, sample))[2]
    explained = inverse_root(gram[n:, n:]) @ gram[n:, :n]
    white = inverse_root(form.cov, 0.0) @ form.C
    seen = lyapunov(_FADING * form.F.T, white.T @ white)
    if seen is None or not np.isfinite(gram).all():
        return True
    sizes = np.linalg.eigvals((gram[:n, :n] - explained.T @ explained) @ seen).real
    pairs = (criterion.signals.observed.mean() / data.n_samples) ** 2
    memory = 1 / (1 - (_FADING * spectral_radius(form.F)) ** 2)
    evidence = sizes.min() * pairs * data.n_samples / sample.n_samples
    return bool(evidence < 2.5 * criterion.chance_gain * memory)
