"""Diffuse and automatic starts, and the marginal likelihood."""

import numpy as np
import pytest
import scipy.linalg
from dense import condition, marginal_loglik, random_data, random_model
from numpy.testing import assert_allclose

import statefit as sf
from statefit.states.kalman import adjoint, likelihood, marginal


def marginal_of(model, data):
    return likelihood.loglik(model.matrices(data), data, marginal=True)


def four_kinds(rng):
    """States 0, 1: a trend. 2: an input's lag. 3: a free decay. 4, 5: a cycle of noise."""
    A = scipy.linalg.block_diag([[1, 1], [0, 1]], 0.8, -0.6, [[1.2, -0.5], [1, 0]])
    A[2, 4] = 0.3
    B, C = np.eye(6)[:, 2], rng.standard_normal((2, 6))
    return sf.LinearModel(A, B, C, Q=[0.1, 0.01, 0.2, 0, 0.5, 0], R=0.3, P0="auto")


@pytest.mark.parametrize("seed", range(6))
def test_auto_is_the_same_in_every_basis_and_in_any_units(seed):
    rng = np.random.default_rng(seed)
    model = four_kinds(rng)
    stated = model.replace(P0="stationary", diffuse=[0, 1, 2, 3])
    data = random_data(rng, model, 30, missing=0.2)
    truth = condition(stated, data)
    assert sf.loglik(model, data) == pytest.approx(truth.loglik)
    turn = np.linalg.qr(rng.standard_normal((6, 6)))[0]
    for T in (np.diag(10 ** rng.uniform(-5, 5, 6)), 10 ** rng.uniform(-1, 1, (6, 1)) * turn):
        for other in (model.transformed(T), stated.transformed(T)):
            assert len(other.initial_state.unknown) == 4
            states = sf.smooth(other, data)
            back = np.linalg.inv(T)
            assert_allclose(states.mean @ back.T, truth.mean, atol=1e-6)
            assert_allclose(back @ states.cov @ back.T, truth.cov, atol=1e-6)
            assert marginal_of(other, data) == pytest.approx(marginal_of(model, data), abs=1e-6)


def test_auto_finds_repeated_unit_roots_in_a_companion_form():
    lags = np.polymul(np.polymul([1, -2, 1], [1, 0, 0, 0, -1]), [1, -0.9])
    A = scipy.linalg.companion(lags)
    model = sf.LinearModel(A, C=np.eye(7)[0], Q=np.eye(7)[0], R=0.1, P0="auto")
    assert len(model.initial_state.unknown) == 6


@pytest.mark.parametrize("P0", ["diffuse", "mixed"])
@pytest.mark.parametrize("missing", [0.0, 0.3])
@pytest.mark.parametrize("radius", [0.8, 1.0])
def test_marginal_likelihood_is_the_density_of_the_contrasts(P0, missing, radius):
    rng = np.random.default_rng(3)
    model = random_model(rng, 3, 1, 1, P0=P0, radius=radius)
    parts = [random_data(rng, model, length, missing) for length in (37, 37, 12)]
    data = sf.Data([part.y for part in parts], [part.u for part in parts])
    truth = sum(marginal_loglik(model, part) for part in parts)
    assert marginal_of(model, data) == pytest.approx(truth, abs=1e-8)


@pytest.mark.parametrize("P0", ["diffuse", "mixed"])
@pytest.mark.parametrize(
    ("outputs", "missing", "radius"),
    [(2, 0.0, 0.9), (2, 0.3, 1.0), (1, 0.1, 1.04), (2, 0.0, 1.15), (23, 0.2, 0.9), (23, 0.0, 0.9)],
)
def test_marginal_gradient_equals_differences(P0, outputs, missing, radius, monkeypatch):
    monkeypatch.setattr(marginal, "_EXACT", 40)
    rng = np.random.default_rng(outputs)
    wide = {"R": 1.0, "S": None} if missing and outputs > 2 else {}
    model = random_model(rng, 3, 1, outputs, P0=P0, radius=radius, noise_rank=60, **wide)
    y, u = rng.standard_normal((60, outputs)), rng.standard_normal(60)
    y[rng.random(y.shape) < missing], y[: 3 * bool(missing)] = np.nan, np.nan
    data = sf.Data([y, y + 1], [u, u])
    found = adjoint.gradient(model.matrices(data), data, bool(wide), marginal=True)
    assert found.loglik == pytest.approx(marginal_of(model, data))
    dA, dC = rng.standard_normal((3, 3)), rng.standard_normal((outputs, 3))
    up, down = (
        marginal_of(model.replace(A=model.A + h * dA, C=model.C + h * dC), data)
        for h in (1e-6, -1e-6)
    )
    slope = np.vdot(found.theta[0, :, :3], np.vstack([dA, dC]))
    assert slope == pytest.approx((up - down) / 2e-6, rel=1e-5)


def test_unmeasured_first_samples_leave_the_marginal_likelihood_alone():
    rng = np.random.default_rng(0)
    model = random_model(rng, 3, 0, 1, P0="diffuse")
    y = random_data(rng, model, 30).y
    padded = sf.Data(np.vstack([np.full((500, 1), np.nan), y]))
    assert marginal_of(model, padded) == pytest.approx(marginal_loglik(model, sf.Data(y)))


def test_a_diffuse_start_ignores_x0_except_to_simulate():
    rng = np.random.default_rng(0)
    model = random_model(rng, 2, 1, 1, P0="diffuse")
    data, far = random_data(rng, model, 20), model.replace(x0=[1e12, -1e12])
    assert sf.loglik(far, data) == sf.loglik(model, data)
    assert (sf.filter(far, data).mean == sf.filter(model, data).mean).all()
    assert (sf.simulate(far, data.u, rng=0).x[0] == far.x0).all()
    partly = sf.LinearModel(np.diag([1, 0.5]), C=[1, 1], Q=1, x0=[7, 0], P0="auto")
    firsts = np.array([sf.simulate(partly, 1, rng=seed).x[0] for seed in range(300)])
    assert (firsts[:, 0] == 7).all() and firsts[:, 1].var() == pytest.approx(4 / 3, rel=0.2)


