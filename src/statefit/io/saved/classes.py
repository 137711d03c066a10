"""Which classes a file may name. It gives no module, so a class may move without breaking it.

They are the fits, the public methods, and the dataclasses, named tuples and enums in the
annotations of their fields. A field with `metadata={"saved": False}` is left out.
"""

import dataclasses
import importlib
import pkgutil
from enum import Enum
from typing import Any, get_args

import statefit
from statefit import fitting
from statefit.data.frequency_data import FrequencyData, Spectra
from statefit.data.records import Record
from statefit.fitting.fit import Fit

_known: dict[str, type] = {one.__name__: one for one in (Record, FrequencyData, Spectra)}


def saved_class(name: str) -> type | None:
    """A field's class is known once the class that has the field was asked for."""
    if name not in _known and name in dir(statefit):
        public = getattr(statefit, name)
        if isinstance(public, type) and (issubclass(public, Fit) or hasattr(public, "smooth")):
            _register(public)
    if name not in _known:
        for module in pkgutil.walk_packages(fitting.__path__, f"{fitting.__name__}."):
            for value in vars(importlib.import_module(module.name)).values():
                if isinstance(value, type) and issubclass(value, Fit):
                    _register(value)
    return _known.get(name)


def saved_fields(kind: Any) -> dict[str, str]:
    """From each field's name in the file to its name in the class."""
    if issubclass(kind, tuple):
        return {name: name for name in kind.__annotations__}
    return {field.name.lstrip("_"): field.name for field in _fields(kind)}


def _fields(kind: Any) -> list[dataclasses.Field[Any]]:
    fields = dataclasses.fields(kind)
    return [field for field in fields if field.init and field.metadata.get("saved", True)]


def _register(annotation: Any) -> None:
    inner = get_args(annotation)
    own = isinstance(annotation, type) and annotation.__module__.startswith("statefit.")
    if own and annotation.__name__ not in _known:
        if dataclasses.is_dataclass(annotation):
            inner = tuple(field.type for field in _fields(annotation))
        elif issubclass(annotation, tuple):
            inner = tuple(annotation.__annotations__.values())
        elif not issubclass(annotation, Enum):
            return
        _known[annotation.__name__] = annotation
    for part in inner:
        _register(part)
