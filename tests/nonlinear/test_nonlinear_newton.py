import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from nonlinear_models import pendulum, record
from numpy.testing import assert_allclose

import statefit as sf
from benchmarks.kok import exact_fit, ssm1, ssm2
from statefit.errors import silenced
from statefit.optimise.objective import Evaluated

METHODS = [sf.EKF(), sf.UKF(), sf.GaussNewton()]
each_method = pytest.mark.parametrize("method", METHODS, ids=lambda m: type(m).__name__)


def autoregression(parameters, pole=lambda p: p.a, noise=lambda p: p.r):
    return sf.NonlinearModel(
        parameters,
        lambda p: sf.Normal(0.0, 1.0),
        lambda x, u, p, t: sf.Normal(pole(p) * x, 1.0),
        lambda x, u, p, t: sf.Normal(x, noise(p)),
    )


AR_DATA = record(autoregression({"a": 0.8, "r": 0.5}), 400)


def values(named):
    return np.hstack([np.ravel(value) for value in named.values()])


@pytest.mark.parametrize(
    ("name", "model", "start"), [("ssm1", ssm1, (0.7, 0.0)), ("ssm2", ssm2, (0.5, 0.7))]
)
def test_estimates_and_errors_are_those_of_exact_maximum_likelihood(name, model, start):
    data = record(model(), 1000)
    exact, stderr = exact_fit(name, data.y[:, 0], values(model().params))
    for method in METHODS:
        fit = sf.newton(model(*start), data, method)
        assert fit.converged
        assert (np.abs(values(fit.params) - exact) < 0.25 * stderr).all()
        assert_allclose(values(fit.stderr), stderr, rtol=0.05)
        assert (np.abs(values(sf.score(fit.model, data, method))) * stderr < 1e-3).all()
        assert fit.loglik == sf.loglik(fit.model, data, method) == fit.history["loglik"][-1]
        assert_allclose(fit.history["loglik"][0], sf.loglik(model(*start), data, method))
        assert (fit.history["a"][0], fit.history["a"][-1]) == (start[0], fit.params["a"])


@each_method
def test_constraints_of_every_kind_with_gaps_and_records(method):
    truth = pendulum()
    parts = [record(truth, 300, 1, missing=0.2, seed=seed) for seed in (1, 2)]
    data = sf.Data([part.y for part in parts], [part.u for part in parts])
    start = truth.with_params(k=[1.0, 1.0], q=0.3, c=0.3, R=0.1 * np.eye(2), start=sf.Fixed(0.5))
    fit = sf.newton(start, data, method)
    assert fit.converged
    assert (fit.params["start"], fit.stderr["start"], fit.n_params) == (0.5, 0.0, 7)
    assert (np.abs(values(fit.params) - values(truth.params)) <= 4 * values(fit.stderr)).all()
    text = fit.summary()
    assert all(word in text for word in ("std err", "P>|z|", "R[1,0]", "fixed"))


def test_errors_are_in_the_users_units_whatever_the_constraint_or_scale():
    plain = sf.newton(autoregression({"a": 0.5, "r": 1.0}), AR_DATA, sf.EKF())
    step = 1e-4 * np.eye(2)

    def loglik(change):
        a, r = values(plain.params) + change
        return sf.loglik(plain.model.with_params(a=a, r=r), AR_DATA, sf.EKF())

    hessian = [
        [loglik(h + k) - loglik(h - k) - loglik(k - h) + loglik(-h - k) for h in step] for k in step
    ]
    assert_allclose(plain.cov, np.linalg.inv(np.array(hessian) / -4e-8), rtol=5e-3)
    for units, parameters in [
        ([1, 1], {"a": sf.Bounded(0.5, -1, 1), "r": sf.Positive(1.0)}),
        ([1e9, 1e-9], {"a": 0.5e9, "r": 1e-9}),
        ([1, 1], {"a": sf.Bounded(1.0, 0, 1), "r": sf.Positive(1e-9)}),
        ([1, 1], {"a": sf.Positive(1e-12), "r": sf.Positive(1e6)}),
    ]:
        model = autoregression(parameters, lambda p: p.a / units[0], lambda p: p.r / units[1])  # noqa: B023
        fit = sf.newton(model, AR_DATA, sf.EKF())
        assert_allclose(np.abs(values(fit.params)) / units, values(plain.params), rtol=1e-4)
        assert_allclose(values(fit.stderr) / units, values(plain.stderr), rtol=5e-3)


