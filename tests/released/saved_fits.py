"""Every kind of thing that format 1 holds, and what a user can read off each."""

import numpy as np
import pandas as pd
from released import problems as p

import statefit as sf

MODELS = {
    "linear": lambda: None,
    "greybox": lambda: p.lag("diffuse"),
    "greybox-continuous": lambda: p.lag("estimated", continuous=True, hold="linear"),
    "greybox-default-start": lambda: sf.GreyBox(
        lambda q: {"A": q.a, "B": q.b, "C": 1, "Q": q.Q, "R": q.r},
        {"a": sf.Bounded(0.5, -1, 1), "b": 0.5, "Q": sf.Covariance([[0.3]]), "r": sf.Fixed(0.1)},
    ),
    "nonlinear": p.saturating,
    "particles": p.volatility,
    "ode": p.pendulum,
    "sde": lambda: p.pendulum(gusts=True),
}
"""What `load` needs for each file."""


def contents(file):
    """What is saved in a file, by name."""
    model, lag = MODELS[file](), p.lag_data(80, missing=0.05)
    if file == "linear":
        return _linear_contents()
    if file.startswith("greybox"):
        data = p.uneven_lag_data(80) if file.endswith("continuous") else lag
        simulation = sf.newton(model, data, focus="simulation")
        return {"model": model, "fit": sf.newton(model, data), "simulation": simulation}
    if file == "nonlinear":
        data = p.saturating_data(80)
        methods = sf.EKF(), sf.UKF(alpha=0.9), sf.GaussNewton(max_iter=50)
        fits = {type(method).__name__: sf.newton(model, data, method) for method in methods}
        return fits | {"model": model, "unfinished": sf.newton(model, data, sf.EKF(), max_iter=1)}
    if file == "particles":
        methods = sf.ParticleFilter(200), sf.FixedLag(200, lag=10), sf.FFBSi(200, paths=50)
        return {type(m).__name__: sf.newton(model, p.returns(100), m, rng=0) for m in methods}
    if file == "ode":
        methods = {start: sf.Shooting(initial=start) for start in ("law", "estimated")}
        return {k: sf.newton(model, p.pendulum_data(50), m) for k, m in methods.items()}
    data = p.pendulum_data(60, gusts=0.1)
    return {f: sf.newton(model, data, sf.EKF(), focus=f) for f in ("prediction", "simulation")}


def _linear_contents():
    data, lag, rng = p.plant(120), p.lag_data(300), np.random.default_rng(2)
    drifting = sf.Data(lag.y[:, 0] + rng.normal(0, 0.5, 300).cumsum(), lag.u)
    days = pd.date_range("2024-03-01", periods=300, freq="D", tz="Europe/Berlin", name="day")
    table = pd.DataFrame({"level": lag.y[:, 0], "flow": lag.u[:, 0]}, index=days)
    months = pd.Series(lag.y[:60, 0], pd.period_range("2020-01", periods=60, freq="M"), name="y")
    return {
        "model": p.rough_plant(),
        "data": p.uneven_lag_data(20),
        "methods": [sf.Kalman(), sf.Shooting(), sf.FFBSi(10, 5, "bootstrap", 0.3)],
        "automatic order": sf.identify(data),
        "drifts": sf.identify(drifting),
        "delays": sf.identify(lag, 1, delays=2),
        "dated": sf.identify(sf.Data(table[["level"]], table[["flow"]]), 1),
        "monthly": sf.identify(months, 1),
        "gaps": sf.identify(p.plant(120, missing=0.1), 3, initial="stationary"),
        "diffuse": sf.identify(lag, 1, initial="diffuse", stable=True),
        "shared": sf.identify(p.plant(20, records=8), 3, initial="shared"),
        "records": sf.identify(p.plant(60, records=2), 3),
        "simulation": sf.identify(data, 3, focus="simulation"),
        "subspace": sf.subspace(data),
        "em": sf.em(p.rough_plant(), data, max_iter=5, fixed=["C", "A[0, 2]"], diagonal="Q"),
        "newton": sf.newton(p.rough_plant(), data, fixed=["C"], diagonal="R"),
    }


ATTRIBUTES = """
    A B C D Q R S x0 P0 u_offset y_offset output_names input_names params
    loglik aic bic n_params n_observed converged iterations interrupted initial_states
    notes warnings order order_scores singular_values horizon delays drifts feedthrough poles
    stderr cov labels confounded on_bound mc_error
    alpha beta kappa max_iter tol initial particles lag paths proposal resample_below
"""


def facts(value):
    """The documented attributes, as plain numbers and text."""
    if isinstance(value, dict):
        return {str(key): facts(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [facts(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return facts(np.abs(value).tolist() if np.iscomplexobj(value) else value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, sf.Data):
        return [
            facts([r.y[-3:], r.u[-3:], len(r.y), r.output_names, r.input_names])
            + [None if r.index is None else str(r.index[-1])]
            for r in value.records
        ]
    names = ATTRIBUTES.split()
    if isinstance(value, sf.GreyBox | sf.NonlinearModel | sf.ContinuousModel):
        names = ["params"]
    found = {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, sf.Fit):
        found |= {"model": value.model, "data": value.data, "history": value.history["loglik"]}
        found |= {"method": value.method} if value.method else {}
    return facts({k: dict(v) if hasattr(v, "items") else v for k, v in found.items()})
