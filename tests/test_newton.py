"""What `newton` does for every kind of model and method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.signal import lfilter

import statefit as sf
from statefit.optimise.objective import Evaluated
from statefit.optimise.result import Status

U = np.random.default_rng(0).standard_normal(200)
BOX = sf.GreyBox(
    lambda p: {"A": p.a, "B": p.b, "C": 1, "Q": 0.09, "R": 0.25, "P0": 1.0}, {"a": 0.8, "b": 1.0}
)
DATA = sf.simulate(BOX, U, rng=1).data
BLACK_BOX = sf.LinearModel(A=0.5, B=1.0, C=1.0, Q=0.1, R=0.2)


def lag(q):
    return sf.NonlinearModel(
        {"a": 0.8, "b": 1.0},
        lambda p: sf.Normal(0.0, 1.0),
        lambda x, u, p, t: sf.Normal(p.a * x + p.b * u, q),
        lambda x, u, p, t: sf.Normal(x, 0.5),
    )


def ridge(x):
    return Evaluated(-200 * x @ x, -400 * x)


@pytest.mark.parametrize(
    ("model", "method", "q"),
    [
        (BOX, None, 0.3),
        (lag(0.3), sf.EKF(), 0.3),
        (lag(0.3), sf.GaussNewton(), 0.3),
        (lag(0.0), sf.Shooting(), 0.0),
        (lag(0.3), sf.FixedLag(500), 0.3),
    ],
    ids=["grey box", "EKF", "Gauss-Newton", "shooting", "particles"],
)
def test_one_penalty_serves_every_method(model, method, q):
    def loglik(x):
        return sf.loglik(sf.LinearModel(A=x[0], B=x[1], C=1.0, Q=q**2, R=0.25, P0=1.0), DATA)

    best = minimize(lambda x: -loglik(x) - ridge(x).value, [0.5, 0.5], method="Nelder-Mead").x
    fit = sf.newton(model, DATA, method, rng=0, penalty=ridge)
    found, stderr = (np.array(list(one.values())) for one in (fit.params, fit.stderr))
    assert fit.converged and best[1] < 0.85
    assert (np.abs(found - best) < 0.2 * stderr).all()
    assert fit.loglik == pytest.approx(loglik(found), abs=0.2)


def test_the_same_penalty_serves_a_black_box():
    plain, shrunk = sf.newton(BLACK_BOX, DATA), sf.newton(BLACK_BOX, DATA, penalty=ridge)
    sizes = [np.linalg.norm(fit.model.impulse_response()) for fit in (plain, shrunk)]
    assert shrunk.converged and sizes[1] < 0.8 * sizes[0]
    assert shrunk.loglik == pytest.approx(sf.loglik(shrunk.model, DATA))


def test_a_black_box_takes_several_starts_and_keeps_its_method_and_fixed_entries():
    one = sf.newton(BLACK_BOX, DATA)
    fit = sf.newton(BLACK_BOX, DATA, sf.Kalman(), starts=3)
    assert "of 3 starts" in fit.notes[-1] and fit.method == sf.Kalman() and fit.data is not None
    assert fit.loglik > one.loglik - 0.01
    assert sf.newton(BLACK_BOX, DATA, starts=3, fixed=["A[0, 0]"]).model.A == 0.5
    assert "of 2 starts" in sf.newton(BLACK_BOX, DATA, starts=[{"A": -0.5}]).notes[-1]
    with pytest.raises(sf.DataError):
        sf.newton(BLACK_BOX, sf.Data(DATA.y, U, time=np.arange(200) ** 1.1), starts=2)
    with pytest.raises(sf.ModelError, match="leave out method"):
        sf.newton(BLACK_BOX, DATA, sf.EKF())


def test_a_method_that_the_focus_does_not_need_is_mentioned():
    fit = sf.newton(lag(0.0), DATA, sf.UKF(), focus="simulation")
    assert fit.method == sf.Shooting("estimated") and "UKF" in fit.notes[0]


def test_a_fit_is_a_start_that_brings_its_method_and_focus():
    first = sf.newton(BOX, DATA, focus="simulation")
    again = sf.newton(first, DATA)
    assert again.options == first.options and again.params == pytest.approx(first.params, rel=1e-3)
    assert sf.newton(sf.newton(lag(0.3), DATA, sf.UKF()), DATA).method == sf.UKF()


def test_simulation_focus_splits_an_array_between_its_stages():
    def matrices(a, b, q, r):
        return {"A": a, "B": b, "C": 1, "Q": q**2, "R": r**2}

    start = {"a": 0.5, "b": 0.5, "q": 1.0, "r": 1.0}
    apart = sf.GreyBox(lambda p: matrices(p.a, p.b, p.q, p.r), start)
    joined = sf.GreyBox(lambda p: matrices(*p.all), {"all": list(start.values())})
    one, other = (sf.newton(model, DATA, focus="simulation") for model in (apart, joined))
    assert_allclose(np.abs(other.params["all"]), np.abs(list(one.params.values())), rtol=1e-3)
    assert_allclose(other.stderr["all"], list(one.stderr.values()), rtol=1e-2)


@pytest.mark.filterwarnings("ignore:.*on a bound")
@pytest.mark.parametrize("P0", [0.0, "diffuse"])
def test_data_without_noise_converge(P0):
    model = sf.GreyBox(
        lambda p: {"A": p.a, "B": p.b, "C": 1, "Q": p.q, "R": p.r, "P0": P0},
        {"a": 0.5, "b": 0.5, "q": sf.Positive(1.0), "r": sf.Positive(1.0)},
    )
    fit = sf.newton(model, sf.Data(lfilter([0, 1], [1, -0.9], U), U))
    assert fit.status == Status.CONVERGED and "rounding error" in fit.message
    assert (fit.params["a"], fit.params["b"]) == pytest.approx((0.9, 1.0), rel=1e-9)


@pytest.mark.parametrize("count", [2, 12])
def test_variances_that_add_up_are_all_named_however_small_some_end(count):
    def level(r):
        parameters = {"q": sf.Positive(1.0), "r": sf.Positive(r)}
        return sf.GreyBox(lambda p: {"A": 0.9, "C": 1, "Q": p.q, "R": np.sum(p.r)}, parameters)

    y = sf.simulate(level([1.0]), 300, rng=0).y
    with pytest.warns(sf.StatefitWarning, match="are confounded"):
        fit = sf.newton(level(np.logspace(-5, 1, count)), y)
    whole = sf.newton(level([1.0]), y)
    assert fit.confounded == tuple(f"r[{i}]" for i in range(count)) and not fit.on_bound
    assert (fit.params["r"].sum(), fit.stderr["q"]) == pytest.approx(
        (whole.params["r"][0], whole.stderr["q"]), rel=5e-3
    )
