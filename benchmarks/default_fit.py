"""The default `identify` over many seeds: how often its intervals hold, and how long it takes."""

import argparse
import time
import warnings

import numpy as np
import scipy.signal

import statefit as sf
from benchmarks import peers
from benchmarks.timing import best_time, shown
from benchmarks.workloads import SIZES, workload

README = sf.LinearModel(A=[[0.8, 0.3], [-0.3, 0.8]], B=[1, 0], C=[1, 0.5], Q=0.01, R=0.1)
TWO_LAGS = sf.LinearModel(A=np.diag([0.95, 0.6]), B=[0.05, 0.4], C=[1, 1], Q=[1e-4, 1e-3], R=0.04)
ONE_LAG = sf.LinearModel(A=0.9, B=0.2, C=1, Q=1e-3, R=0.04)


def simulated(plant, u, rng):
    return sf.simulate(plant, u, rng=rng).data, plant.step_response(1000)[-1].item(), {}


def steps(rng):
    return np.repeat(rng.choice([-1.0, 1.0], 15), 20)


def with_drift(rng):
    """Three steps into a slow lag with a dead time of 23.4, read by a coarse sensor that drifts."""
    t, pole, part = np.arange(1200), np.exp(-1 / 60), np.exp(-0.6 / 60)
    u = np.select([t < 100, t < 500, t < 850], [0, 5, -3.0], 0.0)
    y = scipy.signal.lfilter(1.8 * np.r_[np.zeros(24), 1 - part, part - pole], [1, -pole], u)
    y += 0.01 * rng.standard_normal(1200).cumsum() + 0.05 * rng.standard_normal(1200)
    return sf.Data(np.round(y, 1), u), 1.8, {"order": 1, "delays": "auto"}


def with_coloured_noise(rng):
    """The noise is slower than the plant, so that no model of order 1 holds both."""
    u, pole = np.repeat(rng.standard_normal(25), 40), np.exp(-0.1)
    y = scipy.signal.lfilter([0, 2 * (1 - pole)], [1, -pole], u)
    return (
        sf.Data(y + scipy.signal.lfilter([0.03], [1, -0.95], rng.standard_normal(1000)), u),
        2,
        {},
    )


GAINS = {
    "the README's plant, 100 samples": lambda rng: simulated(README, rng.standard_normal(100), rng),
    "two lags, 300 samples": lambda rng: simulated(TWO_LAGS, steps(rng), rng),
    "one step, 200 samples": lambda rng: simulated(ONE_LAG, 1.0 * (np.arange(200) >= 40), rng),
    "two lags, sensor noise only": lambda rng: simulated(TWO_LAGS.replace(Q=0), steps(rng), rng),
    "a step test with drift": with_drift,
    "coloured noise": with_coloured_noise,
}


def gain_is_covered(case, seed):
    data, true, options = case(np.random.default_rng(seed))
    gain = sf.gain(sf.identify(data, progress=False, **options))
    return gain.low.item() < true < gain.high.item()


def forecasts_are_covered(seed):
    """At 1 and 20 steps, from 100 samples of a random walk with as much noise."""
    walk, noise = np.random.default_rng(seed).standard_normal((2, 120))
    y = walk.cumsum() + noise
    low, high = sf.forecast(sf.identify(y[:100], progress=False), steps=20).interval()
    return ((low[:, 0] < y[100:]) & (y[100:] < high[:, 0]))[[0, -1]]


def coverage(seeds):
    for name, case in GAINS.items():
        print(
            f"{np.mean([gain_is_covered(case, seed) for seed in seeds]):6.1%}  {name}", flush=True
        )
    first, last = np.mean([forecasts_are_covered(seed) for seed in seeds], axis=0)
    print(f"{first:6.1%}  forecasts, 1 step\n{last:6.1%}  forecasts, 20 steps")


def speed(seeds):
    print("| Size | Order | Median | 90th percentile | In statsmodels likelihoods | Order right |")
    print("|---|---|---|---|---|---|")
    for name, size in SIZES.items():
        system, data = workload(name)
        matrices = {key: np.array(getattr(system, key)) for key in "ABCDQR"}
        arguments = np.array(data.y), np.array(data.u), matrices, np.eye(system.order)
        unit = best_time(lambda arguments=arguments: peers.loglik_statsmodels(*arguments))
        for order in (size.states, None):
            sf.identify(data[:], order)
            times, right = [], []
            for seed in seeds:
                fresh, began = workload(name, seed)[1], time.perf_counter()
                right.append(sf.identify(fresh, order, progress=False).order == size.states)
                times.append(time.perf_counter() - began)
            median, slow = np.quantile(times, [0.5, 0.9])
            cells = name, "given" if order else "chosen", shown(median), shown(slow)
            ratios = f"{median / unit:.2g}, {slow / unit:.2g}"
            print("|", " | ".join([*cells, ratios, f"{np.mean(right):.0%}"]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["coverage", "speed"])
    parser.add_argument("--first", type=int, default=10_000, help="seed")
    parser.add_argument("--count", type=int, help="by default 400 for coverage, and 40 for speed")
    arguments = parser.parse_args()
    job, count = (coverage, 400) if arguments.job == "coverage" else (speed, 40)
    warnings.simplefilter("ignore", sf.StatefitWarning)
    job(range(arguments.first, arguments.first + (arguments.count or count)))


if __name__ == "__main__":
    main()
