import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statefit as sf

COUNT = np.arange(400)
KEPT = np.delete(COUNT, [5, 6, 200])
JITTER = np.random.default_rng(0).uniform(-1, 1, 400)


@pytest.fixture
def read(tmp_path):
    def read(written, rows=slice(None), **options):
        numbers = np.arange(len(written))
        frame = pd.DataFrame({"t": written, "y": numbers, "u": numbers}).iloc[rows]
        frame.to_csv(tmp_path / "log.csv", index=False)
        return sf.read(tmp_path / "log.csv", "y", time="t", **options)

    return read


def dates(frequency, form):
    return pd.date_range("2001-01-01", periods=400, freq=frequency).strftime(form)


MONTH = 365.2425 * 86400 / 12
GRIDS = {
    "even": (3 + COUNT / 10, 0.1),
    "jitter": (1.7e9 + (COUNT + 0.04 * JITTER) / 50, 0.02),
    "drift": (np.cumsum(1 + 0.03 * (JITTER - JITTER.mean())), pytest.approx(1, rel=2e-3)),
    "rounded": (np.round(COUNT / 256, 3), 1 / 256),
    "single precision": (np.float32(COUNT) * np.float32(0.1), 0.1),
    "ISO": (dates("10ms", "%Y-%m-%dT%H:%M:%S.%f"), 0.01),
    "summer time": (pd.date_range("2021-03-25", periods=400, freq="h", tz="Europe/Rome"), 3600),
    "day first": (dates("D", "%d/%m/%Y"), 86400),
    "month first": (dates("h", "%m/%d/%y %I:%M %p"), 3600),
    "points": (dates("min", "%d.%m.%Y %H:%M"), 60),
    "bare midnight": (dates("h", "%d/%m/%Y %H:%M").str.removesuffix(" 00:00"), 3600),
    "month names": (dates("D", "%d-%b-%Y"), 86400),
    "spaced month names": (dates("6h", "%d %b %Y %H:%M:%S"), 21600),
    "digits": (dates("D", "%Y%m%d"), 86400),
    "clock": (dates("s", "%H:%M:%S"), 1),
    "months": (dates("MS", "%Y-%m"), MONTH),
    "digit months": (dates("MS", "%Y%m"), MONTH),
    "month ends": (dates("ME", "%Y-%m-%d"), MONTH),
    "last working days": (dates("BME", "%Y-%m-%d"), MONTH),
    "quarters": (pd.period_range("1901", periods=400, freq="Q"), 3 * MONTH),
}


@pytest.mark.parametrize("form", GRIDS)
def test_regular_stamps_give_dt_and_their_skipped_rows_become_gaps(read, form):
    stamps, dt = GRIDS[form]
    assert read(stamps).dt == dt
    data = read(stamps, KEPT)
    assert data.dt == dt
    assert_array_equal(data.y[:, 0], np.where(np.isin(COUNT, KEPT), COUNT, np.nan))


def test_skipped_months_get_their_dates(read):
    index = read(dates("ME", "%Y-%m-%d"), KEPT).records[0].index
    assert list(index) == list(pd.date_range("2001", periods=400, freq="ME"))


@pytest.mark.parametrize(
    "stamps", [COUNT + 0.2 * JITTER, np.cumsum(np.ceil(5 + 4 * JITTER)), np.geomspace(1, 99, 400)]
)
def test_uneven_stamps_stay_as_written(read, stamps):
    data = read(stamps, inputs="u")
    assert data.dt is None
    assert_allclose(data.time, stamps, rtol=1e-15)


def test_dt_moves_stamps_to_its_grid(read):
    data = read(COUNT + 0.2 * JITTER, KEPT, dt=1)
    assert (data.dt, len(data), np.isnan(data.y).sum()) == (1, 400, 3)
    with pytest.raises(sf.DataError, match="dt=3 is too long"):
        read(COUNT, dt=3)


