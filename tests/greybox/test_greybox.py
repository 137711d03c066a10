import pickle

import numpy as np
import pytest
import scipy.linalg
from scipy.integrate import quad_vec

import statefit as sf
from statefit.data.steps import distinct_steps
from statefit.numerics.discretisation import Discretised
from statefit.states.kalman import adjoint

PARAMETERS = {
    "k": sf.Positive(2.0),
    "c": sf.Bounded(0.6, 0.0, 5.0),
    "b": [0.7, -0.4],
    "d": 0.3,
    "Q": sf.Covariance([[0.5, 0.1], [0.1, 0.3]]),
    "r": sf.Positive(0.2),
    "x0": 0.4,
    "level": 1.5,
    "held": sf.Fixed(0.9),
}


def oscillator(P0="matrix", root=np.sqrt):
    def function(p):
        return {
            "A": [[0, 1], [-p.k, -p.c * root(p.k)]],
            "B": [[p.b[0], 0], [1, p.b[1]]],
            "C": [[1, 0], [p.d, p.held]],
            "D": [[0, p.d], [0, 0]],
            "Q": p.Q,
            "R": [p.r, 2 * p.r],
            "x0": [p.x0, -1],
            "P0": np.diag([p.r, 1.0]) if P0 == "matrix" else P0,
            "u_offset": [p.level, 0.2],
            "y_offset": p.level,
        }

    return function


def untraceable_root(k):
    return scipy.linalg.expm(np.diag([0.5 * np.log(k), 1.0]))[0, 0]


def records(uneven, count=1, samples=14):
    rng = np.random.default_rng(3)
    y, u = rng.standard_normal((2, count, samples, 2))
    y[rng.random(y.shape) < 0.2] = np.nan
    if not uneven:
        return sf.Data(list(y), list(u), dt=0.4)
    steps = rng.choice([0.1, 0.3, 2.5, rng.random()], (count, samples))
    return sf.Data(list(y), list(u), time=list(steps.cumsum(1)))


def by_quadrature(A, B, Q, h):
    def integral(integrand):
        return quad_vec(lambda s: integrand(scipy.linalg.expm(A * s), s), 0, h, epsrel=1e-13)[0]

    now, ahead = integral(lambda E, s: E @ B * s / h), integral(lambda E, s: E @ B * (1 - s / h))
    return scipy.linalg.expm(A * h), now, ahead, integral(lambda E, s: E @ Q @ E.T)


def dense(model, y, u, times):
    """The log-likelihood and the smoothed states, from the record as one Gaussian vector."""
    n, N, u = model.order, len(y), u - model.u_offset
    stationary = isinstance(model.P0, str)
    covs = [scipy.linalg.solve_continuous_lyapunov(model.A, -model.Q) if stationary else model.P0]
    means, maps = [model.x0], [np.eye(n, N * n)]
    for t, h in enumerate(np.diff(times)):
        A, now, ahead, Q = by_quadrature(model.A, model.B, model.Q, h)
        means.append(A @ means[-1] + now @ u[t] + ahead @ u[t + (model.hold == "linear")])
        maps.append(A @ maps[-1] + np.eye(n, N * n, (t + 1) * n))
        covs.append(Q)
    P = np.vstack(maps) @ scipy.linalg.block_diag(*covs) @ np.vstack(maps).T
    seen = ~np.isnan(y.ravel())
    C = np.kron(np.eye(N), model.C)[seen]
    F = C @ P @ C.T + np.kron(np.eye(N), model.R)[np.ix_(seen, seen)]
    error = (y - u @ model.D.T - model.y_offset).ravel()[seen] - C @ np.ravel(means)
    weights = np.linalg.solve(F, error)
    loglik = -0.5 * (np.linalg.slogdet(2 * np.pi * F)[1] + error @ weights)
    return loglik, np.array(means) + (P @ C.T @ weights).reshape(N, n)


@pytest.mark.parametrize("hold", ["zero", "linear"])
@pytest.mark.parametrize(("uneven", "P0"), [(False, "matrix"), (True, "stationary")])
def test_continuous_model_equals_dense_conditioning(hold, uneven, P0):
    model = sf.GreyBox(oscillator(P0), PARAMETERS, continuous=True, hold=hold)
    data = records(uneven, count=2, samples=9)
    expected = [dense(model, *parts) for parts in zip(data.y, data.u, data.time, strict=True)]
    assert sf.loglik(model, data) == pytest.approx(sum(e[0] for e in expected), abs=1e-9)
    for smoothed, filtered, (_, means) in zip(
        sf.smooth(model, data), sf.filter(model, data), expected, strict=True
    ):
        np.testing.assert_allclose(smoothed.mean, means, atol=1e-9)
        np.testing.assert_allclose(filtered.mean[-1], means[-1], atol=1e-9)


