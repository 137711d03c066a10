import numpy as np
import pandas as pd
import pytest
import scipy.signal
from numpy.testing import assert_allclose, assert_array_equal

import statefit as sf
from statefit.data import filtering

NOISE = np.random.default_rng(0).normal(size=(200, 2))
FRAME = pd.DataFrame(NOISE, pd.date_range("2001", periods=200, freq="MS"), ["temp", "flow"])


@pytest.mark.parametrize(("at", "cut"), [(0.29, 58), (150, 150), (-20, 180), ("2002-01-01", 12)])
def test_split_by_fraction_count_or_date(at, cut):
    first, second = sf.split(FRAME, at)
    pd.testing.assert_frame_equal(first, FRAME[:cut])
    pd.testing.assert_frame_equal(second, FRAME[cut:])


def test_split_cuts_each_record_and_keeps_time():
    first, second = sf.split(sf.Data([NOISE, NOISE[:50]], dt=2))
    assert [len(y) for y in first.y] == [100, 25]
    assert [time[0] for time in second.time] == [200, 50]


def test_detrend_agrees_with_scipy_on_outputs_and_inputs():
    for degree, kind in enumerate(["constant", "linear"]):
        data = sf.detrend(sf.Data(NOISE[:, 0], NOISE[:, 1], dt=0.1), degree)
        expected = scipy.signal.detrend(NOISE, axis=0, type=kind)
        assert_allclose(np.hstack([data.y, data.u]), expected, atol=1e-12)
    pd.testing.assert_frame_equal(sf.detrend(FRAME), pd.DataFrame(expected, *FRAME.axes))


def test_detrend_follows_uneven_times_around_gaps():
    time = 1.7e9 + np.cumsum(np.exp(NOISE[:, 0]))
    y = np.where(NOISE[:, 1] > 1, np.nan, 3 + 0.01 * (time - 1.7e9) ** 2)
    assert_allclose(sf.detrend(sf.Data(y, time=time), 2).y[:, 0], 0 * y, atol=1e-4)


@pytest.mark.parametrize("wrap", [sf.Data, lambda y: pd.Series(y, FRAME.index)])
def test_a_trend_continues_into_the_second_part(wrap):
    ramp = np.arange(200.0) + 5 * (np.arange(200) >= 100)
    train, test = sf.split(wrap(ramp))
    rest = sf.detrend(test, like=train)
    assert_allclose(rest.y if isinstance(rest, sf.Data) else rest, 5)


@pytest.mark.parametrize("factor", [2, 5, 12])
def test_decimate_passes_slow_sines_in_phase_and_removes_fast_ones(factor):
    t = np.arange(200 * factor + 1)[:, None]
    slow = np.sin(np.pi / factor * np.linspace(0.01, 0.7, 15) * t + 1)
    fast = np.sin(np.pi * np.linspace(1 / factor, 1, 200) * t + 1)
    data = sf.decimate(sf.Data(slow, fast, dt=0.5), factor)
    assert data.dt == factor / 2
    assert_allclose(data.y[16:-16], slow[::factor][16:-16], atol=1e-3)
    assert np.abs(data.u[16:-16]).max() < 10 ** (-70 / 20)


def test_decimate_keeps_offsets_and_ramps_to_the_ends_and_gaps_in_place():
    ramp = 1e4 + np.arange(50.0)
    ramp[[7, 12]] = np.nan
    assert_allclose(sf.decimate(ramp, 4), ramp[::4], rtol=1e-12)


def test_decimate_does_not_depend_on_the_chunks_it_reads(monkeypatch, tmp_path):
    signals = np.tile(NOISE, (30, 1))
    whole = sf.decimate(signals, 3)
    np.save(tmp_path / "signals.npy", signals)
    monkeypatch.setattr(filtering, "_CHUNK_VALUES", 1)
    mapped = np.load(tmp_path / "signals.npy", mmap_mode="r")
    assert_allclose(sf.decimate(mapped, 3), whole, atol=1e-13)


def test_decimate_keeps_names_and_dates():
    thinned = sf.decimate(FRAME["flow"], 3)
    assert thinned.name == "flow" and thinned.index.equals(FRAME.index[::3])


def test_fill_inputs_holds_or_joins_known_values():
    u = np.array([np.nan, 1, np.nan, np.nan, 4, np.nan])
    assert_array_equal(sf.fill_inputs(u), [1, 1, 1, 1, 4, 4])
    assert_array_equal(sf.fill_inputs([u, u[:3]], "linear")[0], [1, 1, 2, 3, 4, 4])
    series = pd.Series(u, pd.to_datetime([0, 1, 2, 6, 7, 8], unit="s"), name="heat")
    pd.testing.assert_series_equal(
        sf.fill_inputs(series, "linear"), series.interpolate("time").bfill()
    )
    assert np.isnan(u[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sf.split(NOISE, 200), "empty"),
        (lambda: sf.split(NOISE, 1.5), "fraction"),
        (lambda: sf.split(NOISE, "2020"), "with dates"),
        (lambda: sf.detrend(NOISE, "linear"), "integer"),
        (lambda: sf.detrend(NOISE[:2], 2), "needs 3 samples"),
        (lambda: sf.detrend(NOISE, like=NOISE), "needs times"),
        (lambda: sf.decimate(NOISE, 2.5), "integer"),
        (lambda: sf.decimate(sf.Data([1, 2, 3], time=[0, 1, 3]), 2), "evenly spaced"),
        (lambda: sf.fill_inputs([np.nan, np.nan]), "no values"),
        (lambda: sf.fill_inputs(NOISE, "cubic"), "'hold' or 'linear'"),
    ],
)
def test_bad_requests_name_the_cause(call, message):
    with pytest.raises(sf.DataError, match=message):
        call()


def test_decimating_bridges_long_gaps_wherever_they_lie():
    ramp = np.arange(40_000.0)
    for start in range(16_000, 16_600, 150):
        holed = np.where((ramp >= start) & (ramp < start + 700), np.nan, ramp)
        np.testing.assert_allclose(sf.decimate(holed, 2), holed[::2], atol=1e-8)
