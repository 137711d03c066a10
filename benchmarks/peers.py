"""The fastest other tools for each linear job. Each is imported on first use.

A model is a dict with keys A, B, C, D, Q, R. Functions named make_* return a closure whose first
call compiles. SLICOT is Debian's libslicot0 with libopenblas0-pthread; the rest is the `bench`
extra.
"""

import ctypes
import functools
import warnings

import numpy as np

import statefit as sf


def as_model(found):
    """A subspace result as a LinearModel in innovations form."""
    K, R = found["K"], found["R"]
    return sf.LinearModel(*(found[key] for key in "ABCD"), K @ R @ K.T, R, K @ R)


def _inputs(y, u):
    return np.zeros((len(y), 0)) if u is None else np.asarray(u, float)


@functools.cache
def _libslicot():
    return ctypes.CDLL("libslicot.so.0")


def _fortran(name, *args):
    """Call a SLICOT routine whose last two arguments are IWARN and INFO."""
    iwarn, info = ctypes.c_int(), ctypes.c_int()
    refs, lengths = [], []
    for a in args:
        if isinstance(a, str):
            refs.append(ctypes.c_char_p(a.encode()))
            lengths.append(ctypes.c_size_t(1))
        elif isinstance(a, np.ndarray):
            refs.append(ctypes.c_void_p(a.ctypes.data))
        else:
            kind = ctypes.c_double if isinstance(a, float) else ctypes.c_int
            refs.append(ctypes.byref(kind(a)))
    routine = getattr(_libslicot(), name + "_")
    routine(*refs, ctypes.byref(iwarn), ctypes.byref(info), *lengths)
    _check(name, iwarn.value, info.value)


def _check(name, iwarn, info):
    if info:
        raise RuntimeError(f"{name}: info={info}")
    if iwarn:
        warnings.warn(f"{name}: iwarn={iwarn}", stacklevel=3)


def subspace_slicot(y, u, order, horizon, alg="C", method="C"):
    """Fortran SLICOT IB01AD + IB01BD.  Needs order < horizon.

    alg: C Cholesky, F fast QR, Q QR.  method: N N4SID, M MOESP, C combined.
    """
    y, u = np.array(y, float, order="F"), np.array(_inputs(y, u), order="F")
    (N, p), m, n, h = y.shape, u.shape[1], order, horizon
    k = 2 * (m + p) * h
    if not 0 < n < h or k + 2 * h - 1 > N:  # Fortran would stop the process
        raise ValueError("need 0 < order < horizon and a longer record")
    ld = max(k, 3 * m * h)
    r = np.zeros((ld, k), order="F")
    # Ample for every mode; pages that are never touched cost nothing.
    rows = N if alg == "Q" else 0
    work = np.empty((rows + 4 * k) * k + 2 * (m + 1) ** 2 * h * (n + p) ** 2 + 9999)
    iwork = np.zeros(k + n * n + m * (n + p) + 99, np.int32)
    _fortran(
        "ib01ad",
        "N" if method == "N" else "M",
        alg,
        "M" if method == "M" else "N",
        "O",
        "N",
        "N",
        h,
        m,
        p,
        N,
        u,
        N,
        y,
        N,
        np.zeros(1, np.int32),
        r,
        ld,
        np.zeros(p * h),
        0.0,
        -1.0,
        iwork,
        work,
        len(work),
    )
    shapes = dict(
        zip(
            "ACBDQRSK",
            [(n, n), (p, n), (n, m), (p, m), (n, n), (p, p), (n, p), (n, p)],
            strict=True,
        )
    )
    out = {key: np.zeros(shape, order="F") for key, shape in shapes.items()}
    matrices = [x for a in out.values() for x in (a, len(a))]
    _fortran(
        "ib01bd",
        method,
        "A",
        "K",
        h,
        n,
        m,
        p,
        N,
        r,
        ld,
        *matrices,
        0.0,
        iwork,
        work,
        len(work),
        np.zeros(2 * n, np.int32),
    )
    return out


