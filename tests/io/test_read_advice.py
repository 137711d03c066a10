"""Each option that a reading error names gives the right result when it is passed."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import statefit as sf

NAN = np.nan
SKIPS = "t,u,y\n0,1,5\n1,2,6\n2,3,7\n4,5,9\n5,6,3\n"
LONG = "t,name,y\n0,a,1\n1,a,2\n2,a,3\n0,b,4\n1,b,5\n2,b,6\n"

# The file; the call that fails; and for each option in the error, what to add and the outputs.
CASES = {
    "gap in an input": (
        "t,u,y\n0,1,5\n1,,6\n2,3,7\n",
        {"inputs": "u", "time": "t"},
        {"fill='hold'": [5, 6, 7], "fill='linear'": [5, 6, 7], "dt=": ({"dt": 1}, [5, 6, 7])},
    ),
    "skipped rows": (
        SKIPS,
        {"inputs": "u", "time": "t"},
        {
            "fill='hold'": [5, 6, 7, NAN, 9, 3],
            "fill='linear'": [5, 6, 7, NAN, 9, 3],
            "stamps='split'": [[5, 6, 7], [9, 3]],
            "stamps='exact'": [5, 6, 7, 9, 3],
        },
    ),
    "a long pause": (
        "t,y\n0,1\n1,2\n2,3\n1e9,4\n",
        {"time": "t"},
        {"stamps='split'": [[1, 2, 3], [4]], "stamps='exact'": [1, 2, 3, 4]},
    ),
    "coarse stamps": (
        "t,y\n0,1\n0,3\n0,5\n1,6\n1,7\n1,8\n",
        {"time": "t", "dt": 0.3},
        {
            "dt= in place of time=": ({"time": None}, [1, 3, 5, 6, 7, 8]),
            "a dt= that the stamps resolve": ({"dt": 1}, [3, 7]),
        },
    ),
    "a date without its time of day": (
        "date,clock,y\n2024-01-01,22:00:00,1\n2024-01-01,23:00:00,2\n2024-01-02,00:00:00,3\n",
        {"time": "date"},
        {
            "add it to time=": ({"time": "date,clock"}, [1, 2, 3]),
            "a dt= that the stamps resolve": ({"dt": 86400}, [1.5, 3]),
        },
    ),
    "time goes back": (
        "t,y,day\n0,1,a\n5,2,a\n0,3,b\n5,4,b\n",
        {"time": "t", "dt": 1},
        {"by=": ({"by": "day", "dt": 5}, [[1, 2], [3, 4]])},
    ),
    "several series": (
        LONG,
        {"dt": 1},
        {
            "names='name' and values='y'": (
                {"names": "name", "values": "y", "outputs": "b"},
                [4, 5, 6],
            ),
            "by='name'": [[1, 2, 3], [4, 5, 6]],
            "by=''": [1, 2, 3, 4, 5, 6],
        },
    ),
    "names without values": (
        LONG,
        {"names": "name", "outputs": "b"},
        {"both names= and values=": ({"values": "y"}, [4, 5, 6])},
    ),
    "values without names": (
        LONG,
        {"values": "y", "outputs": "b"},
        {"values= goes with names=": ({"names": "name"}, [4, 5, 6])},
    ),
    "time along the header": (
        "land,2001,2002,2003\nx,1.5,2,1\ny,4,3,5\n",
        {},
        {
            "names='land'": [4, 3, 5],
            "by='land'": ({"by": "land", "outputs": None}, [[1.5, 2, 1], [4, 3, 5]]),
        },
    ),
    "a status line": (
        "t,u,y\n0,1,5\n1,1,6\nRELAY ON\n2,1,7\n",
        {},
        {
            "blank_rows='gap'": [5, 6, NAN, 7],
            "blank_rows='skip'": [5, 6, 7],
            "time=": ({"time": "t"}, [5, 6, 7]),
        },
    ),
    "a word for missing": ("t,y\n0,1\n1,off\n2,3\n", {}, {"missing='off'": [1, NAN, 3]}),
    "a word among units": ("t,y\n0,1.5V\n1,OL\n2,3.5V\n", {}, {"missing='OL'": [1.5, NAN, 3.5]}),
    "infinity": ("t,y\n0,1\n1,-inf\n2,3\n", {}, {"missing='-inf'": [1, NAN, 3]}),
    "totals": ("t,y\n0,1\n1,2\nTotal,3\n", {}, {"skip_footer=1": [1, 2]}),
    "day or month": (
        "t,y\n01/02/2024 10:00,1\n01/03/2024 10:00,2\n01/04/2024 10:00,3\n",
        {"time": "t"},
        {"date_format='%d/%m/%Y %H:%M'": [1, 2, 3], "date_format='%m/%d/%Y %H:%M'": [1, 2, 3]},
    ),
    "hours or minutes": (
        "t,y\n10:00,1\n10:01,2\n",
        {"time": "t"},
        {"date_format='%H:%M'": [1, 2], "date_format='%M:%S'": [1, 2]},
    ),
    "thousands or decimals": (
        't,y\n0,"1,120"\n1,963\n',
        {},
        {"decimal='.'": [1120, 963], "decimal=','": [1.12, 963]},
    ),
    "a semicolon's point": (
        "t;y\n0;1.120\n1;963\n",
        {},
        {"decimal='.'": [1.12, 963], "decimal=','": [1120, 963]},
    ),
    "commas as marks": (
        "1,5\n2,25\n",
        {"outputs": 1},
        {"delimiter=' '": [1.5, 2.25], "delimiter=','": [1, 2]},
    ),
    "names, title or data": (
        "0,1\n5,2.5\n6,3.5\n",
        {"outputs": 2},
        {
            "header=1": [2.5, 3.5],
            "skip_rows=1": [2.5, 3.5],
            "0 if there is none": ({"header": 0}, [1, 2.5, 3.5]),
        },
    ),
    "a broken last line": (
        "t,u,y\n0,1,5\n1,1,6\n2,1,7\n3,1",
        {},
        {"skip_footer=1": [5, 6, 7]},
    ),
    "an unknown delimiter": (
        "t!y\nx1!5\nx2!6\n",
        {},
        {"delimiter=, encoding= or skip_rows=": ({"delimiter": "!"}, [5, 6])},
    ),
    "too few names": (
        "t y\n0 5 V 1 A\n1 6 V 1 A\n2 7 V 1 A\n",
        {},
        {"by number": ({"outputs": 2}, [5, 6, 7])},
    ),
    "a name twice": ("y,y\n1,2\n3,4\n", {}, {"choose by number": ({"outputs": 2}, [2, 4])}),
    "a backward range": (SKIPS, {"outputs": "3-2"}, {"2-3": ({"outputs": "2-3"}, [1, 2, 3, 5, 6])}),
    "an unknown encoding": (
        SKIPS,
        {"encoding": "cyr"},
        {
            "encoding='cyr' is unknown; name one such as 'cp1251'": (
                {"encoding": "cp1251"},
                [5, 6, 7, 9, 3],
            )
        },
    ),
    "dates in a form of their own": (
        "t,y\n2024w05d1,1\n2024w05d2,2\n2024w05d4,3\n",
        {"time": "t"},
        {"date_format=": ({"date_format": "%Yw%Wd%w"}, [1, 2, NAN, 3])},
    ),
    "the other serial date": (
        "t,y\n739252,1\n739253,2\n",
        {"time": "t", "date_format": "excel"},
        {
            "leave out date_format='excel'": ({"date_format": None}, [1, 2]),
            "'datenum'": ({"date_format": "datenum"}, [1, 2]),
        },
    ),
    "a word among times, which no option mends": ("t,y\n0,1\nx,2\n2,3\n3,4\n", {"time": "t"}, {}),
    "exact stamps and a step": (
        SKIPS,
        {"time": "t", "dt": 1, "stamps": "exact"},
        {
            "stamps='exact' takes the sampling from the time column; leave out dt": (
                {"dt": None},
                [5, 6, 7, 9, 3],
            )
        },
    ),
    "a long table whose time has no known name": (
        LONG.replace("t,", "zeit,"),
        {"names": "name", "values": "y", "outputs": "b"},
        {"time= and one column of values=": ({"time": "zeit"}, [4, 5, 6])},
    ),
    "channels without times, of two lengths": (
        "k,name,y\n0,a,1\n1,a,2\n2,a,3\n0,b,4\n2,b,6\n",
        {"names": "name", "values": "y", "outputs": "b", "dt": 1},
        {"time=": ({"time": "k"}, [4, NAN, 6])},
    ),
    "a ragged line": (
        "y\tstate\n5\t1\n6\t2 3\n7\t1\n8\t1\n",
        {"delimiter": " "},
        {"delimiter=": ({"delimiter": "tab"}, [5, 6, 7, 8])},
    ),
    "a column of stamps as dt": (
        SKIPS,
        {"dt": "t"},
        {
            "dt='t' must hold one number; a column of stamps goes in time=": (
                {"dt": None, "time": "t"},
                [5, 6, 7, NAN, 9, 3],
            )
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_advice_works(tmp_path, case):
    content, call, advice = CASES[case]
    (path := tmp_path / "log.csv").write_text(content)
    call = {"outputs": "y"} | call
    with pytest.raises(sf.DataError) as error:
        sf.read(path, **call)
    message = str(error.value)
    assert set(re.findall(r"\w+=", message)) == set(re.findall(r"\w+=", " ".join(advice)))
    for words, outcome in advice.items():
        assert words in message
        added, expected = (
            outcome if isinstance(outcome, tuple) else (eval(f"dict({words})"), outcome)
        )
        data = sf.read(path, **call | added)
        found = [record.y[:, 0] for record in data.records]
        for y, right in zip(found, expected if data.several else [expected], strict=True):
            assert_array_equal(y, right)


@pytest.mark.parametrize(
    ("second", "words", "added"),
    [
        ("t,y\ns,kelvin\n0,3\n1,4\n", "units=", {"units": {"y": "K"}}),
        ("t,y\nmin,K\n0,3\n1,4\n", "time_unit=", {"time_unit": "s"}),
        ("t,y\n0,3\n1.2,4\n", "stamps='exact'", {"stamps": "exact"}),
        ("t,y\n0,3\n1.2,4\n", "time= and dt=", {"dt": 1}),
        ("y,t\n3,0\n4,1\n", "by name", {"outputs": "y"}),
    ],
)
def test_advice_on_joining_files_works(tmp_path, second, words, added):
    paths, call = [tmp_path / "a.csv", tmp_path / "b.csv"], {"outputs": 2, "time": "t"}
    paths[0].write_text("t,y\ns,K\n0,1\n1,2\n")
    paths[1].write_text(second)
    with pytest.raises(sf.DataError, match=words):
        sf.read(paths, **call)
    assert_array_equal(np.hstack(sf.read(paths, **call | added).y), [[1, 3], [2, 4]])
