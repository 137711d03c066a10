"""How a vector x stands for a model."""

from typing import Protocol, TypeVar

from statefit.numerics.arrays import Array
from statefit.optimise.objective import Constraints, Objective

Model_co = TypeVar("Model_co", covariant=True)


class Parametrisation(Protocol[Model_co]):
    """With a likelihood over x, a fit is

    maximise(penalised(likelihood, p.log_prior), p.start, constraints=p.constraints).
    """

    @property
    def start(self) -> Array:
        """The x of the starting model."""

    @property
    def constraints(self) -> Constraints | None:
        """On x; bounds that a transform removes need none."""

    @property
    def log_prior(self) -> Objective | None:
        """Over x, penalties included."""

    def model(self, x: Array) -> Model_co: ...

    def pull_back(self, x: Array, gradient: Array) -> Array:
        """From a gradient by the model's own entries to the gradient by x."""
