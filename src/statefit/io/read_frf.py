"""`read_frf`: an analyser's table of one frequency response."""

from typing import Any

import numpy as np

from statefit.data.frequency_data import FrequencyData
from statefit.errors import DataError
from statefit.io.read import read

Column = str | int | None


def read_frf(
    path: Any,
    frequency: str | int = 1,
    *,
    real: Column = None,
    imag: Column = None,
    magnitude: Column = None,
    decibels: Column = None,
    degrees: Column = None,
    radians: Column = None,
    stderr: Column = None,
    coherence: Column = None,
    dt: float | None = None,
    **options: Any,
) -> FrequencyData:
    """Each keyword names the column that holds that quantity, or gives its number from 1.

    The response is `real` and `imag`; or `magnitude` or `decibels`, with `degrees` or `radians`.
    Frequencies count cycles per unit time. The other options are those of `read`.
    """
    parts = {"real": real, "imag": imag, "magnitude": magnitude, "decibels": decibels}
    parts |= {"degrees": degrees, "radians": radians}
    given = {name: column for name, column in parts.items() if column is not None}
    polar = [
        [size, angle] for size in ("magnitude", "decibels") for angle in ("degrees", "radians")
    ]
    if list(given) not in [["real", "imag"], *polar]:
        raise DataError(
            "say which columns hold the response: real= and imag=, or else magnitude= or decibels="
            " with degrees= or radians="
        )
    errors = {"stderr": stderr, "coherence": coherence, "frequency": frequency}
    given |= {name: column for name, column in errors.items() if column is not None}
    table = read(path, list(given.values()), by=[], **options)
    rows = np.concatenate([record.read()[0] for record in table.records])
    found = dict(zip(given, rows[np.isfinite(rows).all(1)].T, strict=True))
    if real is not None:
        value = found["real"] + 1j * found["imag"]
    else:
        size = found["magnitude"] if decibels is None else 10 ** (found["decibels"] / 20)
        if (size < 0).any():
            raise DataError(
                "the magnitudes include negative ones; if they are in dB, use decibels="
            )
        value = size * np.exp(
            1j * (found["radians"] if degrees is None else np.radians(found["degrees"]))
        )
    return FrequencyData(
        found["frequency"], value, found.get("stderr"), coherence=found.get("coherence"), dt=dt
    )
