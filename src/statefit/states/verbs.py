"""What can be asked of any model. Each function checks its arguments and hands over to a method."""

from typing import Any, Protocol

import numpy as np

from statefit.data.records import Data, as_data
from statefit.errors import ModelError
from statefit.models.matrices import is_linear
from statefit.numerics.arrays import Seed
from statefit.states.kalman.method import Kalman
from statefit.states.results import PerRecord, Prediction, States


class Method(Protocol):
    """A way to do inference. Lists have one item per record."""

    def loglik(self, model: Any, data: Data, rng: Seed = None) -> float: ...

    def score(self, model: Any, data: Data, rng: Seed = None) -> dict[str, Any]: ...

    def filter(self, model: Any, data: Data, rng: Seed = None) -> list[States]: ...

    def smooth(self, model: Any, data: Data, rng: Seed = None) -> list[States]: ...

    def predict(self, model: Any, data: Data, steps: int, rng: Seed = None) -> list[Prediction]:
        """Each output, observed or not, given those at least `steps` samples before it."""


_KALMAN = Kalman()


def check_model(model: Any) -> None:
    if not is_linear(model) and not hasattr(model, "with_params"):
        advice = "pass fit.model" if hasattr(model, "model") else "the model comes before the data"
        raise ModelError(f"expected a model, not {type(model).__name__}; {advice}")


def check_method(model: Any, method: Any) -> None:
    check_model(model)
    if method is None:
        return
    if isinstance(method, type) or not hasattr(method, "loglik"):
        raise ModelError(f"method must be a value such as EKF() or FFBSi(), not {method!r}")
    if is_linear(model) and not isinstance(method, Kalman):
        raise ModelError("the Kalman filter is exact for a linear model; leave out method=")


def choose_method(model: Any, data: Data, method: Method | None, rng: Seed) -> Method:
    check_method(model, method)
    if is_linear(model):
        return method or _KALMAN
    from statefit.states.nonlinear_method import method_for

    return method_for(model, data, method, rng)


def gather(data: Data, results: list[Any]) -> Any:
    """One result for one record; a `PerRecord` list if the data came as a list."""
    return PerRecord(results) if data.several else results[0]


def check_count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ModelError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def loglik(model: Any, data: Any, method: Method | None = None, rng: Seed = None) -> float:
    """The log-likelihood of what was observed, constants included, summed over records."""
    data = as_data(data)
    return choose_method(model, data, method, rng).loglik(model, data, rng)


def score(model: Any, data: Any, method: Method | None = None, rng: Seed = None) -> dict[str, Any]:
    """The gradient of the log-likelihood by parameter name, in the user's units.

    For a `LinearModel` the names are its matrices'. A symmetric change E of a covariance changes
    the log-likelihood by `sum(score * E)`.
    """
    data = as_data(data)
    return choose_method(model, data, method, rng).score(model, data, rng)


def filter(model: Any, data: Any, method: Method | None = None, rng: Seed = None) -> Any:
    """The law of each x[t] given y[0], ..., y[t], as `States`."""
    data = as_data(data)
    return gather(data, choose_method(model, data, method, rng).filter(model, data, rng))


def smooth(model: Any, data: Any, method: Method | None = None, rng: Seed = None) -> Any:
    """The law of each x[t] given the whole record, as `States`."""
    data = as_data(data)
    return gather(data, choose_method(model, data, method, rng).smooth(model, data, rng))


def predict(
    model: Any, data: Any, steps: int = 1, method: Method | None = None, rng: Seed = None
) -> Any:
    """The law of each y[t] given the outputs up to t - steps and all inputs, as a `Prediction`."""
    data, steps = as_data(data), check_count(steps, "steps")
    return gather(data, choose_method(model, data, method, rng).predict(model, data, steps, rng))
