import dense
import numpy as np
import pytest
from nonlinear_models import pendulum, record, restated, ring
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import statefit as sf
from benchmarks.kok import ssm2
from statefit.compiler import lowering
from statefit.states.gaussian import filter_smoother
from statefit.states.gaussian.recursive_filter import GaussianStream

METHODS = [sf.EKF(), sf.UKF(), sf.GaussNewton()]
TIGHT = {"rtol": 1e-8, "atol": 1e-8}
LINEAR_CASES = {
    "regular": {},
    "state without noise": {"Q": np.diag([0.0, 1.0, 0.0])},
    "exact outputs": {"R": np.zeros((2, 2))},
    "known start": {"P0": np.zeros((3, 3)), "Q": np.outer([1.0, 2.0, 2.0], [1.0, 2.0, 2.0])},
    "twin states": {"P0": np.array([[1.0, 0.3, 0.3], [0.3, 1.0, 1.0], [0.3, 1.0, 1.0]])},
}


def linear_case(case):
    rng = np.random.default_rng(3)
    linear = dense.random_model(rng, 3, 1, 2)
    matrices = {name: getattr(linear, name) for name in ("A", "B", "C", "D", "Q", "R", "x0", "P0")}
    linear = sf.LinearModel(**matrices | LINEAR_CASES[case])
    return linear, dense.random_data(rng, linear, 25, missing=0.3)


