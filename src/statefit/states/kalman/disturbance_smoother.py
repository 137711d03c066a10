"""The noise of a linear model given the data, by the smoother of a model that remembers it."""

from dataclasses import replace

import numpy as np

from statefit.data.records import Data
from statefit.models.initial_state import InitialState
from statefit.models.matrices import Matrices
from statefit.numerics.arrays import Array, frozen
from statefit.states.kalman.plan import plan
from statefit.states.kalman.sampling import of_records
from statefit.states.kalman.simulation import fitted_starts
from statefit.states.kalman.smoother import smooth


def smoothed_noise(matrices: Matrices, data: Data) -> list[tuple[Array, Array]]:
    """Of each record, the means (N, n + p) and covariances of the noise [w; v] given all of it.

    The noise that is not always zero is smoothed as further states, which keep it for one sample.
    """
    (n, _, p), W = matrices.sizes, matrices.noise_cov
    noisy, k = np.flatnonzero(np.einsum("tii->i", W)), n + p
    e, start, ready = len(noisy), matrices.start, plan(matrices, data, collapse=False).filter
    theta = np.insert(np.insert(matrices.theta, [n] * e, 0.0, axis=1), [n] * e, 0.0, axis=2)
    order = [*range(n), *noisy, *range(n, k)]
    unknown = start.unknown if start.is_diffuse else start.unknown[:0]
    P0 = InitialState(np.pad(ready.prior.cov, (0, e)), np.pad(unknown, ((0, 0), (0, e))))
    found = []
    for number, one in enumerate(data.each()):
        record, (y, u) = one.records[0], one.records[0].read()
        y, u = np.vstack([y, np.full(p, np.nan)]), np.vstack([u, u[-1:]])
        longer = replace(record, y=frozen(y), u=frozen(u), time=None, index=None)
        which = matrices.which and (np.append(matrices.which[number], 0),)
        x0 = np.pad(fitted_starts(of_records(matrices, number), one)[0], (0, e))
        wider = Matrices(theta, W[:, order][:, :, order], x0, P0, which, matrices.lookahead)
        (states,) = smooth(wider, one.with_records([longer]))
        mean, cov = np.zeros((len(record), k)), np.zeros((len(record), k, k))
        mean[:, noisy], cov[:, noisy[:, None], noisy] = states.mean[1:, n:], states.cov[1:, n:, n:]
        found.append((mean, cov))
    return found