@each_method
@pytest.mark.parametrize("kind", [float, sf.Positive])
def test_confounded_parameters_are_named_and_get_no_errors(method, kind):
    parameters = {"R": kind(2.0), "C": kind(3e3), "r": sf.Positive(1.0), "spare": kind(1.0)}
    model = autoregression(parameters, lambda p: np.exp(-1e3 / (p.R * p.C)))
    with pytest.warns(sf.StatefitWarning, match="R and C are confounded|spare has no effect"):
        fit = sf.newton(model, AR_DATA, method)
    reduced = sf.newton(autoregression({"a": 0.5, "r": 1.0}), AR_DATA, method)
    assert fit.converged
    assert fit.uncertainty.confounded == (("R", "C"), ("spare",))
    assert np.isnan([fit.stderr[name] for name in ("R", "C", "spare")]).all()
    assert_allclose([fit.loglik, fit.stderr["r"]], [reduced.loglik, reduced.stderr["r"]], rtol=2e-3)


@each_method
def test_a_parameter_on_its_bound_is_named(method):
    model = autoregression({"a": sf.Bounded(0.2, 0, 0.6), "r": sf.Positive(1.0)})
    with pytest.warns(sf.StatefitWarning, match="a = .* on a bound"):
        fit = sf.newton(model, AR_DATA, method)
    held = sf.newton(model.with_params(a=sf.Fixed(0.6)), AR_DATA, method)
    assert fit.converged and fit.on_bound == ("a",) and np.isnan(fit.stderr["a"])
    assert (fit.history["a"] <= 0.6).all()
    assert_allclose([fit.params["a"], fit.stderr["r"]], [0.6, held.stderr["r"]], rtol=2e-3)


@each_method
def test_noise_that_is_not_there_is_on_its_bound(method):
    smooth = np.convolve(AR_DATA.y[:, 0], [0.7, 0.7], "valid")
    with pytest.warns(sf.StatefitWarning, match="r = .* on a bound"):
        fit = sf.newton(autoregression({"a": 0.5, "r": sf.Positive(1.0)}), smooth, method)
    assert fit.converged and fit.params["r"] < 1e-2


@each_method
@pytest.mark.parametrize("start", [(0.0, 0.0), (5.0, 5.0), (-1.0, 1e-3)])
def test_bad_starts_reach_the_maximum(method, start):
    data = record(ssm2(), 500)
    fit, best = (sf.newton(ssm2(*one), data, method) for one in (start, (0.7, 0.5)))
    assert fit.converged
    assert_allclose(np.abs(values(fit.params)), values(best.params), rtol=1e-4)


def test_gauss_newton_starts_with_the_papers_step():
    model, data, method = ssm1(0.55, 0.2), record(ssm1(), 300), sf.GaussNewton()
    G = method.score_terms(model, data)(model.parameters.theta).terms
    score = G.sum(axis=0)
    step = np.linalg.solve(G.T @ G - np.outer(score, score) / len(G), score)
    path = sf.newton(model, data, method).history
    assert_allclose([path["a"][1] - 0.55, path["b"][1] - 0.2], step, rtol=1e-4)


def test_threads_may_trace_and_compile_at_once():
    def fitted(noise):
        model = autoregression({"a": 0.5}, noise=lambda p: noise)
        return sf.newton(model, AR_DATA, sf.EKF()).params

    noises = [0.41, 0.42, 0.43, 0.44] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fitted, noises)) == list(map(fitted, noises))


def test_an_interrupt_hands_back_the_best_model_so_far():
    class Impatient(sf.EKF):
        def objective(self, model, data):
            function, calls = super().objective(model, data), iter(range(8))

            def counted(theta):
                if next(calls, None) is None:
                    raise KeyboardInterrupt
                return function(theta)

            return counted

    with pytest.warns(sf.StatefitWarning, match="interrupted"):
        fit = sf.newton(ssm2(5.0, 5.0), AR_DATA, Impatient())
    assert fit.interrupted and np.isnan(fit.stderr["a"])
    assert fit.history["loglik"][0] < fit.loglik == sf.loglik(fit.model, AR_DATA, sf.EKF())


