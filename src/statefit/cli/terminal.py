"""What the command prints: text that is safe for a terminal, in the words of its own flags."""

import datetime
import json
import math
import re
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

_QUOTED = r"'[^'\n]*'"
_OPTION = re.compile(
    rf"(?<!\w){_QUOTED}(?!\w)"  # Quoted text is the user's, and stays as it is.
    r"|\b[A-Za-z]\w*\([^()\n]*\)"  # So does a Python call.
    r"|\b(?:has|have) dt="  # This states an interval; it does not ask for one.
    rf"|(?<![\w/\\.-])(?P<name>[a-z][a-z0-9_]*)"
    rf"(?:(?P<equals>=)(?P<value>{_QUOTED}|True|False|-?\d+(?:\.\d+)?(?:e[+-]?\d+)?)?"
    r"|(?P<subject>(?= must be | has shape ))|(?![\w/\\]|\.\w))"
)
_RENAMED = {"u": "future", "rng": "seed"}
# Control characters, surrogates, and the marks that turn the direction of writing.
_STEERING = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def with_flags(message: str, options: Collection[str]) -> str:
    """A message of the library, with `fill='hold'` as `--fill hold` where that is an option."""

    def flag(found: re.Match[str]) -> str:
        name, value = found["name"], found["value"]
        name = _RENAMED.get(name, name) if found["equals"] else name
        meant = found["equals"] or "_" in (name or "") or found["subject"] is not None
        if name not in options or not meant:
            return found[0]
        name = name.replace("_", "-")
        if value in (None, "True", "False"):
            return f"--no-{name}" if value == "False" else f"--{name}"
        value = value.strip("'")
        return f"--{name}{'=' if value.startswith('-') else ' '}{quoted(value)}"

    return _OPTION.sub(flag, message)


def quoted(word: str) -> str:
    """As the user's shell takes it. On Windows, cmd and PowerShell share only the double quote."""
    if sys.platform != "win32":
        return shlex.quote(word)
    if re.fullmatch(r"[\w./\\:+-]+", word):
        return word
    # Backslashes before a quote are doubled, by the C runtime's rule.
    return '"' + re.sub(r'(\\+)("|\Z)', r"\1\1\2", word).replace('"', '""') + '"'


def printable(text: str, keep: str = "") -> str:
    """With every character that would steer a terminal written out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return _STEERING.sub(
        lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text
    )


def say(text: str, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    if stream is None:  # closed by the shell
        return
    encoding = stream.encoding or "utf-8"
    safe = printable(text, keep="\n").encode(encoding, "backslashreplace").decode(encoding)
    print(safe, file=stream, flush=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column flush left, the others flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )


def as_json(value: Any) -> str:
    """In ASCII. JSON has no NaN or infinity, so they become null."""
    if getattr(value, "ndim", 0) and value.dtype.kind == "f":
        return numbers_as_json(value).decode()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, complex):
        value = {"real": value.real, "imag": value.imag}
    if isinstance(value, Mapping):
        pairs = (f"{json.dumps(str(key))}: {as_json(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple) and not all(isinstance(item, str | int) for item in value):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, datetime.datetime | datetime.timedelta):
        value = str(value)
    return "null" if isinstance(value, float) and not math.isfinite(value) else json.dumps(value)


def numbers_as_json(values: Any) -> bytes:
    import orjson

    return orjson.dumps(
        values.astype(float, order="C", subok=False), option=orjson.OPT_SERIALIZE_NUMPY
    )
