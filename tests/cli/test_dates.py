"""A file and the same table in pandas agree, on the calendar and zone that they came in."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import statefit as sf

RNG = np.random.default_rng(0)
INDEXES = {
    "hours": pd.date_range("2024-03-28", periods=103, freq="h", tz="Europe/Berlin"),
    "local days": pd.date_range("2024-01-01 09:00", periods=103, tz="America/New_York"),
    "trading days": pd.bdate_range("2024-01-01", periods=105).delete([20, 60]),
    "month ends": pd.date_range("2001", periods=103, freq="ME"),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_written_times_are_those_that_came_in(run, index):
    table = pd.DataFrame(RNG.normal(size=(103, 2)), index.rename("when"), ["y", "u"])
    table[:100].to_csv("past.csv")
    table[100:].to_csv("future.csv")
    run("identify past.csv --outputs y --inputs u --time when --order 1 --holdout 0 --save fit")
    assert sf.load("fit").data.dt == sf.Data(table[:100]).dt
    for line, rows in (
        ("smooth fit past.csv", slice(100)),
        ("forecast fit past.csv --future future.csv", slice(100, None)),
        ("simulate fit future.csv", slice(100, None)),
    ):
        done = run(line)
        assert list(pd.read_csv(io.StringIO(done.out)).time) == list(index[rows].astype(str))
        assert "starts at" not in done.err
    at = str(index[80].date())
    assert len(sf.split(sf.load("fit").data, at)[0]) == len(sf.split(table[:100], at)[0])


def test_t_runs_on_in_a_later_file(run):
    hours = pd.date_range("2024-03-01", periods=200, freq="h", name="when")
    cycle = 3 * np.sin(2 * np.pi * hours.hour.to_numpy() / 24)
    series = pd.Series(cycle + 0.1 * RNG.normal(size=200), hours, name="y")
    for name, rows in (("a1", slice(60)), ("a2", slice(84, 130)), ("b", slice(150, 190))):
        series[rows].to_csv(f"{name}.csv")
    Path("daily.py").write_text(
        "import numpy as np, statefit as sf\n"
        "model = sf.NonlinearModel({'a': 1.0}, lambda p: sf.Normal(0.0, 0.01),"
        " lambda x, u, p, t: sf.Normal(0.5 * x, 0.01),"
        " lambda x, u, p, t: sf.Normal(x + p.a * np.sin(2 * np.pi * t / 86400), 0.1))"
    )
    run("fit daily.py a?.csv --time when --method ekf --save fit --no-data")
    ahead = run("forecast fit b.csv --model daily.py --steps 10 --json").json["columns"]
    assert_allclose(ahead["y"], cycle[190:], atol=0.05)


def test_units_are_printed(run):
    rows = "".join(f"{t / 10},{RNG.normal()},{RNG.normal()}\n" for t in range(100))
    Path("log.csv").write_text("t,heat,temp\ns,W,K\n" + rows)
    line = "identify log.csv --outputs temp --inputs heat --time t --order 1"
    text = run(line).out
    assert "0.1 seconds apart" in text and "temp (K)" in text and "Hz" in text
    assert run(line + " --json").json["units"] == {"temp": "K", "heat": "W"}
