"""Nonlinear, continuous and grey-box models at sizes that nothing was tuned to.

python -m benchmarks.odd_nonlinear [a pattern for the jobs' names]

Sizes are states x outputs x samples. The peers are dynamax, JAX scans, FilterPy, SciPy's solve_ivp
and statsmodels. The first two take no gaps, so they get the full records, through `vmap`.
"""

import re
import sys
import warnings
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from dynamax import nonlinear_gaussian_ssm as ssm
from filterpy.kalman import ExtendedKalmanFilter
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import minimize
from statsmodels.tsa.statespace.mlemodel import MLEModel

import statefit as sf
from benchmarks.timing import best_time, header, row

jax.config.update("jax_enable_x64", True)
jnp = jax.numpy
TRUE, Q, R = np.array([0.6, 0.3, 1.0]), 0.5, 0.7


@dataclass(frozen=True)
class Size:
    """A ring of states, each driven by its neighbour, and outputs that mix all of them."""

    states: int
    outputs: int
    samples: int
    records: int = 1
    gaps: float = 0.0

    def __str__(self):
        text = f"{self.states} x {self.outputs} x {self.samples:,}"
        text += f", {self.records:,} records" * (self.records > 1)
        return text + f", {self.gaps:.0%} gaps" * bool(self.gaps)

    @cached_property
    def mixing(self):
        return np.random.default_rng(0).normal(size=(self.outputs, self.states)) / self.states**0.5

    def step(self, xp, theta, x):
        return theta[0] * x + theta[1] * xp.sin(xp.roll(x, 1))

    def observe(self, theta, x):
        return theta[2] * (self.mixing @ x)

    @cached_property
    def model(self):
        return sf.NonlinearModel(
            {"theta": TRUE},
            lambda p: sf.Normal(np.zeros(self.states), 1.0),
            lambda x, u, p, t: sf.Normal(self.step(np, p.theta, x), Q),
            lambda x, u, p, t: sf.Normal(self.observe(p.theta, x), R),
        )

    @cached_property
    def full(self):
        blank = sf.Data([np.zeros((self.samples, self.outputs))] * self.records)
        return np.array(sf.simulate(self.model, blank, rng=0).y)

    @cached_property
    def data(self):
        lost = np.random.default_rng(1).random(self.full.shape) < self.gaps
        y = np.where(lost, np.nan, self.full)
        return sf.Data(list(y) if self.records > 1 else y[0])

    def dynamax(self, theta):
        eye = jnp.eye(self.states)
        step, observe = (lambda x: self.step(jnp, theta, x)), (lambda x: self.observe(theta, x))
        noise = R**2 * jnp.eye(self.outputs)
        return ssm.ParamsNLGSSM(jnp.zeros(self.states), eye, step, Q**2 * eye, observe, noise)

    def compiled(self, function):
        """`function(theta, y)` for every record."""
        y = jnp.asarray(self.full if self.records > 1 else self.full[0])
        run = jax.jit(jax.vmap(function, (None, 0)) if self.records > 1 else function)
        return lambda: jax.block_until_ready(run(TRUE, y))


def gaussian(size, verb, method):
    """Our job and dynamax's. A prediction or a residual costs dynamax its filter."""
    extended = not isinstance(method, sf.UKF)
    options = () if extended else (ssm.UKFHyperParams(),)
    forward = ssm.extended_kalman_filter if extended else ssm.unscented_kalman_filter
    smoother = ssm.extended_kalman_smoother if extended else ssm.unscented_kalman_smoother

    def loglik(theta, y):
        return forward(size.dynamax(theta), y, *options, output_fields=[]).marginal_loglik

    def states(theta, y):
        if verb == "smooth":
            found = smoother(size.dynamax(theta), y, *options)
            return found.smoothed_means, found.smoothed_covariances
        found = forward(size.dynamax(theta), y, *options)
        return found.filtered_means, found.filtered_covariances

    peers = {"loglik": [loglik], "score": [jax.jacfwd(loglik), jax.grad(loglik)]}
    extra = {"steps": 10} if verb == "forecast" else {}
    jobs = [("dynamax", size.compiled(peer)) for peer in peers.get(verb, [states])]
    return lambda: getattr(sf, verb)(size.model, size.data, method=method, **extra), *jobs


def gauss_newton(size):
    """No peer has it. Each of its iterations would cost dynamax a smoother."""
    ours, (_, smoother) = gaussian(size, "smooth", sf.GaussNewton())
    count = ours().diagnostics["iterations"]
    return ours, (f"{count} dynamax smoothers", lambda: [smoother() for _ in range(count)])


