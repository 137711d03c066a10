"""Filters, smoothers and simulation of linear models at awkward sizes, beside the fastest peer.

Both sides start from plain arrays. Where a peer would take long, it runs on part of the samples or
records and its time is scaled up. `--only` takes parts of the cases' names.
"""

import argparse
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
from filterpy.kalman import KalmanFilter
from statsmodels.tsa.statespace import kalman_filter

import statefit as sf
from benchmarks import peers
from benchmarks.timing import best_time, header, row, shown
from benchmarks.workloads import Size, random_system, record, workload


class Case(NamedTuple):
    states: int
    inputs: int
    outputs: int
    samples: int
    missing: float = 0.0
    records: int = 1
    radii: tuple = (0.5, 0.97)
    form: object = np.asarray
    correlated: bool = False
    reused: bool = False


CASES = {
    "1 state, 100 samples": Case(1, 0, 1, 100),
    "1 state, 1,000,000 samples": Case(1, 1, 1, 1_000_000),
    "1 state, 1,000,000 samples, 30% gaps": Case(1, 1, 1, 1_000_000, 0.3),
    "7 states, 3,001 samples": Case(7, 2, 3, 3001),
    "50 states": Case(50, 3, 4, 5000),
    "50 states, 30% gaps": Case(50, 3, 4, 2000, 0.3),
    "200 outputs": Case(5, 1, 200, 2000),
    "200 outputs, 50% gaps": Case(5, 1, 200, 2000, 0.5),
    "200 correlated outputs": Case(5, 1, 200, 2000, correlated=True),
    "80% gaps": Case(4, 1, 2, 20_000, 0.8),
    "3,000 records": Case(3, 1, 2, 20, 0.0, 3000),
    "3,000 records, `Data` reused": Case(3, 1, 2, 20, 0.0, 3000, reused=True),
    "3,000 records, 20% gaps": Case(3, 1, 2, 20, 0.2, 3000),
    "poles at 0.999": Case(4, 1, 1, 100_000, radii=(0.999, 0.999)),
    "float32": Case(6, 2, 2, 50_000, form=lambda a: a.astype(np.float32)),
    "integers": Case(6, 2, 2, 50_000, form=lambda a: a.round().astype(np.int16)),
    "strided": Case(6, 2, 2, 50_000, form=lambda a: np.asfortranarray(a.repeat(2, 0))[::2]),
}

OURS = {
    "loglik": sf.loglik,
    "score": sf.score,
    "filter": lambda model, data: sf.filter(model, data).cov,
    "smooth": lambda model, data: sf.smooth(model, data).cov,
    "predict": lambda model, data: sf.predict(model, data).cov,
    "residuals": sf.residuals,
    "forecast": lambda model, data: sf.forecast(model, data, 10, u=future_inputs(data)).cov,
    "simulate": lambda model, data: sf.simulate(model, data, rng=0),
}

_LEAN = kalman_filter.MEMORY_CONSERVE
_KEPT = {
    "loglik": 0,
    "forecast": kalman_filter.MEMORY_NO_FORECAST,
    "filter": kalman_filter.MEMORY_NO_FILTERED,
    "predict": kalman_filter.MEMORY_NO_FORECAST,
    "residuals": kalman_filter.MEMORY_NO_FORECAST,
}


def future_inputs(data):
    u = np.zeros((10, data.n_inputs))
    return None if not u.size else [u] * len(data.records) if data.several else u


def statsmodels_job(job, y, u, matrices, univariate):
    """It keeps only what the job asks for. A score costs it at least a smoother."""
    ssm = peers.statsmodels_smoother(y, u, matrices, matrices["P0"])
    ssm.filter_univariate = univariate
    if job == "simulate":
        return ssm.simulate(len(y))
    if job in ("smooth", "score"):
        return ssm.smooth(smoother_output=3)
    return ssm.filter(conserve_memory=_LEAN & ~_KEPT[job]) if _KEPT[job] else ssm.loglike()


def peer_time(job, case, ys, us, matrices):
    samples = min(case.samples, 500 if case.states * case.outputs > 100 else 50_000)
    parts = [(y[:samples].astype(float), u[:samples]) for y, u in zip(ys[:30], us, strict=False)]
    scale = case.samples / samples * len(ys) / len(parts)
    # The univariate filter's predictions are of one output given the ones before it.
    modes = [False] if job in ("predict", "residuals", "simulate") else [False, True]

    def run_all(univariate):
        return best_time(
            lambda: [statsmodels_job(job, *p, matrices, univariate) for p in parts], 0.02
        )

    times = {"statsmodels": scale * min(map(run_all, modes))}
    if not case.missing and job in peers.DYNAMAX_JOBS and case.outputs < 100:
        stacks = np.array(ys, float), np.array(us, float)
        run = peers.make_job_dynamax(job, *stacks, matrices, matrices["P0"])
        times["dynamax"] = best_time(run, 0.02)
    return min((time, peer) for peer, time in times.items())


def time_case(name, case, jobs):
    rng = np.random.default_rng(1)
    system = random_system(rng, *case[:3], case.radii).replace(P0=1.0)
    if case.correlated:
        system = system.replace(R=0.1 * np.eye(case.outputs) + 0.05)
    matrices = {key: np.array(getattr(system, key)) for key in (*"ABCDQR", "P0")}
    records = [record(system, case.samples, rng, case.missing) for _ in range(case.records)]
    ys, us = ([case.form(np.array(getattr(r, key))) for r in records] for key in "yu")
    signals = (ys, us) if case.records > 1 else (ys[0], us[0])
    cells, data = [], sf.Data(*signals) if case.reused else None

    def run(job):
        return OURS[job](sf.LinearModel(**matrices), data or sf.Data(*signals))

    for job in jobs:
        ours = best_time(partial(run, job), 0.05)
        theirs, peer = peer_time(job, case, ys, us, matrices)
        cells.append(f"{shown(ours)}, {theirs / ours:.3g}x" + "*" * (peer == "dynamax"))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def time_online(states, outputs, missing):
    system, data = workload(Size(states, 1, outputs, 500, 0), 1)
    y, u = np.array(data.y), np.array(data.u)
    y[np.random.default_rng(0).random(len(y)) < missing] = np.nan
    ours, theirs = sf.OnlineFilter(system), KalmanFilter(states, outputs, 1)
    theirs.F, theirs.B, theirs.H, theirs.Q, theirs.R = (getattr(system, key) for key in "ABCQR")
    theirs.x = np.zeros(states)
    measured = [None if np.isnan(z[0]) else z for z in y - u @ system.D.T]
    times = (
        best_time(lambda: list(map(ours.step, y, u)), 0.1),
        best_time(
            lambda: [
                (theirs.update(z), theirs.predict(v)) for z, v in zip(measured, u, strict=True)
            ],
            0.1,
        ),
    )
    job = f"OnlineFilter.step, {states} states, {missing:.0%} gaps"
    row(job, times[0] / len(y), "FilterPy", times[1] / len(y), 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(OURS))
    parser.add_argument("--only", nargs="*", default=[""])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"| Case | {' | '.join(arguments.jobs)} |\n|---|{'---|' * len(arguments.jobs)}")
    for name, case in CASES.items():
        if any(part in name for part in arguments.only):
            time_case(name, case, arguments.jobs)
    print("\nOur time, and its ratio to statsmodels', or with * to dynamax's.\n")
    header()
    for sizes in ((2, 1, 0), (8, 3, 0), (8, 3, 0.3), (50, 4, 0), (50, 4, 0.3)):
        time_online(*sizes)


if __name__ == "__main__":
    main()
