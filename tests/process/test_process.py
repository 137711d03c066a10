"""`process`, on plants that SciPy simulates on a grid so fine that each delay is whole."""

import re

import numpy as np
import pytest
from scipy import signal

import statefit as sf
from statefit.cli.main import main

FINE = 10
STEPS = np.select([np.arange(900) < k for k in (80, 380, 650)], [40.0, 45, 37], 40)


def plant(top, bottom, late, u):
    b, a = signal.ss2tf(*signal.cont2discrete(signal.tf2ss(top, bottom), 1 / FINE)[:4])
    held = np.pad(np.repeat(u - u[0], FINE), (round(late * FINE), 0))[: FINE * len(u)]
    return signal.lfilter(b[0], a, held)[::FINE]


def noise(seed, samples=900, drift=0.005):
    white, steps = np.random.default_rng(seed).standard_normal((2, samples))
    return 0.05 * white + drift * steps.cumsum()


def step_test(late=23.4, seed=0, dt=1.0):
    y = np.round(65 + plant([1.8], [60, 1], late, STEPS) + noise(seed), 1)
    return sf.Data(y, STEPS, dt=dt, outputs=["temp"], inputs=["valve"])


def assert_covers(fit, errors=3.5, **truth):
    for name, value in truth.items():
        assert (np.abs(fit.params[name] - value) <= errors * fit.stderr[name]).all(), name


@pytest.fixture(scope="module")
def fit():
    return sf.process(step_test())


@pytest.mark.parametrize("late", [0.0, 0.6, 23.4, 230.0])
def test_a_step_test_with_drift_gives_any_dead_time(late):
    fit = sf.process(step_test(late, seed=1))
    assert_covers(fit, gain=1.8, time_constant=60, dead_time=late)
    assert fit.stderr["dead_time"] < 0.25 and fit.model.order == 2


def test_it_prints_as_a_transfer_function():
    fit = sf.process(sf.Data(plant([1.8], [60, 1], 23.4, STEPS), STEPS, dt=1.0))
    assert str(fit) == "1.8 exp(-23.4 s) / (60 s + 1)"


def test_it_is_at_the_maximum_of_the_kalman_likelihood(fit):
    assert fit.history["loglik"][-1] == pytest.approx(fit.marginal_loglik, abs=1e-6)
    again = sf.newton(fit, fit.data)
    assert again.marginal_loglik - fit.marginal_loglik < 1e-3
    assert again.stderr["gain"] == pytest.approx(fit.stderr["gain"], rel=0.1)


def test_units_change_nothing_else(fit):
    other = sf.process(sf.Data(1e6 * fit.data.y, 1e-3 * fit.data.u, dt=0.01))
    for name, factor in {"gain": 1e9, "time_constant": 0.01, "dead_time": 0.01}.items():
        assert other.params[name] == pytest.approx(factor * fit.params[name], rel=1e-4)
        assert other.stderr[name] == pytest.approx(factor * fit.stderr[name], rel=1e-2)


@pytest.mark.parametrize(
    ("top", "bottom", "options", "truth"),
    [
        ([2], [240, 38, 1], {"poles": 2}, {"time_constant": 30, "time_constant_2": 8}),
        ([-20, 2], [240, 38, 1], {"poles": 2, "zeros": 1}, {"gain": 2, "zero": -10}),
        ([3], [25, 1.5, 1], {"poles": 2}, {"gain": 3, "time_constant": 5, "damping": 0.15}),
        ([0.01], [10, 1, 0], {"integrator": True}, {"gain": 0.01, "time_constant": 10}),
    ],
)
def test_other_forms(top, bottom, options, truth):
    y = plant(top, bottom, 41.3, STEPS) + noise(2)
    assert_covers(sf.process(sf.Data(y, STEPS, dt=1.0), **options), dead_time=41.3, **truth)


