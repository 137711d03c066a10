"""Time-series models from parts, as in `Level() + Seasonal(12) + Noise()`.

Each function gives a `GreyBox` that can be added to others, and to your own. With several outputs,
each has its own copy of a component unless that says otherwise. Periods and delays count samples.
"""

from statefit.models.components.constructors import (
    ARIMA,
    Cycle,
    Delay,
    Factors,
    Level,
    Noise,
    Regression,
    Seasonal,
    Trend,
)
from statefit.models.components.sum import Sum

__all__ = [
    "ARIMA",
    "Cycle",
    "Delay",
    "Factors",
    "Level",
    "Noise",
    "Regression",
    "Seasonal",
    "Sum",
    "Trend",
]
