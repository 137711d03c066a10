"""`subspace`, `identify`, `newton` and `em` at awkward sizes, each beside a peer.

    python -m benchmarks.odd_fits [CASE...]

Every time includes building the `Data`. `newton` and `em` start from the subspace model. Their peer
is the likelihoods that statsmodels needs for ten steps by finite differences, which is far less
than its whole fit; one likelihood is timed, on at most 20,000 samples or 30 records, and scaled up.
SLICOT takes no gaps, so there `subspace` stands beside one such step. It gets many records joined.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np

import statefit as sf
from benchmarks import peers
from benchmarks.linear import as_dict
from benchmarks.timing import best_time, header, row
from benchmarks.workloads import random_system, record


class Case(NamedTuple):
    states: int
    inputs: int
    outputs: int
    samples: int
    horizon: int
    records: int = 1
    missing: float = 0.0
    radii: tuple = (0.5, 0.97)
    stored_as: object = np.array


CASES = {
    "1 state, 100 samples": Case(1, 1, 1, 100, 5),
    "1,000,000 samples": Case(2, 1, 1, 1_000_000, 10),
    "7 states, 3,001 samples": Case(7, 2, 3, 3001, 13),
    "50 states": Case(50, 3, 4, 5000, 51),
    "200 outputs": Case(2, 1, 200, 3000, 3),
    "70% gaps": Case(4, 1, 2, 20_000, 10, missing=0.7),
    "3,000 records of 20": Case(3, 1, 2, 20, 5, records=3000),
    "3,000 records, 20% gaps": Case(3, 1, 2, 20, 5, records=3000, missing=0.2),
    "poles at 0.999": Case(4, 1, 1, 100_000, 20, radii=(0.999, 0.999)),
    "float32": Case(4, 2, 2, 50_000, 15, stored_as=np.float32),
    "integers": Case(4, 2, 2, 50_000, 15, stored_as=lambda a: np.int16(np.round(100 * a))),
    "strided": Case(4, 2, 2, 50_000, 15, stored_as=lambda a: np.repeat(a, 2, axis=1)[:, ::2]),
}


def timed(job):
    """A slow job is timed once."""
    began = time.perf_counter()
    job()
    once = time.perf_counter() - began
    return once if once > 1.5 else best_time(job, 0.2, warm=False)


def statsmodels_step(case, system, parts):
    n, m, p = case[:3]
    some, model = [part[:20_000] for part in parts[:30]], as_dict(system)
    arrays = [(np.array(part.y), part.u, model, np.eye(n), p > 50) for part in some]
    seconds = best_time(lambda: [peers.loglik_statsmodels(*each) for each in arrays], 0.2)
    parameters = n * (p + m + 1) + p * (m + 2)  # the fewest: with independent output noise
    return (parameters + 1) * seconds * sum(map(len, parts)) / sum(map(len, some))


def run(name, case):
    rng, order = np.random.default_rng(0), case.states
    system = random_system(rng, *case[:3], case.radii).replace(P0=1.0)
    parts = [record(system, case.samples, rng, case.missing) for _ in range(case.records)]
    y, u = ([case.stored_as(getattr(part, signal)) for part in parts] for signal in "yu")
    step = statsmodels_step(case, system, parts)

    ours = timed(lambda: sf.subspace(sf.Data(y, u), order, horizon=case.horizon))
    if case.missing:
        row(f"subspace, {name}", ours, "1 statsmodels step", step)
    else:
        joined = np.concatenate(y), np.concatenate(u)
        theirs = timed(lambda: peers.subspace_slicot(*joined, order, case.horizon))
        row(f"subspace, {name}", ours, "SLICOT", theirs, 2)

    start = sf.subspace(sf.Data(y, u), order).model
    wide = {"diagonal": "R"} if case.outputs > 50 else {}
    jobs = {
        "identify": lambda: sf.identify(sf.Data(y, u), order, progress=False),
        "newton": lambda: sf.newton(start, sf.Data(y, u), progress=False, **wide),
        "em": lambda: sf.em(start, sf.Data(y, u), progress=False, **wide),
    }
    for estimator, job in jobs.items():
        row(f"{estimator}, {name}", timed(job), "10 statsmodels steps", 10 * step, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of their names")
    wanted = parser.parse_args().cases or [""]
    header()
    for name, case in CASES.items():
        if any(part in name for part in wanted):
            run(name, case)


if __name__ == "__main__":
    main()