def test_an_integrator_has_a_slope_and_a_balancing_input():
    y = plant([0.01], [1, 0], 5.5, STEPS) + 0.02 * np.arange(900) + noise(3, drift=0)
    fit = sf.process(sf.Data(y, STEPS, dt=2.0), poles=0, integrator=True)
    slope = sf.gain(fit, integrating=True)
    assert slope.value.item() == pytest.approx(0.005, rel=1e-2)
    assert slope.stderr.item() == pytest.approx(fit.stderr["gain"], rel=1e-3)
    assert fit.params["u_offset"] == pytest.approx(38, abs=0.05)
    sampled = sf.LinearModel([[0.9999, 0], [0, 0.5]], [1, 1], [3, 1], dt=0.5, P0="diffuse")
    assert sf.gain(sampled, integrating=True).value.item() == pytest.approx(6)


def test_coloured_noise_gaps_and_inputs_from_before_the_record():
    u = sf.prbs(1200, hold=7)
    y = plant([2], [20, 1], 76.8, u) + signal.lfilter([0.4], [1, -0.8], noise(4, 1200, 0))
    y[600:640] = np.nan
    fit = sf.process(sf.Data(y[200:], u[200:], dt=1.0))
    assert_covers(fit, gain=2, time_constant=20, dead_time=76.8, disturbance_time=-1 / np.log(0.8))
    assert "not recorded" in fit.notes[0] and fit.stderr["gain"] < 0.02


def test_each_path_has_its_own_delay_also_under_feedback():
    gains, lags = np.array([[12.8, -18.9], [6.6, -19.4]]), np.array([[16.7, 21], [10.9, 14.4]])
    late, a, rng = np.array([[1, 3], [7, 3]]), np.exp(-1 / lags), np.random.default_rng(5)
    targets = 0.8 * sf.prbs(800, 30, inputs=2) * (np.arange(800) > 10)[:, None]
    x, drift, summed = np.zeros((2, 2)), np.zeros(2), np.zeros(2)
    y, u = np.zeros((800, 2)), np.zeros((800, 2))
    for t in range(800):
        drift += 0.02 * rng.standard_normal(2)
        y[t] = x.sum(1) + drift + 0.1 * rng.standard_normal(2)
        summed += (error := targets[t] - y[t]) / [8.29, 23.6]
        u[t] = [0.375, -0.075] * (error + summed)
        x = a * x + gains * (1 - a) * u[t - late, [0, 1]]
    fit = sf.process(sf.Data(y, u, dt=1.0))
    assert np.abs(fit.params["dead_time"] - late).max() < 0.5
    assert_covers(fit, gain=gains, time_constant=lags)
    assert np.allclose(sf.gain(fit).value, fit.params["gain"])
    s = 0.2j * np.pi
    expected = fit.params["gain"] / (fit.params["time_constant"] * s + 1)
    expected *= np.exp(-fit.params["dead_time"] * s)
    assert np.allclose(sf.frequency_response(fit, [0.1]).value[0], expected)
    pytest.importorskip("control")
    assert np.allclose(sf.to_control(fit, delays=10)(s), expected, rtol=1e-5)


def test_a_loop_with_coloured_noise_biases_neither_estimator():
    rng, y, u, x, v = np.random.default_rng(0), np.zeros(2000), np.zeros(2000), 0.0, 0.0
    for t in range(2000):
        v = 0.8 * v + 0.2 * rng.normal()
        y[t] = x + v
        u[t] = -1.5 * y[t] + 0.5 * rng.normal()
        x = 0.9 * x + 0.2 * u[t]
    data = sf.Data(y, u, dt=1.0)
    fit = sf.process(data)
    assert_covers(fit, gain=2, time_constant=-1 / np.log(0.9))
    assert fit.stderr["gain"] < 1
    fit = sf.identify(data, 2, continuous=True)
    found = sf.frequency_response(fit, [0.03]).magnitude
    true = 2 / abs(1 - 0.06j * np.pi / np.log(0.9))
    assert abs(found.value.item() - true) < 3 * found.stderr.item() < 0.5 * true
    assert sf.gain(fit).stderr == pytest.approx(sf.gain(fit.sampled).stderr, rel=1e-3)


