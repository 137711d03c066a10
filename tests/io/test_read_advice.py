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
