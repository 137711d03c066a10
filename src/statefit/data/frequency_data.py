"""`FrequencyData`: a measured frequency response, with its errors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from statefit.data.metadata import HasMetadata, Metadata
from statefit.data.records import default_names
from statefit.errors import DataError
from statefit.numerics.arrays import Array, frozen


class Spectra(NamedTuple):
    """Y = G U + independent errors of these variances. The last axis counts experiments."""

    U: Array
    Y: Array
    variance: Array
    leaks: bool = False
    """Whether each experiment adds a transient, as one that is not periodic does."""

    def at(self, lines: Array | slice) -> "Spectra":
        return Spectra(self.U[lines], self.Y[lines], self.variance[lines], self.leaks)


@dataclass(frozen=True, eq=False, repr=False)
class FrequencyData:
    """A complex response at frequencies in cycles per unit time, such as Hz.

    `value` is (k,), or (k, outputs, inputs). `stderr` is the root mean square of its complex error;
    without it, a `coherence` gives the errors' relative sizes. `dt` is the sampling interval, where
    the response is that of a sampled system.
    """

    frequencies: Array
    value: Array
    stderr: Array | None = None
    _: KW_ONLY
    coherence: Array | None = None
    """(k,) or (k, outputs): the share of each output's power that the inputs explain."""
    noise: Array | None = None
    distortion: Array | None = None
    """Like `stderr`, where periodic signals tell these two causes of it apart."""
    dof: float = math.inf
    """The complex degrees of freedom with which `stderr` was estimated."""
    dt: float | None = None
    output_names: Sequence[str] | None = None
    input_names: Sequence[str] | None = None
    time_unit: str | None = None
    units: Mapping[str, str] = field(default_factory=dict)
    spectra: Spectra | None = None
    """What `frf` measured it from. Fits use these, whose errors are independent."""

    def __post_init__(self) -> None:
        frequencies = _numbers(self.frequencies, "frequencies", float)
        value = _numbers(self.value, "value", complex)
        if frequencies.ndim != 1 or not len(frequencies) or (frequencies < 0).any():
            raise DataError("frequencies must be a list of numbers from 0 on")
        if value.ndim not in (1, 3) or len(value) != len(frequencies) or not value.size:
            raise DataError(
                f"value has shape {value.shape}; give ({len(frequencies)},), or"
                f" ({len(frequencies)}, outputs, inputs), with the frequencies first"
            )
        order = np.argsort(frequencies, kind="stable")
        kept = {"frequencies": frozen(frequencies[order]), "value": frozen(value[order])}
        for name in ("stderr", "noise", "distortion", "coherence"):
            if (given := getattr(self, name)) is not None:
                shape = value.shape[:2] if name == "coherence" else value.shape
                kept[name] = frozen(_sizes(given, name, shape)[order])
        if "stderr" in kept and not kept["stderr"].all():
            raise DataError("stderr must be above zero; leave it out if it is not known")
        if "coherence" in kept and (kept["coherence"] > 1 + 1e-6).any():
            raise DataError("coherence must lie between 0 and 1")
        vars(self).update(kept)
        p, m = self.matrix.shape[1:]
        outputs, inputs = self.output_names, self.input_names
        names: Any = outputs or default_names("y", p), inputs or default_names("u", m)
        known = Metadata(self.dt, names[0], names[1], self.time_unit, self.units).checked(p, m)
        vars(self).update({k: v for k, v in known.keywords().items() if k != "origin"})
        if self.dt and frequencies.max() * self.dt > 0.5 + 1e-9:
            raise DataError(
                f"the frequencies reach {frequencies.max():g}, past half the sampling rate,"
                f" {0.5 / self.dt:g}; they count cycles, not radians, per unit time"
            )

    @property
    def matrix(self) -> Array:
        """`value`, always as (k, outputs, inputs)."""
        return self.value if self.value.ndim == 3 else self.value[:, None, None]

    @property
    def metadata(self) -> Metadata:
        names: Any = self.output_names, self.input_names
        return Metadata(self.dt, names[0], names[1], self.time_unit, self.units)

    def labelled(self, model: HasMetadata) -> Any:
        return model.with_metadata(**self.metadata.keywords())

    def radius(self, level: float = 0.95) -> Array:
        """Of the circle around each `value` that holds the true response with this probability."""
        if self.stderr is None:
            raise DataError("these frequency data have no stderr")
        if not 0 < level < 1:
            raise DataError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
        tail = -math.log1p(-level)
        square = tail if math.isinf(self.dof) else self.dof * math.expm1(tail / self.dof)
        return math.sqrt(square) * self.stderr

    def within(self, band: tuple[float, float] | None) -> "FrequencyData":
        """The frequencies from `band[0]` to `band[1]`."""
        if band is None:
            return self
        ends = np.array(band, ndmin=1)
        if ends.shape != (2,) or ends.dtype.kind not in "iuf" or not 0 <= ends[0] < ends[1]:
            raise DataError(f"band must be (lowest, highest) in cycles per unit time, not {band!r}")
        f = self.frequencies
        if not (lines := (f >= ends[0] * (1 - 1e-9)) & (f <= ends[1] * (1 + 1e-9))).any():
            raise DataError(f"the band {band} misses the frequencies, {f[0]:g} to {f[-1]:g}")
        arrays = {k: v[lines] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays, spectra=self.spectra and self.spectra.at(lines))

    def to_pandas(self) -> Any:
        """A row for each frequency, output and input."""
        import pandas

        shape, keys = self.matrix.shape, (self.frequencies, self.output_names, self.input_names)
        index = pandas.MultiIndex.from_product(keys, names=["frequency", "output", "input"])
        return pandas.DataFrame({k: v.reshape(shape).ravel() for k, v in self.columns()}, index)

    def columns(self) -> list[tuple[str, Array]]:
        """What is known of each entry, as (k, outputs, inputs); the phase is in degrees."""
        G = self.matrix
        found = [("magnitude", np.abs(G)), ("phase", np.degrees(np.unwrap(np.angle(G), axis=0)))]
        for name in ("stderr", "noise", "distortion", "coherence"):
            if (part := getattr(self, name)) is not None:
                found.append((name, np.broadcast_to(part.reshape(*G.shape[:2], -1), G.shape)))
        return found

    def __len__(self) -> int:
        return len(self.frequencies)

    def __repr__(self) -> str:
        f = self.frequencies
        span = f"{len(f)} frequencies from {f[0]:.4g} to {f[-1]:.4g}"
        return f"FrequencyData({span}, {self.metadata.channels()})"


def _numbers(given: Any, name: str, kind: type) -> Array:
    array = np.asarray(given)
    if array.dtype.kind not in ("iufc" if kind is complex else "iuf"):
        raise DataError(f"{name} must be an array of {'' if kind is complex else 'real '}numbers")
    if not np.isfinite(array).all():
        raise DataError(f"{name} holds NaN or infinity; leave those frequencies out")
    return array.astype(kind)


def _sizes(given: Any, name: str, shape: tuple[int, ...]) -> Array:
    array = _numbers(given, name, float)
    if array.shape != shape[: array.ndim] or (array < 0).any():
        raise DataError(f"{name} must have the shape {shape}, and no negative entry")
    return np.broadcast_to(array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape)
