"""From the method that the caller named, if any, to the one that serves a nonlinear model."""

from typing import Any

from statefit.data.records import Data
from statefit.errors import NumericalError
from statefit.models.continuous import ContinuousModel
from statefit.numerics.arrays import Seed
from statefit.states.continuous.continuous_discrete import ContinuousDiscrete
from statefit.states.continuous.step_selection import gridded
from statefit.states.shooting.method import Shooting, can_shoot


def shooting_misses(model: Any, data: Data) -> bool:
    """Whether particles refute `Shooting()`. Only models in discrete time are cheap to ask."""
    from statefit.states.default_method import particles_find_more

    if isinstance(model, ContinuousModel):
        return False
    try:
        return particles_find_more(model, data, Shooting().loglik(model, data))
    except NumericalError:
        return False


def method_for(model: Any, data: Data, method: Any, rng: Seed) -> Any:
    if method is None and can_shoot(model, data) and not shooting_misses(model, data):
        method = Shooting()
    elif method is None:
        from statefit.states.default_method import default_method

        method = default_method(gridded(model, data), data, rng)
    return ContinuousDiscrete(method) if isinstance(model, ContinuousModel) else method
