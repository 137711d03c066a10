"""From a subspace estimate to maximum likelihood, and how the states of the two differ.

Ninness and Gibson show that a subspace method is one EM step on other state estimates. This
measures what further steps gain, against the Cramér-Rao bound, and how far apart the states are.

    python examples/subspace_and_em.py [--runs 200] [--figures docs/figures]
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

import statefit as sf
from statefit.fitting.linear.imputation import analyse
from statefit.fitting.linear.request import Request

SYSTEM = sf.LinearModel(A=[[0.7, 0.6], [-0.6, 0.7]], B=[1.0, 0.0], C=[0.0, 1.0], Q=0.05, R=1.0)
SAMPLES = 1000
STRUCTURE = {"feedthrough": False, "offsets": False}
NAMES = ("a1", "a2", "b1", "b2", "c1", "c2")
HORIZONS = (2, 3, 5, 8, 12, 20, 30, 50, 80)


def coefficients(model):
    """Those of a(q) y = b(q) u + c(q) e, which do not depend on the state basis."""
    a = np.poly(model.A)
    b = np.poly(model.A - model.B @ model.C) - a
    return np.concatenate([a[1:], b[1:], np.poly(model.A - model.K @ model.C)[1:]])


def slow_input(samples, rng):
    """A strongly coloured input, on which subspace methods are inefficient."""
    return lfilter([0.1], [1, -1.6, 0.65], rng.standard_normal(samples))


def cramer_rao(u):
    """The least deviation of each coefficient, for this input and an unknown first state."""
    a, b, c = np.insert(coefficients(SYSTEM).reshape(3, 2), 0, [1, 0, 1], axis=1)
    variance, pulse = SYSTEM.innovation_cov[0, 0], np.eye(1, len(u))[0]

    def regressors(*signals):
        lagged = [lfilter(np.eye(3)[lag], c, signal) for signal in signals for lag in (1, 2)]
        return np.column_stack(lagged)

    # The slopes of e = (a y - b u) / c have a part that the input fixes, and a random part.
    fixed = np.column_stack([regressors(lfilter(b, a, u), -u, 0 * u), regressors(pulse)])
    random = regressors(lfilter(c, a, pulse), 0 * u, -pulse, 0 * u)
    information = fixed.T @ fixed / variance + len(u) * random.T @ random
    return np.sqrt(np.linalg.inv(information).diagonal()[:6])


def estimates(data):
    fits = {"subspace": (start := sf.subspace(data, 2, **STRUCTURE))}
    for steps in (1, 10, 100):
        plain = {"accelerate": False, "max_iter": steps, "tol": 0, "progress": False}
        fits[f"EM {steps}"] = sf.em(start.model, data, **plain, **STRUCTURE)
    return fits | {"Newton": sf.newton(start.model, data, progress=False, **STRUCTURE)}


def efficiency(runs):
    """By estimator: the log-likelihood below Newton's in each run; RMS errors over the bound."""
    rng = np.random.default_rng(0)
    u = slow_input(SAMPLES, rng)
    found = [estimates(sf.simulate(SYSTEM, u, rng=rng).data) for _ in range(runs)]
    gaps, errors = {}, {}
    for name in found[0]:
        gaps[name] = np.array([fits["Newton"].loglik - fits[name].loglik for fits in found])
        misses = np.array([coefficients(fits[name].model) for fits in found]) - coefficients(SYSTEM)
        errors[name] = np.sqrt(np.mean(misses**2, axis=0)) / cramer_rao(u)
    return gaps, errors


def subspace_states(data, horizon):
    """x[t] from the `horizon` samples before t, for t from `horizon` on."""
    analysis = analyse(data, Request(order=2, past=horizon, future=horizon, **STRUCTURE))
    signals = (np.hstack([data.u, data.y]) - analysis.scaling.centre) / analysis.scaling.scale
    past = sliding_window_view(signals.ravel(), 2 * horizon)[:-2:2]
    return past @ analysis.projection.state_map(2)


def distance(states, target):
    """What is left of the target after the best change of basis, as a share of its RMS."""
    left = target - states @ np.linalg.lstsq(states, target)[0]
    return np.linalg.norm(left) / np.linalg.norm(target)


def state_distances(samples, runs):
    """By horizon: from the subspace states to those of the true system's Kalman estimators."""
    rng, found = np.random.default_rng(1), {"predicted": [], "filtered": [], "smoothed": []}
    for _ in range(runs):
        data = sf.simulate(SYSTEM, slow_input(samples, rng), rng=rng).data
        filtered, smoothed = sf.filter(SYSTEM, data).mean, sf.smooth(SYSTEM, data).mean
        predicted = np.roll(filtered @ SYSTEM.A.T + data.u @ SYSTEM.B.T, 1, axis=0)
        ours = [subspace_states(data, horizon) for horizon in HORIZONS]
        for rows, target in zip(found.values(), (predicted, filtered, smoothed), strict=True):
            rows.append([distance(x, target[-len(x) :]) for x in ours])
    return {name: np.mean(rows, axis=0) for name, rows in found.items()}


def draw(gaps, errors, distances, folder):
    from matplotlib.figure import Figure

    figure = Figure((8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.boxplot(list(gaps.values()), tick_labels=list(gaps), whis=(5, 95), showfliers=False)
    left.set_yscale("symlog", linthresh=0.01)
    left.set(title="Log-likelihood below Newton's", ylim=(-0.002, None))
    right.plot(list(errors), np.array(list(errors.values())), "o-", ms=4, label=NAMES)
    right.axhline(1, color="black", ls="--", lw=1, label="bound")
    right.set(title="RMS error over the Cramér-Rao bound")
    right.legend(ncols=2, frameon=False)
    figure.savefig(folder / "subspace-and-em.png", dpi=90)

    figure = Figure((8, 3), layout="constrained")
    axes = figure.subplots(1, len(distances), sharey=True)
    for ax, (samples, curves) in zip(axes, distances.items(), strict=True):
        for name, curve in curves.items():
            ax.semilogx(HORIZONS, 100 * curve, "o-", ms=4, label=name)
        ax.set(title=f"{samples:,} samples", xlabel="Horizon", ylim=(0, 60))
        ax.set_xticks(HORIZONS, map(str, HORIZONS))
        ax.minorticks_off()
        ax.yaxis.set_major_formatter("{x:g}%")
    axes[0].set_ylabel("Distance from subspace states")
    axes[0].legend(frameon=False)
    figure.savefig(folder / "subspace-states.png", dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200, help="simulated data sets")
    parser.add_argument("--figures", type=Path, help="a folder to draw the results in")
    arguments = parser.parse_args()
    gaps, errors = efficiency(arguments.runs)
    print(f"{'':10}{'median gap':>11}" + "".join(f"{name:>7}" for name in NAMES))
    for name, ratios in errors.items():
        print(f"{name:10}{np.median(gaps[name]):11.3f}" + "".join(f"{x:7.2f}" for x in ratios))
    distances = {n: state_distances(n, -(-arguments.runs // 20)) for n in (SAMPLES, 100_000)}
    for samples, curves in distances.items():
        print(f"\n{samples:,} samples\n{'horizon':10}" + "".join(f"{h:7}" for h in HORIZONS))
        for name, curve in curves.items():
            print(f"{name:10}" + "".join(f"{x:7.1%}" for x in curve))
    if arguments.figures:
        arguments.figures.mkdir(parents=True, exist_ok=True)
        draw(gaps, errors, distances, arguments.figures)


if __name__ == "__main__":
    main()
