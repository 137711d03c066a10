"""To and from python-control and scipy.signal."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from statefit.errors import ModelError
from statefit.extras import require
from statefit.io.exports.system import System, as_model, as_system


def to_control(
    model: Any,
    *,
    continuous: bool | str | None = None,
    dt: float | None = None,
    noise: bool | None = None,
    offsets: bool = False,
    delays: int | str | None = None,
    drifts: bool | None = None,
) -> Any:
    """A linear fit or model as a `control.StateSpace`, from u - u_offset to y - y_offset.

    continuous  by default, the model's own kind of time. True gives the system that has the same
                samples under held inputs, and "tustin" the bilinear approximation
    dt          the interval at which to sample a continuous model
    noise       add the noise as inputs of unit variance; by default only if there are no others
    offsets     add a last input, "one", to be held at 1; then u and y are in the user's units
    delays      by default further states: exact in discrete time, and Pade's of order 6, or of this
                order, in continuous time. "apart" leaves them out, and states them in `.dead_time`
    drifts      keep the states that only noise moves; by default only with `noise` or `offsets`
    """
    control = require("control", "control", "to_control")
    system = as_system(model, continuous, dt, noise, offsets, delays, drifts)
    found = control.StateSpace(
        *(system.A, system.B, system.C, system.D, _their_interval(system)),
        inputs=_labels(system.inputs or ()),
        outputs=_labels(system.outputs or ()),
        states=_labels(system.states or ()),
        remove_useless_states=False,
    )
    found.dead_time = system.dead_time
    return found


def _labels(names: Sequence[str]) -> list[str]:
    """python-control reads a dot as the end of a system's name, and merges equal labels."""
    labels: list[str] = []
    for name in names:
        label = name.replace(".", "_")
        while label in labels:
            label += "_"
        labels.append(label)
    return labels


def to_scipy(
    model: Any,
    *,
    continuous: bool | str | None = None,
    dt: float | None = None,
    noise: bool | None = None,
    offsets: bool = False,
    delays: int | str | None = None,
    drifts: bool | None = None,
) -> Any:
    """A linear fit or model as a `scipy.signal.StateSpace`; the options are `to_control`'s."""
    from scipy import signal

    system = as_system(model, continuous, dt, noise, offsets, delays, drifts)
    if not system.inputs:
        raise ModelError("a system of scipy.signal needs an input; leave out noise=False")
    sampling = {} if system.dt == 0 else {"dt": _their_interval(system)}
    found = signal.StateSpace(system.A, system.B, system.C, system.D, **sampling)
    found.dead_time = system.dead_time
    return found


def from_control(system: Any, dt: float | None = None, **options: Any) -> Any:
    """A state-space system or transfer function of python-control as a `LinearModel`.

    A continuous one is sampled every `dt`, with inputs that follow `hold`; without `dt` it stays
    continuous, as a `GreyBox`. State the noise by `Q` and `R`, or by `K` and `innovation_cov`, or
    let `noise=True` and `offsets=True` read the last inputs as `to_control` writes them. Other
    keywords go to `LinearModel`.
    """
    control = require("control", "control", "from_control")
    if not isinstance(system, control.StateSpace | control.TransferFunction):
        raise ModelError(
            f"expected a StateSpace or TransferFunction of python-control, not {_kind(system)}"
        )
    if system.dt is None:
        raise ModelError("this system may be discrete or continuous; build it with a dt, or dt=0")
    try:
        form = control.ss(system)
    except (NotImplementedError, ValueError) as error:
        raise ModelError(f"python-control cannot put it in state-space form: {error}") from None
    inputs, outputs = (_names(labels) for labels in (system.input_labels, system.output_labels))
    return as_model(System(*_matrices(form), _interval(system.dt), inputs, outputs), dt, **options)


def from_scipy(system: Any, dt: float | None = None, **options: Any) -> Any:
    """An `lti` or `dlti` of scipy.signal as a `LinearModel`; the options are `from_control`'s."""
    from scipy import signal

    if not isinstance(system, signal.lti | signal.dlti):
        raise ModelError(
            f"expected an lti or dlti of scipy.signal, not {_kind(system)}; make one with"
            " scipy.signal.lti(A, B, C, D) or dlti(A, B, C, D, dt=...)"
        )
    try:
        form = system.to_ss()
    except ValueError as error:
        raise ModelError(f"scipy cannot put it in state-space form: {error}") from None
    return as_model(System(*_matrices(form), _interval(system.dt or 0)), dt, **options)


def _kind(value: Any) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"


def _matrices(form: Any) -> tuple[Any, Any, Any, Any]:
    return np.array(form.A), np.array(form.B), np.array(form.C), np.array(form.D)


def _their_interval(system: System) -> float | bool:
    """Both libraries write True for a discrete system whose interval is not stated."""
    return True if system.dt is None else system.dt


def _interval(theirs: Any) -> float | None:
    return None if theirs is True else float(theirs)


def _names(labels: Sequence[str]) -> tuple[str, ...] | None:
    return None if all(re.fullmatch(r"[uy]\[\d+\]", label) for label in labels) else tuple(labels)