@pytest.mark.parametrize("poles", [[0.999, 0.995, 0.99], [1.0, 0.9999, 0.5]])
def test_an_innovations_form_with_slow_predictor_poles(poles):
    """The truth is a regression of the predictor's errors on its modes, by QR."""
    from scipy.signal import lfilter

    a, c = np.poly([0.7, 0.5, -0.3]), np.poly(poles)
    A, K = scipy.linalg.companion(a).T, (c - a)[1:, None]
    model = sf.LinearModel(A, C=[1, 0, 0], Q=K @ K.T, S=K, R=1.0, P0="diffuse")
    y = sf.simulate(model, 5000, x0=[3, -2, 1], rng=0).y[:, 0]
    columns = [*(lfilter([1], c, np.eye(1, 5000, lag)[0]) for lag in range(3)), lfilter(a, c, y)]
    R = abs(np.linalg.qr(np.column_stack(columns), "r").diagonal())
    truth = -0.5 * (5000 * np.log(2 * np.pi) + R[3] ** 2) - np.log(R[:3]).sum()
    assert sf.loglik(model, y) == pytest.approx(truth, abs=1e-4)


def harmonics(Q):
    angles = np.pi * np.arange(1, 3) / 2
    turns = [[[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in angles]
    A = scipy.linalg.block_diag(1, *turns)
    return sf.LinearModel(A, C=[1, 1, 0, 1, 0], Q=Q, R=1.0, P0="diffuse")


@pytest.mark.parametrize(
    "model",
    [
        harmonics(0.01),
        harmonics(0.0),
        harmonics(0.01).replace(P0="estimated"),
        sf.LinearModel(np.diag([1, -1]), C=[1, np.cos(np.pi / 2)], Q=0.1, R=1.0, P0="auto"),
    ],
)
@pytest.mark.parametrize("unit", [1.0, 1e-12])
def test_rounding_is_not_information(model, unit):
    n = model.order - 1
    y = unit * np.random.default_rng(0).standard_normal(40)
    model = model.replace(Q=unit**2 * model.Q, R=unit**2 * model.R)
    seen = sf.LinearModel(
        model.A[:n, :n], C=model.C[:, :n], Q=model.Q[:n, :n], R=model.R, P0=model.P0
    )
    assert sf.loglik(model, y) == pytest.approx(sf.loglik(seen, y), abs=1e-3)
    for verb in (sf.filter, sf.smooth):
        ours, theirs = verb(model, y), verb(seen, y)
        assert_allclose(ours.mean[5:, :n], theirs.mean[5:], atol=1e-4 * unit)
        assert_allclose(ours.cov[5:, :n, :n], theirs.cov[5:], atol=1e-4 * unit**2)
        assert abs(ours.mean[:, n]).max() < 1e-6 * unit
        assert np.isinf(ours.cov[:, n, n]).all() == model.initial_state.is_diffuse
    assert np.isfinite(sf.predict(model, y).std[5:]).all()


def test_effects_that_cancel_are_not_information():
    A = np.diag([0.5, 0.6, 0.7, 1.0])
    A[:3, :3], A[:3, 3] = 0.5 * np.eye(3), [0.1, 0.2, -0.3]
    model = sf.LinearModel(A, C=[1, 1, 1, 0], Q=[1, 0, 0, 0], R=1.0, P0=1.0, diffuse=[3])
    y = np.random.default_rng(0).standard_normal(30)
    assert sf.loglik(model, y) == pytest.approx(sf.loglik(model.replace(diffuse=None), y))


def test_a_state_in_tiny_units_is_still_seen():
    model = sf.LinearModel([[1, 1], [0, 1]], C=[1, 0], Q=[1, 0.1], R=1.0, P0="diffuse")
    y = sf.simulate(model, 30, x0=[0, 5], rng=0).y
    scaled = sf.smooth(model.transformed(np.diag([1, 1e18])), y)
    assert_allclose(scaled.mean / [1, 1e18], sf.smooth(model, y).mean, atol=1e-8)


@pytest.mark.parametrize("diffuse", [[2], [-1], [0.5], [True, False], "all", np.ones((2, 2))])
def test_diffuse_names_states_that_exist(diffuse):
    with pytest.raises(sf.ModelError, match="diffuse"):
        sf.LinearModel(np.eye(2), C=[1, 1], diffuse=diffuse)


def test_a_state_that_a_diffuse_one_drives_cannot_be_stationary():
    model = sf.LinearModel([[0.5, 0.5], [0, 1]], C=[1, 0], Q=1, R=1, diffuse=[1])
    with pytest.raises(sf.ModelError, match="list that one in diffuse="):
        sf.loglik(model, np.zeros(5))


@pytest.mark.parametrize("T", [np.eye(2), [[1, 2], [3, 4]]])
def test_diffuse_states_are_saved_and_exported(T, tmp_path):
    model = sf.LinearModel(np.diag([0.5, 1]), C=[1, 1], Q=1, R=1, diffuse=[1]).transformed(T)
    y = sf.simulate(model, 20, rng=0).y
    sf.save(model, tmp_path / "m.fit"), sf.to_mat(model, tmp_path / "m.mat")
    for back in (sf.load(tmp_path / "m.fit"), sf.from_mat(tmp_path / "m.mat")):
        assert sf.loglik(back, y) == pytest.approx(condition(model, sf.Data(y)).loglik)
