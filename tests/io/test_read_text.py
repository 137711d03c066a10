import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import statefit as sf
from statefit.io.tables import text

BODY = "0,1.5,1020.25\n0.5,-2.5,21.5\n1,0.125,\n1.5,4,23\n"
CLEAN = "t,heat,temp\n" + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SPACED = CLEAN.replace(",\n", ",NaN\n").replace(",", "  ")


@pytest.fixture(params=["by line", "by pandas"])
def read(request, tmp_path, monkeypatch):
    if request.param == "by pandas":
        monkeypatch.setattr(text, "LARGE_BYTES", 0)

    def read(content, *columns, **options):
        path = tmp_path / "run.CSV"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return sf.read(path, *columns, **options)

    return read


SAVED = {
    "clean": CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "UTF-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "units in cp1252": ("t,heat,temp\ns,W,°C\n" + BODY).encode("cp1252"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1020", "1.020"),
    "thousands commas": CLEAN.replace("1020.25", '"1,020.25"'),
    "white space": SPACED,
    "white space with a title": "Rig 3 heating test, second day\n\n" + SPACED,
    "savetxt": "# " + SPACED,
    "title and details": "Rig 3\nRate,2\nOperator,none given\n\n" + CLEAN,
    "padded title": "Rig 3,,\n,,\n" + CLEAN,
    "groups": "Clock,Signals,\n" + CLEAN,
    "comments": "# a, b; c\n" + CLEAN.replace("\n1,", "\n% opened, closed\n1,") + "# end\n",
    "separator line": "sep=;\n" + GERMAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "blank rows": CLEAN.replace("\n1,", "\n\n,,\n1,") + ",,\n\n",
    "case and spaces": " T , HEAT , Temp \n" + BODY.replace(",", ", "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "Fortran": CLEAN.replace("21.5", "2.15D+01"),
    **{word: CLEAN.replace(",\n", f",{word}\n") for word in ["NA", "#N/A", "null", "-", "1.#IND"]},
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_equal_the_clean_one(read, form):
    for columns in ("temp", "heat", "t"), (3, 2, 1):
        data = read(SAVED[form], *columns)
        assert_array_equal(data.y[:, 0], [1020.25, 21.5, np.nan, 23])
        assert_array_equal(data.u[:, 0], [1.5, -2.5, 0.125, 4])
        assert (data.dt, data.output_names[0].lower()) == (0.5, "temp")


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ("2-4", [2, 3, 4]),
        ("3,1", [3, 1]),
        ("a, B", [1, 2]),
        (["b", np.int64(4)], [2, 4]),
        (range(1, 3), [1, 2]),
        ("1-2", [3]),
        ("x,y", [4]),
    ],
)
def test_columns_go_by_name_or_number_and_names_win(read, outputs, expected):
    assert_array_equal(read('a,b,1-2,"x,y"\n1,2,3,4\n1,2,3,4\n', outputs).y[0], expected)


def test_outputs_may_be_left_out_only_where_that_is_safe(read):
    assert read(CLEAN, inputs="heat", time="t").output_names == ("temp",)
    assert read(CLEAN, inputs=[], time="t").output_names == ("heat", "temp")
    with pytest.raises(sf.DataError, match="which columns are the outputs; its columns are 1 't'"):
        read(CLEAN)
    with pytest.raises(sf.DataError, match="column 't' may be a time"):
        read(CLEAN, inputs="heat")


