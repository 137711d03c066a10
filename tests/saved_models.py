"""The models of the files in format-1, which statefit 0.1.0 wrote by running this file.

Each file's notes hold what that version said of the fit. They are never written again: they stand
for the files that users have kept.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import statefit as sf

FOLDER = Path(__file__).parent / "io" / "format-1"
PARAMETERS = {"a": sf.Bounded(0.5, -1, np.inf), "b": 1.0, "q": sf.Positive(1.0), "r": sf.Fixed(1.0)}
ATTRIBUTES = (
    *("loglik", "aic", "aicc", "bic", "converged", "interrupted", "message", "estimator"),
    *("iterations", "n_params", "n_observed", "history", "notes", "warnings", "initial_states"),
    *("order", "poles", "delays", "drifts", "feedthrough", "order_reason", "order_scores"),
    *("singular_values", "horizon", "params", "stderr", "cov", "labels", "confounded"),
    *("on_bound", "mc_error"),
)


def grey(gain=1.0, P0=1.0, **settings):
    def matrices(p):
        return {"A": -p.a, "B": p.b, "C": gain, "Q": p.q, "R": p.r} | ({"P0": P0} if P0 else {})

    return sf.GreyBox(matrices, PARAMETERS, **settings)


def nonlinear(link=np.tanh):
    return sf.NonlinearModel(
        PARAMETERS,
        lambda p: sf.Normal(0.0, 1.0),
        lambda x, u, p, t: sf.Normal(p.a * link(x) + p.b * u[0], p.q),
        lambda x, u, p, t: sf.Normal(x, p.r),
    )


def daily():
    return sf.NonlinearModel(
        PARAMETERS,
        lambda p: sf.Normal(0.0, 1.0),
        lambda x, u, p, t: sf.Normal(p.a * x + u[0], p.q),
        lambda x, u, p, t: sf.Normal(x + p.b * np.sin(2 * np.pi * t / 86400), p.r),
    )


def continuous(link=np.tanh, diffusion=lambda x, u, p, t: p.q):
    return sf.ContinuousModel(
        PARAMETERS,
        lambda p: sf.Normal(0.0, 1.0),
        lambda x, u, p, t: p.b * u[0] - p.a * link(x),
        lambda x, u, p, t: sf.Normal(x, p.r),
        diffusion,
    )


MODELS = {
    "grey": lambda: grey(continuous=True),
    "grey-default-start": lambda: grey(P0=None),
    "grey-diffuse": lambda: grey(P0="diffuse"),
    "grey-simulation": grey,
    "ekf": nonlinear,
    "gauss-newton": nonlinear,
    "ffbsi": nonlinear,
    "fixed-lag": nonlinear,
    "dated": daily,
    "shooting": lambda: continuous(np.sin, None),
}

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    truth = sf.LinearModel(0.7, 1, 1, Q=1, R=1, dt=0.5)
    data = sf.simulate(truth, rng.standard_normal(80), rng=0).data
    y = pd.Series(data.y[:, 0], pd.date_range("2024-03-01", periods=80, freq="h"), name="T")
    dated = sf.Data([y[:40], y[43:]], [data.u[:40], data.u[43:]])
    drifting = sf.simulate(truth.replace(Q=0, R=0.01), rng.standard_normal(300), rng=0).data
    drifting = sf.Data(drifting.y + 0.1 * rng.standard_normal((300, 1)).cumsum(0), drifting.u)
    fits = {
        "identify": lambda _: sf.identify(data, delays=1),
        "identify-drifts": lambda _: sf.identify(drifting),
        "identify-records": lambda _: sf.identify(dated, 1, initial="diffuse"),
        "identify-simulation": lambda _: sf.identify(data, 1, focus="simulation", stable=True),
        "subspace": lambda _: sf.subspace(data, 2),
        "em": lambda _: sf.em(truth, data, max_iter=3, fixed=["C"], diagonal="Q"),
        "grey": lambda model: sf.newton(model, data),
        "grey-default-start": lambda model: sf.newton(model, data),
        "grey-diffuse": lambda model: sf.newton(model, data),
        "grey-simulation": lambda model: sf.newton(model, data, focus="simulation"),
        "ekf": lambda model: sf.newton(model, data, sf.EKF()),
        "gauss-newton": lambda model: sf.newton(model, data, sf.GaussNewton(), max_iter=2),
        "ffbsi": lambda model: sf.newton(model, data[:50], sf.FFBSi(100), 0, max_iter=2),
        "fixed-lag": lambda model: sf.newton(model, data[:50], sf.FixedLag(100), 0, max_iter=2),
        "dated": lambda model: sf.newton(model, dated, sf.EKF()),
        "shooting": lambda model: sf.newton(model, data[:20], max_iter=2),
    }
    for name, estimate in fits.items():
        fit = estimate(MODELS.get(name, lambda: None)())
        said = {key: getattr(fit, key) for key in ATTRIBUTES if hasattr(fit, key)}
        sf.save(fit, FOLDER / f"{name}.fit", about=said)