def test_predictions_forecasts_and_simulations_agree_on_uneven_steps_with_linear_hold():
    model = sf.GreyBox(oscillator(), PARAMETERS, continuous=True, hold="linear")
    y, u, times = (part[0] for part in (records(True).y, records(True).u, records(True).time))
    hidden = np.where(np.arange(len(y))[:, None] < 11, y, np.nan)

    def outputs(states):
        return states @ model.C.T + (u - model.u_offset) @ model.D.T + model.y_offset

    expected = outputs(dense(model, hidden, u, times)[1])
    data = sf.Data(y, u, time=times)
    ahead = sf.forecast(model, data[:11], u=u[11:], time=times[11:])
    np.testing.assert_allclose(ahead.mean, expected[11:], atol=1e-9)
    three = sf.predict(model, data, steps=3)
    np.testing.assert_allclose(three.mean[13], expected[13], atol=1e-9)
    np.testing.assert_allclose(three.cov[13], ahead.cov[-1], atol=1e-9)
    free = outputs(dense(model, y * np.nan, u, times)[1])
    np.testing.assert_allclose(sf.simulate(model, data).y, free, atol=1e-9)


@pytest.mark.parametrize("P0", ["matrix", "stationary", "diffuse", "estimated"])
@pytest.mark.parametrize(
    ("continuous", "hold", "uneven", "root"),
    [
        (False, "zero", False, np.sqrt),
        (True, "zero", False, np.sqrt),
        (True, "linear", True, np.sqrt),
        (True, "linear", False, untraceable_root),
    ],
)
def test_score_equals_differences(P0, continuous, hold, uneven, root):
    model = sf.GreyBox(oscillator(P0, root), PARAMETERS, continuous, hold)
    model = model if continuous else model.with_params(k=0.5)
    assert model.exact_derivatives == (root is np.sqrt)
    data, rng = records(uneven, count=2), np.random.default_rng(0)
    score = sf.score(model, data)
    assert "held" not in score
    for name, by_value in score.items():
        move = 1e-5 * rng.standard_normal(np.shape(by_value))
        move = move + move.T
        above, below = (
            sf.loglik(model.with_params(**{name: model.params[name] + change}), data)
            for change in (move, -move)
        )
        assert np.sum(by_value * move) == pytest.approx((above - below) / 2, rel=1e-6, abs=1e-12)


@pytest.mark.parametrize(("P0", "uneven"), [("matrix", False), ("stationary", True)])
def test_the_optimisers_shortcut_equals_the_general_filter(P0, uneven):
    model, data = sf.GreyBox(oscillator(P0), PARAMETERS, True, "linear"), records(uneven, 1, 200)
    y = np.nan_to_num(data.y[0]) if P0 == "matrix" else data.y[0]
    data = sf.Data([y, 2 * y], data.u * 2, time=data.time * 2)
    objective = sf.Kalman().objective(model, data)
    for moved in (model, model.with_params(k=30.0, r=1e-3), model):
        matrices, pull_back = moved.matrices_at(moved.parameters.theta, data)
        found = adjoint.gradient(matrices, data)
        point = objective(moved.parameters.theta)
        assert point.value == pytest.approx(found.loglik, rel=1e-12)
        expected = pull_back(found.theta, found.noise_cov, found.x0, found.P0)
        np.testing.assert_allclose(point.gradient, expected, rtol=1e-9)


def test_correlated_noise_and_many_outputs_have_the_right_score():
    rng = np.random.default_rng(1)
    wide = sf.GreyBox(
        lambda p: {"A": -p.a, "C": p.c, "Q": 1, "R": p.r},
        {"a": 0.5, "c": rng.standard_normal(30), "r": sf.Positive(np.ones(30))},
        continuous=True,
    )
    correlated = sf.GreyBox(
        lambda p: {"A": 0.5, "C": [1, 2], "Q": 1, "R": 1, "S": [p.a, 0.1]}, {"a": 0.5}
    )
    assert wide.independent and not correlated.independent
    for model in (wide, correlated):
        data = sf.simulate(model, 20, rng=0).data
        above, below = (sf.loglik(model.with_params(a=0.5 + h), data) for h in (1e-5, -1e-5))
        assert sf.score(model, data)["a"] == pytest.approx((above - below) / 2e-5, rel=1e-6)


def test_stiff_systems_keep_every_digit_of_their_slow_modes():
    rates, steps = np.array([1e-3, 1.0, 1e9]), np.array([1e-12, 0.5, 2e3])
    Q = np.array([[2.0, 0.5, 0.1], [0.5, 1.0, 0.2], [0.1, 0.2, 3.0]])
    sampled = Discretised(np.column_stack([-np.diag(rates), np.ones((3, 2))]), Q, steps, False)
    sums = rates + rates[:, None]
    for h, transition, noise in zip(steps, sampled.transition, sampled.noise_cov, strict=True):
        np.testing.assert_allclose(transition[:, :3], np.diag(np.exp(-rates * h)), 1e-13, 1e-15)
        np.testing.assert_allclose(transition[:, 3], -np.expm1(-rates * h) / rates, rtol=1e-13)
        np.testing.assert_allclose(noise, -Q * np.expm1(-sums * h) / sums, rtol=1e-13)