def statsmodels_smoother(y, u, model, P0):
    from statsmodels.tsa.statespace.simulation_smoother import SimulationSmoother

    u, n = _inputs(y, u), len(P0)
    ssm = SimulationSmoother(y.shape[1], n, n)
    ssm.bind(np.ascontiguousarray(y - u @ model["D"].T))
    ssm["transition"], ssm["design"] = model["A"], model["C"]
    ssm["selection"], ssm["state_cov"], ssm["obs_cov"] = np.eye(n), model["Q"], model["R"]
    if u.shape[1]:
        ssm["state_intercept"] = np.asfortranarray(model["B"] @ u.T)
    ssm.initialize_known(np.zeros(n), P0)
    return ssm


def loglik_statsmodels(y, u, model, P0, univariate=False):
    """Exact log-likelihood.  The univariate filter is up to twice as fast without
    inputs, but silently wrong when an output is of size 1e-6."""
    ssm = statsmodels_smoother(y, u, model, P0)
    ssm.filter_univariate = univariate
    return ssm.loglike()


def smooth_statsmodels(y, u, model, P0):
    """Smoothed means (N, n) and covariances (N, n, n)."""
    from statsmodels.tsa.statespace import kalman_smoother as ks

    wanted = ks.SMOOTHER_STATE | ks.SMOOTHER_STATE_COV
    result = statsmodels_smoother(y, u, model, P0).smooth(smoother_output=wanted)
    return result.smoothed_state.T, result.smoothed_state_cov.transpose(2, 0, 1)


# dynamax drives state t with u[t], not u[t-1].  The state z = x + inv(A) B u
# turns one convention into the other, so A must be invertible.


def _dynamax(y, u, order, model=None, P0=None):
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    u = _inputs(y, u)
    ssm = LinearGaussianSSM(order, y.shape[1], u.shape[1], False, False)
    given = {}
    if model is not None:
        G = np.linalg.solve(model["A"], model["B"])
        given = {
            "initial_mean": G @ u[0],
            "initial_covariance": P0,
            "dynamics_weights": model["A"],
            "dynamics_input_weights": G,
            "dynamics_covariance": model["Q"],
            "emission_weights": model["C"],
            "emission_input_weights": model["D"] - model["C"] @ G,
            "emission_covariance": model["R"],
        }
    put = jax.numpy.asarray
    params, props = ssm.initialize(**{k: put(v) for k, v in given.items()})
    return jax, ssm, params, props, put(y), put(u) if u.shape[1] else None


def _dynamax_em_step(jax, ssm, props):
    def step(params, y, u):
        stats, loglik = jax.vmap(functools.partial(ssm.e_step, params))(y, u)
        return ssm.m_step(params, props, stats, None)[0], loglik

    return jax.jit(step)


def make_smooth_dynamax(y, u, model, P0):
    """Closure giving smoothed means (N, n) and covariances (N, n, n)."""
    jax, ssm, params, _, Y, U = _dynamax(y, u, len(P0), model, P0)

    @jax.jit
    def run(params, Y, U):
        post = ssm.smoother(params, Y, U)
        shift = 0.0 if U is None else U @ params.dynamics.input_weights.T
        return post.smoothed_means - shift, post.smoothed_covariances

    return lambda: jax.block_until_ready(run(params, Y, U))


DYNAMAX_JOBS = {
    "loglik": lambda ssm: ssm.marginal_log_prob,
    "filter": lambda ssm: ssm.filter,
    "smooth": lambda ssm: ssm.smoother,
}


def make_job_dynamax(job, y, u, model, P0):
    """Closure for one of those jobs; y and u are stacks of records, which it must copy in."""
    jax, ssm, params, _, _, _ = _dynamax(y[0], u[0], len(P0), model, P0)
    run = jax.jit(jax.vmap(DYNAMAX_JOBS[job](ssm), (None, 0, 0)))
    return lambda: jax.block_until_ready(run(params, y, u))


def make_em_step_dynamax(y, u, model, P0):
    """Closure for one EM iteration; y and u are stacks of records, and u may be None."""
    jax, ssm, params, props, _, _ = _dynamax(y[0], None if u is None else u[0], len(P0), model, P0)
    step, Y = _dynamax_em_step(jax, ssm, props), jax.numpy.asarray(y)
    U = None if u is None else jax.numpy.asarray(u)
    return lambda: jax.block_until_ready(step(params, Y, U))
