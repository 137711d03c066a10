"""Units and the sampling interval, from data to models and their copies."""

import pickle

import numpy as np
import pandas as pd
import pytest

import statefit as sf

RNG = np.random.default_rng(0)
RUN = sf.simulate(sf.LinearModel(0.8, 1, 1, Q=0.1, R=0.1), RNG.normal(size=200), rng=0).data
UNITS = {"temp": "K", "heat": "W"}
NAMES = {"outputs": ["temp"], "inputs": ["heat"]}
DATA = sf.Data(RUN.y, RUN.u, 1.0, **NAMES, time_unit="Seconds", units=UNITS)
GREY = sf.GreyBox(lambda p: {"A": p.a, "B": 1, "C": 1, "Q": 0.1, "R": 0.1}, {"a": 0.5})
NONLINEAR = sf.NonlinearModel(
    {"a": 0.5},
    lambda p: sf.Normal(0.0, 1.0),
    lambda x, u, p, t: sf.Normal(p.a * x + u, 0.3),
    lambda x, u, p, t: sf.Normal(x, 0.3),
)
ESTIMATORS = {
    "identify": lambda data: sf.identify(data, 1),
    "subspace": lambda data: sf.subspace(data, 1),
    "em": lambda data: sf.em(sf.LinearModel(0.5, 1, 1, Q=1, R=1), data, max_iter=2),
    "newton": lambda data: sf.newton(sf.LinearModel(0.5, 1, 1, Q=1, R=1), data),
    "grey box": lambda data: sf.newton(GREY, data),
    "nonlinear": lambda data: sf.newton(NONLINEAR, data, sf.EKF()),
}


def test_preparation_keeps_the_units():
    for data in (
        DATA[:9],
        sf.detrend(DATA),
        sf.decimate(DATA, 2),
        pickle.loads(pickle.dumps(DATA)),
    ):
        assert (data.time_unit, data.units) == ("s", UNITS)
    assert "temp (K)" in repr(DATA) and "dt=1 s" in repr(DATA)
    assert sf.Data(RUN.y, dt=pd.Timedelta("2min")).time_unit == "s"


@pytest.mark.parametrize("estimate", ESTIMATORS.values(), ids=ESTIMATORS)
def test_a_fitted_model_keeps_its_units_and_an_interval_of_one(estimate, tmp_path):
    fit = estimate(DATA)
    sf.save(fit.model, tmp_path / "model")
    for model in (fit.model, sf.load(tmp_path / "model", fit.model.with_metadata(dt=None))):
        assert (model.timed, model.dt, model.time_unit, model.units) == (True, 1, "s", UNITS)
        with pytest.raises(sf.DataError, match="dt=1 s but the data have dt=60"):
            sf.loglik(model, sf.Data(RUN.y, RUN.u, 60), fit.method)
        assert sf.loglik(model, RUN, fit.method) == pytest.approx(
            sf.loglik(model, DATA, fit.method)
        )
    assert sf.simulate(fit, RUN.u).data.units == UNITS


@pytest.mark.parametrize("estimate", ESTIMATORS.values(), ids=ESTIMATORS)
def test_a_fit_to_data_without_an_interval_suits_any(estimate):
    fit = estimate(RUN)
    assert not fit.model.timed
    assert np.isfinite(sf.loglik(fit.model, sf.Data(RUN.y, RUN.u, 60), fit.method))


def test_intervals_are_compared_in_one_unit():
    model = sf.LinearModel(0.5, C=1, Q=1, R=1, dt=2, time_unit="min")
    assert sf.loglik(model, sf.Data(RUN.y, dt=120, time_unit="s")) == sf.loglik(model, RUN.y)
    with pytest.raises(sf.DataError, match="dt=2 min"):
        sf.loglik(model, sf.Data(RUN.y, dt=2, time_unit="s"))


def test_rates_are_not_applied_to_another_unit_of_time():
    matrices = {"A": -1, "C": 1, "Q": 1, "R": 1, "time_unit": "h"}
    model = sf.GreyBox(lambda p: matrices, {}, continuous=True)
    with pytest.raises(sf.DataError, match="counts time in h"):
        sf.loglik(model, sf.Data(RUN.y, dt=60, time_unit="s"))


def test_a_summary_names_the_units():
    text = sf.identify(DATA, 1).summary()
    assert "Hz" in text and "temp (K)" in text and "heat (W)" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dt": 1, "time_unit": "furlong"}, "must be one of"),
        ({"dt": 1, "time_unit": "m"}, "must be one of"),
        ({"time_unit": "s"}, "needs dt"),
        ({"units": {"flow": "l/s"}}, "the channels are"),
        ({"units": "K"}, "by channel name"),
        ({"time": pd.date_range("2024", periods=200), "time_unit": "d"}, "count in seconds"),
    ],
)
def test_bad_units_name_the_cause(options, cause):
    with pytest.raises(sf.DataError, match=cause):
        sf.Data(RUN.y, **options)


def test_dask_names_a_task_without_reading_its_file(tmp_path, monkeypatch):
    from dask import tokenize

    np.save(tmp_path / "y.npy", np.zeros(100_000))
    record = sf.Data(np.load(tmp_path / "y.npy", mmap_mode="r")).records[0]
    sizes, original = [0], tokenize.hash_buffer_hex
    monkeypatch.setattr(
        tokenize, "hash_buffer_hex", lambda b: sizes.append(memoryview(b).nbytes) or original(b)
    )
    tokenize.tokenize(len, record)
    assert max(sizes) < 10_000
