"""Models to save. Run by statefit 0.1.0, this wrote the fits with dates or drifts in format-1.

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


def grey(gain=1.0, **settings):
    def matrices(p):
        return {"A": -p.a, "B": p.b, "C": gain, "Q": p.q, "R": p.r, "P0": 1.0}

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


MODELS = {"dated": daily}

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    truth = sf.LinearModel(0.7, 1, 1, Q=1, R=1, dt=0.5)
    data = sf.simulate(truth, rng.standard_normal(80), rng=0).data
    y = pd.Series(data.y[:, 0], pd.date_range("2024-03-01", periods=80, freq="h"), name="T")
    dated = sf.Data([y[:40], y[43:]], [data.u[:40], data.u[43:]])
    drifting = sf.simulate(truth.replace(Q=0, R=0.01), rng.standard_normal(300), rng=0).data
    drifting = sf.Data(drifting.y + 0.1 * rng.standard_normal((300, 1)).cumsum(0), drifting.u)
    fits = {
        "identify-drifts": lambda _: sf.identify(drifting),
        "identify-records": lambda _: sf.identify(dated, 1, initial="diffuse"),
        "dated": lambda model: sf.newton(model, dated, sf.EKF()),
    }
    for name, estimate in fits.items():
        fit = estimate(MODELS.get(name, lambda: None)())
        said = {key: getattr(fit, key) for key in ATTRIBUTES if hasattr(fit, key)}
        sf.save(fit, FOLDER / f"{name}.fit", about=said)