@pytest.mark.parametrize("case", LINEAR_CASES)
@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_a_linear_model_gives_the_exact_answers(method, case):
    linear, data = linear_case(case)
    model, truth = restated(linear), dense.condition(linear, data)
    smoothed = sf.smooth(model, data, method)
    assert_allclose([sf.loglik(model, data, method), smoothed.loglik], truth.loglik, **TIGHT)
    for name in ("mean", "cov", "lag_cov"):
        assert_allclose(getattr(smoothed, name), getattr(truth, name), **TIGHT)
    filtered, early = sf.filter(model, data, method), dense.condition(linear, data, upto=11)
    assert_allclose(filtered.mean[10], early.mean[10], **TIGHT)
    assert_allclose(filtered.cov[10], early.cov[10], **TIGHT)
    for steps in (1, 4, 100):
        ours, exact = sf.predict(model, data, steps, method), sf.predict(linear, data, steps)
        assert_allclose(ours.mean, exact.mean, **TIGHT)
        assert_allclose(ours.cov, exact.cov, **TIGHT)
    ahead = sf.forecast(model, data[:11], u=data.u[11:], method=method)
    assert_allclose(ahead.mean, early.y[11:], **TIGHT)
    assert_allclose(ahead.cov, early.y_cov[11:], **TIGHT)
    exact = sf.score(linear, data)
    for name, value in sf.score(model, data, method).items():
        assert_allclose(value, exact[name], rtol=1e-8, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("method", [sf.EKF(), sf.UKF(), sf.UKF(0.5, 2.0, 1.0)], ids=repr)
@pytest.mark.parametrize(("model", "inputs"), [(ssm2(), 0), (pendulum(), 1), (ring(10), 0)])
def test_scores_match_differences(method, model, inputs):
    data, parameters = record(model, 60, inputs, missing=0.2), model.parameters
    z = parameters.coordinates()

    def loglik(z):
        moved = model.with_parameters(parameters.with_theta(parameters.constrain(z)[0]))
        return sf.filter(moved, data, method).loglik

    slopes = [(loglik(z + h) - loglik(z - h)) / 2e-5 for h in 1e-5 * np.eye(len(z))]
    score = parameters.pack(sf.score(model, data, method).values())
    assert_allclose(score @ parameters.constrain(z)[1], slopes, rtol=1e-6, atol=1e-6)
    assert_allclose(sf.loglik(model, data, method), loglik(z), rtol=1e-11)


def many_outputs():
    C = np.random.default_rng(0).normal(size=(12, 2))
    return sf.NonlinearModel(
        {"a": 0.8, "r": sf.Positive(0.5), "start": 0.2},
        lambda p: sf.LogNormal([p.start, 0.0], 0.3),
        lambda x, u, p, t: sf.Normal(p.a * np.sin(x[::-1]), 0.5),
        lambda x, u, p, t: sf.Normal(C @ x, p.r),
    )


@pytest.mark.parametrize("method", [sf.EKF(), sf.UKF(0.5, 2.0, 1.0), sf.GaussNewton()], ids=repr)
@pytest.mark.parametrize(("model", "inputs"), [(pendulum(), 1), (many_outputs(), 0)])
def test_the_unrolled_step_and_the_general_kernels_agree(method, model, inputs, monkeypatch):
    parts = [record(model, samples, inputs, 0.3, samples) for samples in (30, 1, 2, 17)]
    data = sf.Data([part.y for part in parts], [part.u for part in parts] if inputs else None)

    def everything(data):
        filtered, smoothed = sf.filter(model, data, method), sf.smooth(model, data, method)
        found = [[one.loglik for one in filtered], *filtered.mean, *filtered.cov]
        found += [*smoothed.mean, *smoothed.cov, *smoothed.lag_cov, sf.loglik(model, data, method)]
        for steps in (1, 3, 100):
            ahead = sf.predict(model, data, steps, method)
            found += [*ahead.mean, *ahead.cov]
        return np.concatenate([*found, *sf.score(model, data, method).values()], axis=None)

    with monkeypatch.context() as patch:
        patch.setattr(filter_smoother, "SquareRootFilter", None)
        unrolled = everything(data)
    monkeypatch.setattr(filter_smoother, "unrolled_step", lambda traced, way: None)
    assert_allclose(unrolled, everything(data), rtol=1e-7, atol=1e-9)
    alone = sf.smooth(model, parts[-1], method).mean
    assert_allclose(sf.smooth(model, data, method).mean[-1], alone, atol=1e-12)


@pytest.mark.parametrize("method", [sf.EKF(), sf.UKF()], ids=repr)
@pytest.mark.parametrize(("model", "inputs"), [(pendulum(), 1), (many_outputs(), 0)])
def test_the_quick_online_step_equals_the_filter(method, model, inputs):
    data = record(model, 12, inputs, missing=0.3)
    y, u = data.records[0].read()
    stream = GaussianStream(model, method).advance(y[:1], u[:1], np.zeros(1))[1]
    states, ahead = sf.filter(model, data, method), sf.predict(model, data, 1, method)
    for t in range(1, 12):
        assert stream.step(np.full_like(y[:1], np.inf), u[t : t + 1], float(t)) is None
        update, stream = stream.step(y[t : t + 1], u[t : t + 1], float(t))
        exact = states.mean, states.cov, ahead.mean, ahead.cov
        for ours, theirs in zip(update[:4], exact, strict=True):
            assert_allclose(ours, theirs[t], atol=1e-12)
    assert_allclose(update.loglik, states.loglik)


def textbook_loglik(y, transform, f, g):
    mean, variance, total = 0.3, 0.8, 0.0
    for value in y:
        guess, spread, cross = transform(g, mean, variance)
        total -= 0.5 * (np.log(2 * np.pi * spread) + (value - guess) ** 2 / spread)
        mean, variance = mean + cross / spread * (value - guess), variance - cross**2 / spread
        mean, variance, _ = transform(f, mean, variance)
    return total


def by_tangent(f, mean, variance):
    slope, root = (f(mean + 1e-20j, 0)).imag * 1e20, (f(mean, 1e-20j)).imag * 1e20
    return f(mean, 0), slope**2 * variance + root**2, slope * variance


def by_sigma_points(f, mean, variance, alpha=0.5, beta=2.0, kappa=1.0):
    square = alpha**2 * (2 + kappa)
    dx, noise = np.sqrt(square) * np.array([[0, 1, -1, 0, 0], [0, 0, 0, 1, -1]])
    weights = np.array([1 - 2 / square, *[0.5 / square] * 4])
    images = f(mean + np.sqrt(variance) * dx, noise)
    centre = weights @ images
    weights[0] += 1 - alpha**2 + beta
    errors = images - centre
    return centre, weights @ errors**2, weights @ (errors * np.sqrt(variance) * dx)


@pytest.mark.parametrize(
    ("method", "transform"), [(sf.EKF(), by_tangent), (sf.UKF(0.5, 2.0, 1.0), by_sigma_points)]
)
def test_non_additive_noise_follows_the_textbook_filters(method, transform):
    def f(x, v):
        return np.sin(x + 0.5 * v)

    def g(x, e):
        return (2 + x) * np.exp(0.1 * e)

    model = sf.NonlinearModel(
        {},
        lambda p: sf.Normal(0.3, cov=0.8),
        lambda x, u, p, t: sf.Transformed(lambda v: f(x, v), sf.Normal(0, 1)),
        lambda x, u, p, t: sf.Transformed(lambda e: g(x, e), sf.Normal(0, 1)),
    )
    data = record(model, 50)
    assert_allclose(sf.loglik(model, data, method), textbook_loglik(data.y[:, 0], transform, f, g))


def test_gauss_newton_finds_the_most_probable_trajectory_where_full_steps_do_not():
    model = sf.NonlinearModel(
        {},
        lambda p: sf.Normal(0.0, 2.0),
        lambda x, u, p, t: sf.Normal(0.9 * x + np.sin(2 * x), 1.0),
        lambda x, u, p, t: sf.Normal(np.arctan(3 * x), 0.3),
    )
    data = record(model, 40)

    def residuals(x):
        moves = x[1:] - 0.9 * x[:-1] - np.sin(2 * x[:-1])
        return np.concatenate([x[:1] / 2, moves, (data.y[:, 0] - np.arctan(3 * x)) / 0.3])

    found = sf.smooth(model, data, sf.GaussNewton())
    best = least_squares(residuals, found.mean[:, 0], "3-point", xtol=1e-14, ftol=1e-14, gtol=1e-12)
    assert_allclose(found.mean[:, 0], best.x, atol=1e-6)
    assert_allclose(found.cov[:, 0, 0], np.diag(np.linalg.inv(best.jac.T @ best.jac)), rtol=1e-4)
    with pytest.warns(sf.StatefitWarning, match="did not converge"):
        assert not sf.smooth(model, data, sf.GaussNewton(max_iter=2)).diagnostics["converged"]


def test_gauss_newton_keeps_to_equations_without_noise():
    model = pendulum()
    found = sf.smooth(model, record(model, 200, 1, missing=0.2), sf.GaussNewton())
    angle, speed = found.mean.T
    assert_allclose(np.diff(angle), 0.1 * speed[:-1], atol=1e-9)


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_records_add_up_and_trailing_gaps_change_nothing(method):
    model = ssm2()
    parts = [record(model, samples, seed=samples).y for samples in (1, 30, 47)]
    padded = [np.vstack([y, np.full((5, 1), np.nan)]) for y in parts]
    for records in (parts, padded):
        data = sf.Data(records)
        assert_allclose(
            sf.loglik(model, data, method), sum(sf.loglik(model, y, method) for y in parts)
        )
        assert len(sf.smooth(model, data, method)) == 3
    total = sum(sf.score(model, y, method)["b"] for y in parts)
    assert_allclose(sf.score(model, sf.Data(parts), method)["b"], total)


def test_a_wide_start_and_sharp_outputs_lose_no_digits():
    A, C = np.array([[1.0, 0.1], [0.0, 1.0]]), np.array([[1.0, 0.5]])
    matrices = {"Q": 1e-8 * np.eye(2), "R": [[1e-8]], "B": np.ones((2, 1)), "P0": 1e8 * np.eye(2)}
    linear = sf.LinearModel(A=A, C=C, **matrices)
    data = dense.random_data(np.random.default_rng(0), linear, 50)
    assert_allclose(sf.loglik(restated(linear), data, sf.EKF()), sf.loglik(linear, data), rtol=1e-7)


@pytest.mark.parametrize("method", METHODS, ids=repr)
@pytest.mark.parametrize("gap", [0, 5])
def test_smoothing_after_a_wide_start_keeps_its_digits(method, gap):
    A, C = np.array([[1.0, 0.1], [0.0, 0.98]]), np.array([[1.0, 0.3]])
    linear = sf.LinearModel(A, np.ones((2, 1)), C, Q=0.01 * np.eye(2), R=0.1, P0=1e8 * np.eye(2))
    y = np.where(np.arange(60) < gap, np.nan, np.random.default_rng(0).normal(size=60))
    data = sf.Data(y, np.zeros(60))
    ours, exact = sf.smooth(restated(linear), data, method), sf.smooth(linear, data)
    assert_allclose(ours.cov, exact.cov, atol=1e-6)
    assert_allclose(ours.lag_cov, exact.lag_cov, atol=1e-6)


def test_new_values_and_data_compile_nothing():
    for method in METHODS:
        sf.score(ssm2(), record(ssm2(), 20), method)
    before = lowering.machine_code.cache_info().misses
    for method in METHODS:
        sf.score(ssm2().with_params(a=0.2), record(ssm2(), 35, missing=0.5), method)
    assert lowering.machine_code.cache_info().misses == before


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_a_breakdown_names_its_sample(method):
    model = sf.NonlinearModel(
        {},
        lambda p: sf.Normal(0.0, 1.0),
        lambda x, u, p, t: sf.Normal(0.5 * x + np.sqrt(6.5 - t), 1.0),
        lambda x, u, p, t: sf.Normal(x, 1.0),
    )
    assert np.isfinite(sf.loglik(model, np.zeros(8), method))
    with pytest.raises(sf.NumericalError, match="sample 8"):
        sf.loglik(model, np.zeros(20), method)


@pytest.mark.parametrize("method", [sf.EKF(), sf.UKF()], ids=repr)
def test_an_output_may_be_undefined_where_it_is_missing(method):
    def made(gain):
        return sf.NonlinearModel(
            {"a": 0.5},
            lambda p: sf.Normal(0.0, 1.0),
            lambda x, u, p, t: sf.Normal(p.a * x, 1.0),
            lambda x, u, p, t: sf.Normal(np.sin(x) * gain(t), 1.0),
        )

    y, ours, plain = [0.3, np.nan, -0.2], made(lambda t: (t - 1) / (t - 1)), made(lambda t: 1.0)
    assert_allclose(sf.smooth(ours, y, method).mean, sf.smooth(plain, y, method).mean)
    assert_allclose(sf.score(ours, y, method)["a"], sf.score(plain, y, method)["a"])


def test_an_exact_output_that_disagrees_is_impossible():
    model = sf.NonlinearModel(
        {},
        lambda p: sf.Normal(0.0, 1.0),
        lambda x, u, p, t: sf.Normal(0.5 * x, 0.0),
        lambda x, u, p, t: sf.Normal(x, 0.0),
    )
    assert_allclose(sf.loglik(model, [1.0, 0.5, 0.25], sf.EKF()), -0.5 * np.log(2 * np.pi) - 0.5)
    assert sf.loglik(model, [1.0, 0.5, 0.3], sf.EKF()) == -np.inf


def test_simulation_has_the_stated_noise():
    run = sf.simulate(ssm2(), 20_000, rng=0)
    assert_allclose(np.std(run.x[1:] - 0.7 * np.arctan(run.x[:-1])), 1.0, rtol=0.02)
    assert_allclose(np.std(run.y - 0.5 * run.x), 0.1, rtol=0.02)
    assert np.array_equal(run.y, sf.simulate(ssm2(), 20_000, rng=0).y)


def test_each_simulated_record_has_its_own_start():
    model, u = pendulum(), [np.ones((length, 1)) for length in (5, 1, 9)]
    starts = [[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]
    for run, own, x0 in zip(sf.simulate(model, u, x0=starts), u, starts, strict=True):
        assert np.array_equal(run.y, sf.simulate(model, own, x0=x0).y)


def test_compare_finds_the_first_state_of_a_noise_free_run():
    model, u = pendulum(), np.random.default_rng(0).standard_normal(300)
    data = sf.simulate(model, u, x0=[1.2, -1.0], dt=0.1).data
    found = sf.compare(model, data)
    assert_allclose(found.x0, [1.2, -1.0], atol=1e-6)
    assert_allclose(found.fit_percent, 100, atol=1e-4)
    assert (sf.compare(model, data, steps=3, method=sf.UKF()).fit_percent > 60).all()
