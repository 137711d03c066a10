"""How good the linear fits are: on random systems, and against SLICOT on fresh data."""

import argparse

import numpy as np

import statefit as sf
from benchmarks import peers
from benchmarks.workloads import SIZES, record, workload


def well_excited(system, data):
    """Whether the last state earns its place: no model of lower order comes within BIC's margin."""
    lower = sf.identify(data, system.order - 1, initial="estimated", progress=False)
    margin = (system.n_inputs + 2 * system.n_outputs) * np.log(len(data))
    return sf.loglik(system, data) - lower.loglik > margin / 2


def maxima(size, seeds):
    above = near = right = clear = 0
    for seed in seeds:
        system, data = workload(size, seed)
        fit = sf.identify(data, system.order, initial="estimated", progress=False)
        best = sf.newton(system, data, tol=1e-8, progress=False)
        above += fit.loglik > sf.loglik(system, data)
        near += fit.loglik > best.loglik - 0.1
        chosen = sf.identify(data, progress=False).model.order == system.order
        right += chosen
        clear += chosen or well_excited(system, data)
    counts = " | ".join(f"{count}/{len(seeds)}" for count in (above, near, right))
    print(f"| {size} | {counts} | {right}/{clear} |", flush=True)


def against_slicot(size, seeds):
    losses = []
    for seed in seeds:
        system, data = workload(size, seed)
        order, horizon = system.order, SIZES[size].horizon
        fresh = record(system, 20_000, np.random.default_rng([seed, 1]))
        theirs = peers.subspace_slicot(data.y, data.u, order, horizon)
        theirs = peers.as_model(theirs)
        # SLICOT takes the offsets to be zero, which here is true.
        models = [sf.subspace(data, order, horizon=horizon, offsets=False).model, theirs]
        truth = [sf.compare(system, fresh, steps).rmse for steps in (1, None)]
        losses.append(
            [
                [100 * np.mean(sf.compare(model, fresh, steps).rmse / best - 1) for model in models]
                for steps, best in zip((1, None), truth, strict=True)
            ]
        )
    cells = [f"{value:.3f}" for value in np.mean(losses, axis=0).ravel()]
    print(f"| {size} | {' | '.join(cells)} |", flush=True)


def em_and_gaps(seeds):
    """How far EM ends below Newton's method, and how far a fit with gaps ends above the truth."""
    scalar, short = sf.LinearModel(A=0.5, C=1.0, Q=1.69, S=1.3, R=1.0), {"scalar": [], "S": []}
    above = []
    for seed in seeds:
        cases = {
            "scalar": (sf.simulate(scalar, 1000, rng=seed).data, 1),
            "S": (workload("S", seed)[1], 2),
        }
        for name, (data, order) in cases.items():
            start = sf.subspace(data, order).model
            fit = sf.em(start, data)
            short[name].append(
                (sf.newton(start, data).loglik - fit.loglik, "stalled" in fit.summary())
            )
        system, data = workload("M", seed, missing=0.2)
        above.append(
            sf.identify(data, 8, initial="estimated", progress=False).loglik
            - sf.loglik(system, data)
        )
    for name, found in short.items():
        worst, finished = np.max(found, axis=0)[0], int(np.sum(found, axis=0)[1])
        print(
            f"EM on {name}: at most {worst:.2g} below Newton's maximum; Newton finished {finished}"
        )
    print(f"identify on M with 20% gaps: at least {min(above):.1f} above the true system")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    parser.add_argument("--systems", type=int, default=20)
    arguments = parser.parse_args()
    seeds = range(100, 100 + arguments.systems)
    print("Mean excess RMSE over the true system's on fresh data, percent")
    print("| Size | Prediction | SLICOT's | Simulation | SLICOT's |\n|---|---|---|---|---|")
    for size in arguments.sizes:
        against_slicot(size, seeds)
    print("\n| Size | Above the truth | Within 0.1 of the best | Order right | Of well excited |")
    print("|---|---|---|---|---|")
    for size in arguments.sizes:
        maxima(size, seeds)
    em_and_gaps(seeds)


if __name__ == "__main__":
    main()
