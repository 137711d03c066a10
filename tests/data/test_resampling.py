import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statefit as sf


@pytest.mark.parametrize("dt", [0.25, 1, 7])
def test_inputs_keep_their_area_and_outputs_are_means_of_what_was_measured(dt):
    rng = np.random.default_rng(0)
    time = 5 + np.cumsum(rng.exponential(size=200))
    y, u = rng.normal(size=(2, 200, 2))
    y[rng.random((200, 2)) < 0.3] = np.nan
    data = sf.resample(sf.Data(y, u, time=time), dt)
    assert data.dt == dt and abs(data.time[-1] - time[-1]) <= dt / 2
    for k, start in enumerate(time[0] + dt * np.arange(len(data))):
        lasting = np.diff(np.clip(np.append(time, np.inf), start, start + dt))
        assert_allclose(data.u[k], lasting @ u / dt, atol=1e-11)
        assert_allclose(data.y[k], pd.DataFrame(y[np.abs(time - start) < dt / 2]).mean())


@pytest.mark.parametrize("factor", [1, 2, 3, 10])
def test_even_samples_are_thinned_without_a_lag(factor):
    time = 1.7e9 + np.arange(301) / 10
    data = sf.resample(sf.Data(np.arange(301.0), np.full(301, 0.1), time=time), factor / 10)
    assert_allclose(data.y[1:-1, 0], np.arange(0, 301, factor)[1:-1], rtol=1e-13)
    assert (data.u == 0.1).all()


def test_a_finer_grid_invents_no_output():
    data = sf.resample(sf.Data([1.0, 2, 3], [4.0, 5, 6], dt=2), 1)
    assert_array_equal([data.y[:, 0], data.u[:, 0]], [[1, np.nan, 2, np.nan, 3], [4, 4, 5, 5, 6]])


def test_pandas_keeps_its_names_and_its_local_days():
    hours = pd.date_range("2021-10-28", periods=24 * 7, freq="h", tz="Europe/Rome", name="when")
    daily = sf.resample(pd.Series(1.0, hours, name="load"), datetime.timedelta(days=1))
    assert (daily.name, daily.index.name) == ("load", "when")
    assert list(daily.index) == list(pd.date_range("2021-10-28", periods=8, tz="Europe/Rome"))


def test_records_keep_their_place_in_time_and_their_units():
    runs = sf.Data([np.ones(3)] * 2, time=[np.r_[0, 0.9, 2.2], np.r_[9, 9.5, 12]], time_unit="min")
    data = sf.resample(runs, datetime.timedelta(seconds=60))
    assert (data.dt, data.time_unit) == (1, "min")
    assert [list(time) for time in data.time] == [[0, 1, 2], [9, 10, 11, 12]]


def test_an_event_driven_record_gives_its_system():
    rng = np.random.default_rng(1)
    time = np.cumsum(rng.exponential(0.2, 6000))
    u, x = np.repeat(rng.normal(size=200), 30), np.zeros(6000)
    for k, decay in enumerate(np.exp(-np.diff(time) / 10)):
        x[k + 1] = decay * x[k] + (1 - decay) * 2 * u[k]
    fit = sf.identify(sf.resample(sf.Data(x + 0.01 * rng.normal(size=6000), u, time=time), 1), 1)
    assert fit.model.A.item() == pytest.approx(np.exp(-0.1), abs=0.003)
    assert sf.gain(fit).value.item() == pytest.approx(2, rel=0.03)


def test_data_without_times_and_a_step_in_the_wrong_unit_are_refused():
    with pytest.raises(sf.DataError, match="needs the times"):
        sf.resample(np.ones(9), 2)
    for dt in 1e-9, 1e-300:
        with pytest.raises(sf.DataError, match="check its unit"):
            sf.resample(sf.Data(np.ones(9), dt=60), dt)
