import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_der

from statefit.fitting.optimiser import Evaluated, maximise


@pytest.mark.parametrize("units", [[1, 1, 1], [1e-7, 1, 1e7]])
def test_rosenbrock_whatever_the_units(units):
    def objective(x):
        return Evaluated(-rosen(x / units), -rosen_der(x / units) / units)

    found = maximise(objective, np.array([-1.2, 1.0, 0.5]) * units, tol=1e-10)
    assert found.converged and (np.diff(found.values) > 0).all()
    assert_allclose(found.x / units, 1, atol=1e-4)


def test_a_saddle_point_is_left():
    def objective(x):
        miss = x[0] * x[1] - 1
        return Evaluated(-(miss**2), -2 * miss * x[::-1])

    found = maximise(objective, np.zeros(2))
    assert found.converged and found.point.value > -1e-3


def test_curved_limits_hold():
    def objective(x):
        return Evaluated(-((x - [3, 4]) ** 2).sum(), -2 * (x - [3, 4]))

    found = maximise(
        objective, [0.5, -0.5], tol=1e-8, limits=lambda x: (x[None] @ x - 1, 2 * x[None])
    )
    assert found.converged and max(x @ x for x in found.path) <= 1
    assert_allclose(found.x, [0.6, 0.8], atol=1e-3)


def test_running_out_of_steps_is_not_convergence():
    found = maximise(lambda x: Evaluated(-rosen(x), -rosen_der(x)), [-1.2, 1.0], max_iter=3)
    assert not found.converged and "max_iter=3" in found.message and len(found.values) == 4


def test_interruption_returns_the_best_point():
    calls = []

    def objective(x):
        calls.append(x)
        if len(calls) > 20:
            raise KeyboardInterrupt
        return Evaluated(-rosen(x), -rosen_der(x))

    found = maximise(objective, [-1.2, 1.0])
    assert found.interrupted and not found.converged and -rosen(found.x) == found.values[-1] > -24