def test_skipped_rows_with_inputs_are_named_and_can_be_mended_in_three_ways(read):
    with pytest.raises(sf.DataError, match=r"skips 3 rows .* 4.0 \(line 6\) and 7.0 \(line 7\)"):
        read(COUNT, KEPT, inputs="u")
    assert_array_equal(read(COUNT, KEPT, inputs="u", fill="linear").u[:, 0], COUNT)
    assert_array_equal(read(COUNT, KEPT, inputs="u", fill="hold").u[4:8, 0], [4, 4, 4, 7])
    pieces = read(COUNT, KEPT, inputs="u", stamps="split")
    assert [(time[0], len(time)) for time in pieces.time] == [(0, 5), (7, 193), (201, 199)]
    assert_array_equal(read(COUNT, KEPT, inputs="u", stamps="exact").time, KEPT)


def test_dates_that_run_newest_first_are_turned_round(read):
    assert_array_equal(read(dates("D", "%Y/%m/%d"), COUNT[::-1]).y[:, 0], COUNT)


def test_the_order_of_day_and_month_is_never_guessed(read):
    stamps = ["01/02/2024", "01/03/2024", "01/04/2024"]
    with pytest.raises(sf.DataError, match="whether the day or the month"):
        read(stamps)
    assert read(stamps, date_format="%m/%d/%Y").dt == 86400
    assert read(stamps, date_format="%d/%m/%Y").dt == MONTH


def test_date_and_time_of_day_may_be_two_columns(tmp_path):
    (tmp_path / "log").write_text("day clock y\n2024-01-31 23:59:00 1\n2024-02-01 00:00:00 2\n")
    assert sf.read(tmp_path / "log", time="day,clock").dt == 60


@pytest.mark.parametrize(
    ("stamps", "message"),
    [
        ([0, 1, 1, 2], r"does not increase between 1.0 \(line 3\) and 1.0 \(line 4\)"),
        ([0, np.nan, 2], "line 3, has no time"),
        (["2024-01-01", "2024-01-32", "2024-02-02"], "line 3, holds '2024-01-32'"),
        (["10:00", "10:01"], "hours or minutes"),
        ([0, 1, 2, 3, 1e12], "skips 999999999996 rows"),
    ],
)
def test_faulty_stamps_are_named(read, stamps, message):
    with pytest.raises(sf.DataError, match=message):
        read(stamps)


@pytest.mark.parametrize(
    ("stamps", "dt", "first"),
    [
        ("0 sec|0.1 sec|0.2 sec|0.3 sec", 0.1, None),
        ("0 hr|0.5 hr|1 hr|1.5 hr", 1800, None),
        ("23:59:58|23:59:59|00:00:00|00:00:01", 1, None),
        ("Nov-19|Dec-19|Jan-20|Feb-20", 2629746, "2019-11-01"),
        ("Jan-19|Feb-19|Mar-19|Apr-19", 2629746, "2019-01-01"),
        ("Jan-30|Jan-31|Feb-01|Feb-02", 86400, None),
        ("30/12/68|31/12/68|01/01/69|02/01/69", 86400, "1968-12-30"),
    ],
)
def test_stamps_as_spreadsheets_and_matlab_write_them(tmp_path, stamps, dt, first):
    rows = [f"{stamp},{n}.5\n" for n, stamp in enumerate(stamps.split("|"))]
    (tmp_path / "run.csv").write_text("t,y\n" + "".join(rows))
    data = sf.read(tmp_path / "run.csv", "y", time="t")
    assert (data.dt, data.y[:, 0].tolist()) == (dt, [0.5, 1.5, 2.5, 3.5])
    assert first is None or str(data.records[0].index[0]).startswith(first)


@pytest.mark.parametrize(("form", "first"), [("excel", 45292), ("datenum", 739252)])
def test_serial_dates_are_days_unless_they_are_declared(read, form, first):
    stamps = np.round(first + COUNT / 24, 8)
    assert read(stamps).dt == 1 / 24
    data = read(stamps, date_format=form)
    assert data.dt == 3600 and str(data.records[0].index[25]) == "2024-01-02 01:00:00"
    with pytest.raises(sf.DataError, match="centuries away"):
        read(stamps + 400_000, date_format=form)
