"""Reading text tables, against pandas."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import statefit as sf
from benchmarks.timing import best_time, header, process_time, row


def with_pandas(path, dated=False, **options):
    frame = pd.read_csv(path, **options)
    time = pd.to_datetime(frame["t"]) if dated else frame["t"]
    return time.to_numpy(), frame[["b", "c"]].to_numpy(), frame["a"].to_numpy()


def event_log(rows):
    """Two sensors that report at random times, each in rows of its own."""
    rng = np.random.default_rng(1)
    milliseconds = np.cumsum(rng.integers(1, 2000, rows))
    times = pd.Timestamp("2024") + pd.to_timedelta(milliseconds, "ms")
    names, values = rng.choice(["u", "y"], rows), rng.normal(size=rows).round(4)
    names[0] = "u"
    return pd.DataFrame({"t": times, "name": names, "value": values})


def grid_by_pandas(path, long):
    """pandas samples the held input at each point, which is less than averaging it."""
    frame = pd.read_csv(path)
    frame["t"] = pd.to_datetime(frame["t"])
    wide = frame.pivot(index="t", columns="name", values="value") if long else frame.set_index("t")
    return wide["y"].resample("10s").mean(), wide["u"].ffill().resample("10s").first()


def events(path, rows):
    log = event_log(rows)
    wide = log.pivot(index="t", columns="name", values="value").reset_index()
    for form, frame, layout in [
        ("wide", wide, {}),
        ("long", log, {"names": "name", "values": "value"}),
    ]:
        frame.to_csv(path, index=False)
        ours = best_time(partial(sf.read, path, "y", "u", "t", 10, **layout))
        theirs = best_time(partial(grid_by_pandas, path, bool(layout)))
        row(f"read {rows:,} event-driven rows onto a grid: {form}", ours, "pandas", theirs)


def main(folder, rows=1_000_000):
    path = Path(folder) / "log.csv"
    values = np.random.default_rng(0).normal(size=(rows, 3)).round(6)
    plain = pd.DataFrame(values, pd.Index(np.arange(rows) / 100, name="t"), [*"abc"])
    dated = plain.set_axis(pd.date_range("2024", periods=rows, freq="s", name="t"))
    header()
    for job, frame, options in [
        ("numbers", plain, {}),
        ("decimal commas", plain, {"sep": ";", "decimal": ","}),
        ("gaps", plain.assign(c=plain["c"].mask(plain["c"] > 1)), {}),
        ("dates", dated, {}),
    ]:
        frame.to_csv(path, **options)
        ours = best_time(partial(sf.read, path, "b,c", "a", "t"))
        theirs = best_time(partial(with_pandas, path, frame is dated, **options))
        row(f"read {rows:,} rows: {job}", ours, "pandas", theirs)
    events(path, rows)
    plain[:1000].to_csv(path)
    ours, theirs = (
        process_time([sys.executable, "-c", f"import sys; {code}", path])
        for code in (
            "import statefit; statefit.read(sys.argv[1], 'b,c', 'a', 't')",
            "import pandas; pandas.read_csv(sys.argv[1])",
        )
    )
    row("read 1,000 rows, whole process", ours, "pandas", theirs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
