"""From the types of an earlier format to those of today.

Whoever renames, removes or reinterprets a saved class or field adds a step here. A new field with
a default needs none. Steps see decoded values, the innermost first.
"""

import datetime
from dataclasses import replace
from typing import Any

from statefit.data import timing
from statefit.data.records import Record
from statefit.optimise.result import Status


def from_format_1(kind: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of the class and its fields, without leading underscores."""
    if kind == "LinearModel" and fields["dt"] == 1:
        # This stood for an interval that was not stated. A fit takes a stated one from its data.
        fields["dt"] = None
    if kind == "Data" and (origin := _origin(fields["records"][0])) is not None:
        # Each record counted from its own first date. The fit belongs to those times, so they stay.
        fields["records"] = tuple(replace(record, origin=origin) for record in fields["records"])
        fields["time_unit"] = "s"
    if kind.endswith("Fit"):
        fields["status"] = _status(fields.pop("converged"), fields["message"])
        # Its criteria used this likelihood also where states were diffuse.
        fields["information_terms"] = fields["loglik"], fields["n_params"]
    return kind, fields


def _status(converged: bool, message: str) -> Status:
    if converged:
        return Status.CONVERGED
    if message.startswith("interrupted"):
        return Status.INTERRUPTED
    return Status.MAX_ITER if "max_iter" in message else Status.STALLED


def _origin(record: Record) -> timing.Origin | None:
    dates = timing.as_dates(record.index)
    if record.time is None or not timing.is_dated(dates):
        return None
    return dates[0] - datetime.timedelta(seconds=float(record.time[0]))
