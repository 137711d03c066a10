"""Checks of the arguments that methods and verbs share."""

import numpy as np

from statefit.errors import ModelError


def check_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ModelError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)
