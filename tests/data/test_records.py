import copy
import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import statefit as sf

VALUES = np.arange(24.0).reshape(8, 3)


@pytest.mark.parametrize(
    "given",
    [
        VALUES.tolist(),
        VALUES.astype(np.float32),
        VALUES.astype(int),
        VALUES.astype(">f8"),
        np.asfortranarray(VALUES),
        np.repeat(VALUES, 2, axis=0)[::2],
        pd.DataFrame(VALUES).astype("Int64"),
        pd.DataFrame(VALUES).astype(object),
    ],
)
def test_any_real_array_becomes_contiguous_read_only_floats(given):
    y = sf.Data(given).y
    assert_array_equal(y, VALUES)
    assert y.dtype == float and y.flags.c_contiguous and not y.flags.writeable


def test_the_callers_array_stays_its_own():
    mine = VALUES.copy()
    data = sf.Data(mine)
    mine[0, 0] = 99
    assert data.y[0, 0] == 0
    with pytest.raises(AttributeError, match="immutable"):
        data.dt = 2


@pytest.mark.parametrize(
    "given",
    [np.ma.array([1, 2, 3], mask=[0, 1, 0]), [1, None, 3], pd.Series([1, pd.NA, 3], dtype="Int64")],
)
def test_every_way_to_say_missing_is_nan(given):
    assert_array_equal(sf.Data(given).y, [[1], [np.nan], [3]])


def test_a_list_of_arrays_is_several_records():
    data = sf.Data([VALUES, VALUES[:5]], [np.ones(8), np.ones(5)])
    assert [y.shape for y in data.y] == [(8, 3), (5, 3)]
    assert (len(data), data.n_inputs, data.several) == (13, 1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": np.zeros((3, 500))}, "time goes on axis 0"),
        ({"y": np.zeros((2, 3, 4))}, "list of arrays"),
        ({"y": []}, "empty"),
        ({"y": [[1, 2], [3]]}, "different lengths"),
        ({"y": [1.0, 2.0, "off"]}, "text, 'off' at sample 2"),
        ({"y": [1j, 2]}, "complex"),
        ({"y": [1, np.inf]}, "infinite value in output 'y1' at sample 1"),
        ({"y": [1, 2], "u": [1, np.nan]}, "NaN in input 'u1' at sample 1"),
        ({"y": [1, 2], "u": [1, 2, 3]}, "2 samples but u has 3"),
        ({"y": [VALUES, VALUES[:, :2]]}, "same channels"),
        ({"y": [1, 2], "dt": 0}, "positive"),
        ({"y": [1, 2, 3], "time": [0, 1, 1]}, "does not increase at sample 2"),
        ({"y": pd.Series([1, 2]), "u": pd.Series([1, 2], [1, 2])}, "different indexes"),
    ],
)
def test_bad_signals_are_refused_with_the_cause(arguments, message):
    with pytest.raises(sf.DataError, match=message):
        sf.Data(**arguments)


MONTH = 365.2425 * 86400 / 12


@pytest.mark.parametrize(
    ("index", "dt"),
    [
        (pd.date_range("2020", periods=40, freq="10ms"), 0.01),
        (pd.date_range("2020-03-10", periods=40, freq="D", tz="Europe/Paris"), 86400),
        (pd.date_range("2020", periods=40, freq="MS"), MONTH),
        (pd.date_range("2020", periods=40, freq="QE"), 3 * MONTH),
        (pd.period_range("2020", periods=40, freq="Y"), 12 * MONTH),
        (pd.bdate_range("2020", periods=40), 1.4 * 86400),
    ],
)
def test_every_stretch_of_a_dated_series_has_the_same_step(index, dt):
    series = pd.Series(np.arange(40.0), index, name="level")
    assert sf.Data(series).dt == sf.Data(series[7:20]).dt == pytest.approx(dt, rel=1e-14)
    assert sf.Data(series).output_names == ("level",)


def test_stamps_give_the_step_or_stay_uneven():
    y = np.zeros(5000)
    assert sf.Data(y, time=1.7e9 + np.arange(5000) * 0.01).dt == 0.01
    assert sf.Data(y, time=np.arange(5000, dtype="f4") / 10).dt == pytest.approx(0.1)
    assert sf.Data(y[:3], time=[datetime.date(2020, 1, day) for day in (1, 3, 5)]).dt == 172800
    assert sf.Data(y, dt=pd.Timedelta("2min")).dt == 120
    assert sf.Data(y[:3], time=[0, 1, 2.5]).dt is None


def test_slices_keep_their_place_in_time():
    assert_array_equal(sf.Data(VALUES, dt=0.5)[2:][-3:].time, [2.5, 3, 3.5])


def test_pickled_data_are_the_same_and_still_read_only():
    data = pickle.loads(pickle.dumps(sf.Data(VALUES, VALUES[:, 0], dt=2)))
    assert_array_equal(data.y, VALUES)
    assert data.dt == 2 and not data.y.flags.writeable


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("view", [lambda m: m, np.asarray, lambda m: m[::-2, ::2]])
def test_memory_maps_are_never_copied_and_pickle_by_path(tmp_path, order, view):
    values = np.random.default_rng(0).normal(size=(20_000, 5)).astype("f4")
    mapped = np.memmap(tmp_path / "log", "f4", "w+", 12, values.shape, order)
    mapped[:] = values
    data = sf.Data(view(mapped)[:, 1:], view(mapped)[:, 0])[100:]
    assert np.shares_memory(data.y, mapped) and mapped.flags.writeable
    assert len(pickle.dumps(data)) < 2000
    for twin in pickle.loads(pickle.dumps(data)), copy.deepcopy(data):
        y, u = twin.records[0].read(5, 50)
        assert_array_equal(np.hstack([u, y]), view(values)[105:150])
        assert twin.records[0].stored and y.dtype == float


def test_changes_that_never_reached_the_disk_are_pickled_by_value(tmp_path):
    np.save(tmp_path / "log.npy", VALUES)
    mapped = np.load(tmp_path / "log.npy", mmap_mode="c")
    mapped[0, 0] = 7
    assert pickle.loads(pickle.dumps(sf.Data(mapped))).y[0, 0] == 7


def test_stored_records_are_checked_as_they_are_read():
    array = pytest.importorskip("dask.array")
    u = np.where(np.arange(8) == 6, np.nan, 1)
    record = sf.Data(array.from_array(VALUES, 3), array.from_array(u, 3)).records[0]
    assert_array_equal(record.read(1, 5)[0], VALUES[1:5])
    with pytest.raises(sf.DataError, match="NaN in input 'u1' at sample 6"):
        record.read(4)


def test_many_records_are_copied_and_checked_like_a_few():
    y = [np.arange(n, dtype=kind) for n, kind in enumerate("fdilBf", 2)]
    data = sf.Data(y, [-1.0 * one for one in y])
    y[1][0] = np.inf
    assert [one[:, 0].tolist() for one in data.y] == [list(range(n)) for n in range(2, 8)]
    assert not any(one.flags.writeable for one in data.y + data.u)
    with pytest.raises(sf.DataError, match="of record 1 at sample 0"):
        sf.Data(y)
    with pytest.raises(sf.DataError, match="record 0 has 3 samples but u has 7"):
        sf.Data(data.y[1:], data.u[:0:-1])


def test_a_masked_dask_array_keeps_its_gaps():
    masked = np.ma.masked_equal([1, -999, 3], -999)
    data = sf.Data(pytest.importorskip("dask.array").from_array(masked, chunks=2))
    assert_array_equal(data.records[0].read()[0][:, 0], [1, np.nan, 3])
