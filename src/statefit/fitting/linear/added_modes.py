"""Starts for a larger model: a smaller fit, with a mode added where its errors point to one."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from statefit.numerics.arrays import Array
from statefit.numerics.factors import inverse_root
from statefit.states.kalman.predictor.innovations import Innovations
from statefit.states.kalman.predictor.likelihood import (
    PredictorRun,
    ScaledSignals,
    with_fitted_starts,
)

_SAMPLES = 1 << 15
_LAGS = 2048
_FREQUENCIES = 256
_REAL_POLES = (0.999, 0.99, 0.96, 0.85, 0.6, 0.2, -0.3, -0.7, -0.93)
_SLOW_PAIRS = (0.998 + 0.005j, 0.99 + 0.003j, 0.99 + 0.04j)
"""Too slow to show as peaks. They also stand for two slow real poles that help only together."""


class Errors:
    """A model's errors on the first part of complete data, and what they correlate with."""

    def __init__(self, signals: ScaledSignals, form: Innovations) -> None:
        self.form, m = form, signals.scaling.m
        form = with_fitted_starts(
            signals, replace(form, starts=np.zeros((len(signals.data.records), len(form.A))))
        )
        inputs, errors = [], []
        for segment in PredictorRun(signals, form).first_pass():
            inputs.append(segment.z[:, :m])
            errors.append(segment.e)
            if sum(map(len, errors)) >= _SAMPLES:
                break
        self.errors = np.concatenate(errors)
        self._colour = np.linalg.cholesky(form.cov)
        white = self.errors @ np.linalg.inv(self._colour).T
        u = np.concatenate(inputs)
        self._white, self._causes = white, np.hstack([white, u @ inverse_root(u.T @ u / len(u)).T])

    @cached_property
    def _correlations(self) -> Array:
        """(lags, outputs, causes): of the errors with what came 1, 2, ... samples earlier."""
        lags = min(len(self._white), _LAGS)
        size = 1 << (len(self._white) + lags).bit_length()
        errors = np.fft.rfft(self._white, size, axis=0)
        causes = np.fft.rfft(self._causes, size, axis=0).conj()
        each = (np.fft.irfft(one[:, None] * causes, size, axis=0)[1 : lags + 1] for one in errors.T)
        return np.stack(list(each), axis=1)

    def with_real_pole(self) -> list[Innovations]:
        """The most promising first."""
        return self._with_each(np.array(_REAL_POLES))

    def with_pole_pair(self) -> list[Innovations]:
        """At the peaks of the correlations' spectrum, and slow; the most promising first."""
        poles, near = list(_SLOW_PAIRS), self._correlations[:_FREQUENCIES]
        for radius, count in ((0.97, 2), (0.85, 2), (0.6, 1)):
            faded = near * radius ** np.arange(len(near))[:, None, None]
            size = np.linalg.norm(np.fft.rfft(faded, _FREQUENCIES, axis=0), 2, axis=(1, 2))
            peaks = 1 + np.flatnonzero((size[1:-1] >= size[:-2]) & (size[1:-1] >= size[2:]))
            highest = peaks[np.argsort(-size[peaks])[:count]]
            poles += list(radius * np.exp(2j * np.pi * highest / _FREQUENCIES))
        return self._with_each(np.array(poles))

    def _with_each(self, poles: Array) -> list[Innovations]:
        """Each mode shows in the direction in which it would explain most of the errors."""
        responses = poles.conj()[:, None] ** np.arange(len(self._correlations))
        responses *= np.sqrt(1 - abs(poles[:, None]) ** 2)
        directions, sizes, _ = np.linalg.svd(np.tensordot(responses, self._correlations, 1))
        forms = []
        for i in np.argsort(-sizes[:, 0]):
            pole, shape, states = poles[i], directions[i, :, 0], 2 if poles[i].imag else 1
            A = np.array([[pole.real, -pole.imag], [pole.imag, pole.real]])[:states, :states]
            C = np.column_stack([shape.real, -shape.imag])[:, :states]
            forms.append(self.form.with_states(A, self._colour @ C))
        return forms

    @property
    def wander(self) -> float:
        """How far the errors' running sum strays: the KPSS statistic, 1/6 for white noise."""
        walk = (self._white - self._white.mean(0)).cumsum(0) / len(self._white)
        return float(np.linalg.eigvalsh(walk.T @ walk)[-1])

    @property
    def persistence(self) -> Array:
        """For each output, how many samples carry the information of one independent error."""
        errors, count = self.errors - self.errors.mean(0), len(self.errors)
        sums = np.fft.irfft(abs(np.fft.rfft(errors, 2 * count, axis=0)) ** 2, axis=0)
        return 1 + 2 * ((sums[1 : count // 20 + 1] / (sums[0] + 1e-300)) ** 2).sum(0)

    def with_drift(self) -> Innovations:
        form, n = self.form, len(self.form.A)
        # A new drift must show in a direction that the others do not cover.
        covered = np.linalg.qr(np.linalg.solve(self._colour, form.C[:, n - form.drifts :]))[0]
        walk = (self._white - self._white.mean(0)).cumsum(0)
        walk -= walk @ covered @ covered.T
        shape = np.linalg.eigh(walk.T @ walk)[1][:, -1:]
        gain = 0.01 * np.linalg.solve(self._colour.T, shape).T
        return form.with_states(np.eye(1), self._colour @ shape, gain, drifts=1)