def test_an_input_without_effect_is_named():
    u = np.column_stack([STEPS, sf.prbs(900, 9)])
    with pytest.warns(sf.StatefitWarning, match="'u2' shows no effect"):
        fit = sf.process(sf.Data(step_test().y, u, dt=1.0))
    assert_covers(fit, gain=np.array([[1.8, 0]]))


def test_a_sole_input_that_noise_could_explain_is_doubted():
    with pytest.warns(sf.StatefitWarning) as caught:
        sf.process(sf.Data(noise(8), STEPS, dt=1.0))
    assert any("noise and drift alone" in str(one.message) for one in caught)


def test_a_pi_loop_meets_its_margins_on_the_true_plant(fit):
    control = pytest.importorskip("control")
    gain, lag, late = (fit.params[name] for name in ("gain", "time_constant", "dead_time"))
    controller = control.tf([lag, 1], [2 * gain * late, 0])
    exported = sf.to_control(fit)
    designed = control.margin(controller * exported)[:2]
    w = np.geomspace(1e-3, 0.2, 2000)
    true = controller(1j * w) * 1.8 * np.exp(-23.4j * w) / (60j * w + 1)
    assert control.margin(control.frd(true, w))[:2] == pytest.approx(designed, rel=0.03)
    assert exported.state_labels[0] == "lag1"

    alone = sf.to_control(fit, delays="apart")
    assert alone.nstates == 1 and alone.dead_time.item() == late
    sampled = sf.to_control(fit, continuous=False)
    steps = control.step_response(sampled, np.arange(200)).outputs
    assert np.allclose(steps, -gain * np.expm1(-np.maximum(np.arange(200) - late, 0) / lag))


def test_a_saved_fit_needs_no_model(fit, tmp_path):
    sf.save(fit, tmp_path / "valve.fit")
    loaded = sf.load(tmp_path / "valve.fit")
    assert loaded.summary() == fit.summary()
    assert sf.loglik(loaded, fit.data) == pytest.approx(fit.loglik)


def test_the_report_points_to_a_dead_time_and_to_a_nonlinearity():
    pytest.importorskip("matplotlib")
    from statefit.report.review import Review

    u = np.random.default_rng(6).uniform(-1, 1, 90).repeat(10)
    for y, pointer in (
        (plant([2], [8, 1], 30, u), r"dead time of about (30|29\.9)"),
        (plant([2], [8, 1], 0, u + 0.5 * u**2), "nonlinearity: squares"),
        (plant([2], [8, 1], 0, u), None),
    ):
        review = Review(sf.subspace(sf.Data(y + noise(7, drift=0), u, dt=1.0), 1), None)
        found = [line for line in review.worries() if "residuals" in line and "point to" in line]
        assert any(re.search(pointer, line) for line in found) if pointer else not found


def test_the_command(tmp_path, capsys):
    data, path = step_test(), tmp_path / "test.csv"
    np.savetxt(path, np.hstack([data.u, data.y]), delimiter=",", header="valve,temp", comments="")
    assert main(["process", str(path), "--inputs", "valve", "--dt", "1"]) == 0
    assert str(sf.process(data)) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (sf.Data(STEPS), {}, "needs an input"),
        (sf.Data(STEPS, np.ones(900)), {}, "never changes"),
        (sf.Data(STEPS[76:84], STEPS[76:84]), {}, "needs 10"),
        (sf.Data(STEPS, STEPS), {"poles": 4}, "poles must"),
        (sf.Data(STEPS, STEPS), {"delay": 23}, "True or False"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(sf.StatefitError, match=message):
        sf.process(data, **options)
