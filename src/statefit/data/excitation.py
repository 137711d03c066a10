"""Inputs for the next experiment. Both repeat exactly, which `frf` finds and uses."""

from typing import Any

import numpy as np

from statefit.errors import DataError
from statefit.numerics.arrays import Array, Seed
from statefit.numerics.seeds import generator_of

_LONGEST = 10**8
_CLIPPINGS = 100


def _check(amplitude: float, **counts: Any) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
            raise DataError(f"{name} must be a whole number from 1 on, not {count!r}")
    if np.prod([float(count) for count in counts.values()]) > _LONGEST:
        raise DataError(f"the signal is past the limit of {_LONGEST:,} values")
    if not 0 < amplitude < np.inf:
        raise DataError(f"amplitude must be above zero, not {amplitude!r}")


def prbs(
    samples: int, hold: int = 1, amplitude: float = 1.0, *, inputs: int = 1, rng: Seed = 0
) -> Array:
    """A maximum-length binary sequence of +-`amplitude`, which switches only every `hold` samples.

    It is the shortest that fills `samples`. Its power is even up to about 0.4 / `hold` cycles per
    sample. Several `inputs` get the same sequence at even shifts, which leaves them uncorrelated.
    The shape is (samples,), or (samples, inputs).
    """
    from scipy.signal import max_len_seq

    _check(amplitude, samples=samples, inputs=inputs)
    _check(amplitude, hold=hold)
    steps = -(-samples // hold)
    bits = max(int(max(steps, inputs)).bit_length(), 2)
    sequence = max_len_seq(bits)[0]
    shifts = generator_of(rng).integers(len(sequence)) + len(sequence) * np.arange(inputs) // inputs
    levels = sequence[(np.arange(samples)[:, None] // hold + shifts) % len(sequence)]
    signal = amplitude * (2.0 * levels - 1)
    return signal[:, 0] if inputs == 1 else signal


def multisine(
    period: int,
    band: tuple[float, float] | None = None,
    dt: float = 1.0,
    amplitude: float = 1.0,
    *,
    periods: int = 1,
    odd: bool = False,
    inputs: int = 1,
    rng: Seed = 0,
) -> Array:
    """Equal sines at each multiple of 1 / (`period` dt) within `band`, with the peak `amplitude`.

    The phases start random, and are then tuned for a low peak by clipping (Van der Ouderaa,
    Schoukens and Renneboog, 1988). `odd` leaves out even multiples, where nonlinear distortion then
    shows. Several `inputs` take the frequencies in turn. The shape is as for `prbs`.
    """
    _check(amplitude, period=period, periods=periods, inputs=inputs)
    if not 0 < dt < np.inf:
        raise DataError(f"dt must be above zero, not {dt!r}")
    if band is not None and (np.shape(band) != (2,) or not 0 <= band[0] <= band[1] <= 0.5 / dt):
        raise DataError(f"band must be (lowest, highest), from 0 to {0.5 / dt:g}, not {band!r}")
    low, high = np.multiply(band or (0, 0.5 / dt), period * dt)
    lines = np.arange(1, (period + 1) // 2, 1 + odd)
    lines = lines[(lines >= low - 1e-9) & (lines <= high + 1e-9)]
    if len(lines) < inputs:
        raise DataError("the band holds too few frequencies; widen it, or lengthen the period")
    excited = np.zeros((period // 2 + 1, inputs))
    excited[lines, np.arange(len(lines)) % inputs] = 1.0
    phases = generator_of(rng).uniform(0, 2 * np.pi, excited.shape)
    best, least = np.zeros((period, inputs)), np.full(inputs, np.inf)
    for _ in range(min(_CLIPPINGS, 1 + 10**7 // best.size)):
        signal = np.fft.irfft(excited * np.exp(1j * phases), period, axis=0)
        peaks = np.abs(signal).max(0)
        best, least = np.where(peaks < least, signal, best), np.minimum(peaks, least)
        phases = np.angle(np.fft.rfft(np.clip(signal, -0.8 * peaks, 0.8 * peaks), axis=0))
    signal = np.tile(amplitude * best / least, (periods, 1))
    return signal[:, 0] if inputs == 1 else signal
