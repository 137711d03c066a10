import pickle

import numpy as np
import pytest
from scipy import special, stats

import statefit as sf
from statefit.compiler import lane_math
from statefit.compiler.calling import call
from statefit.compiler.draws import Draws
from statefit.compiler.graph import ordered
from statefit.compiler.lanes import Lanes, new_control, new_rows
from statefit.compiler.lowering import Compiled
from statefit.compiler.rolling import rolled
from statefit.compiler.tracing import symbols
from statefit.numerics.jit import kernel


@kernel
def _call(address, control, given, found, totals):
    call(address, (control, given, found, totals))


def on_lanes(values, given, draws=None, **totals):
    """`values` in the symbols x, for each column of `given`."""
    count = given.shape[1]
    program = Lanes([], [symbols("x", len(given))], [values], draws=draws, **totals)
    rows, found, reduced = new_rows(len(given), count), new_rows(len(values), count), np.zeros(4)
    rows[:, :count] = given
    _call(program.address, new_control(count, np.random.default_rng(0)), rows, found, reduced)
    return found[:, :count], reduced


def sample(law, count=40_000):
    draws = Draws()
    return on_lanes(law.sample(draws), np.zeros((1, count)), draws)[0]


def log_density(law, values):
    y = symbols("y", law.size)
    return Compiled([y], [law.log_density(y, y == y)])(np.reshape(values, (len(values), -1)))[0]


@pytest.mark.parametrize("name", [*sorted(set(lane_math.EXPANSIONS) - {"power", "lgamma"}), "cosh"])
def test_vector_functions_equal_numpys(name):
    rng, function = np.random.default_rng(0), getattr(np, name)
    x = rng.standard_normal(5000) * 10.0 ** rng.uniform(-12, 2.2, 5000)
    x = np.append(x, [0, 1, -1, np.nan, np.inf, -np.inf, 709.5, 800, -800, 1e-310, 12345.678])
    with np.errstate(all="ignore"):
        expected = function(x)
    found = on_lanes(function(symbols("x", 1)), x[None])[0][0]
    np.testing.assert_allclose(found, expected, rtol=2e-14, atol=1e-300)


def test_vector_lgamma_equals_scipys():
    x = np.random.default_rng(0).standard_normal(5000) * np.logspace(-9, 9, 5000)
    x = np.append(x, [0, 1, 2, 8, -1, -7, np.nan, np.inf, 1e200])
    found = on_lanes(special.gammaln(symbols("x", 1)), x[None])[0][0]
    np.testing.assert_allclose(found, special.gammaln(x), rtol=2e-14, atol=2e-14)


def test_many_functions_are_called_instead_of_written_out():
    def many(x):
        return [f(k * x) for k in np.linspace(0.1, 2, 15) for f in (np.exp, np.log, np.cos)]

    x = np.linspace(0.1, 3, 37)
    np.testing.assert_allclose(on_lanes(many(symbols("x", 1)[0]), x[None])[0], many(x), atol=1e-13)


def test_long_sums_of_like_terms_become_loops():
    rng = np.random.default_rng(0)
    C, given = rng.normal(size=(70, 2)), rng.normal(size=(2, 37))

    def sums(x):
        rates = np.exp(C @ x)
        shares = rates / rates.sum()
        mixed = x[0] - np.sum(rates[::2] * C[::2, 0] - np.sin(rates[1::2]))
        return [rates.sum(), np.sum(shares * np.log(shares)), mixed, rates[3]]

    values = sums(symbols("x", 2))
    varying = {expr.key for expr in ordered(values)}
    assert len(ordered(rolled(values, varying))) < len(ordered(values)) / 10
    expected = np.transpose([sums(x) for x in given.T])
    np.testing.assert_allclose(on_lanes(values, given)[0], expected, rtol=1e-11)


def test_counts_at_the_ends_of_their_range():
    draws, x = Draws(), symbols("x", 2)
    given = np.array([[0, 5, 5, -1, 2.5, np.nan, np.inf], [0.3, 0, 1, 0.5, 0.5, 0.5, 0.5]])
    binomial, poisson = on_lanes([draws.binomial(*x), draws.poisson(x[0])], given, draws)[0]
    np.testing.assert_equal(binomial, [0, 0, 5, *[np.nan] * 4])
    np.testing.assert_equal(poisson[[0, 3, 5, 6]], [0, *[np.nan] * 3])


def test_vector_power_tables_and_totals():
    grid = np.meshgrid([-2.5, -1, 0, 0.3, 1, 7, np.nan], [-3, -0.7, 0, 2, 5, 1.3])
    a, b = given = np.reshape(grid, (2, -1))
    x, table = symbols("x", 2), ([-1, 0, 3], [4, 2, 8])
    found, totals = on_lanes(
        [x[0] ** x[1], np.interp(x[1], *table)], given, sums=[x[1] + 1], maxima=[x[0] - 9]
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, [a**b, np.interp(b, *table)], rtol=1e-14)
    np.testing.assert_allclose(totals[:2], [np.sum(b + 1), -2])


def logistic():
    return sf.CustomLaw(lambda y: -y - 2 * np.log1p(np.exp(-y)), lambda rng: rng.logistic())


def beta():
    return sf.CustomLaw(lambda y: np.log(12 * y * (1 - y) ** 2), lambda rng: rng.beta(2.0, 3.0))


