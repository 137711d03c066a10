"""Integration steps that suit the states that the extended Kalman filter finds."""

from typing import TypeVar

import numpy as np

from statefit.data.records import Data
from statefit.errors import ModelError, NumericalError
from statefit.models.continuous import ContinuousModel
from statefit.states.continuous.step_selection import along
from statefit.states.gaussian.filter_smoother import FilterSmoother
from statefit.states.gaussian.linearisation import Taylor
from statefit.states.gaussian.stacked_records import batches

AnyModel = TypeVar("AnyModel")


def gridded(model: AnyModel, data: Data) -> AnyModel:
    """The model on steps that suit the filtered states, unless it has its steps or needs none."""
    if not isinstance(model, ContinuousModel) or model.grid is not None:
        return model
    model, states = along(model, data), []
    try:
        for batch in batches(model, data):
            sweep = FilterSmoother(model.traced_for(data), Taylor(), batch)
            sweep.forward(model.parameters.theta)
            states += np.split(sweep.filtered_mean(), batch.ends[:-1])
    except (ModelError, NumericalError):  # the simulated states must do where no EKF can run
        return model
    at = map(model.positions, data.records)
    return along(model, data, [x[rows] for x, rows in zip(states, at, strict=True)])
