"""Models that the tests of the Gaussian methods share."""

import numpy as np

import statefit as sf


def restated(linear):
    """A linear model without offsets or S as a nonlinear one, with its matrices as parameters.

    The terms in sin(x) cancel, but keep the UKF from seeing that it needs no sigma points.
    """
    parameters = {name: getattr(linear, name) for name in ("A", "B", "C", "D", "x0")}
    for name in ("Q", "R", "P0"):
        value = getattr(linear, name)
        regular = np.linalg.eigvalsh(value)[0] > 1e-10
        parameters[name] = (sf.Covariance if regular else sf.Fixed)(value)
    return sf.NonlinearModel(
        parameters,
        lambda p: sf.Normal(p.x0, cov=p.P0),
        lambda x, u, p, t: sf.Normal(p.A @ (x + (np.sin(x) - np.sin(x))) + p.B @ u, cov=p.Q),
        lambda x, u, p, t: sf.Normal(p.C @ (x + (np.sin(x) - np.sin(x))) + p.D @ u, cov=p.R),
    )


def pendulum():
    """An input, time, a state without noise, and noise that depends on the state or multiplies."""

    def transition(x, u, p, t):
        angle, speed = x
        pull = -p.k[0] * np.sin(angle) - p.k[1] * speed + u[0] + 0.2 * np.cos(t)
        noise = [0.0, p.q * np.sqrt(1 + speed**2)]
        return sf.Normal([angle + 0.1 * speed, speed + 0.1 * pull], noise)

    def observation(x, u, p, t):
        return sf.Transformed(
            lambda e: [np.sin(x[0]) + e[0], (3 + p.c * x[1]) * np.exp(e[1])],
            sf.Normal([0, 0], cov=p.R),
        )

    parameters = {
        "k": sf.Positive([2.0, 0.5]),
        "q": sf.Positive(0.1),
        "c": sf.Bounded(0.6, 0, 1),
        "R": sf.Covariance([[0.02, 0.004], [0.004, 0.01]]),
        "start": 0.5,
    }
    return sf.NonlinearModel(
        parameters, lambda p: sf.Normal([p.start, 0.0], p.q), transition, observation
    )


def ring(n):
    """Lorenz-96, with every second state observed."""
    return sf.NonlinearModel(
        {"force": 8.0, "q": sf.Positive(0.3), "gain": 1.0},
        lambda p: sf.Normal(np.linspace(-2, 4, n), 1.0),
        lambda x, u, p, t: sf.Normal(
            x + 0.02 * ((np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + p.force), p.q
        ),
        lambda x, u, p, t: sf.Normal(p.gain * x[::2] + 0.02 * x[1::2] ** 2, 0.5),
    )


def record(model, samples, inputs=0, missing=0.0, seed=0):
    rng = np.random.default_rng(seed)
    u = rng.standard_normal((samples, inputs)) if inputs else None
    y = np.array(sf.simulate(model, u if inputs else samples, rng=rng).y)
    y[rng.random(y.shape) < missing] = np.nan
    return sf.Data(y, u)