def fit(size):
    """With standard errors, which the peer takes from differences of the gradient."""

    def cost(theta, y):
        found = ssm.extended_kalman_filter(size.dynamax(theta), y, output_fields=[])
        return -found.marginal_loglik

    y, start = jnp.asarray(size.full), size.model.with_params(theta=0.7 * TRUE)
    both = jax.jit(jax.value_and_grad(lambda theta: jax.vmap(cost, (None, 0))(theta, y).sum()))

    def theirs():
        best = minimize(both, 0.7 * TRUE, jac=True, method="L-BFGS-B").x
        return np.array([both(best + h)[1] - both(best - h)[1] for h in 1e-5 * np.eye(3)])

    return lambda: sf.newton(start, size.data, sf.EKF(), progress=False), ("dynamax", theirs)


def simulation(size):
    def run(theta, y):
        def step(x, noise):
            return size.step(jnp, theta, x) + Q * noise[0], (
                x,
                size.observe(theta, x) + R * noise[1],
            )

        key = jax.random.key(y[0, 0].astype(int))
        noise = [jax.random.normal(key, (len(y), k)) for k in (size.states, size.outputs)]
        return jax.lax.scan(step, jnp.zeros(size.states), noise)[1]

    return lambda: sf.simulate(size.model, size.data, rng=0), ("scan", size.compiled(run))


def particle(size, verb, method):
    """The scan only filters, so it is a floor for any peer's smoother."""
    count = method.particles

    def run(theta, y):
        def step(x, given):
            move, pick = jax.random.split(given[0])
            errors = given[1] - jax.vmap(size.observe, (None, 0))(theta, x)
            logs = -0.5 * (errors**2).sum(1) / R**2
            weights = jnp.exp(logs - logs.max())
            points = (jnp.arange(count) + jax.random.uniform(pick)) / count * weights.sum()
            x = x[jnp.searchsorted(jnp.cumsum(weights), points)]
            x = jax.vmap(lambda one: size.step(jnp, theta, one))(x)
            return x + Q * jax.random.normal(move, x.shape), logs.max() + jnp.log(weights.mean())

        keys = jax.random.split(jax.random.key(y[0, 0].astype(int)), len(y))
        return jax.lax.scan(step, jax.random.normal(keys[0], (count, size.states)), (keys, y))[1]

    def ours():
        return getattr(sf, verb)(size.model, size.data, method=method, rng=0)

    return ours, ("scan", size.compiled(run))


def online(size):
    def ours():
        stream = sf.OnlineFilter(size.model)
        for y in size.full[0]:
            stream.step(y)

    @jax.jit
    def step(mean, cov, y):
        start = size.dynamax(TRUE)._replace(initial_mean=mean, initial_covariance=cov)
        found = ssm.extended_kalman_filter(start, y[None])
        return found.predicted_means[0], found.predicted_covariances[0]

    def by_dynamax():
        mean, cov = jnp.zeros(size.states), jnp.eye(size.states)
        for y in size.full[0]:
            mean, cov = step(mean, cov, y)
            np.asarray(mean)

    def by_filterpy():
        n, H = size.states, TRUE[2] * size.mixing
        peer, shift = ExtendedKalmanFilter(n, size.outputs), np.roll(np.eye(n), 1, axis=0)
        peer.x, peer.Q, peer.R = np.zeros(n), Q**2 * np.eye(n), R**2 * np.eye(size.outputs)
        for y in size.full[0]:
            peer.update(y, lambda x: H, lambda x: H @ x)
            x, peer.F = peer.x, TRUE[0] * np.eye(n) + TRUE[1] * shift * np.cos(peer.x)
            peer.predict()
            peer.x = size.step(np, TRUE, x)

    return ours, ("dynamax", by_dynamax), ("FilterPy", by_filterpy)


def uneven(samples):
    return np.cumsum(np.random.default_rng(2).uniform(0.02, 0.2, samples))


