import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statefit as sf
from statefit.data.grid import find_grid
from statefit.io.tables import text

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
    "marked months": (dates("MS", "%YM%m"), MONTH),
    "month before day": (dates("h", "%b %d %Y %I:%M%p"), 3600),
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
    assert_array_equal(read(COUNT, dt=3).y[1:-1, 0], COUNT[3:-1:3])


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


def test_rows_with_no_reading_leave_the_grid_alone(tmp_path):
    rows = [f"{10 * n},{n},{n}," for n in range(30)]
    events = {0: "-3,,,start", 4: "31,,,door", 5: "40,,,door", 9: ",,,reset", 30: "295,,,stop"}
    for row, event in reversed(events.items()):
        rows.insert(row, event)
    (tmp_path / "log.csv").write_text("\n".join(["t,y,u,event", *rows]))
    for inputs in None, "u":
        data = sf.read(tmp_path / "log.csv", "y", inputs, "t")
        assert (data.dt, data.time[0], data.y[:, 0].tolist()) == (10, 0, list(range(30)))


def test_empty_rows_on_the_grid_stay_missing_samples():
    y = np.where((COUNT % 3 == 1) & (COUNT < 390), COUNT, np.nan)
    assert_array_equal(sf.read(pd.DataFrame({"t": COUNT, "y": y}), time="t").y[:, 0], y)


LATE = {
    "one": COUNT + 0.4 * (COUNT == 50),
    "past the middle": COUNT + 0.7 * np.isin(COUNT, [50, 90]),
    "two alike": COUNT + 0.85 * np.isin(COUNT, [50, 51]),
    "the first": COUNT + 0.3 * (COUNT == 0),
    "the last": COUNT + 0.6 * (COUNT == 399),
    "a burst": np.where((COUNT > 50) & (COUNT < 54), 53.9 + COUNT / 1000, COUNT),
    "the clock is held up": COUNT + 1.7 * (COUNT > 0) + 0.4 * (COUNT > 200),
    "amid jitter": COUNT + 0.02 * JITTER + 0.6 * (COUNT == 50),
}


@pytest.mark.parametrize("dt", [None, 0.01])
@pytest.mark.parametrize("form", LATE)
def test_a_few_late_samples_are_named_and_keep_their_place(read, form, dt):
    with pytest.warns(sf.StatefitWarning, match=r"late.*\(line \d+\)"):
        data = read(LATE[form] / 100, inputs="u", dt=dt)
    assert data.dt == 0.01
    assert_array_equal([data.y[:, 0], data.u[:, 0]], [COUNT, COUNT])
    assert_allclose(read(LATE[form], stamps="exact").time, LATE[form])


@pytest.mark.parametrize("after", [0.05, 0.25, 0.5, 0.75])
def test_an_extra_sample_is_named_and_its_input_counts_for_the_time_that_it_holds(after):
    frame = pd.DataFrame({"t": COUNT * 1.0, "y": COUNT * 1.0, "u": 1.0 * (COUNT > 50)})
    frame.loc[400] = 50 + after, 999, 1
    with pytest.warns(sf.StatefitWarning, match=rf"extra.*{50 + after} \(data row 52\)"):
        data = sf.read(frame.sort_values("t"), "y", "u", "t")
    assert (data.dt, data.y[:, 0].tolist()) == (1, list(COUNT))
    assert_allclose(data.u[49:52, 0], [0, 1 - after, 1])


@pytest.mark.parametrize("after", [0.12, 0.88])
def test_an_extra_sample_within_the_reach_of_jitter_does_not_displace_its_neighbour(after):
    frame = pd.DataFrame({"t": COUNT + 0.04 * JITTER * (abs(COUNT - 50) > 2), "y": COUNT})
    frame.loc[400] = 50 + after, 999
    with pytest.warns(sf.StatefitWarning, match="extra"):
        assert_array_equal(sf.read(frame.sort_values("t"), time="t").y[:, 0], COUNT)


@pytest.mark.parametrize("pause", [0, 0.03])
def test_a_cycler_s_row_at_a_change_of_step_replaces_the_one_before(read, pause):
    with pytest.warns(sf.StatefitWarning, match=r"extra.*\(line 101\)"):
        data = read(5 * COUNT - (5 - pause) * (COUNT >= 100), inputs="u")
    assert (data.dt, data.y[98:101, 0].tolist(), data.u[99, 0]) == (5, [98, 100, 101], 100)


