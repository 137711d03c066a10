"""Samples before a record's first measurement, which mislead a fit from a diffuse start.

A flat prior on x[0] makes each of them add -log|det A| to the log-likelihood, and so draws the
poles to zero. The state is as unknown at the first measurement as before it, so nothing is lost
with them.
"""

import numpy as np

from statefit.data.records import Data, Record

_HARMLESS = 2
"""Samples that move an estimate by about as little as any other two would."""
_STRETCH = 4096


def starts_diffuse(P0: object, initial: object = None) -> bool:
    """For a model's P0, and an estimator's `initial=`."""
    law = P0 if initial is None or (isinstance(initial, str) and initial == "given") else initial
    return isinstance(law, str) and law == "diffuse"


def from_first_measurement(data: Data, diffuse: bool) -> tuple[Data, tuple[str, ...]]:
    """The data to fit, and a note if that is not all of them."""
    firsts = list(map(_first_measured, data.records)) if diffuse else [0]
    if max(firsts) <= _HARMLESS:
        return data, ()
    pairs = zip(data.records, firsts, strict=True)
    records = [record.sliced(slice(first, None), data.dt or 1.0) for record, first in pairs]
    note = (
        f"the diffuse start is at the first measurement, so fit.data lacks {sum(firsts)} samples"
        " before it"
    )
    return data.with_records(records), (note,)


def _first_measured(record: Record) -> int:
    for start in range(0, len(record), _STRETCH):
        measured = ~np.isnan(record.read(start, start + _STRETCH)[0]).all(1)
        if measured.any():
            return start + int(measured.argmax())
    return 0
