"""Nonlinear black boxes on five public benchmarks, with defaults and only the order given.

A test record's first samples set the state, and are left out of its RMS error.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
from scipy.io import loadmat

import statefit as sf

WINDOW = 50


def tanks(folder):
    table = np.loadtxt(folder / "cascaded_tanks.csv", delimiter=",", skiprows=1, usecols=range(4))
    return sf.Data(table[:, 2], table[:, 0]), [sf.Data(table[:, 3], table[:, 1])]


def silverbox(folder):
    file = loadmat(folder / "SNLS80mV.mat")
    data = sf.Data(1e3 * file["V2"].ravel(), file["V1"].ravel())
    return data[40650:105712], [data[105712:127400], data[100:40575]]


def bouc_wen(folder):
    import h5py

    def test(kind):
        names = f"yval_{kind}", f"uval_{kind}"
        return sf.Data(*(loadmat(folder / f"bouc_wen/{k}.mat")[k].ravel() for k in names))

    with h5py.File(folder / "bouc_wen/train.h5") as file:
        train = sf.Data(*(np.ravel(file["multisine"][k]) for k in "yu"))
    return train, [test("multisine"), test("sinesweep")]


def wiener_hammerstein(folder):
    path = folder / "WienerHammerBenchmark.csv"
    table = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 1))
    data = sf.Data(1e3 * table[:, 1], table[:, 0])
    return data[5200:105200], [data[105200:184000]]


def mirror(folder):
    """A record for each realisation, with its periods end to end."""

    def part(name):
        signals = (np.load(folder / f"steering_mirror/{k}_300mV_{name}.npy") for k in "yu")
        return sf.Data(*([np.vstack(r) for r in one.transpose(2, 3, 0, 1)] for one in signals))

    return part("train"), [part("test")]


def rms_error(fit, test):
    start = sf.compare(fit, test[:WINDOW]).x0
    return np.sqrt(np.mean((sf.simulate(fit, test, x0=start).y - test.y)[WINDOW:] ** 2, axis=0))


def steady_percent(fit, test):
    """Over the last period, as a share of each output's RMS."""
    simulated, measured = np.array(sf.simulate(fit, test).y), np.array(test.y)
    errors = (simulated - measured)[:, measured.shape[1] // 2 :]
    return 100 * np.sqrt(np.mean(errors**2, (0, 1)) / np.mean(measured**2, (0, 1)))


# The order, the score and its unit, and the best published scores.
BENCHMARKS = {
    tanks: (2, rms_error, "V", "0.306"),
    silverbox: (2, rms_error, "mV", "0.301, 0.26"),
    bouc_wen: (3, rms_error, "m", "7.16e-6 on the first"),
    wiener_hammerstein: (6, rms_error, "mV", "0.241"),
    mirror: (28, steady_percent, "%", "3.39, 5.32, 3.67"),
}


def main():
    named = {read.__name__: read for read in BENCHMARKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the records are")
    parser.add_argument("--only", choices=named, action="append")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore", sf.StatefitWarning)
    print("| Record | Seed | Model | Test error | Published | Converged | CPU s | Wall s |")
    print("|---" * 8 + "|")
    for name in args.only or named:
        (order, score, unit, published), rows = BENCHMARKS[named[name]], []
        train, tests = named[name](args.folder)

        def show(seed, model, row, converged="", name=name, unit=unit, published=published):
            errors = ", ".join(f"{error:.3g}" for error in row[:-2])
            cells = name, seed, model, f"{errors} {unit}", published, converged
            print("", *cells, f"{row[-2]:.0f}", f"{row[-1]:.0f}", "", sep=" | ", flush=True)

        for seed in range(args.seeds):
            cpu, wall = time.process_time(), time.perf_counter()
            fit = sf.identify(train, order, nonlinear=True, rng=seed, progress=False)
            times = [time.process_time() - cpu, time.perf_counter() - wall]
            rows.append(np.concatenate([*(score(fit, test) for test in tests), times]))
            show(seed, fit.structure, rows[-1], fit.converged)
        show("median", "", np.median(rows, axis=0))


if __name__ == "__main__":
    main()