@pytest.mark.parametrize("rows", [20, 50, 400])
def test_random_stamps_are_never_taken_for_an_even_record(rows):
    rng = np.random.default_rng(rows)
    for draw in [rng.exponential, lambda size: rng.uniform(0.5, 1.5, size)] * 100:
        assert find_grid(np.cumsum(draw(size=rows))) is None


def test_dt_puts_channels_with_their_own_stamps_on_one_grid(tmp_path):
    rows = "0,5,", "0.2,,1", "1.1,6,", "1.5,,3", "1.9,7,", "2.1,9,", "4.2,4,"
    (tmp_path / "log.csv").write_text("\n".join(["t,y,u", *rows]))
    data = sf.read(tmp_path / "log.csv", "y", "u", "t", 1)
    assert_array_equal([data.y[:, 0], data.u[:, 0]], [[5, 6, 8, np.nan, 4], [1, 2, 3, 3, 3]])
    with pytest.warns(sf.StatefitWarning, match="starts at 0.2, when every input has a value"):
        assert sf.read(tmp_path / "log.csv", "y", "u", "t", 0.1).time[0] == 0.2
    assert sf.read(tmp_path / "log.csv", "y", "u", "t", 0.1, fill="hold").y[0] == 5


def test_an_input_that_is_logged_on_change_holds_through_a_split():
    log = pd.DataFrame({"t": [0, 0.9, 2.2, 9, 10], "u": [1, None, None, None, 2], "y": 1.0})
    data = sf.read(log, "y", "u", "t", 1, stamps="split")
    assert [u[:, 0].tolist() for u in data.u] == [[1, 1, 1], [1, 2]]


CALENDARS = {
    "working days": pd.bdate_range(end="2024-05-31", periods=200),
    "holidays": pd.bdate_range(end="2024-05-31", periods=202).delete([20, 90]),
    "days across a clock change": pd.date_range("2021-03-01", periods=120, tz="Europe/Rome"),
    "days across two": pd.date_range("2021-03-01", periods=300, tz="America/Chicago"),
    "hours across one": pd.date_range("2021-04-02", periods=99, freq="h", tz="Australia/Sydney"),
    "months": pd.date_range("2021-01-01", periods=40, freq="MS", tz="Europe/Rome"),
    "one offset": pd.date_range("2021-03-01", periods=99, freq="h", tz="Asia/Kolkata"),
}


@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize("form", CALENDARS)
def test_a_file_and_pandas_agree_on_calendar_and_zone(tmp_path, form, ending):
    index, path = CALENDARS[form].rename("day"), tmp_path / f"rate.{ending}"
    frame = pd.DataFrame({"y": np.arange(len(index))}, index)
    if ending == "parquet":
        pytest.importorskip("pyarrow")
    getattr(frame, f"to_{ending}")(path)
    expected, cut = sf.Data(frame), str(index[30].date())
    for data in sf.read(path, time="day"), sf.read(frame):
        assert data.dt == expected.dt is not None
        assert_array_equal([data.time, data.y[:, 0]], [expected.time, frame["y"]])
        assert list(map(str, data.records[0].index)) == list(map(str, index))
        assert len(sf.split(data, cut)[0]) == len(sf.split(frame, cut)[0])


def test_a_skipped_local_day_is_a_gap_at_local_midnight(read):
    days = pd.date_range("2021-03-01", periods=400, tz="Europe/Rome")
    data = read(days, KEPT)
    assert data.dt == 86400 and list(map(str, data.records[0].index)) == list(map(str, days))


def test_reading_leaves_the_warning_filters_alone(read, monkeypatch):
    """`catch_warnings` is not safe in threads: it can leave its filter behind for good."""
    callers, original = [], warnings.catch_warnings.__enter__

    def enter(self):
        callers.append(sys._getframe(1).f_globals["__name__"])
        return original(self)

    monkeypatch.setattr(warnings.catch_warnings, "__enter__", enter)
    for size in 10**9, 0:
        monkeypatch.setattr(text, "LARGE_BYTES", size)
        assert read(dates("D", "%d/%m/%Y")).dt == 86400
    assert not [name for name in callers if name.startswith("statefit")]
