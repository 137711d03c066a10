"""The plant alone, `linearise`, and a filter's step as C."""

import shutil
import subprocess

import numpy as np
import pytest
from scipy import signal

import statefit as sf


def pendulum(x, u, p, t):
    return [x[1], u[0] - p.g * np.sin(x[0]) - 0.3 * x[1]]


def start(p):
    return sf.Normal([0.5, 0.0], 0.2)


def sensor(x, u, p, t):
    return sf.Normal(np.sin(x[0]), 0.05)


STEPPED = sf.NonlinearModel(
    {"g": 4.0},
    start,
    lambda x, u, p, t: sf.Normal(x + 0.1 * np.array(pendulum(x, u, p, t)), [0.01, 0.03]),
    sensor,
)


def test_linearise_gives_the_derivatives_and_the_noise():
    point = [0.5, 0.0], [4 * np.sin(0.5)]
    A = np.array([[0, 1], [-4 * np.cos(0.5), -0.3]])
    flowing = sf.ContinuousModel({"g": 4.0}, start, pendulum, sensor, lambda x, u, p, t: [0, 0.2])
    found = sf.linearise(flowing, *point)
    assert np.allclose(found.A, A) and np.allclose(found.Q, np.diag([0, 0.04]))
    assert sf.gain(found).value.item() == pytest.approx(0.25)
    found = sf.linearise(STEPPED, *point)
    assert np.allclose(found.A, np.eye(2) + 0.1 * A) and np.allclose(found.B, [[0], [0.1]])
    assert np.allclose([found.R.item(), found.y_offset.item()], [0.0025, np.sin(0.5)])
    with pytest.warns(sf.StatefitWarning, match="no equilibrium"):
        sf.linearise(STEPPED, [0.5, 0.0], [0.0])


def test_exports_leave_out_drifts_and_state_delays():
    rng = np.random.default_rng(0)
    u, white, steps = rng.standard_normal((3, 400))
    y = signal.lfilter([0, 0, 0, 0, 0.5], [1, -0.8], u) + 0.05 * white + 0.05 * steps.cumsum()
    fit = sf.identify(sf.Data(y, u, dt=2.0), 1, delays=3, drifts=True, feedthrough=False)
    assert len(sf.to_scipy(fit, drifts=True).A) == 5
    impulse = signal.dimpulse(sf.to_scipy(fit), n=30)[1][0]
    assert len(sf.to_scipy(fit).A) == 4
    assert np.allclose(impulse, fit.model.impulse_response(30)[:, 0])
    alone = sf.to_scipy(fit, delays="apart", continuous=True)
    assert alone.dead_time.item() == 6 and alone.A.item() == pytest.approx(
        np.log(0.8) / 2, rel=0.05
    )
    whole, s = sf.to_scipy(fit, continuous=True), 0.4j
    responses = [m.C @ np.linalg.solve(s * np.eye(len(m.A)) - m.A, m.B) for m in (whole, alone)]
    assert responses[0] + whole.D == pytest.approx(responses[1] * np.exp(-6 * s), rel=1e-6)


CORRELATED = sf.LinearModel(
    [[0.9, 0.2], [0, 0.7]], [0, 1], [1, 0], Q=[0.1, 0.2], R=0.3, S=[0.1, 0], x0=[0.5, 0], P0=0.04
)


@pytest.mark.parametrize(("model", "method"), [(CORRELATED, None), (STEPPED, sf.EKF())])
def test_the_filter_in_compiled_c_is_ours(model, method, tmp_path, monkeypatch):
    casadi = pytest.importorskip("casadi")
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    monkeypatch.chdir(tmp_path)
    sf.to_casadi(model, n_inputs=1, filter=True).generate("step.c")
    subprocess.run(["cc", "-shared", "-fPIC", "step.c", "-o", "step.so", "-lm"], check=True)
    step = casadi.external("filter", str(tmp_path / "step.so"))
    data = sf.simulate(model, np.sin(np.arange(40.0)), rng=0).data
    x, P, filtered = [0.5, 0], 0.04 * np.eye(2), []
    for t, (y, u) in enumerate(zip(data.y, data.u, strict=True)):
        x, P, now, _ = step(x, P, y, u, t)
        filtered.append(now.full().ravel())
    assert np.allclose(filtered, sf.filter(model, data, method).mean, atol=1e-10)