def test_stiff_model_has_the_score_of_its_slow_part():
    def function(p):
        A = [[-p.a, 0], [p.fast, -p.fast]]
        return {"A": A, "C": [0, 1], "Q": [p.q, 0], "R": 0.1}

    parameters = {"a": 0.3, "q": 2.0, "fast": sf.Fixed(1e10)}
    stiff = sf.GreyBox(function, parameters, continuous=True)
    slow = sf.GreyBox(lambda p: {"A": -p.a, "C": 1, "Q": p.q, "R": 0.1}, parameters, True)
    data = sf.simulate(slow, 50, rng=0, time=np.arange(50) ** 1.2).data
    assert sf.loglik(stiff, data) == pytest.approx(sf.loglik(slow, data), abs=1e-7)
    assert sf.score(stiff, data) == pytest.approx(sf.score(slow, data), rel=1e-6)


def test_steps_that_differ_by_rounding_are_one():
    times = 1.7e9 + 0.1 * np.delete(np.arange(1000), [10, 500, 501])
    steps, (which,) = distinct_steps(sf.Data(np.zeros(len(times)), time=times))
    np.testing.assert_allclose(steps, [0.1, 0.2, 0.3], atol=1e-6)
    np.testing.assert_allclose(steps[which[:-1]], np.diff(times), atol=1e-6)


@pytest.mark.parametrize(
    ("continuous", "hold"), [(False, "zero"), (True, "zero"), (True, "linear")]
)
def test_to_linear_keeps_the_likelihood(continuous, hold):
    model, data = sf.GreyBox(oscillator(), PARAMETERS, continuous, hold), records(False)
    linear = model.to_linear(data)
    assert isinstance(linear, sf.LinearModel)
    assert linear.dt == 0.4
    assert sf.loglik(linear, data) == pytest.approx(sf.loglik(model, data), abs=1e-9)


def test_a_pickled_model_takes_its_constants_along():
    gain = [1.0]
    model = sf.GreyBox(lambda p: {"A": p.a, "C": gain[0], "Q": 1, "R": 1}, {"a": 0.5})
    opaque = sf.GreyBox(lambda p: {"A": untraceable_root(p.a), "C": gain[0], "R": 1}, {"a": 0.25})
    assert pickle.loads(pickle.dumps(opaque)).A[0, 0] == pytest.approx(0.5)
    earlier, gain[0] = pickle.dumps(model), 2.0
    assert pickle.loads(earlier).C[0, 0] == 1.0
    assert model.C[0, 0] == opaque.C[0, 0] == pickle.loads(pickle.dumps(model)).C[0, 0] == 2.0


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"K": 1}, {}, r"returned \['K'\]"),
        ({"C": [[1, 2]]}, {}, "C has shape"),
        ({"S": 0.1}, {"continuous": True}, "S has no meaning"),
        ({}, {"hold": "linear"}, "continuous=True"),
        ({}, {"hold": "foh"}, "'zero' or 'linear'"),
        ({"A": 1.05, "P0": "stationary"}, {}, "pole of modulus 1.05"),
        ({"P0": "stationary"}, {"continuous": True}, "pole with real part 0.5"),
        ({"dt": 2.0}, {}, "the model has dt=2"),
    ],
)
def test_mistakes_are_named(changes, options, message):
    with pytest.raises(sf.StatefitError, match=message):
        model = sf.GreyBox(
            lambda p: {"A": p.a, "C": 1, "Q": 1, "R": 1} | changes, {"a": 0.5}, **options
        )
        sf.score(model, sf.Data(np.zeros(5), dt=0.1))


def test_values_at_which_the_model_does_not_exist_are_named():
    def function(p):
        return {"A": np.eye(2) * np.sqrt(p.a), "C": [1, 1], "Q": [[1, p.q], [p.q, 1]], "R": p.r}

    model = sf.GreyBox(function, {"a": 0.5, "q": 0.0, "r": sf.Fixed(1.0)})
    for change, message in ({"a": -1}, "A holds NaN"), ({"q": 2}, "Q is not"), ({"r": -1}, "R is"):
        with pytest.raises(sf.ModelError, match=message):
            sf.loglik(model.with_params(**change), np.zeros(4))
    with pytest.raises(sf.DataError, match="continuous=True"):
        sf.loglik(model, sf.Data(np.zeros(3), time=[0, 1, 3]))
    with pytest.raises(sf.ModelError, match="did you mean 'rate'"):
        sf.GreyBox(lambda p: {"A": p.rat, "C": 1}, {"rate": 0.5})
