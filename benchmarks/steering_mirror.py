"""The 3 by 3 steering mirror of nonlinearbenchmark.org, fitted in the frequency domain.

python -m benchmarks.steering_mirror FOLDER [ORDER]

The published test errors at order 28 are 3.89, 5.87 and 4.21% of each output's RMS.
"""

import sys
import time
from pathlib import Path

import numpy as np

import statefit as sf

RATE = 6400


def signals(folder, part):
    """Outputs and inputs, as (sample, channel, realisation, period)."""
    return (np.load(folder / f"{name}_300mV_{part}.npy").astype(float) for name in "yu")


def records(signal):
    return [np.vstack(periods) for periods in signal.transpose(2, 3, 0, 1)]


def errors_in_percent(model, y, u):
    """Of the last period of a simulation that begins a period earlier."""
    runs = sf.simulate(model, [np.vstack([one[-len(u) :], one]) for one in records(u)])
    measured = np.array(records(y))
    errors = measured - [run.y[len(u) :] for run in runs]
    return 100 * np.sqrt((errors**2).mean((0, 1)) / (measured**2).mean((0, 1)))


if __name__ == "__main__":
    folder, order = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 28
    data = sf.Data(*map(records, signals(folder, "train")), dt=1 / RATE)
    begun = time.process_time()
    fit = sf.identify(sf.frf(data), order, progress=False)
    print(f"{time.process_time() - begun:.1f} s, {fit.iterations} steps: {fit.message}")
    print(fit.response, f"misfit {fit.misfit:.2f}", *fit.notes)
    print("test errors (%):", errors_in_percent(fit.model, *signals(folder, "test")).round(2))
