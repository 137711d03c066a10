import pickle

import numpy as np
import pytest
from scipy import stats

from statefit import Covariance, Data, DataError, ModelError, NonlinearModel, Normal, Positive
from statefit.compiler.lowering import Compiled
from statefit.compiler.tracing import symbols
from statefit.models.distributions import Transformed

COV = np.array([[2.0, 0.3, 0.1], [0.3, 1.0, -0.2], [0.1, -0.2, 0.5]])


def model(**changes):
    parts = {
        "parameters": {"a": 0.5, "s": Positive(0.1), "Q": Covariance(COV)},
        "initial": lambda p: Normal(np.zeros(3), 1.0),
        "transition": lambda x, u, p, t: Normal(p.a * np.tanh(x), cov=p.Q),
        "observation": lambda x, u, p, t: Normal(x[0] + t, p.s),
    }
    return NonlinearModel(**parts | changes)


def test_normal_density_leaves_out_missing_entries():
    traced, value = model().traced(0), symbols("value", 3)
    density = traced.transition.log_density(value, ~np.isnan(value))
    compiled = Compiled([traced.x, traced.theta, value], [density])
    x = np.array([0.1, 0.2, 0.3])
    for seen in ([0, 1, 2], [0, 2], [1]):
        y = np.full(3, np.nan)
        y[seen] = 0.7
        truth = stats.multivariate_normal(0.5 * np.tanh(x)[seen], COV[np.ix_(seen, seen)])
        got = compiled(x, model().parameters.theta, y)[0]
        np.testing.assert_allclose(got, truth.logpdf(y[seen]))


def test_noise_may_enter_through_any_function():
    def observation(x, u, p, t):
        return Transformed(lambda e: x[0] * np.exp(e[0]) + max(e[1], 0), Normal([0, 0], p.s))

    stated, noise = model(observation=observation), symbols("noise", 2)
    traced = stated.traced(0)
    compiled = Compiled([traced.x, traced.theta, noise], [traced.observation.from_normal(noise)])
    (got,) = compiled([2.0, 0, 0], stated.parameters.theta, [1.0, 3.0])
    np.testing.assert_allclose(got, [2 * np.exp(0.1) + 0.3])


def test_copies_and_equal_models_share_one_trace():
    first = model()
    copies = [first.with_params(a=0.9), model(), pickle.loads(pickle.dumps(first))]
    assert all(copy.traced(0) is first.traced(0) for copy in copies)
    assert (first.params["a"], copies[0].params["a"]) == (0.5, 0.9)
    assert model(initial=lambda p: Normal(np.zeros(3), 2.0)).traced(0) is not first.traced(0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transition": lambda x, u, p, t: x}, "transition.*must return a distribution"),
        ({"transition": lambda x, u, p, t: Normal(x[:2], 1)}, "2 values.*3 states"),
        ({"transition": lambda x, u, p, t: Normal(x + u[0], 1)}, "u has 0"),
        ({"transition": lambda x, u, p, t: Normal(p.b * x, 1)}, r"p\.b.*no parameter 'b'"),
        ({"transition": lambda x, u, p, t: Normal(x, p.Q)}, "cov="),
        ({"transition": lambda x, u, p, t: Normal(x, -1.0)}, "zero or more"),
        ({"transition": lambda x, u, p, t: Normal(x, cov=np.tril(p.Q))}, "symmetric"),
        ({"transition": lambda x, u, p, t: Normal(x, cov=COV - np.eye(3))}, "semidefinite"),
        ({"observation": lambda x, p: Normal(x, 1.0)}, "observation.*positional argument"),
        ({"initial": Normal(0.0, 1.0)}, "initial must be a function"),
    ],
)
def test_mistakes_are_explained(change, message):
    with pytest.raises(ModelError, match="(?s)" + message):
        model(**change).traced(0)


def test_outputs_must_match_the_data():
    with pytest.raises(DataError, match=r"returned 1 values.*2 outputs"):
        model().traced_for(Data(np.zeros((5, 2))))