@pytest.mark.parametrize(
    ("content", "message", "option", "expected"),
    [
        ('a,b\n"1,120",1\n963,2\n', "may be 1120 or 1.12", {"decimal": "."}, [1120, 963]),
        ("a;b\n1.120;1\n963;2\n", "decimals or thousands", {"decimal": ","}, [1120, 963]),
        ("a\n1,5\n2,25\n", "decimal marks or delimiters", {"delimiter": " "}, [1.5, 2.25]),
        ("a\n1.020,5\n2.000,25\n", "marks or delimiters", {"delimiter": " "}, [1020.5, 2000.25]),
        ("a\n1,020.5\n2,000.25\n", "marks or delimiters", {"delimiter": " "}, [1020.5, 2000.25]),
        ("a\n1\n\n3\n", "line 3 is blank", {"blank_rows": "gap"}, [1, np.nan, 3]),
        ("a,b\n1,2\n,\n3,4\n", "line 3 is blank", {"blank_rows": "skip"}, [1, 3]),
        ("a,b\n1,2\noff,3\n4,5\n", "holds 'off'", {"missing": "OFF"}, [1, np.nan, 4]),
        ("a\n#DIV/0!\n1.5\n2\n", "line 2", {"header": 1, "missing": "#DIV/0!"}, [np.nan, 1.5, 2]),
        ("a,n\n1,x\n2,y\n3,Total\n", "the last, has 'Total'", {"skip_footer": 1}, [1, 2]),
        ("1 2\n3 4\n5 6\n7\n", "line 4 has 1 fields", {"skip_footer": 1}, [1, 3, 5]),
        ("0,1,2\n1.5,2,3\n2.5,3,4\n", "may be names", {"header": 1}, [1.5, 2.5]),
        ("Rate,100\n1,2.5\n3,4\n", "may be names", {"skip_rows": 1}, [1, 3]),
    ],
)
def test_ambiguous_files_name_the_option_that_reads_them(read, content, message, option, expected):
    with pytest.raises(sf.DataError, match=message) as error:
        read(content, 1)
    assert f"{next(iter(option))}=" in str(error.value)
    assert_array_equal(read(content, 1, **option).y[:, 0], expected)


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (CLEAN, [0], "columns count from 1"),
        (CLEAN, ["2-9"], "no column 9"),
        (CLEAN, ["tmp"], "no column 'tmp'; its columns are 1 't', 2 'heat', 3 'temp'"),
        (CLEAN, [2, "heat"], "chosen twice"),
        (CLEAN, ["heat", "temp"], "inputs cannot have gaps"),
        ("a,a\n1,2\n", ["a"], "choose by number"),
        ("a,b\n1,2\n3,4,5\n6,7\n", [1], "line 3 has 3 fields"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", [1], "line 3 has 2 fields"),
        ("a,b\n1,2\na,b\n3,4\n", [2], "holds 'b'"),
        ("a\nabout 0.5\n1.5\n2.5\n", [1], "line 2"),
        ("a,b\n1,inf\n", [2], "infinite"),
        ("a,b\n", [1], "no rows"),
        ("", [1], "empty"),
        (bytes(range(256)), [1], "text"),
    ],
)
def test_faults_are_named(read, content, columns, message):
    with pytest.raises(sf.DataError, match=r"run\.CSV: .*" + message):
        read(content, *columns)


def test_missing_values_at_the_ends_are_samples(read):
    assert_array_equal(read('y\n""\n1.5\n""\n').y[:, 0], [np.nan, 1.5, np.nan])
    assert_array_equal(read("NaN NaN\n1 -999\n2 3\n", 2, missing=-999).y[:, 0], [np.nan, np.nan, 3])


def test_a_stray_quote_loses_no_rows(read):
    assert len(read('a,note\n1,"open\n2,shut\n3,open"\n4,shut\n', "a", delimiter=",")) == 4


def test_other_code_pages_are_stated(read):
    data = read("жар,b\n1,2\n".encode("cp1251"), "жар", encoding="cp1251")
    assert data.output_names == ("жар",)


