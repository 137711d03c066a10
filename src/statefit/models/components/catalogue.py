"""A sum of components as plain values, and back. Each is built anew through the user's own call."""

from dataclasses import asdict
from typing import Any

from statefit.models.components import constructors
from statefit.models.components.block import MOST_STATES
from statefit.models.components.component import Channels, Component
from statefit.models.components.own_model import OwnModel
from statefit.models.components.sum import Sum


def described(model: Sum) -> dict[str, Any]:
    """The parts are None if one of them is the user's function."""
    own = any(isinstance(one, OwnModel) for one in model.components)
    parts = None if own else [(type(one).__name__, asdict(one)) for one in model.components]
    return {"parts": parts, "channels": tuple(model.channels), "unset": model.unset}


def rebuilt(description: dict[str, Any], given: Any) -> Any:
    """Without its parameters' values. `given` is the user's model, if there is one."""
    channels, parts = Channels(*description["channels"]), description["parts"]
    if parts is None:
        return given.with_channels(channels) if isinstance(given, Sum) else given
    if len(parts) > MOST_STATES:
        raise ValueError("a model has more components than a sum can hold")
    return Sum.of([_component(*part) for part in parts], channels)


def _component(kind: str, fields: dict[str, Any]) -> Component:
    if kind not in constructors.KINDS:
        raise ValueError(f"there is no component {kind!r}")
    if "fitted" in fields:
        fields["start"] = "fitted" if fields.pop("fitted") else "diffuse"
    names = {"columns": "inputs", "column": "input"} | {"Trend": {"evolving": "level"}}.get(
        kind, {}
    )
    return constructors.KINDS[kind](**{names.get(k, k): v for k, v in fields.items()}).components[0]
