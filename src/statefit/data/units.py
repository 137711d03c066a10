"""Units of time, which convert into each other, and of channels, which are only labels."""

from collections.abc import Mapping, Sequence

from statefit.errors import DataError

DAY = 86400.0
MONTH = 365.2425 / 12 * DAY
"""Seconds in a month of the mean Gregorian year."""

TIME_UNITS = {
    "ns": ("nanosecond", 1e-9),
    "us": ("microsecond", 1e-6),
    "ms": ("millisecond", 1e-3),
    "s": ("second", 1.0),
    "min": ("minute", 60.0),
    "h": ("hour", 3600.0),
    "d": ("day", DAY),
    "week": ("week", 7 * DAY),
    "month": ("month", MONTH),
    "year": ("year", 12 * MONTH),
}
"""The name and the seconds of each symbol."""

_SPELLINGS = {symbol: symbol for symbol in TIME_UNITS}
_SPELLINGS |= {name: symbol for symbol, (name, _) in TIME_UNITS.items()}
_SPELLINGS |= {"nsec": "ns", "usec": "us", "\N{GREEK SMALL LETTER MU}s": "us", "msec": "ms"}
_SPELLINGS |= {"milli": "ms", "micro": "us", "sec": "s", "hr": "h", "wk": "week", "yr": "year"}


def time_symbol(text: str) -> str | None:
    """The key of `TIME_UNITS` for a spelling such as "Seconds" or "hr"; None for anything else."""
    word = text.strip().rstrip(".").casefold()
    return _SPELLINGS.get(word) or (_SPELLINGS.get(word.removesuffix("s")) if word[2:] else None)


def time_unit(given: str | None, in_seconds: bool = False) -> str | None:
    """A user's `time_unit`, as its symbol. Dates and durations count `in_seconds`."""
    if given is None:
        return "s" if in_seconds else None
    symbol = time_symbol(given) if isinstance(given, str) else None
    if symbol is None:
        raise DataError(f"time_unit must be one of {', '.join(TIME_UNITS)}, not {given!r}")
    if in_seconds and symbol != "s":
        raise DataError(
            f"dates and durations count in seconds; leave out time_unit={given!r}, or give dt as a"
            " number in that unit"
        )
    return symbol


def time_ratio(unit: str | None, other: str | None) -> float:
    """How many of `other` make one `unit`; 1 unless both are stated."""
    return TIME_UNITS[unit][1] / TIME_UNITS[other][1] if unit and other else 1.0


def channel_units(given: Mapping[str, str | None] | None, names: Sequence[str]) -> dict[str, str]:
    """A user's `units`, without the empty ones."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(x, str | None) for x in given.values()):
        raise DataError(f"give units by channel name, as in units={{'temp': 'K'}}, not {given!r}")
    if unknown := [name for name in map(str, given) if name not in names]:
        raise DataError(f"units names {unknown}, but the channels are {list(names)}")
    return {str(name): unit.strip() for name, unit in given.items() if unit and unit.strip()}


def quantity(value: float, unit: str | None) -> str:
    return f"{value:g} {unit}" if unit else f"{value:g}"


def labelled(name: str, unit: str | None) -> str:
    """As in "temp (K)". A name that ends in its unit, as many headings do, stays as it is."""
    stated = not unit or name.endswith((f"({unit})", f"[{unit}]"))
    return name if stated else f"{name} ({unit})"


def gain_unit(output: str | None, input: str | None) -> str | None:
    """As in "K/W" or "(m/s)/V"; None unless both are stated."""
    if not output or not input:
        return None
    return "/".join(f"({x})" if set(x) & set("/* ·") else x for x in (output, input))
