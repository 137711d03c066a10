"""The paper's steps, done the slow way with Hankel matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import sqrtm

import statefit as sf
from benchmarks.workloads import Size, workload
from statefit.numerics.regression import Statistics, regress
from statefit.states.scaling import Scaling
from statefit.states.subspace.hankel import HankelMoments


def paper(data, n, past, future, weights):
    """Equations (12) to (16), with the future inputs regressed out. Returns x[t], x[t+1], u, y."""
    y, u = data.y, data.u
    z, times = np.hstack([y, u]), np.arange(past, len(y) - future + 1)
    before = [np.hstack([z[times + s - lag] for lag in range(1, past + 1)]) for s in (0, 1)]
    ahead, inputs = (np.hstack([w[times + lead] for lead in range(future)]) for w in (y, u))

    def without_inputs(w):
        return w - inputs @ np.linalg.lstsq(inputs, w)[0]

    P, F = without_inputs(before[0]), without_inputs(ahead)
    beta = np.linalg.lstsq(P, F)[0].T
    Wf, Wp = weights(F.T @ F / len(F), P.T @ P / len(P), before[0].T @ before[0] / len(P))
    _, values, rows = np.linalg.svd(Wf @ beta @ Wp)
    K = np.sqrt(values[:n, None]) * rows[:n] @ np.linalg.inv(Wp)
    return values, before[0] @ K.T, before[1] @ K.T, u[times], y[times]


def m_step(x, x_next, u, y):
    z, targets = np.hstack([x, u]), np.hstack([x_next, y])
    statistics = Statistics.of_rows(targets, z, len(z))
    theta, W = regress(statistics, np.ones(statistics.vz.shape, bool))
    assert_allclose(theta, np.linalg.lstsq(z, targets)[0].T, atol=1e-9)
    n = x.shape[1]
    return sf.LinearModel(
        theta[:n, :n], theta[:n, n:], theta[n:, :n], theta[n:, n:], W[:n, :n], W[n:, n:], W[:n, n:]
    )


def in_basis_of(model, other):
    def seen(m):
        return np.vstack([m.C @ np.linalg.matrix_power(m.A, k) for k in range(m.order)])

    return model.transformed(np.linalg.lstsq(seen(other), seen(model))[0])


def standardised(inputs):
    _, data = workload(Size(3, inputs, 2, 3000, 0), 2)
    return sf.Data(data.y / data.y.std(0), data.u)


WEIGHTS = {
    "cca": lambda future, past, whole: (np.linalg.inv(sqrtm(future)), sqrtm(past)),
    "moesp": lambda future, past, whole: (np.eye(len(future)), sqrtm(past)),
    "n4sid": lambda future, past, whole: (np.eye(len(future)), sqrtm(whole)),
}


@pytest.mark.parametrize("inputs", [0, 2])
@pytest.mark.parametrize("weighting", [*WEIGHTS, "given"])
def test_subspace_is_the_m_step_on_the_papers_states(weighting, inputs):
    data, weights = standardised(inputs), WEIGHTS.get(weighting)
    if weights is None:
        rng, size = np.random.default_rng(0), 7 * (2 + inputs)
        weighting = rng.standard_normal((10, 10)), rng.standard_normal((size, size))
        data = sf.Data(data.y * [3, 0.5], data.u * 2)
    values, *signals = paper(data, 3, 7, 5, weights or (lambda *_: weighting))
    fit = sf.subspace(data, 3, horizon=(7, 5), weighting=weighting, offsets=False, stable=False)
    assert_allclose(fit.singular_values, values, rtol=1e-6)
    expected = in_basis_of(m_step(*signals), fit.model)
    for name in "ABCDRS":
        assert_allclose(getattr(fit.model, name), getattr(expected, name), atol=1e-7, err_msg=name)


def test_the_remainder_in_q_is_semidefinite_and_shrinks_with_the_horizon():
    system = sf.LinearModel(A=0.9, C=1.0, Q=0.05, R=1.0)
    data, remainders = sf.simulate(system, 100_000, rng=0).data, []
    for horizon in (2, 7, 16):
        fit = sf.subspace(data, 1, horizon=horizon, offsets=False)
        expected = in_basis_of(
            m_step(*paper(data, 1, horizon, horizon, WEIGHTS["cca"])[1:]), fit.model
        )
        remainders.append((expected.Q / fit.model.Q).item() - 1)
    assert remainders[0] > 3 * remainders[1] > 30 * remainders[2] > 0


def test_lag_products_give_the_hankel_gram_matrix_over_records_and_chunks(monkeypatch):
    monkeypatch.setattr("statefit.states.subspace.hankel._CHUNK", 100)
    rng = np.random.default_rng(0)
    signals = [rng.standard_normal((length, 4)) for length in (700, 3, 6, 41)]
    data = sf.Data([z[:, 1:] for z in signals], [z[:, :1] for z in signals])
    rows = np.array([[*z[t : t + 6].ravel(), 1] for z in signals for t in range(len(z) - 5)])
    windows = HankelMoments.of(data, Scaling(np.zeros(4), np.ones(4), 1), 6)
    assert_allclose(windows.gram, rows.T @ rows, atol=1e-10)


def test_one_factorisation_serves_all_orders():
    data = standardised(1)
    other = sf.subspace(data, 2, horizon=8).at_order(4)
    assert_allclose(other.model.A, sf.subspace(data, 4, horizon=8).model.A)
    assert other.at_order(None).order == 3


@pytest.mark.parametrize("seed", range(10))
def test_the_noise_model_is_always_valid(seed):
    _, data = workload(Size(4, seed % 2, 2, 80, 0), seed)
    model = sf.subspace(data, 6).model
    assert np.linalg.eigvalsh(model.noise_cov)[0] > -1e-12
    assert np.abs(np.linalg.eigvals(model.A - model.K @ model.C)).max() <= 1


def test_the_windows_of_many_short_records_are_those_of_each():
    rng = np.random.default_rng(0)
    parts = [rng.standard_normal((size, 3)) for size in rng.integers(1, 15, 60)]
    data = sf.Data([part[:, 1:] for part in parts], [part[:, 0] for part in parts])
    rows = np.array([[*z[t : t + 5].ravel(), 1] for z in parts for t in range(len(z) - 4)])
    windows = HankelMoments.of(data, Scaling(np.zeros(3), np.ones(3), 1), 5)
    assert windows.count == len(rows)
    assert_allclose(windows.gram, rows.T @ rows, atol=1e-10)