def test_stopping_early_is_reported():
    with pytest.warns(sf.StatefitWarning, match="max_iter=1"):
        fit = sf.newton(ssm2(5.0, 5.0), record(ssm2(), 200), sf.EKF(), max_iter=1)
    assert not fit.converged and fit.iterations == 1


def test_several_starts_find_the_higher_maximum_on_any_executor():
    model = sf.NonlinearModel(
        {"w": 0.3},
        lambda p: sf.Normal(0.0, 1.0),
        lambda x, u, p, t: sf.Normal(0.5 * x + 2 * np.sin(p.w * t), 0.3),
        lambda x, u, p, t: sf.Normal(x + np.sqrt(p.w), 0.3),
    )
    data, trapped = record(model, 30), model.with_params(w=1.0)
    assert sf.newton(trapped, data, sf.EKF()).params["w"] > 0.5
    here = sf.newton(trapped, data, sf.EKF(), starts=30, rng=0)
    assert abs(here.params["w"] - 0.3) < 0.01
    assert any("failed" in note for note in here.notes)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        there = sf.newton(trapped, data, sf.EKF(), starts=30, rng=0, executor=pool)
    assert there.params == here.params
    assert sf.newton(trapped, data, sf.EKF(), starts=[{"w": 0.31}]).loglik > here.loglik - 1e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [({"maxiter": 3}, "no option 'maxiter'"), ({"starts": 0}, "starts"), ({"focus": "x"}, "focus")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(sf.ModelError, match=message):
        sf.newton(ssm2(), np.zeros(10), sf.EKF(), **options)


@pytest.mark.study
@pytest.mark.parametrize(
    ("name", "model", "start"), [("ssm1", ssm1, (0.7, 0.0)), ("ssm2", ssm2, (0.5, 0.7))]
)
def test_a_hundred_sets_against_exact_maximum_likelihood(name, model, start):
    truth, sets = values(model().params), [record(model(), 1000, seed=k) for k in range(100)]
    exact, stderr = np.swapaxes([exact_fit(name, data.y[:, 0], truth) for data in sets], 0, 1)
    for method in METHODS:
        fits = [sf.newton(model(*start), data, method) for data in sets]
        errors = np.array([values(fit.params) for fit in fits]) - truth
        ratio = np.mean(errors**2, axis=0) / np.mean((exact - truth) ** 2, axis=0)
        worst = np.abs(np.array([values(fit.stderr) for fit in fits]) / stderr - 1).max()
        print(f"{name} {method}: MSE ratios {ratio.round(3)}, worst standard error {worst:.1%} off")
        assert all(fit.converged for fit in fits)
        assert (ratio <= 1.15).all() and worst < 0.1


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_gauss_newton_refuses_a_state_that_only_scales_the_noise(level):
    model = sf.NonlinearModel(
        {"phi": 0.9},
        lambda p: sf.Normal([0.0, 0.0], 1.0),
        lambda x, u, p, t: sf.Normal(p.phi * x, 0.2),
        lambda x, u, p, t: sf.Normal(level * x[0], np.exp(x[1] / 2)),
    )
    with pytest.raises(sf.ModelError, match=r"x\[1\] reaches the outputs only through"):
        sf.newton(model, sf.simulate(model, 50, rng=0).data, sf.GaussNewton())


@pytest.mark.parametrize("gradient_noise", [0.0, 1e9])
def test_a_rough_likelihood_gives_no_standard_errors(gradient_noise):
    """A chaotic filter's gradient varies wildly over distances that hardly change its value."""

    class Rough(sf.EKF):
        def objective(self, model, data):
            return lambda a: Evaluated(
                -0.5 * (a - 1) @ (a - 1), 1 - a - gradient_noise * np.tanh(1e6 * (a - 1))
            )

    with silenced():
        fit = sf.newton(autoregression({"a": 1.0}, noise=lambda p: 0.5), AR_DATA, Rough())
    assert fit.converged == np.isfinite(fit.stderr["a"]) == (not gradient_noise)
    assert ("rough" in fit.message) == bool(gradient_noise)
