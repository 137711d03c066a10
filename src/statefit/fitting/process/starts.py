"""Starting values for one path, from a matched filter over every dead time.

A delay commutes with a causal filter. So with the whitened response z of a trial shape, and the
whitened output e that other paths and first states leave, the best gain at the delay d explains

    (sum of e[t] z[t-d])^2 / (sum of z[t-d]^2, less what those other signals explain)

and one FFT gives these sums for all d (Knapp and Carter, 1976).
"""

from itertools import product

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft

from statefit.fitting.process.likelihood import Likelihood, Values, Whitener, responses
from statefit.models.process import Form
from statefit.numerics.arrays import Array

QUICKEST = 0.05
"""In samples: a shorter time constant looks like none."""
_DRIFTS = (0.05, 1.0)
"""Trial ratios of drift to white noise."""
_RATIOS: dict[int, list[tuple[float, ...]]] = {
    1: [()],
    2: [(0.15,), (0.7,)],
    3: [(0.25, 0.06), (0.7, 0.5)],
}


def trial_shapes(form: Form, samples: int, j: int) -> list[Array]:
    """Rows of `Form.names`. Paths differ a little, so that their free responses do."""
    factor = 1.5 if form.underdamped else 2.5
    times = 0.6 * (1 + 0.03 * j) * factor ** np.arange(np.log(samples) / np.log(factor))
    found = []
    ratios = _RATIOS[max(len(form.lags), 1)]
    if form.underdamped and form.poles == 3:
        ratios = [(0.4,), (3.0,)]
    dampings = (0.15, 0.6) if form.underdamped else (0.0,)
    for time, others, damping in product(times if form.poles else [1.0], ratios, dampings):
        values = dict(zip(form.lags, time * np.array([1.0, *others]), strict=False))
        values |= {"gain": 1.0, "damping": damping}
        found.append(np.array([values.get(name, 0.0) for name in form.names]))
    return found


def scan(
    likelihood: Likelihood, values: Values, j: int, count: int, fitted: bool = False
) -> list[Values]:
    """The best few starts for path j, at different delays, with the other paths as in `values`.

    With `fitted`, the noise is that of `values` and the path's own shape is tried too.
    """
    form, longest = likelihood.form, likelihood.longest
    shapes = trial_shapes(form, longest, j)
    if fitted and values.paths[j, 0]:
        kept = [name not in ("gain", "zero", "dead_time") for name in form.names]
        shapes.append(np.where(kept, values.paths[j], shapes[0]))
    delays = max(longest - 2 * form.order - 4, 1) if form.delay else 1
    noises = [values.noise] if fitted else [values.with_noise(1.0, q).noise for q in _DRIFTS]
    inputs = [one.u[j] for one in likelihood.records]
    trials = [_regressors(form, shape, inputs) for shape in shapes]
    scores, gains, scales = [], [], []
    for noise in noises:
        sums = _Sums(likelihood, values, j, tuple(noise), delays)
        for trial in trials:
            left, gain = sums.regression(trial)
            variance = np.maximum(left, 1e-12 * sums.total + 1e-200) / likelihood.observed
            scores.append(-0.5 * likelihood.observed * np.log(variance) - sums.log_determinant)
            gains.append(gain.astype(np.float32))
            scales.append(variance.astype(np.float32))
    # A periodic input fits at many delays; under a prior that is flat in log(d), the first wins.
    profile, best = np.max(scores, 0) - np.log1p(np.arange(delays)), np.argmax(scores, 0)
    padded = np.pad(profile, 1, constant_values=-np.inf)
    peaks = np.flatnonzero((profile >= padded[:-2]) & (profile > padded[2:]))
    found = []
    for d in peaks[np.argsort(-profile[peaks])[:count]]:
        noise, shape = divmod(best[d], len(shapes))
        gain, row = gains[best[d]][:, d], dict(zip(form.names, shapes[shape], strict=True))
        # Within a sample the likelihood is smooth, and at a whole number it has a kink.
        row["dead_time"] = d + 0.1 * (not form.whole_delay)
        row |= {"gain": gain[0] or 1e-9, "zero": gain[-1] / (gain[0] or 1)}
        sizes = noises[noise] * np.where(np.arange(5) < 3, np.sqrt(scales[best[d]][d]) or 1e-9, 1)
        start = values.with_path(j, np.array([row[name] for name in form.names]))
        found.append(start.with_noise(*sizes))
    return found


