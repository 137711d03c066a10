"""Seeded fits of every kind, whose options leave nothing to a default that may change.

The data come from NumPy alone, so they are the same whichever version fits them.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp

import statefit as sf


class Tolerance(NamedTuple):
    estimate: float  # in standard errors
    stderr: float  # relative
    loglik: float


# A search that stops 1e-4 below the maximum is up to sqrt(2e-4) = 0.014 standard errors from it.
EXACT = Tolerance(0.05, 0.03, 0.01)
# Standard errors from 400 simulations are good to 4% each.
SIMULATED_ERRORS = Tolerance(0.05, 0.15, 0.05)
MONTE_CARLO = Tolerance(0.35, 0.25, 1.0)


class Problem(NamedTuple):
    fit: Callable[[], sf.Fit]
    tolerance: Tolerance = EXACT


A = np.array([[0.8, 0.3, 0.0], [-0.3, 0.8, 0.0], [0.0, 0.0, 0.5]])
B = np.array([[1.0, 0.0], [0.0, 0.5], [0.6, 1.0]])
C = np.array([[1.0, 0.5, 1.0], [0.0, 1.0, -1.0]])


@cache
def plant(samples, records=1, missing=0.0, seed=0):
    rng = np.random.default_rng(seed)
    u, y = rng.standard_normal((records, samples, 2)), np.empty((records, samples, 2))
    x = 2 * rng.standard_normal((records, 3))
    for t in range(samples):
        y[:, t] = x @ C.T + 0.3 * rng.standard_normal((records, 2)) + [5.0, -2.0]
        x = x @ A.T + u[:, t] @ B.T + 0.3 * rng.standard_normal((records, 3))
    y[:, 5:][rng.random(y[:, 5:].shape) < missing] = np.nan
    return sf.Data(list(y), list(u)) if records > 1 else sf.Data(y[0], u[0])


def rough_plant():
    return sf.LinearModel(A=0.9 * A, B=B + 0.1, C=C - 0.1, Q=0.2, R=0.2, y_offset=[5.0, -2.0])


def stepped(transition, observation, samples, first, missing=0.0, seed=0):
    rng = np.random.default_rng(seed)
    u, x, y = rng.standard_normal(samples), first, np.empty(samples)
    for t in range(samples):
        y[t], x = observation(x, rng), transition(x, u[t], rng)
    y[5:][rng.random(samples - 5) < missing] = np.nan
    return sf.Data(y, u)


def lag(P0, continuous=False, **settings):
    def matrices(p):
        A = -p.a if continuous else np.exp(-p.a)
        return {"A": A, "B": p.b, "C": 1, "Q": p.q**2, "R": p.r**2, "P0": P0}

    start = {"a": 0.5, "b": 0.5, "q": 0.5, "r": 0.5}
    parameters = {name: sf.Positive(value) for name, value in start.items()}
    return sf.GreyBox(matrices, parameters, continuous=continuous, **settings)


@cache
def lag_data(samples=400, missing=0.0):
    return stepped(
        lambda x, u, rng: 0.8 * x + u + rng.normal(0, 0.3),
        lambda x, rng: x + rng.normal(0, 0.3),
        samples,
        1.0,
        missing,
    )


@cache
def uneven_lag_data(samples=400):
    rng = np.random.default_rng(1)
    steps, u = rng.uniform(0.2, 1.0, samples), rng.standard_normal(samples)
    x, y = 1.0, np.empty(samples)
    for t, decay in enumerate(np.exp(-0.3 * steps)):
        y[t] = x + rng.normal(0, 0.2)
        x = (
            decay * x
            + (1 - decay) / 0.3 * u[t]
            + rng.normal(0, 0.3) * np.sqrt((1 - decay**2) / 0.6)
        )
    return sf.Data(y, u, time=steps.cumsum() - steps)


def saturating():
    return sf.NonlinearModel(
        {"a": 1.0, "b": 0.7, "q": sf.Positive(0.5), "r": sf.Positive(0.5)},
        lambda p: sf.Normal(0.0, 1.0),
        lambda x, u, p, t: sf.Normal(p.a * np.tanh(x) + p.b * u[0], p.q),
        lambda x, u, p, t: sf.Normal(x + 0.05 * x**3, p.r),
    )


@cache
def saturating_data(samples=400, missing=0.0):
    return stepped(
        lambda x, u, rng: 1.2 * np.tanh(x) + u + rng.normal(0, 0.3),
        lambda x, rng: x + 0.05 * x**3 + rng.normal(0, 0.3),
        samples,
        0.5,
        missing,
    )


def pendulum(gusts=False):
    parameters = {"k": sf.Positive(1.6), "c": sf.Positive(0.2), "r": sf.Positive(0.1)}
    return sf.ContinuousModel(
        parameters | ({"q": sf.Positive(0.2)} if gusts else {}),
        lambda p: sf.Normal([0.0, 0.0], 1.0),
        lambda x, u, p, t: [x[1], u[0] - p.k * np.sin(x[0]) - p.c * x[1]],
        lambda x, u, p, t: sf.Normal(x[0], p.r),
        (lambda x, u, p, t: [0.0, p.q]) if gusts else None,
    )


@cache
def pendulum_data(samples=150, gusts=0.0, dt=0.4):
    def transition(x, u, rng):
        def drift(t, x):
            return [x[1], 0.5 * u - 2 * np.sin(x[0]) - 0.3 * x[1]]

        kick = [0.0, gusts * np.sqrt(dt) * rng.standard_normal()]
        return solve_ivp(drift, (0, dt), x, rtol=1e-9, atol=1e-11).y[:, -1] + kick

    data = stepped(transition, lambda x, rng: x[0] + rng.normal(0, 0.05), samples, [1.0, 0.0])
    return sf.Data(data.y, 0.5 * data.u, dt=dt)


def volatility():
    return sf.NonlinearModel(
        {"mu": 0.0, "phi": sf.Bounded(0.8, -1, 1), "sigma": sf.Positive(0.5)},
        lambda p: sf.Normal(p.mu, p.sigma / np.sqrt(1 - p.phi**2)),
        lambda x, u, p, t: sf.Normal(p.mu + p.phi * (x - p.mu), p.sigma),
        lambda x, u, p, t: sf.Normal(0.0, np.exp(x / 2)),
    )


@cache
def returns(samples=400):
    data = stepped(
        lambda x, u, rng: -1 + 0.9 * (x + 1) + rng.normal(0, 0.6),
        lambda x, rng: rng.normal(0, np.exp(x / 2)),
        samples,
        -1.0,
    )
    return sf.Data(data.y)


def identified(data, initial="estimated", **options):
    return sf.identify(data, 3, initial=initial, feedthrough=False, **options)


def projected(weighting):
    return sf.subspace(plant(2000), 3, horizon=8, weighting=weighting, feedthrough=False)


STRUCTURE = {"initial": "stationary", "feedthrough": False, "local": True}

PROBLEMS = {
    "identify": Problem(lambda: identified(plant(1000))),
    "identify-long": Problem(lambda: identified(plant(30_000))),
    "identify-gaps": Problem(lambda: identified(plant(600, missing=0.1))),
    "identify-stationary": Problem(lambda: identified(plant(600), "stationary")),
    "identify-shared": Problem(lambda: identified(plant(50, records=30), "shared")),
    "identify-simulation": Problem(
        lambda: identified(plant(1000), focus="simulation"), SIMULATED_ERRORS
    ),
    "subspace-cca": Problem(lambda: projected("cca")),
    "subspace-n4sid": Problem(lambda: projected("n4sid")),
    "subspace-moesp": Problem(lambda: projected("moesp")),
    "subspace-ssarx": Problem(lambda: projected("ssarx")),
    "em": Problem(lambda: sf.em(rough_plant(), plant(600), tol=1e-6, **STRUCTURE)),
    "newton-linear": Problem(lambda: sf.newton(rough_plant(), plant(600), **STRUCTURE)),
    "greybox-stationary": Problem(lambda: sf.newton(lag("stationary"), lag_data())),
    "greybox-given-gaps": Problem(lambda: sf.newton(lag(4.0), lag_data(missing=0.2))),
    "greybox-estimated": Problem(lambda: sf.newton(lag("estimated"), lag_data())),
    "greybox-continuous": Problem(lambda: sf.newton(lag(4.0, True), uneven_lag_data())),
    "greybox-simulation": Problem(
        lambda: sf.newton(lag(4.0), lag_data(), focus="simulation"), SIMULATED_ERRORS
    ),
    "ekf": Problem(lambda: sf.newton(saturating(), saturating_data(), sf.EKF())),
    "ukf-gaps": Problem(lambda: sf.newton(saturating(), saturating_data(missing=0.2), sf.UKF())),
    "gauss-newton": Problem(lambda: sf.newton(saturating(), saturating_data(), sf.GaussNewton())),
    "ekf-continuous": Problem(
        lambda: sf.newton(pendulum(gusts=True), pendulum_data(gusts=0.1), sf.EKF())
    ),
    "ekf-simulation": Problem(
        lambda: sf.newton(pendulum(True), pendulum_data(gusts=0.1), sf.EKF(), focus="simulation"),
        SIMULATED_ERRORS,
    ),
    "shooting": Problem(lambda: sf.newton(pendulum(), pendulum_data(), sf.Shooting())),
    "shooting-estimated": Problem(
        lambda: sf.newton(pendulum(), pendulum_data(), sf.Shooting(initial="estimated"))
    ),
    "particles": Problem(
        lambda: sf.newton(volatility(), returns(), sf.ParticleFilter(1000), rng=0), MONTE_CARLO
    ),
    "particles-fixed-lag": Problem(
        lambda: sf.newton(volatility(), returns(), sf.FixedLag(1000, lag=20), rng=0), MONTE_CARLO
    ),
}


def outcome(fit):
    """Estimates that do not depend on the state's basis, and their standard errors."""
    if isinstance(fit, sf.ParametricFit):
        return {
            "estimate": [float(value) for value in fit.params.values()],
            "stderr": [float(value) for value in fit.stderr.values()],
            "loglik": float(fit.loglik),
        }
    if isinstance(fit, sf.SubspaceFit):  # it has no errors, and maximises no likelihood
        moduli = np.sort(np.abs(np.linalg.eigvals(fit.model.A)))
        return {"estimate": np.append(sf.gain(fit.model).value, moduli).tolist()}
    gain = sf.gain(fit)
    return {
        "estimate": np.ravel(gain.value).tolist(),
        "stderr": np.ravel(gain.stderr).tolist(),
        "loglik": float(fit.loglik),
    }
