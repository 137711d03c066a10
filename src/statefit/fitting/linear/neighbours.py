"""Starts for a nearby structure: a fitted form with a mode or a drift added, or states removed."""

from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.fft import next_fast_len
from scipy.linalg import schur, solve_sylvester

from statefit.fitting.linear.gaps import with_outputs
from statefit.numerics.arrays import Array
from statefit.numerics.factors import inverse_root
from statefit.numerics.gramians import Gramian
from statefit.states.kalman.predictor.innovations import Innovations
from statefit.states.kalman.predictor.likelihood import (
    PredictorRun,
    ScaledSignals,
    with_fitted_starts,
)
from statefit.states.kalman.smoother import expected_outputs

_SAMPLES = 1 << 14
_RECORDS = 40
_LAGS = 2048
_FREQUENCIES = 256
_REAL_POLES = (0.999, 0.99, 0.96, 0.85, 0.6, 0.2, -0.3, -0.7, -0.93)
_SLOW_PAIRS = (0.998 + 0.005j, 0.99 + 0.003j, 0.99 + 0.04j)
"""Too slow to show as peaks. They also stand for two slow real poles that help only together."""


class Neighbours:
    """From a form's states and errors on the first part of complete data."""

    def __init__(self, signals: ScaledSignals, form: Innovations) -> None:
        self.form, (n, m, _) = form, form.sizes
        unstarted = replace(form, starts=np.zeros((len(signals.data.records), n)))
        segments = []
        for segment in PredictorRun(signals, with_fitted_starts(signals, unstarted)).first_pass():
            segments.append((segment.z[:, :m], segment.x[:-1, : form.order], segment.e))
            if sum(len(part[0]) for part in segments) >= _SAMPLES:
                break
        self._u, self.states, self.errors = map(np.concatenate, zip(*segments, strict=True))
        self._colour = np.linalg.cholesky(form.cov)
        self._white = self.errors @ np.linalg.inv(self._colour).T

    @classmethod
    def on(cls, signals: ScaledSignals, form: Innovations) -> Self:
        """Gaps are filled by their expected values, which keeps the score as it is (Fisher)."""
        data = signals.data
        if signals.complete and len(data.records) <= _RECORDS:
            return cls(signals, form)
        data = data.with_records(data.records[:_RECORDS])[:_SAMPLES]
        if not signals.complete:
            scaling, n = signals.scaling, len(form.A)
            matrices = scaling.matrices(form.system, form.noise_cov, np.zeros(n), "free")
            data = with_outputs(data, expected_outputs(matrices, data))
        return cls(ScaledSignals(data, signals.scaling), form)

    def truncated(self, order: int) -> Innovations:
        """With the states that add most to the predictions (balanced truncation, Moore 1981)."""
        form, n, mean = self.form, self.form.order, self.states.mean(0)
        seen = np.linalg.solve(self._colour, form.C)
        shown = _square_root(Gramian(form.F, seen.T @ seen, len(self.states)).value[:n, :n])
        reached = _square_root((self.states - mean).T @ (self.states - mean))
        left, sizes, right = np.linalg.svd(shown @ reached.T)
        scale = 1 / np.sqrt(np.maximum(sizes[:order], 1e-12 * sizes[0] + 1e-300))[:, None]
        rows, columns = scale * left.T[:order] @ shown, (scale * right[:order] @ reached).T
        # Counted from its mean, a state that is dropped takes no part of the offsets with it.
        theta, constant = form.theta.copy(), -len(form.cov) - 1
        theta[:, constant] += theta[:, :n] @ mean
        theta[:n, constant] -= mean
        return replace(form, theta=theta).projected(rows, columns)

    @cached_property
    def _correlations(self) -> Array:
        """(lags, outputs, causes): of the errors with errors and inputs at lags 1, 2, ..."""
        u, lags = self._u, min(len(self._white), _LAGS)
        size = next_fast_len(len(u) + lags + 1, real=True)
        both = np.hstack([self._white, u @ inverse_root(u.T @ u / len(u)).T])
        spectra = np.fft.rfft(both.T, size)
        products = spectra[: len(self._colour), None] * spectra.conj()
        return np.fft.irfft(products, size)[:, :, 1 : lags + 1].transpose(2, 0, 1)

    def with_real_pole(self, count: int) -> list[Innovations]:
        """The most promising first."""
        return self._with_each(np.array(_REAL_POLES), count)

    def with_pole_pair(self, count: int) -> list[Innovations]:
        """At the peaks of the correlations' spectrum, and slow; the most promising first."""
        poles, near = list(_SLOW_PAIRS), self._correlations[:_FREQUENCIES]
        for radius, most in ((0.97, 2), (0.85, 2), (0.6, 1)):
            faded = near * radius ** np.arange(len(near))[:, None, None]
            size = np.linalg.norm(np.fft.rfft(faded, _FREQUENCIES, axis=0), axis=(1, 2))
            peaks = 1 + np.flatnonzero((size[1:-1] >= size[:-2]) & (size[1:-1] >= size[2:]))
            highest = peaks[np.argsort(-size[peaks])[:most]]
            poles += list(radius * np.exp(2j * np.pi * highest / _FREQUENCIES))
        return self._with_each(np.array(poles), count)

    def _with_each(self, poles: Array, count: int) -> list[Innovations]:
        """Ranked by the score for a mode at each pole, shown in its best direction."""
        responses = np.vander(poles.conj(), len(self._correlations), increasing=True)
        responses *= np.sqrt(1 - abs(poles[:, None]) ** 2)
        directions, sizes, _ = np.linalg.svd(np.tensordot(responses, self._correlations, 1))
        forms = []
        for i in np.argsort(-sizes[:, 0])[:count]:
            pole, shape, states = poles[i], directions[i, :, 0], 2 if poles[i].imag else 1
            A = np.array([[pole.real, -pole.imag], [pole.imag, pole.real]])[:states, :states]
            C = np.column_stack([shape.real, -shape.imag])[:, :states]
            forms.append(self.form.with_states(A, self._colour @ C))
        return forms

    @property
    def kpss(self) -> float:
        """How far the errors' running sum strays, at most: 1/6 on average for white noise."""
        walk = (self._white - self._white.mean(0)).cumsum(0) / len(self._white)
        return float(np.linalg.eigvalsh(walk.T @ walk)[-1])

    @property
    def correlation_time(self) -> Array:
        """For each output, how many samples carry the information of one independent error."""
        errors, count = self.errors - self.errors.mean(0), len(self.errors)
        sums = np.fft.irfft(abs(np.fft.rfft(errors, 2 * count, axis=0)) ** 2, axis=0)
        return 1 + 2 * ((sums[1 : count // 20 + 1] / (sums[0] + 1e-300)) ** 2).sum(0)

    def with_slow_modes_as_drifts(self, count: int) -> Innovations | None:
        """Parted from the other modes and from the inputs; None if that would split a pair."""
        form, n = self.form, self.form.order
        distances = np.sort(abs(1 - np.linalg.eigvals(form.plant)))
        middle = distances[count - 1 : count + 1].mean()
        if not middle > 1.01 * distances[count - 1]:
            return None
        T, basis, slow = schur(form.plant, sort=lambda re, im: abs(complex(1 - re, im)) < middle)
        coupling = solve_sylvester(T[:slow, :slow], -T[slow:, slow:], T[:slow, slow:])
        right, left = basis[:, :slow], basis.T[:slow] + coupling @ basis.T[slow:]
        rest = form.projected(basis.T[slow:], basis[:, slow:] - right @ coupling)
        return rest.with_states(np.eye(slow), form.C[:, :n] @ right, left @ form.K[:n], drifts=slow)

    def with_drift(self) -> Innovations:
        """In the direction in which the errors stray most, of those that no drift covers yet."""
        form = self.form
        shown = form.C[:, form.order : form.order + form.drifts]
        open_ = np.linalg.qr(np.linalg.solve(self._colour, shown), "complete")[0][:, form.drifts :]
        walk = (self._white - self._white.mean(0)).cumsum(0) @ open_
        shape = open_ @ np.linalg.eigh(walk.T @ walk)[1][:, -1:]
        gain = len(walk) ** -0.5 * np.linalg.solve(self._colour.T, shape).T
        return form.with_states(np.eye(1), self._colour @ shape, gain, drifts=1)


def _square_root(gram: Array) -> Array:
    values, vectors = np.linalg.eigh(gram)
    return (vectors * np.sqrt(np.maximum(values, 0.0))).T
