"""`newton`, for every kind of model."""

from typing import Any

from statefit.data.records import as_data
from statefit.fitting.fit import Fit
from statefit.fitting.leading_gaps import from_first_measurement, starts_diffuse
from statefit.models.linear import LinearModel
from statefit.models.protocols import is_linear
from statefit.numerics.arrays import Seed
from statefit.states.protocols import Method
from statefit.states.verbs import check_method


def newton(
    model: Any, data: Any, method: Method | None = None, rng: Seed = None, **options: Any
) -> Fit:
    """Maximise the likelihood by Newton's method, starting from `model`.

    Every model takes `max_iter`, `tol` (the gain in log-likelihood that is not worth another step),
    `focus` and `progress`. A `LinearModel` has all its entries free, and also takes `initial`,
    `feedthrough`, `offsets`, `stable`, `fixed`, `diagonal`, `correlated`, `local` and `executor`;
    see `em` and `identify`. Other models have their named parameters free.
    """
    data = as_data(data)
    check_method(model, method)
    P0 = model.matrices(data).P0 if is_linear(model) else None
    data, left_out = from_first_measurement(data, starts_diffuse(P0, options.get("initial")))
    if isinstance(model, LinearModel):
        from statefit.fitting.linear.refine import refine

        return refine(model, data, **options).noting(left_out)
    from statefit.fitting.parametric import fit_parameters

    return fit_parameters(model, data, method, rng=rng, **options).noting(left_out)
