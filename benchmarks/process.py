"""Step tests with drift and a quantised sensor: `process` against SciPy's `least_squares`.

python -m benchmarks.process [--runs 400] [--seed 0] [--timed 20]

The plant is 1.8 exp(-L s) / (60 s + 1), with L drawn from 0 to 250 samples. SciPy fits the same
plant and a level from a grid of delays, 25 samples apart.
"""

import argparse
import time

import numpy as np
from scipy.optimize import least_squares
from scipy.signal import lfilter

import statefit as sf

GAIN, LAG, LONGEST = 1.8, 60.0, 250


def response(u, gain, lag, late):
    whole, a = int(late), np.exp(-1 / lag)
    c = a ** (1 - (late - whole))
    y = lfilter([0, gain * (1 - c), gain * (c - a)], [1, -a], u - u[0])
    return np.append(np.zeros(whole), y)[: len(u)]


def step_test(rng, late):
    t = np.arange(1200)
    u = np.select([t < 100, t < 500, t < 850], [40, 45, 37.0], 40.0)
    y = 65 + response(u, GAIN, LAG, late) + 0.01 * rng.standard_normal(len(t)).cumsum()
    return sf.Data(np.round(y + 0.05 * rng.standard_normal(len(t)), 1), u, dt=1.0)


def by_scipy(data):
    y, u = data.y[:, 0], data.u[:, 0]
    bounds = [-np.inf, 0.1, 0, -np.inf], [np.inf, np.inf, len(y), np.inf]

    def errors(x):
        return response(u, *x[:3]) + x[3] - y

    starts = ([1.0, 30.0, late + 0.5, y[0]] for late in range(0, LONGEST + 1, 25))
    return min((least_squares(errors, x, bounds=bounds) for x in starts), key=lambda r: r.cost).x


def seconds(function, data):
    begun = time.process_time()
    function(data)
    return time.process_time() - begun


def coverage(runs, rng):
    names, covered, errors = ("gain", "time_constant", "dead_time"), [], []
    for late in rng.uniform(0, LONGEST, runs):
        found = sf.confint(sf.process(step_test(rng, late)))
        truth = zip(names, (GAIN, LAG, late), strict=True)
        covered.append([found.low[name] <= value <= found.high[name] for name, value in truth])
        errors.append(abs(found.value["dead_time"] - late))
    for name, share in zip(names, np.mean(covered, 0), strict=True):
        print(f"{name:<14} covered in {share:.1%} of {runs} runs")
    print(
        f"dead time off by {np.median(errors):.3f} samples at the median, {max(errors):.2f} at most"
    )


def timing(runs, rng):
    print("delay  process (ms)  least_squares (ms)")
    for late in (0.0, 23.4, 120.7, 250.0):
        records = [step_test(rng, late) for _ in range(runs)]
        times = [[seconds(f, data) for f in (sf.process, by_scipy)] for data in records]
        print("{:5.1f}  {:12.1f}  {:18.1f}".format(late, *1e3 * np.median(times, 0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--runs", 400), ("--seed", 0), ("--timed", 20)):
        parser.add_argument(option, type=int, default=default)
    options = parser.parse_args()
    generator = np.random.default_rng(options.seed)
    coverage(options.runs, generator)
    timing(options.timed, generator)
