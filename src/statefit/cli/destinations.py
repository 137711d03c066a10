"""Checking, before any work is done, the files that a command is going to write."""

import os
import pkgutil
from argparse import Namespace
from pathlib import Path

from statefit.cli.parser import UsageError, split_model_name
from statefit.io.read import READERS
from statefit.io.writing import WriteError, check_replaceable

_EARLIER = {
    "save": "statefit.io.saving:is_saved_result",
    "mat": "statefit.io.exports.matlab:is_exported_model",
    "report": "statefit.report.page:is_report",
    "table": "statefit.cli.earlier_tables:is_earlier_table",
}
"""What recognises each kind of result. It is imported only where a file exists."""


def check_destinations(args: Namespace) -> None:
    given = vars(args)
    named = (given.get("saved"), given.get("model"), *(given.get("against") or ()))
    models = [split_model_name(text)[0] for text in named if text]
    others = [path for name in ("files", "validation", "future") for path in given.get(name) or ()]
    taken = {Path(path).expanduser(): "is read by this command" for path in (*models, *others)}
    for name in ("save", "mat", "report", "out"):
        if given.get(name) is None:
            continue
        path = Path(given[name]).expanduser()
        kind = name if name != "out" else "report" if args.command == "report" else "table"
        try:
            problem = _problem(path, taken, is_table=kind == "table")
            # `example` replaces only its own bytes.
            if not problem and path.is_file() and not given.get("overwrite", True):
                check_replaceable(given[name], pkgutil.resolve_name(_EARLIER[kind]))
        except WriteError as error:
            raise UsageError(str(error)) from None
        except OSError as error:
            problem = f"cannot be used ({error.strerror})"
        if problem:
            raise UsageError(f"{given[name]!r} {problem}; choose another path to write to")
        taken[path] = "is named for two results"


def _problem(path: Path, taken: dict[Path, str], is_table: bool) -> str | None:
    for other, role in taken.items():
        both_exist = path.exists() and other.exists()
        if path.samefile(other) if both_exist else path.resolve() == other.resolve():
            return role
    if is_table and path.suffix.lower() in READERS:
        return "has the ending of another format, but would be CSV"
    folder = path.resolve().parent
    if path.is_dir():
        return "is a folder"
    if path.exists() and not path.is_file():
        return None
    if not folder.is_dir():
        return "lies in a folder that does not exist"
    if not all(os.access(place, os.W_OK) for place in (folder, path) if place.exists()):
        return "cannot be written"
    return None
