"""`ContinuousLinearModel`: matrices in continuous time, with no parameters behind them."""

from functools import partial
from typing import Any

from statefit.models.greybox import GreyBox
from statefit.models.linear import LinearModel


class ContinuousLinearModel(GreyBox):
    """From the keywords of `LinearModel`, which are read as for `GreyBox(continuous=True)`."""

    def __init__(self, hold: str = "zero", **fields: Any) -> None:
        super().__init__(partial(_constant, fields), {}, continuous=True, hold=hold)

    def replace(self, **changes: Any) -> "ContinuousLinearModel":
        return ContinuousLinearModel(**{"hold": self.hold} | self.fields() | changes)

    def transformed(self, T: Any) -> "ContinuousLinearModel":
        """The same system with the state T x."""
        moved = LinearModel(**self.fields()).transformed(T)
        return ContinuousLinearModel(self.hold, **moved.fields())


def _constant(fields: dict[str, Any], p: Any) -> dict[str, Any]:
    return fields
