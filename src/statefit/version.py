"""The installed version."""

from functools import cache


@cache
def version() -> str:
    from importlib import metadata

    try:
        return metadata.version("statefit")
    except metadata.PackageNotFoundError:
        return "(not installed)"