def ode(verb, states, samples, records=1):
    """Coupled pendulums at uneven times. solve_ivp simulates them once, at the same tolerance."""

    def drift(x, k):
        angle, speed = x[: states // 2], x[states // 2 :]
        pull = 0.3 * (np.roll(angle, 1) - angle) - k * np.sin(angle) - 0.02 * speed
        return np.concatenate([speed, pull])

    times, first = uneven(samples), np.linspace(0.3, 1, states)
    model = sf.ContinuousModel(
        {"k": 2.0},
        lambda p: sf.Normal(first, 0.0),
        lambda x, u, p, t: drift(x, p.k),
        lambda x, u, p, t: sf.Normal(x[0], 0.1),
    )
    y = sf.simulate(model, samples, time=times, rng=0).y
    data = sf.Data([y] * records, time=[times] * records)

    def theirs():
        for _ in range(records):
            solve_ivp(
                lambda t, x: drift(x, 2.0),
                times[[0, -1]],
                first,
                t_eval=times,
                rtol=1e-6,
                atol=1e-8,
            )

    return lambda: getattr(sf, verb)(model, data), ("solve_ivp", theirs)


def grey(verb, states, outputs, samples, continuous=False):
    """A chain of compartments. statsmodels gets its matrices ready, but for uneven steps."""
    C, eye = Size(states, outputs, 0).mixing, np.eye(states)

    def matrices(p):
        A = (p["own"] - continuous) * eye + p["next"] * np.eye(states, k=1)
        return {"A": A, "C": C, "Q": p["q"] * eye, "R": R * np.eye(outputs), "P0": eye}

    values = {"own": 0.6, "next": 0.3, "q": 0.5}
    model = sf.GreyBox(matrices, values, continuous)
    times = uneven(samples) if continuous else None
    data = sf.simulate(model, samples, time=times, rng=0).data
    start = {"initialization": "known", "constant": np.zeros(states), "stationary_cov": eye}
    peer, given = MLEModel(np.array(data.y), states, **start), matrices(values)
    peer["selection"], peer["design"], peer["obs_cov"] = eye, C, given["R"]

    def theirs():
        A, noise = given["A"], given["Q"]
        if continuous:  # Van Loan's method
            block = np.block([[-A, noise], [0 * eye, A.T]])
            both = expm(np.diff(times, append=times[-1] + 1)[:, None, None] * block)
            A = both[:, states:, states:].mT
            A, noise = (np.moveaxis(a, 0, -1).copy() for a in (A, A @ both[:, :states, states:]))
        peer["transition"], peer["state_cov"] = A, noise
        return peer.ssm.smooth() if verb == "smooth" else peer.ssm.loglike()

    return lambda: getattr(sf, verb)(model, data), ("statsmodels", theirs)


SHORT, LONG, ODD = Size(1, 1, 100), Size(1, 1, 1_000_000), Size(7, 3, 1237)
TALL, WIDE, BOTH = Size(50, 1, 301), Size(1, 200, 301), Size(50, 200, 101)
GAPS, MANY = Size(3, 5, 10_007, gaps=0.7), Size(2, 1, 13, records=3000)
EKF, UKF = sf.EKF(), sf.UKF()
BOOTSTRAP, FFBSI, LAG = (
    kind(333, proposal="bootstrap") for kind in (sf.ParticleFilter, sf.FFBSi, sf.FixedLag)
)
GAUSSIAN = {
    SHORT: [(EKF, "loglik"), (EKF, "smooth"), (EKF, "forecast"), (UKF, "score")],
    LONG: [(EKF, "filter"), (UKF, "smooth")],
    ODD: [(EKF, "smooth"), (EKF, "residuals"), (UKF, "loglik"), (UKF, "score")],
    TALL: [(EKF, "loglik"), (EKF, "score"), (EKF, "smooth"), (UKF, "filter")],
    WIDE: [(EKF, "loglik"), (UKF, "predict")],
    BOTH: [(EKF, "loglik")],
    GAPS: [(EKF, "smooth"), (UKF, "predict")],
    MANY: [(EKF, "loglik"), (EKF, "smooth"), (UKF, "score")],
}
PARTICLE = {
    SHORT: [(BOOTSTRAP, "filter"), (FFBSI, "smooth")],
    ODD: [(BOOTSTRAP, "predict"), (LAG, "score")],
    TALL: [(BOOTSTRAP, "filter"), (LAG, "smooth")],
    WIDE: [(BOOTSTRAP, "loglik")],
    MANY: [(BOOTSTRAP, "loglik")],
}


def jobs():
    for make, table in (gaussian, GAUSSIAN), (particle, PARTICLE):
        for size, pairs in table.items():
            for method, verb in pairs:
                yield f"{type(method).__name__} {verb}, {size}", make, size, verb, method
    for name, make, sizes in (
        ("GaussNewton smooth", gauss_newton, (SHORT, ODD, GAPS)),
        ("EKF newton", fit, (SHORT, ODD, MANY)),
        ("simulate", simulation, (SHORT, LONG, MANY)),
        ("OnlineFilter steps", online, (Size(1, 1, 1000), ODD)),
    ):
        yield from ((f"{name}, {size}", make, size) for size in sizes)
    for verb, states, samples, records in (
        ("simulate", 2, 100, 1),
        ("loglik", 2, 20_000, 1),
        ("loglik", 50, 301, 1),
        ("smooth", 2, 13, 1000),
    ):
        size = Size(states, 1, samples, records)
        yield f"uneven ODE {verb}, {size}", ode, verb, states, samples, records
    for size, verb in (SHORT, "loglik"), (LONG, "smooth"), (TALL, "smooth"), (WIDE, "loglik"):
        yield f"GreyBox {verb}, {size}", grey, verb, size.states, size.outputs, size.samples
    yield f"uneven GreyBox smooth, {Size(3, 2, 5003)}", grey, "smooth", 3, 2, 5003, True


def main(wanted=""):
    warnings.simplefilter("ignore", sf.StatefitWarning)  # so few particles collapse
    header()
    for title, make, *arguments in jobs():
        if re.search(wanted, title):
            ours, *peers = make(*arguments)
            theirs, peer = min((best_time(job, 0.1), name) for name, job in peers)
            row(title, best_time(ours, 0.1), peer, theirs, 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
