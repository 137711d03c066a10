"""`save` and `load`. The format is described in docs/file-format.md."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from statefit.data.records import Data, as_data
from statefit.data.summary import summarise
from statefit.errors import DataError, ModelError, StatefitError
from statefit.fitting.fit import Fit
from statefit.io.saved.archive import DAMAGED, is_archive, read_archive, write_archive
from statefit.io.saved.encoding import Decoder, Encoder
from statefit.io.writing import FilePath, replacing


def save(
    fit: Any,
    path: FilePath,
    *,
    data: bool = True,
    about: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a fit, a model, a method or `Data` to exactly `path`, in full or not at all.

    A fit is saved with its measurements, unless `data` is False or they stay on disk. `about` holds
    notes of your own, which `load_about` gives back. Without `overwrite`, only a file that `save`
    wrote is replaced, and one of `Data` only by `Data`.
    """
    if isinstance(fit, str | os.PathLike):
        raise ModelError("the fit comes first, as in save(fit, path)")
    if not isinstance(data, bool):
        raise ModelError("data says whether a fit's measurements are saved; give True or False")
    encoder = Encoder(data)
    outline = _outline(fit.data) if isinstance(fit, Fit) and fit.data is not None else None
    parts = {"about": about or {}, "fitted_on": outline, "value": fit}
    document = {key: encoder.encode(part) for key, part in parts.items()}
    earlier = is_archive if _holds_data(document["value"]) else is_saved_result
    with replacing(path, None if overwrite else earlier) as file:
        write_archive(file, document, encoder.arrays)


def is_saved_result(path: FilePath) -> bool:
    """Whether `save` wrote this file, and not in order to keep measurements."""
    if not is_archive(path):
        return False
    try:
        with _reading(path):
            return not _holds_data(read_archive(path, with_arrays=False).document["value"])
    except DataError:  # A damaged file may be saved again.
        return True


def _holds_data(encoded: Any) -> bool:
    """`Data` as such, or in containers. Those of a fit are a copy."""
    if isinstance(encoded, dict):
        return (
            encoded["type"] in ("Data", "FrequencyData")
            if "type" in encoded
            else _holds_data([*encoded.values()])
        )
    return isinstance(encoded, list) and any(map(_holds_data, encoded))


def load(path: FilePath, model: Any = None, *, data: Any = None) -> Any:
    """What `save` wrote. No code in the file is ever run.

    A model made of functions, or its fit, needs that `model` for the functions; the values of
    its parameters come from the file. `data` gives a fit that was saved without them its data back.
    """
    with _reading(path):
        archive = read_archive(path)
        decode = Decoder(archive, model).decode
        value, outline = (decode(archive.document[key]) for key in ("value", "fitted_on"))
    if data is None:
        return value
    data = as_data(data)
    if not isinstance(value, Fit):
        raise DataError(f"{path} holds no fit, so it takes no data")
    given = _outline(data)
    with _reading(path):
        if outline is not None and not _same(outline, given):
            raise DataError(
                f"it was fitted on other data, with {sum(outline['samples'])} samples; pass those,"
                " or score the model on these with compare"
            )
    return replace(value, data=data)


def load_about(path: FilePath) -> dict[str, Any]:
    """The notes that were saved with `about`."""
    with _reading(path):
        archive = read_archive(path)
        return dict(Decoder(archive, None).decode(archive.document["about"]))


@contextmanager
def _reading(path: FilePath) -> Iterator[None]:
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"the path comes first, and cannot be a {type(path).__name__}")
    try:
        yield
    except StatefitError as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise DataError(f"{os.fspath(path)}: {DAMAGED.format(repr(error))}") from None


def _outline(data: Data) -> dict[str, Any]:
    summary = summarise(data)
    samples = [len(record) for record in data.records]
    return {"samples": samples, "dt": data.dt, "mean": summary.mean, "std": summary.std}


def _same(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    sizes = [(sorted(one["samples"]), len(one["std"])) for one in (ours, theirs)]
    if sizes[0] != sizes[1]:
        return False
    slack = 1e-7 * ours["std"] + 1e-12 * np.abs(ours["mean"])
    close = all((np.abs(ours[name] - theirs[name]) <= slack).all() for name in ("mean", "std"))
    return close and bool(np.isclose(ours["dt"] or 0, theirs["dt"] or 0, 1e-6, 0))
