"""Slow, obvious references: the whole record as one Gaussian vector."""

from types import SimpleNamespace

import numpy as np
import scipy.linalg
import scipy.stats

import statefit as sf


def random_model(rng, n, m, p, *, noise_rank=None, P0="matrix", radius=0.9, **changes):
    A = rng.standard_normal((n, n))
    A *= radius / np.abs(np.linalg.eigvals(A)).max()
    factor = rng.standard_normal((n + p, noise_rank or n + p + 2)) / 2
    W, start = factor @ factor.T, rng.standard_normal((n, n))
    fields = {
        "A": A,
        "B": rng.standard_normal((n, m)),
        "C": rng.standard_normal((p, n)),
        "D": rng.standard_normal((p, m)),
        "Q": W[:n, :n],
        "R": W[n:, n:],
        "S": W[:n, n:],
        "x0": rng.standard_normal(n),
        "P0": start @ start.T if P0 in ("matrix", "mixed") else P0,
        "diffuse": range(0, n, 2) if P0 == "mixed" else None,
        "u_offset": rng.standard_normal(m),
        "y_offset": rng.standard_normal(p),
    }
    return sf.LinearModel(**fields | changes)


def random_data(rng, model, samples, missing=0.0):
    u = rng.standard_normal((samples, model.n_inputs))
    y = np.array(sf.simulate(model, u, rng=rng).y)
    y[rng.random(y.shape) < missing] = np.nan
    return sf.Data(y, u)


def unknown_directions(model):
    """Columns: what the model's first state is diffuse or fitted along."""
    if isinstance(model.P0, str) and model.P0 in ("diffuse", "estimated"):
        return np.eye(model.order)
    if isinstance(model.diffuse, np.ndarray):
        return np.linalg.qr(model.diffuse)[0]
    return np.eye(model.order)[:, list(model.diffuse or ())]


def initial_cov(model):
    if not isinstance(model.P0, str):
        return model.P0
    if model.P0 == "stationary":
        D = unknown_directions(model)
        rest = np.eye(model.order) - D @ D.T
        return scipy.linalg.solve_discrete_lyapunov(rest @ model.A, rest @ model.Q @ rest) + D @ D.T
    if model.P0 == "estimated":
        return scipy.linalg.solve_discrete_are(model.A.T, model.C.T, model.Q, model.R, s=model.S)
    return np.eye(model.order)  # under a flat prior, any covariance gives the same answer


def joint(model, u):
    """Means of [states; outputs], and their maps from x[0] and from [x[0]; all noise]."""
    n, p, N = model.order, model.n_outputs, len(u)
    k = n + p
    state, mean = np.eye(n, n + N * k), model.x0
    states, outputs, state_means, output_means = [], [], [], []
    for t in range(N):
        noise = np.eye(k, n + N * k, n + t * k)
        drive = u[t] - model.u_offset
        states.append(state), state_means.append(mean)
        outputs.append(model.C @ state + noise[n:])
        output_means.append(model.C @ mean + model.D @ drive + model.y_offset)
        state, mean = model.A @ state + noise[:n], model.A @ mean + model.B @ drive
    maps = np.vstack(states + outputs)
    cov = maps @ scipy.linalg.block_diag(initial_cov(model), *[model.noise_cov] * N) @ maps.T
    return np.concatenate(state_means + output_means), cov, maps[:, :n] @ unknown_directions(model)


def condition(model, data, upto=None):
    """Moments of all states and outputs given the outputs before sample `upto`."""
    y, n, N = np.array(data.y), model.order, len(data.y)
    y[N if upto is None else upto :] = np.nan
    mean, cov, by_start = joint(model, data.u)
    seen = N * n + np.flatnonzero(~np.isnan(y.ravel()))
    error, F = y.ravel()[seen - N * n] - mean[seen], cov[np.ix_(seen, seen)]
    gain = np.linalg.solve(F, cov[seen]).T
    cov, extra, contrasts = cov - gain @ cov[seen], 0.0, None
    if by_start.size:
        X = by_start[seen]
        information = X.T @ np.linalg.solve(F, X)
        root = np.linalg.cholesky(F)
        shift = np.linalg.lstsq(np.linalg.solve(root, X), np.linalg.solve(root, error))[0]
        mean, error = mean + by_start @ shift, error - X @ shift
        contrasts = scipy.linalg.null_space(X.T)
        if str(model.P0) != "estimated":
            left = by_start - gain @ X
            cov = cov + left @ np.linalg.solve(information, left.T)
            extra = np.linalg.slogdet(information)[1]
    mean = mean + gain @ error
    quadratic = error @ np.linalg.solve(F, error)
    loglik = -0.5 * (len(seen) * np.log(2 * np.pi) + np.linalg.slogdet(F)[1] + quadratic + extra)
    p, t = y.shape[1], np.arange(N)
    states = cov[: N * n, : N * n].reshape(N, n, N, n)
    return SimpleNamespace(
        loglik=loglik,
        contrasts=(contrasts, error, F),
        mean=mean[: N * n].reshape(N, n),
        cov=states[t, :, t],
        lag_cov=states[t[1:], :, t[:-1]],
        y=mean[N * n :].reshape(N, p),
        y_cov=cov[N * n :, N * n :].reshape(N, p, N, p)[t, :, t],
    )


def marginal_loglik(model, data):
    """The density of the orthonormal contrasts that do not involve the diffuse states."""
    K, error, F = condition(model, data).contrasts
    return scipy.stats.multivariate_normal(cov=K.T @ F @ K).logpdf(K.T @ error)
