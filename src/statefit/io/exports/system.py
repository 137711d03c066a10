"""A linear model as the four matrices that other libraries know, and back.

They have no place for noise or offsets, so on request those become further inputs: first the
measured ones, then the noise, then a constant 1.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag, expm

from statefit.data.records import default_names
from statefit.data.timing import checked_dt
from statefit.errors import ModelError
from statefit.io.exports.plant import PADE_ORDER, Layout, undelayed, with_pade
from statefit.models.greybox import GreyBox
from statefit.models.linear import LinearModel
from statefit.models.matrices import as_covariance, as_matrix
from statefit.models.protocols import is_linear
from statefit.models.to_continuous import by_logarithm, by_tustin
from statefit.numerics.arrays import Array
from statefit.numerics.factors import root
from statefit.numerics.recursions import spectral_radius
from statefit.states.verbs import check_model

COMPLEX = "{} is complex, and a model is real; give a real form, with a 2 by 2 block for each pair"
_NONLINEAR = "this export needs a linear model; use linearise first, or to_casadi"


@dataclass(frozen=True)
class System:
    A: Array
    B: Array
    C: Array
    D: Array
    dt: float | None
    """Zero in continuous time, and None in discrete time with no stated interval."""
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None
    states: tuple[str, ...] | None = None
    dead_time: Array | None = None
    """(outputs, inputs): what the matrices leave out."""


def model_of(source: Any) -> Any:
    """The model of a fit, or the model itself."""
    model = source.model if hasattr(source, "loglik") else source
    check_model(model)
    return model


def linear_model_of(source: Any, dt: float | None) -> Any:
    """A `LinearModel`, or a continuous `GreyBox` if there is no `dt` to sample it at."""
    model = model_of(source)
    if not is_linear(model):
        raise ModelError(_NONLINEAR)
    given: Any = model
    if isinstance(given, LinearModel):
        if dt is not None and not given.metadata.has_interval(checked_dt(dt)):
            raise ModelError(
                f"this discrete model has dt={given.dt:g}; for another interval, export it with"
                " continuous=True and sample that"
            )
        return given if dt is None or given.timed else given.with_metadata(dt=dt)
    if given.continuous:
        return given if dt is None else given.to_linear(dt)
    return given.to_linear(dt)


def sampled_model_of(source: Any, dt: float | None) -> LinearModel:
    """A continuous model is sampled every `dt`, or else like the fitted data."""
    model = linear_model_of(source, dt)
    if isinstance(model, LinearModel):
        return model
    return model.to_linear(getattr(source, "data", None))


def channel_names(model: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of the inputs and the outputs."""
    return (
        model.input_names or default_names("u", model.n_inputs),
        model.output_names or default_names("y", model.n_outputs),
    )


def as_system(
    source: Any,
    continuous: bool | str | None,
    dt: float | None,
    noise: bool | None,
    offsets: bool,
    delays: int | str | None = None,
    drifts: bool | None = None,
) -> System:
    if continuous not in (None, True, False, "tustin"):
        raise ModelError(f"continuous must be True, False or 'tustin', not {continuous!r}")
    approximated = type(delays) is int and 1 <= delays <= 12
    if delays not in (None, "apart") and not approximated:
        raise ModelError(f"delays must be 'apart', or a Pade order from 1 to 12, not {delays!r}")
    own = model_of(source)
    in_s = continuous is True or (continuous is not False and dt is None and is_continuous(own))
    if not is_linear(own):
        raise ModelError(_NONLINEAR)
    layout = Layout.of(source, own)
    outside = layout.dead_times is not None and (in_s or delays == "apart")
    if approximated and layout.dead_times and not in_s:
        raise ModelError("a Pade approximation is in continuous time; add continuous=True")
    if continuous is False and dt is None and is_continuous(own):
        dt = getattr(source, "data", None)
    given = undelayed(source, own) if outside else own
    model = (sampled_model_of if continuous is False else linear_model_of)(given, dt)
    system = _whole(model, continuous, noise, offsets)
    n, m, known = len(system.A), model.n_inputs, len(layout.names)
    matrix = np.block([[system.A, system.B], [system.C, system.D]])
    names = [*layout.names, *(f"delay{k + 1}" for k in range(model.order - known))]
    if n > model.order:  # Negative poles became pairs, in another basis.
        names, drifts = list(default_names("x", n)), True
    dead_time = np.zeros((model.n_outputs, m))
    if outside and delays == "apart":
        dead_time = layout.dead_times.by_channel(layout.theta)  # type: ignore[union-attr]
    elif outside:
        matrix = with_pade(matrix, n, layout, delays if type(delays) is int else PADE_ORDER)
        names += [f"delay{k + 1}" for k in range(len(matrix) - len(system.C) - n)]
    # Noise and offsets come with a first state, which has all of the model's.
    if not (system.B.shape[1] > m if drifts is None else drifts):
        idle = range(layout.plant_order, known)
        matrix = np.delete(np.delete(matrix, idle, 0), idle, 1)
        del names[layout.plant_order : known]
    (A, B), (C, D) = (np.split(rows, [len(names)], 1) for rows in np.split(matrix, [len(names)]))
    return replace(system, A=A, B=B, C=C, D=D, states=tuple(names), dead_time=dead_time)


