"""What the user asks of a black-box fit, checked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.errors import ModelError
from statefit.states.arguments import check_count
from statefit.states.subspace.projection import WEIGHTINGS

HIGHEST_ORDER = 500


@dataclass(frozen=True)
class Request:
    """What the user settled; None leaves a choice to the data."""

    order: int | None = None
    past: int | None = None
    future: int | None = None
    weighting: Any = None
    feedthrough: bool | None = None
    offsets: bool = True
    feedback: bool | None = None
    same_sample: bool | None = None
    """Whether the inputs answer earlier outputs, and the present one."""
    season: int | None = None
    """The period of a pattern that has been taken out of the outputs."""

    @classmethod
    def of(
        cls,
        order: Any,
        horizon: Any,
        weighting: Any,
        feedthrough: Any,
        offsets: bool,
        feedback: Any,
    ) -> "Request":
        if order is not None and check_count(order, "order") > HIGHEST_ORDER:
            raise ModelError(f"an order of {order:,} is past the limit of {HIGHEST_ORDER}")
        pair = horizon if isinstance(horizon, tuple | list) and len(horizon) == 2 else [horizon] * 2
        past, future = (None if h is None else check_count(h, "horizon") for h in pair)
        if isinstance(weighting, str):
            weighting = {"cva": "cca", "auto": None}.get(weighting.lower(), weighting.lower())
            if weighting not in (None, *WEIGHTINGS):
                raise ModelError(
                    f"weighting must be one of {WEIGHTINGS} or (Wf, Wp), not {weighting!r}"
                )
        elif weighting is not None and None in (past, future):
            raise ModelError("weights of your own have a fixed size; give horizon= with them")
        order, feedthrough = order and int(order), check_choice(feedthrough, "feedthrough")
        feedback = check_choice(feedback, "feedback")
        return cls(order, past, future, weighting, feedthrough, offsets, feedback, feedback)


def check_choice(value: Any, name: str) -> bool | None:
    if value is not None and not isinstance(value, bool | np.bool_):
        raise ModelError(f"{name} must be True, False or None, not {value!r}")
    return None if value is None else bool(value)


def check_focus(focus: str) -> bool:
    """Whether it asks for simulation."""
    if focus not in ("prediction", "simulation"):
        raise ModelError(f"focus must be 'prediction' or 'simulation', not {focus!r}")
    return focus == "simulation"


def check_drifts(drifts: Any, outputs: int, possible: bool) -> int | None:
    """Their number, or None if a test is to decide."""
    if drifts is None:
        return None if possible else 0
    count = outputs * bool(drifts) if isinstance(drifts, bool | np.bool_) else drifts
    if not isinstance(count, int | np.integer) or not 0 <= count <= outputs:
        raise ModelError(f"drifts must be True, False or a number up to {outputs}, not {drifts!r}")
    if count and not possible:
        raise ModelError(
            "a drift is an offset with an unknown first value, so drifts= needs offsets=True, and"
            " initial='integrated' or 'estimated'"
        )
    return int(count)
