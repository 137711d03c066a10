"""The `initial=` choice that `em`, `newton` and `identify` share."""

from statefit.data.records import Data
from statefit.data.summary import observed_values
from statefit.errors import ModelError
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array

INITIAL_STATES = ("integrated", "estimated", "shared", "stationary", "diffuse", "given")


def choose_initial(
    initial: str | None, data: Data, order: int, default: str, model: LinearModel | None = None
) -> str:
    """One of `INITIAL_STATES`: the user's choice, checked, or else the estimator's `default`."""
    records = len(data.records)
    if initial is None:
        # Fitted to many records, first states bias the fit; integrated out, they use up short ones.
        costly = default == "estimated" or 20 * records * order > observed_values(data)
        return "shared" if costly and records > max(30, 5 * order) else default
    if not isinstance(initial, str) or initial not in INITIAL_STATES:
        raise ModelError(f"initial must be one of {INITIAL_STATES}, not {initial!r}")
    if initial == "shared" and records <= order:
        raise ModelError(
            f"initial='shared' estimates P0, which needs more records than the {order} states;"
            f" with {records} the likelihood has no maximum. Use initial='estimated'"
        )
    if initial == "given":
        if model is None:
            raise ModelError(
                "initial='given' needs a model to take x0 and P0 from; use newton or em"
            )
        start = model.initial_state
        if start.is_diffuse and len(start.unknown) < model.order:
            raise ModelError(
                "initial='given' needs one kind of start for all states; state a model with some"
                " diffuse states as a GreyBox"
            )
        return initial if start.is_given else start.keywords()["P0"]
    return initial


def shared_distribution(starts: Array, spread: Array) -> tuple[Array, Array]:
    """A first x0 and P0, from each record's fitted start and a covariance that keeps P0 regular."""
    x0 = starts.mean(0)
    return x0, (starts - x0).T @ (starts - x0) / len(starts) + spread