def is_continuous(model: Any) -> bool:
    return isinstance(model, GreyBox) and model.continuous


def _whole(model: Any, continuous: bool | str | None, noise: bool | None, offsets: bool) -> System:
    inputs, outputs = channel_names(model)
    sampled, through = isinstance(model, LinearModel), np.vstack([model.B, model.D])
    columns = [through]
    if not model.n_inputs if noise is None else noise:
        if sampled:
            columns.append(np.vstack(model.innovations_form()[-2:]))
            inputs += tuple(f"e_{name}" for name in outputs)
        else:
            columns.append(block_diag(root(model.Q).T, root(model.R).T))
            inputs += (*default_names("w", model.order), *(f"v_{name}" for name in outputs))
    if offsets:
        level = np.append(np.zeros(model.order), model.y_offset)
        columns.append((level - through @ model.u_offset)[:, None])
        inputs += ("one",)
    B, D = np.split(np.hstack(columns), [model.order])
    A, C = np.array(model.A), np.array(model.C)
    system = System(A, B, C, D, model.metadata.dt if sampled else 0, inputs, outputs)
    if sampled and continuous:
        convert = by_tustin if continuous == "tustin" else by_logarithm
        return System(*convert(A, B, C, D, model.dt), 0, inputs, outputs)
    return system


def as_model(
    system: System,
    dt: float | None = None,
    *,
    hold: str = "zero",
    noise: bool = False,
    offsets: bool = False,
    K: Any = None,
    innovation_cov: Any = None,
    **keywords: Any,
) -> Any:
    """A `LinearModel`, or a `GreyBox` without parameters for a continuous system and no `dt`."""
    if any(np.imag(getattr(system, name)).any() for name in "ABCD"):
        raise ModelError(COMPLEX.format("this system"))
    system = replace(system, **{name: np.real(getattr(system, name)) for name in "ABCD"})
    if not len(system.A):
        raise ModelError("this system is a static gain; a model needs at least one state")
    if system.dt and dt is not None and abs(checked_dt(dt) / system.dt - 1) > 0.01:
        raise ModelError(f"this discrete system has dt={system.dt:g}, and cannot be resampled")
    (p, n), continuous = system.C.shape, system.dt == 0
    extra = (p + n * continuous) * bool(noise) + bool(offsets)
    m = system.B.shape[1] - extra
    if m < 0:
        raise ModelError(
            f"noise= and offsets= take the last {extra} inputs, but this system has {m + extra}"
        )
    columns = np.vstack([system.B, system.D])
    measured = replace(system, B=system.B[:, :m], D=system.D[:, :m])
    fields: dict[str, Any] = {name: getattr(measured, name) for name in "ABCD"}
    fields |= {"input_names": system.inputs and system.inputs[:m], "output_names": system.outputs}
    if noise:
        factor = columns[:, m : m + extra - bool(offsets)]
        fields |= _noise(factor @ factor.T, n)
    innovations: dict[str, Any] = {}
    if K is not None or innovation_cov is not None:
        if (continuous and dt is None) or noise or innovation_cov is None:
            raise ModelError(
                "K= needs innovation_cov= and a discrete system or dt=, and takes the place of"
                " noise=True; for a continuous system give Q= and R="
            )
        gain = as_matrix(K, "K", n, p)
        covariance = as_covariance(innovation_cov, "innovation_cov", p)
        if continuous:
            # An intensity: its mean over an interval has this variance, and is held like an input.
            step = checked_dt(dt)
            gain = expm(np.block([[system.A, gain], [np.zeros((p, n + p))]]) * step)[:n, n:]
            covariance = covariance / step
        factor = np.vstack([gain, np.eye(p)])
        innovations = _noise(factor @ covariance @ factor.T, n)
    if offsets:
        fields |= _offsets(measured, columns[:, -1])
    growth = np.linalg.eigvals(system.A).real.max() if continuous else spectral_radius(system.A) - 1
    fields |= {"P0": "stationary" if growth < -1e-12 else "diffuse"}
    if unknown := sorted(set(keywords) - {*LinearModel(**fields).fields(), "diffuse"}):
        raise ModelError(f"{unknown[0]!r} is not a keyword of LinearModel")
    fields |= keywords
    if not continuous:
        return LinearModel(**innovations | fields, dt=system.dt or dt)
    model = GreyBox(lambda _: fields, {}, continuous=True, hold=hold)
    return model if dt is None else model.to_linear(dt).replace(**innovations)


def _noise(covariance: Array, n: int) -> dict[str, Array]:
    return {"Q": covariance[:n, :n], "S": covariance[:n, n:], "R": covariance[n:, n:]}


def _offsets(system: System, constant: Array) -> dict[str, Array]:
    drive, level = np.split(constant, [len(system.A)])
    sizes = np.linalg.norm(system.B, axis=0)
    sizes[sizes == 0] = 1.0
    u_offset = np.linalg.lstsq(system.B / sizes, -drive)[0] / sizes
    if np.linalg.norm(system.B @ u_offset + drive) > 1e-8 * np.linalg.norm(drive):
        raise ModelError(
            "the last input drives the state in a way that no offset of the others does; leave out"
            " offsets=True, and keep it as an input"
        )
    return {"u_offset": u_offset, "y_offset": level + system.D @ u_offset}
