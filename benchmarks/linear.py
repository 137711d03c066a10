"""The linear jobs, beside SLICOT, statsmodels and dynamax."""

import argparse
import warnings

import numpy as np

import statefit as sf
from benchmarks import peers
from benchmarks.timing import best_time, header, row
from benchmarks.workloads import SIZES, random_system, record, workload


class Case:
    """One workload, as each side takes it. Estimators get a slice, which remembers nothing."""

    def __init__(self, name, missing=0.0):
        system, data = workload(name, missing=missing)
        self.name, self.size, self.model = name, SIZES[name], system.replace(P0=1.0)
        self.y, self.u = np.array(data.y), np.array(data.u)
        self.data = data
        self.theirs = (self.y, self.u, as_dict(system), np.eye(system.order))
        self.label = f"{name}, 10% gaps" if missing else name

    def target(self, *targets):
        return targets["SML".index(self.name)]

    def statsmodels(self):
        return best_time(lambda: peers.loglik_statsmodels(*self.theirs))


def as_dict(model):
    return {key: np.array(getattr(model, key)) for key in "ABCDQR"}


def subspace(case):
    order, horizon = case.size.states, case.size.horizon
    ours = best_time(lambda: sf.subspace(case.data[:], order, horizon=horizon))
    theirs = best_time(lambda: peers.subspace_slicot(case.y, case.u, order, horizon))
    row(f"subspace {case.name}", ours, "SLICOT", theirs, case.target(0.5, 2, 5))


def loglik(case):
    ours = best_time(lambda: sf.loglik(case.model, case.data))
    target = case.target(10, 20, 20) if case.label == case.name else 2
    row(f"loglik {case.label}", ours, "statsmodels", case.statsmodels(), target)


def smooth(case):
    small = case.name != "L"
    times = {"statsmodels": best_time(lambda: peers.smooth_statsmodels(*case.theirs), warm=small)}
    if case.label == case.name:
        times["dynamax"] = best_time(peers.make_smooth_dynamax(*case.theirs))
    peer, target = min(times, key=times.get), case.target(10, 20, 20) if len(times) > 1 else 2
    for what, job in (("smooth", lambda s: s.mean), ("smooth with .cov", lambda s: s.cov)):
        ours = best_time(lambda job=job: job(sf.smooth(case.model, case.data)))
        row(f"{what} {case.label}", ours, peer, times[peer], target)


def em_iteration(model, data, extra=10):
    """The time that each further plain iteration adds to a call."""

    def run(count):
        return sf.em(model, data, max_iter=count, tol=0, accelerate=False, progress=False)

    return (best_time(lambda: run(1 + extra)) - best_time(lambda: run(1))) / extra


def em(case):
    theirs = best_time(peers.make_em_step_dynamax(case.y[None], case.u[None], *case.theirs[2:]))
    row(
        f"EM iteration {case.name}",
        em_iteration(case.model, case.data),
        "dynamax",
        theirs,
        case.target(10, 50, 50),
    )


def trials():
    rng = np.random.default_rng(0)
    system = random_system(rng, 10, 0, 100).replace(P0=1.0)
    y = np.array([record(system, 100, rng).y for _ in range(500)])
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Emission covariance has shape"
        )  # as many outputs as samples
        theirs = best_time(peers.make_em_step_dynamax(y, None, as_dict(system), np.eye(10)), 2)
    row(
        "EM iteration, 500 trials of 100 outputs",
        em_iteration(system, sf.Data(list(y)), 4),
        "dynamax",
        theirs,
        20,
    )


def wide():
    """The peer is ourselves on a quarter of the outputs: a ratio of 0.25 would be linear."""
    for missing in (0.0, 0.1):
        times = []
        for outputs in (200, 50):
            rng = np.random.default_rng(0)
            system = random_system(rng, 5, 0, outputs)
            data = record(system, 5000, rng, missing)
            times.append(best_time(lambda system=system, data=data: sf.smooth(system, data)))
        row(f"smooth, 200 outputs, {missing:.0%} gaps", times[0], "50 outputs", times[1], 0.2)


JOBS = {job.__name__: job for job in (subspace, loglik, smooth, em)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "gaps", "trials", "wide"])
    parser.add_argument("--sizes", default="SML")
    arguments = parser.parse_args()
    header()
    for job in arguments.jobs:
        if job in ("trials", "wide"):
            (trials if job == "trials" else wide)()
        for name in arguments.sizes * (job not in ("trials", "wide")):
            case = Case(name, 0.1 * (job == "gaps"))
            for each in [loglik, smooth] if job == "gaps" else [JOBS[job]]:
                each(case)


if __name__ == "__main__":
    main()
