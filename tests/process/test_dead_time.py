"""Grey boxes with delayed inputs, against a grid so fine that the delay is whole."""

import numpy as np
import pytest
from scipy import signal

import statefit as sf

DT, FINE = 0.5, 10
TRUE = {"k": 2.0, "a": 0.7, "late": 3.35, "r": sf.Positive(0.05)}


def matrices(p):
    A, B = [[-p.a, 0], [1, -1.5]], [[p.k, 0], [0, 1]]
    return {"A": A, "B": B, "C": [0, 1], "D": [[0.3, 0]], "Q": [1e-3, 0], "R": p.r**2}


MODEL = sf.GreyBox(matrices, TRUE, continuous=True, delays=["late", 1.0])


def on_fine_grid(u):
    held = np.repeat(u, FINE, axis=0)
    lags = np.round(np.array([3.35, 1.0]) / DT * FINE).astype(int)
    late = np.column_stack([np.pad(held[:, j], (n, 0))[: len(held)] for j, n in enumerate(lags)])
    system = MODEL.A, MODEL.B, MODEL.C, MODEL.D
    return signal.dlsim(signal.cont2discrete(system, DT / FINE), late)[1][::FINE]


def inputs(samples=200):
    u = np.random.default_rng(0).standard_normal((samples // 4, 2)).repeat(4, axis=0)
    return u - u[0]


def test_simulation_and_delay_states_match_the_fine_grid():
    u = inputs()
    assert np.allclose(sf.simulate(MODEL, u, dt=DT).y, on_fine_grid(u), atol=1e-10)
    assert np.allclose(sf.simulate(MODEL.to_linear(DT), u).y, on_fine_grid(u), atol=1e-10)


def test_responses_include_the_dead_time():
    step = sf.step_response(MODEL, 30, dt=DT).value[:, 0, 0]
    assert np.allclose(step, on_fine_grid(np.outer(np.ones(30), [1, 0]))[:, 0])
    s = 2j * np.pi * np.array([0.01, 0.9])
    found = sf.frequency_response(MODEL, [0.01, 0.9])
    rational = 2 / (s + 0.7) / (s + 1.5) + 0.3
    assert np.allclose(found.value[:, 0, 0], rational * np.exp(-3.35 * s))
    assert np.allclose(found.phase.value[:, 0, 0], np.degrees(np.angle(rational) - 3.35 * s.imag))


@pytest.mark.parametrize("continuous", [True, False])
def test_score_matches_differences(continuous):
    def discrete(p):
        return matrices(p) | {"A": [[p.a, 0], [1, 0.2]]}

    model = MODEL if continuous else sf.GreyBox(discrete, TRUE, delays={"u1": "late"})
    data = sf.simulate(model, [inputs(), inputs(80)], dt=DT, rng=1)
    data = sf.Data([run.y for run in data], [inputs(), inputs(80)], dt=DT)
    for name, slope in sf.score(model, data).items():
        above, below = (
            sf.loglik(model.with_params(**{name: model.params[name] + h}), data)
            for h in (1e-6, -1e-6)
        )
        assert slope == pytest.approx((above - below) / 2e-6, rel=1e-4, abs=1e-4)


def test_newton_finds_the_dead_time():
    data = sf.simulate(MODEL, inputs(600), dt=DT, rng=2).data
    fit = sf.newton(MODEL.with_params(late=3.1, a=0.5), data)
    assert abs(fit.params["late"] - 3.35) < 3 * fit.stderr["late"] < 0.1


@pytest.mark.parametrize("delays", [["late"], ["lat", 0], [-1, 0], {"valve": 1}])
def test_bad_delays_are_refused(delays):
    with pytest.raises(sf.ModelError, match=r"delay|did you mean"):
        sf.GreyBox(matrices, TRUE, continuous=True, delays=delays)
