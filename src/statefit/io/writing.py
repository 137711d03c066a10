"""Writing a result so that it is whole, and so that no measurement is lost to it."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from statefit.errors import StatefitError

FilePath = str | os.PathLike[str]
Recogniser = Callable[[Path], bool]
"""Whether a file is an earlier result of the kind that is about to be written."""


class WriteError(StatefitError, OSError):
    """A file cannot be written."""


def check_replaceable(path: FilePath, earlier: Recogniser) -> None:
    """Any file may be a measurement, whatever its name, unless its content shows that it is not."""
    given = Path(path).expanduser()
    if given.is_file() and given.stat().st_size and not earlier(given):
        raise WriteError(
            f"{os.fspath(path)!r} exists, and may hold measurements, as it is no earlier result of"
            " this kind; choose another path, or replace it with overwrite=True"
        )


@contextmanager
def replacing(path: FilePath, earlier: Recogniser | None) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` when the block ends without an error.

    With `earlier` as None, it may replace any file.
    """
    if not isinstance(path, str | os.PathLike):
        raise WriteError(f"the path comes second, and cannot be a {type(path).__name__}")
    given = Path(path).expanduser()
    try:
        if earlier is not None:
            check_replaceable(path, earlier)
        if given.exists() and not given.is_file():  # A pipe or a device must stay what it is.
            with given.open("wb") as file:
                yield file
        else:
            with _draft_of(given.resolve()) as file:
                yield file
    except (BrokenPipeError, WriteError):
        raise
    except OSError as error:
        raise WriteError(
            f"{os.fspath(path)} cannot be written ({error.strerror or error}); choose another path"
        ) from None


@contextmanager
def _draft_of(target: Path) -> Iterator[BinaryIO]:
    draft = target.with_name(f".statefit-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                target.open("ab").close()  # Renaming would get past a read-only file.
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
