"""The effects of inputs: coefficients as states, and a delayed input."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.errors import DataError
from statefit.models import transitions
from statefit.models.components.block import Block, check_size
from statefit.models.components.component import Channels, PerOutput, Values, place_of
from statefit.models.components.series import Series, lagged, regress
from statefit.models.constraints import Free, Positive
from statefit.numerics.arrays import Array


@dataclass(frozen=True)
class Regression(PerOutput):
    """u[t]' b[t], where b is diffuse, and constant or a random walk."""

    columns: tuple[str | int, ...] | None = None
    evolving: bool = False
    kind = "regression"

    @property
    def inputs(self) -> tuple[str | int, ...]:
        return self.columns or (0,)

    @property
    def varies(self) -> bool:
        return True

    def _places(self, channels: Channels) -> list[int]:
        if not (self.columns or channels.inputs):
            raise DataError("a Regression needs inputs; pass them as Data(y, u)")
        return [place_of(one, channels.inputs, "input") for one in self.columns or channels.inputs]

    def own_parameters(self, channels: Channels) -> dict[str, Free]:
        check_size(count := len(self._places(channels)))
        return {"variance": Positive(np.full(count, 0.01))} if self.evolving else {}

    def own_block(self, p: Values, u: Array, channels: Channels) -> Block:
        places = self._places(channels)
        block, diagonal = Block.zeros(len(places), len(u), 1), (range(len(places)),) * 2
        block.A[diagonal], block.Q[diagonal], block.C[0] = 1.0, p.get("variance", 0.0), u[places]
        block.names = [channels.inputs[i] for i in places]
        return block

    def label(self, word: str) -> str:
        return super().label(word) if word == "variance" else word

    def starts(self, series: list[Series], channels: Channels) -> dict[str, Any]:
        sizes = np.mean(series[0].u[:, self._places(channels)] ** 2, axis=0)
        each = np.outer([one.variance for one in series], 0.01 / np.where(sizes, sizes, 1.0))
        return {"variance": each if len(series) > 1 else each[0]}


@dataclass(frozen=True)
class Delay(PerOutput):
    """gain u[t - samples]. The inputs before the record are diffuse."""

    column: str | int
    samples: int
    kind = "delay"

    @property
    def inputs(self) -> tuple[str | int, ...]:
        return (self.column,)

    def own_parameters(self, channels: Channels) -> dict[str, Free]:
        return {"gain": Free(1.0)}

    def own_block(self, p: Values, u: Array, channels: Channels) -> Block:
        block = Block.zeros(self.samples, len(u), 1)
        block.A[:], block.C[0, -1] = transitions.delay_line(self.samples), 1.0
        block.B[0, place_of(self.column, channels.inputs, "input")] = p["gain"]
        return block

    def starts(self, series: list[Series], channels: Channels) -> dict[str, Any]:
        column, gains = place_of(self.column, channels.inputs, "input"), []
        for one in series:
            y, u = map(one.differenced, (one.y, lagged(one.u[:, column], [self.samples])))
            seen = np.isfinite(y)
            gains.append(regress(y[seen], u[seen] - u.mean())[0][0])
        return {"gain": gains if gains[1:] else gains[0]}
