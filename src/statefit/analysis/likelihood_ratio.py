"""The likelihood-ratio test between a model and a special case of it."""

from dataclasses import dataclass

import numpy as np

from statefit.analysis.refitting import at_maximum
from statefit.data.records import Data
from statefit.errors import DataError, ModelError, warn
from statefit.fitting.fit import Fit
from statefit.models.constraints import Fixed
from statefit.models.parameters import Parametric


@dataclass(frozen=True)
class LikelihoodRatio:
    statistic: float
    """Twice the gain in log-likelihood."""
    dof: int
    p_value: float
    """The chance of such a gain if the smaller model is true."""
    on_bound: tuple[str, ...] = ()
    """Parameters that the smaller model holds on a bound of the larger one."""


def likelihood_ratio(restricted: Fit, full: Fit) -> LikelihoodRatio:
    """Test a fit against that of a larger model, of which it must be a special case.

    Where the restriction holds a parameter on its bound, as with a variance of zero, the statistic
    follows an even mixture of two chi-squares (Self and Liang), and the p-value does too. With
    several such parameters that p-value is an upper bound.
    """
    from scipy.special import chdtrc

    restricted, full = at_maximum(restricted), at_maximum(full)
    dof = full.n_params - restricted.n_params
    if dof < 1:
        raise ModelError(
            f"the first fit has {restricted.n_params} parameters and the second {full.n_params};"
            " give the smaller model first, or compare models that are not nested by their aic"
        )
    if restricted.n_observed != full.n_observed or not same_outputs(restricted.data, full.data):
        raise DataError("the two fits are of different outputs; fit both models to the same data")
    if is_diffuse(restricted) != is_diffuse(full):
        raise ModelError(
            "only one of the fits has a diffuse start, so their likelihoods are on different"
            " scales; give both the same kind of P0"
        )
    orders = [
        getattr(fit, "order", None) or getattr(fit.model, "order", 0) for fit in (restricted, full)
    ]
    if orders[0] != orders[1] and is_diffuse(full):
        raise ModelError(
            "diffuse likelihoods do not compare across numbers of states; state the smaller model"
            " with the same states and Fixed parameters, or give P0 as a matrix"
        )
    if orders[0] != orders[1] and not isinstance(full.model, Parametric):
        warn(
            "between black-box orders the statistic is not chi-square, because the extra poles mean"
            " nothing under the smaller model; the p-value is too small, so compare bic instead"
        )
    gain = full.loglik - restricted.loglik
    if gain < -0.01:
        raise ModelError(
            f"the larger model's log-likelihood is {-gain:.3g} below the smaller one's, so it is"
            " not at its maximum or does not contain the other; refit it from the other's values"
        )
    if not (restricted.converged and full.converged):
        warn("a fit in this likelihood-ratio test has not converged, so the p-value may be wrong")
    statistic, on_bound = max(2 * gain, 0.0), _held_on_bounds(restricted, full)
    p_value = float(chdtrc(dof, statistic))
    if on_bound:
        fewer = float(chdtrc(dof - 1, statistic)) if dof > 1 else float(statistic == 0)
        p_value = 0.5 * (p_value + fewer)
    return LikelihoodRatio(statistic, dof, p_value, on_bound)


def is_diffuse(fit: Fit) -> bool:
    return str(getattr(fit.model, "P0", "")) == "diffuse"


def same_outputs(ours: Data | None, theirs: Data | None) -> bool:
    if ours is None or theirs is None or ours is theirs:
        return True
    heads = (sorted(r.read(0, 1 << 16)[0].tobytes() for r in d.records) for d in (ours, theirs))
    return next(heads) == next(heads)


def _held_on_bounds(restricted: Fit, full: Fit) -> tuple[str, ...]:
    if not (isinstance(restricted.model, Parametric) and isinstance(full.model, Parametric)):
        return ()
    held, free = restricted.model.parameters, full.model.parameters
    return tuple(
        name
        for name, one in held.items()
        if isinstance(one, Fixed)
        and name in free
        and one.value.shape == free[name].value.shape
        and np.any((one.value == free[name].low) | (one.value == free[name].high))
    )