def _regressors(form: Form, shape: Array, inputs: list[Array]) -> list[Array]:
    """For each record: the forced response, that of s times the shape for a zero, the free ones."""
    plain = responses(form, tuple(shape), inputs)
    if not form.zeros:
        return plain
    leading = responses(form, tuple(shape + (np.array(form.names) == "zero")), inputs)
    return [np.insert(a, 1, b[0] - a[0], axis=0) for a, b in zip(plain, leading, strict=True)]


class _Sums:
    """What all trial shapes share, for one model of the noise."""

    def __init__(
        self, likelihood: Likelihood, values: Values, j: int, noise: tuple[float, ...], delays: int
    ) -> None:
        self._width, self._delays = 1 + likelihood.form.zeros, delays
        self._records: list[tuple[Whitener, Array, Array, Array, int, Array] | None] = []
        self.total = self.log_determinant = 0.0
        others = [
            likelihood.path(i, tuple(row))
            for i, row in enumerate(values.paths.tolist())
            if i != j and row[0]
        ]
        for record, trend, *own in zip(likelihood.records, likelihood.trends, *others, strict=True):
            seen, times = np.isfinite(record.y), np.arange(len(record.y))
            if not seen.any():
                self._records.append(None)
                continue
            # The filter must be the same at all times, so gaps are bridged and then left out.
            y = np.interp(times, times[seen], record.y[seen])
            white = Whitener(noise, y)
            rows = white(np.concatenate([trend, *own, y[None]])) * seen
            basis = _orthonormal(rows[:-1])
            e = rows[-1] - basis @ rows[-1] @ basis
            size = next_fast_len(len(y) + min(delays, len(y)), real=True)
            spectra = rfft(np.vstack([e, basis]), size)
            self._records.append((white, seen, e, basis, size, spectra))
            self.total += e @ e
            self.log_determinant += white.log_deviations @ seen

    def regression(self, trials: list[Array]) -> tuple[Array, Array]:
        """For each delay, the sum of squares that is left, and the coefficients."""
        w, total = self._width, self.total
        cross, gram = np.zeros((w, self._delays)), np.zeros((w, w, self._delays))
        for record, trial in zip(self._records, trials, strict=True):
            if record is None:
                continue
            white, seen, e, basis, size, spectra = record
            rows, d = white(trial), min(self._delays, len(e))
            z, free = rows[:w], rows[w:] * seen
            free = _orthonormal(free - free @ basis.T @ basis)
            known = np.concatenate([spectra, rfft(free, size)])
            lagged = irfft(known * rfft(z, size).conj()[:, None], size)[:, :, :d]
            squares = z[:, None] * z
            if seen.all():
                energy = squares.cumsum(2)[:, :, ::-1][:, :, :d]
            else:
                energy = irfft(rfft(seen, size) * rfft(squares, size).conj(), size)[:, :, :d]
            explained = free @ e
            cross[:, :d] += lagged[:, 0] - explained @ lagged[:, 1 + len(basis) :]
            gram[:, :, :d] += energy - np.einsum("akd,bkd->abd", lagged[:, 1:], lagged[:, 1:])
            gram[range(w), range(w)] += 1e-9 * (z * z).sum(1)[:, None]
            total -= explained @ explained
        gram[range(w), range(w)] += 1e-200
        if w == 1:
            gains = cross / gram[0]
        else:
            ratio = gram[0, 1] / gram[0, 0]
            second = (cross[1] - ratio * cross[0]) / (gram[1, 1] - ratio * gram[0, 1])
            gains = np.array([cross[0] / gram[0, 0] - ratio * second, second])
        return total - (gains * cross).sum(0), gains


def _orthonormal(rows: Array) -> Array:
    """Rows that span the same, without directions that rounding would decide."""
    rows = rows / (np.sqrt(np.einsum("kt,kt->k", rows, rows))[:, None] + 1e-30)
    if len(rows) < 2:
        return rows
    values, vectors = np.linalg.eigh(rows @ rows.T)
    kept = values > 1e-10
    return (vectors[:, kept] / np.sqrt(values[kept])).T @ rows