LAWS = {
    "normal": (lambda: sf.Normal(1.0, 2.0), stats.norm(1, 2)),
    "t": (lambda: sf.StudentT(5.0, 1.0, 2.0), stats.t(5, 1, 2)),
    "laplace": (lambda: sf.Laplace(1.0, 2.0), stats.laplace(1, 2)),
    "lognormal": (lambda: sf.LogNormal(0.5, 0.3), stats.lognorm(0.3, scale=np.exp(0.5))),
    "gamma": (lambda: sf.Gamma(3.5, 2.0), stats.gamma(3.5, scale=2)),
    "small gamma": (lambda: sf.Gamma(0.3, 2.0), stats.gamma(0.3, scale=2)),
    "poisson": (lambda: sf.Poisson(2.5), stats.poisson(2.5)),
    "large poisson": (lambda: sf.Poisson(500.0), stats.poisson(500)),
    "negative binomial": (lambda: sf.NegativeBinomial(12.0, 4.0), stats.nbinom(4, 0.25)),
    "binomial": (lambda: sf.Binomial(9, 0.3), stats.binom(9, 0.3)),
    "large binomial": (lambda: sf.Binomial(1000, 0.02), stats.binom(1000, 0.02)),
    "split binomial": (lambda: sf.Binomial(400, 0.85), stats.binom(400, 0.85)),
    "huge poisson": (lambda: sf.Poisson(5000.0), stats.poisson(5000)),
    "huge binomial": (lambda: sf.Binomial(4000, 0.6), stats.binom(4000, 0.6)),
    "middling poisson": (lambda: sf.Poisson(33.0), stats.poisson(33)),
    "logistic": (logistic, stats.logistic()),
    "beta": (beta, stats.beta(2, 3)),
    "transformed": (
        lambda: sf.Transformed(lambda v: 1 + 2 * np.exp(v), sf.Normal(0.0, 0.5)),
        stats.lognorm(0.5, 1, 2),
    ),
}


@pytest.mark.parametrize("name", LAWS)
def test_density_and_sampler_equal_scipys(name):
    make, truth = LAWS[name]
    law = pickle.loads(pickle.dumps(make()))
    points = np.unique(truth.ppf(np.linspace(0.001, 0.999, 60)))
    exact = getattr(truth, "logpmf", None) or truth.logpdf
    tried = points if name == "beta" else np.append(points, [-1.0, 0.5, 20.0])
    np.testing.assert_allclose(log_density(law, tried), exact(tried), rtol=1e-10)
    assert log_density(law, [np.nan]) == 0
    drawn = sample(law)[0]
    assert np.abs((drawn[:, None] <= points).mean(0) - truth.cdf(points)).max() < 0.01
    if not law.gaussian_noise and name != "beta":
        mean, above = (float(law.from_normal(np.full(1, z))[0]) for z in (0.0, 1.0))
        np.testing.assert_allclose([mean, above - mean], [truth.mean(), truth.std()])


def test_draws_are_independent():
    drawn = sample(sf.Independent(sf.Normal(np.zeros(3), 1.0), sf.Laplace(), sf.Poisson(3.0)))
    series = np.vstack([drawn[:, 1:], drawn[:, :-1], drawn[:2, 1:] ** 2])
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.03


def test_gaps_leave_the_marginal_density():
    cov = np.array([[2.0, 0.8], [0.8, 1.0]])
    law = sf.Independent(sf.Normal([0.0, 1.0], cov=cov), sf.Poisson(3.0))
    found = log_density(law, [[0.3, 0.4, 2], [np.nan, 0.4, 2], [0.3, 0.4, np.nan]])
    both, count = stats.multivariate_normal([0, 1], cov).logpdf([0.3, 0.4]), stats.poisson(3)
    expected = [both + count.logpmf(2), stats.norm(1).logpdf(0.4) + count.logpmf(2), both]
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sf.Poisson(-1.0), "rate must be zero or more"),
        (lambda: sf.StudentT(0.0, 1.0), "df must be"),
        (lambda: sf.Binomial(0.3, 10), "n must be a whole number"),
        (lambda: sf.Gamma([1, 2], [1, 2, 3]), "one length"),
        (lambda: sf.Independent(1.0), "takes distributions"),
        (lambda: sf.CustomLaw(), "write CustomLaw"),
    ],
)
def test_bad_arguments_are_named(make, words):
    with pytest.raises(sf.ModelError, match=words):
        make()


@pytest.mark.parametrize(
    "law",
    [
        lambda mean: sf.Transformed(lambda v: mean * np.exp(v), sf.Normal(0.0, 0.1)),
        lambda mean: sf.CustomLaw(sample=lambda rng: rng.poisson(mean)),
    ],
)
def test_simulation_fits_take_the_centre_of_a_law_given_by_a_function(law):
    model = sf.NonlinearModel(
        {"a": 0.7},
        lambda p: sf.Normal(100.0, 0.0),
        lambda x, u, p, t: law(p.a * x),
        lambda x, u, p, t: sf.Normal(x, 0.1),
    )
    y = 100 * 0.8 ** np.arange(20) + 0.01 * np.cos(2.0 * np.arange(20))
    assert sf.newton(model, y, sf.EKF(), focus="simulation").params["a"] == pytest.approx(0.8, 1e-3)