def test_several_files_are_several_records(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    contents = "t,y,u\n0,1,2\n1,3,4\n", "U;T;Y\n6;5;7\n8;6;9\n", "t,y,u\n0,1,2\n2,3,4\n"
    for path, content in zip(paths, contents, strict=True):
        path.write_text(content)
    assert_array_equal(sf.read(paths[:2], "y", "u", "t").y, [[[1], [3]], [[7], [9]]])
    assert sf.read(paths, "y", time="t", stamps="exact").dt is None
    with pytest.raises(sf.DataError, match="has dt=2"):
        sf.read(paths, "y", time="t")
    with pytest.raises(sf.DataError, match="by name if their order differs"):
        sf.read(paths, 2)
    with pytest.raises(sf.DataError, match="cannot be opened"):
        sf.read(tmp_path / "absent.csv")


def test_a_small_table_loads_no_heavy_library(tmp_path):
    (tmp_path / "run.csv").write_text(CLEAN)
    code = "import sys, statefit; statefit.read(sys.argv[1], 3, 2, 1); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path / "run.csv"], text=True)
    assert not {"pandas", "scipy", "numba", "pyarrow"} & set(loaded.split())


def test_a_lone_column_with_decimal_commas_is_not_cut_to_integers(read):
    content = "20,5\n21,0\n-3,25\n"
    for roles in ({}, {"outputs": 1}, {"inputs": []}):
        with pytest.raises(sf.DataError, match="decimal marks or delimiters"):
            read(content, **roles)
    assert_array_equal(read(content, delimiter=" ").y[:, 0], [20.5, 21, -3.25])
    assert_array_equal(read(content, outputs=1, delimiter=",").y[:, 0], [20, 21, -3])
    assert_array_equal(read(content, outputs=2).y[:, 0], [5, 0, 25])
    assert_array_equal(read(content, inputs=1).y[:, 0], [5, 0, 25])


def test_numbers_are_rounded_correctly(read):
    values = np.random.default_rng(0).normal(size=500) * np.geomspace(1e-40, 1e40, 500)
    assert_array_equal(read("".join(f"{x!r};1\n" for x in values.tolist()), 1).y[:, 0], values)


def test_errors_count_lines_past_titles_and_empty_lines(read):
    with pytest.raises(sf.DataError, match="line 7, holds 'x'"):
        read("Rig 3\n\na,b\n1,2\n\n3,4\n5,x\n7,8\n", "b")


LABVIEW = """\
LabVIEW Measurement\t
Writer_Version\t2
Date\t2024/01/05
***End_of_Header***\t
\t
Channels\t2\t\t
Samples\t4\t4\t
X0\t0.0000E+0\t0.0000E+0\t
Delta_X\t0.5\t0.5\t
***End_of_Header***\t\t\t
X_Value\theat\ttemp\tComment
0.0\t1.5\t20
0.5\t2.5\t21\tvalve opened
1.0\t3.5\t22
1.5\t4.5\t23
"""


@pytest.mark.parametrize("decimal", ".,")
def test_labview_files_are_read_and_further_segments_are_not_taken_for_samples(read, decimal):
    content = LABVIEW.replace(".", decimal)
    data = read(content, "temp", "heat", "X_Value")
    assert (data.dt, data.y[:, 0].tolist(), data.u[0, 0]) == (0.5, [20, 21, 22, 23], 1.5)
    with pytest.raises(sf.DataError, match="line"):
        read(content + content.partition("\t\n\t\n")[2], "temp", "heat")


@pytest.mark.parametrize("time", [None, "X_Value"])
@pytest.mark.parametrize(("label", "unit"), [("", "s"), ("X_Unit_Label\tms\tms\t\n", "ms")])
def test_labview_states_its_units_above_the_names(read, label, unit, time):
    labels = f"Y_Unit_Label\tVolts\tDeg C\t\nX_Dimension\tTime\tTime\t\n{label}X0"
    data = read(LABVIEW.replace("X0", labels), "temp", "heat", time)
    assert (data.dt, data.time_unit, data.units) == (0.5, unit, {"temp": "Deg C", "heat": "Volts"})


@pytest.mark.parametrize("row", ['"{}" {} {}', '"{}",{},{}', "run{}\t{}\t{}"])
def test_r_leaves_the_name_of_its_row_names_out(read, row):
    header = row.partition("{}")[2].lstrip('"')[1:].format('"heat"', '"temp"')
    data = read("\n".join([header, *(row.format(k, k / 2, 20 + k) for k in (1, 2, 3))]), "temp")
    assert data.y[:, 0].tolist() == [21, 22, 23]


def test_a_missing_name_that_may_be_any_column_s_is_explained(read):
    with pytest.raises(sf.DataError, match=r"line 1 has 2 names .* row names, as R writes"):
        read("heat temp\n1 0.5 21\n2 1.0 22\n", "temp")


@pytest.mark.parametrize(
    ("head", "row", "dt", "unit"),
    [
        (LABVIEW.partition("0.0\t1.5")[0], "\t{u}\t{y}", 0.5, None),
        ("X,heat,temp,Start,Increment,\nSequence,V,V,-4e-5,1e-6\n", "{n},{u},{y},", 1e-6, None),
        ("Sample rate: 2 kHz\n\nheat,temp\n", "{u},{y}", 5e-4, "s"),
        ("# Sampling interval (min) = 15\nheat,temp\n", "{u},{y}", 15, "min"),
        ("Sample Interval;0,25;s\n\nheat;temp\n", "{u};{y}", 0.25, "s"),
        ("# fs = 250 Hz\nheat temp\n", "{u} {y}", 0.004, "s"),
        ("% Ts = 20 ms\nheat,temp\n", "{u},{y}", 20, "ms"),
        ("Rig 2, Sample rate: 2 MSa/s, gain 3\nheat,temp\n", "{u},{y}", 5e-7, "s"),
        ("Logging interval: 00:10:00\nheat;temp\n", "{u};{y}", 600, "s"),
        ("Horizontal Units,s\nSample Interval,4e-6\n\nheat,temp\n", "{u},{y}", 4e-6, "s"),
    ],
)
def test_an_interval_in_the_header_is_used(read, head, row, dt, unit):
    content = head + "".join(row.format(n=n, u=n % 2, y=20 + n) + "\n" for n in range(9))
    for time in [None, 1] if "X" in head else [None]:
        data = read(content, "temp", "heat", time)
        assert (data.dt, data.time_unit, data.y[:, 0].tolist()) == (dt, unit, [*range(20, 29)])
    assert read(content, "temp", dt=3).dt == 3


@pytest.mark.parametrize(
    ("head", "choices"),
    [("Sample rate,5", "dt=5 or dt=0.2"), ("Delta_X,0.5,0.25", "dt=0.5 or dt=0.25")],
)
def test_an_unclear_interval_in_the_header_is_named(read, head, choices):
    content = f"{head}\n\nn,heat,temp\n0,1,2.5\n1,3,4.5\n"
    with pytest.warns(sf.StatefitWarning, match=choices):
        assert not read(content, "temp").timed
    assert read(content, "temp", dt=0.2).dt == 0.2


@pytest.mark.parametrize(
    "head",
    [
        "Voltage increment,5",
        "dT,5",
        "Interval: 5 mm",
        "Sample,5",
        "Ts = 25",
        "Sample time: 10:11:12",
    ],
)
def test_other_numbers_in_the_header_are_no_interval(read, head):
    assert not read(f"{head}\n\nn,heat,temp\n0,1,2.5\n1,3,4.5\n", "temp").timed


def test_a_column_of_times_outranks_the_header(read):
    assert read("Interval,1000\n\ntime,u,y\n0,1,2.5\n1,3,4.5\n", "y", time="time").dt == 1


@pytest.mark.parametrize(
    "message",
    [
        "RELAY ON",
        "150,RELAY ON",
        "Setpoint changed to 25",
        "Battery low, 3.1 V",
        "ERR,timeout,retry",
    ],
)
@pytest.mark.parametrize("row", [1, 2, 4])
def test_a_status_line_is_no_sample(read, message, row):
    lines = ["0,1,5", "100,1,6", "200,0,7", "300,0,8"]
    lines.insert(row, message)
    data = read("\n".join(["ms,u,y", *lines]), "y", "u", "ms")
    assert (data.dt, data.time_unit, data.y[:, 0].tolist()) == (100, "ms", [5, 6, 7, 8])


@pytest.mark.parametrize(
    "content",
    [
        "t,heat,temp\nmin,W,°C\n0,1,20.5\n2,3,21\n",
        "t (min),heat [W],temp (°C)\n0,1,20.5\n2,3,21\n",
        "t;heat;temp\n[min];;\n0;1W;20,5°C\n2;3W;21°C\n",
        "t [minutes],heat,temp\n0,1.0 W,20.5 °C\n2,3.0 W,21 °C\n",
    ],
)
def test_units_that_a_file_states_are_kept(read, content):
    data = read(content, "temp", "heat", "t")
    assert (data.dt, data.time_unit, data.units) == (2, "min", {"temp": "°C", "heat": "W"})
    assert_array_equal(np.hstack([data.u, data.y]), [[1, 20.5], [3, 21]])
    data = read(content, "temp", "heat", "t", units={"temp": "K"}, time_unit="h")
    assert (data.dt, data.time_unit, data.units) == (2, "h", {"temp": "K", "heat": "W"})


@pytest.mark.parametrize("unit", ["m3/h", "m/s^2", "deg C", "L/min"])
def test_units_in_cells_may_be_compound(read, unit):
    data = read(f"t,y\n0,1.5 {unit}\n1,2 {unit}\n2,2.5 {unit}\n", "y")
    assert (data.y[:, 0].tolist(), data.units) == ([1.5, 2, 2.5], {"y": unit})


def test_the_names_may_come_again_where_time_runs_on(read):
    assert read("t,y\n0,5\n1,6\nt,y\n2,7\n", time="t").y[:, 0].tolist() == [5, 6, 7]
    with pytest.raises(sf.DataError, match="holds 'z'"):
        read("t,y\n0,5\n1,6\nt,z\n2,7\n", time="t")


def test_labels_that_are_equal_as_numbers_stay_apart(read):
    data = read("id,y\n1.1,5\n1.1,6\n1.10,7\n1.10,8\n", by="id")
    assert_array_equal(np.hstack(data.y), [[5, 7], [6, 8]])


def test_a_column_named_with_a_hash_does_not_shift_the_names(read):
    assert read("#\tt\ty\tevent\n1\t0\t5\t\n2\t2\t6\tdoor\n", "y").y[:, 0].tolist() == [5, 6]


def test_units_in_cells_after_a_stamp_with_spaces(read):
    content = "".join(f"03/15/2021 0{n}:00:00 2{n}.50C, 21.00C\n" for n in range(4))
    data = read(content, 3, 4, "1,2")
    assert (data.dt, data.y[3, 0], data.u[3, 0], data.units["y1"]) == (3600, 23.5, 21, "C")


@pytest.mark.parametrize("other", ["950.0mV", "950"])
def test_mixed_units_in_a_column_are_refused(read, other):
    with pytest.raises(sf.DataError, match=f"line 3, holds '{other}' among values in V"):
        read(f"t,y\n0,1.2V\n1,{other}\n2,1.1V\n", "y")
