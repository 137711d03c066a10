"""What the lines above a table state: the sampling interval, and units."""

import re
from itertools import pairwise

from statefit.data.units import time_symbol
from statefit.io.tables import cells

UNIT = re.compile(r"[\[(].*[\])]|[-°%µ].*|\w{1,3}/\w{1,3}|deg ?[cf]?|sec|ms|k[gw]|k?pa|bar|rpm")
"""What is never the name of a column."""

_SYMBOL = re.compile(rf"{UNIT.pattern}|[mk]?[aghjmnsvw]|k|k?hz|(volt|amp|second|min|hour|day)s?")
_CHANNEL_UNITS = re.compile(r"(?i)(y|vertical)[ _]?units?(_label)?")
_TIME_UNIT = re.compile(r"(?i)\b(?:x|horizontal|time)[ _]?(?:units?(?:_label)?|dimension)\t(\w+)")
_INTERVAL = re.compile(
    r"(?im)(?:^|\t)(?:delta_x|(?-i:dt|delta_t)|(?:[xt]|time)?[_ ]?inc(?:rement|r)?|time[_ ]?step"
    r"|(?:(?:sampl|log|scan|time)\w*\W?)?interval|sampl\w*\W?period|(fs|sampl\w*\W?(?:rate|freq\w*))"
    r"|(?:ts|sampl\w*\W?time)(?=.*[a-z]))"  # Without a unit, these two may be anything.
    r"[ \t:=]*(?:[\[(](\S+)[\])])?[ \t:=]*(\.?\d(?:[\d.,\t]|e[+-]?\d)*+) ?([^\s\d]*)(?=\t|$)"
)
_CLOCK = re.compile(r"(?i)(interval\W+)(\d+):(\d\d):(\d\d)")
_HERTZ = re.compile(r"([kKMG]?)(?i:hz|sps|(?:s|sa|samples)/s(?:ec)?)")
_PREFIXES = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}

Lines = list[list[str]]


def stated_units(lines: Lines, below_names: Lines) -> list[str]:
    """The first row of units below the names, or else one that is labelled as such."""
    rows = [row for row in below_names if any(_SYMBOL.fullmatch(x.lower()) for x in row)]
    rows += [[_time_unit(lines) or "", *x[1:]] for x in lines if _CHANNEL_UNITS.fullmatch(x[0])]
    return [unit.strip("[]()-") for unit in rows[0]] if rows else []


def stated_intervals(lines: Lines) -> list[tuple[float, str | None]]:
    """What the intervals and rates that stand beside or below their names may mean."""
    upright = [list(pair) for a, b in pairwise(lines[-2:]) for pair in zip(a, b, strict=False)]
    text = _CLOCK.sub(
        lambda m: f"{m[1]}{3600 * int(m[2]) + 60 * int(m[3]) + int(m[4])} s", _text(lines + upright)
    )
    found: list[tuple[float, str | None]] = []
    for rate, before, numbers, after in _INTERVAL.findall(text):
        unit = before or after
        values = (cells.number(x, mark) for x in numbers.split() for mark in ".,"[: 1 + ("," in x)])
        for value in filter(None, values):
            if not unit or time_symbol(unit):
                found.append((value, time_symbol(unit) or _time_unit(lines)))
            if rate and (hertz := _HERTZ.fullmatch(unit or "Hz")):
                found.append((1 / (value * _PREFIXES[hertz[1]]), "s" if unit else None))
    return list(dict.fromkeys(found))


def _time_unit(lines: Lines) -> str | None:
    """An axis whose dimension is time is in seconds, unless its unit is stated."""
    words = _TIME_UNIT.findall(_text(lines))
    return next(filter(None, map(time_symbol, words)), "s" if "Time" in words else None)


def _text(lines: Lines) -> str:
    return "\n".join(map("\t".join, lines))
