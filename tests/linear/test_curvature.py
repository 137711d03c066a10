import numpy as np
import pytest
from numpy.testing import assert_allclose

import statefit as sf
from benchmarks.workloads import Size, workload
from statefit.fitting.linear.kalman_objective import KalmanObjective
from statefit.states.kalman.predictor.innovations import Innovations
from statefit.states.kalman.predictor.likelihood import PredictionError, PredictorRun, ScaledSignals
from statefit.states.scaling import Scaling


def setting(missing=0.0):
    system, data = workload(Size(3, 2, 2, 190, 0), missing=missing)
    data = sf.Data([data.y[:150], data.y[150:]], [data.u[:150], data.u[150:]])
    scaling = Scaling.of(data)
    form = Innovations.from_noise(*scaling.standard(system), 3, 2)
    free = np.ones(form.theta.shape, bool)
    free[3:, -2:] = False
    return ScaledSignals(data, scaling), form, free


def differences(function, x):
    return np.array([(function(x + h) - function(x - h)) / 2e-6 for h in 1e-6 * np.eye(len(x))])


@pytest.mark.parametrize("diagonal", [False, True])
def test_predictor_derivatives_equal_finite_differences(diagonal, monkeypatch):
    signals, form, free = setting()
    monkeypatch.setattr(signals, "_size", 64)
    objective = PredictionError(signals, form, free, diagonal)
    x, point = objective.start, objective(objective.start)
    assert_allclose(point.gradient, differences(lambda x: objective(x).value, x), atol=1e-4)
    information, exact = point.curvatures(True)
    assert_allclose(exact, -differences(lambda x: objective(x).gradient, x), atol=1e-3)
    assert np.linalg.eigvalsh(information)[0] > -1e-8


@pytest.mark.parametrize("initial", ["estimated", "stationary", "diffuse", "shared"])
def test_gradient_with_gaps_equals_finite_differences(initial):
    objective = KalmanObjective(*setting(0.2), initial)
    slopes = differences(lambda x: objective(x).value, objective.start)
    assert_allclose(objective(objective.start).gradient, slopes, rtol=1e-5, atol=1e-4)


def test_local_coordinates_leave_out_exactly_the_changes_of_basis_and_origin():
    signals, form, free = setting()
    objective = PredictionError(signals, form, free)
    point = objective(objective.start)
    *local, coordinates = point.curvature(exact=True)[:3]
    directions = coordinates.local(np.eye(len(objective.start)))
    assert_allclose(coordinates.whole(np.eye(len(local[0]))), directions.T, atol=1e-15)
    assert directions.shape[0] - directions.shape[1] == 3 * 3 + 3
    assert_allclose(directions.T @ directions, np.eye(directions.shape[1]), atol=1e-12)
    for found, whole in zip(local, point.curvatures(True), strict=True):
        assert_allclose(found, directions.T @ whole @ directions, atol=1e-7)
    assert np.linalg.eigvalsh(local[0])[0] > 1e-4


def test_the_information_of_a_predictor_with_a_double_pole_on_the_unit_circle():
    signals, form, free = setting()
    form.theta[:3, :3] = [[1, 0.1, 0], [0, 1, 0], [0, 0, 0.5]] + form.K @ form.C
    objective = PredictionError(signals, form, free)
    point = objective(objective.start)
    white = np.linalg.inv(np.linalg.cholesky(point.form.cov))

    def errors(x):
        segments = PredictorRun(signals, objective.form(x)).first_pass()
        return np.concatenate([segment.e @ white.T for segment in segments]).ravel()

    slopes = differences(errors, objective.start)
    sizes = np.linalg.norm(slopes, axis=1)
    misfit = (point.curvatures(False)[0] - slopes @ slopes.T) / np.outer(sizes, sizes)
    assert abs(misfit).max() < 1e-5
