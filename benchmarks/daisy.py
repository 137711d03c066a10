"""Seven DaISy records: fit the first half with defaults, and simulate the second."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np

import statefit as sf

# Inputs, outputs, and the best of six SIPPY settings, picked by this same score.
SETS = {
    "dryer": ("1", "2", 85.8),
    "robot_arm": ("1", "2", 97.5),
    "glassfurnace": ("2-4", "5-10", 52.4),
    "evaporator": ("1-3", "4-6", 62.5),
    "CD_player_arm": ("1-2", "3-4", 73.3),
    "exchanger": ("2", "3", 49.2),
    "steamgen": ("2-5", "6-9", 75.4),
}


def score(folder, name, focus="prediction", order=None):
    """The fit to the first half, and its mean fit percent on the second."""
    inputs, outputs, _ = SETS[name]
    data = sf.read(Path(folder) / f"{name}.dat", inputs=inputs, outputs=outputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sf.StatefitWarning)
        fit = sf.identify(data[: len(data) // 2], order, focus=focus, progress=False)
    return fit, sf.compare(fit.model, data[len(data) // 2 :]).fit_percent.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where the .dat files are")
    folder = parser.parse_args().folder
    for focus in ("prediction", "simulation"):
        print(f"\n{focus}")
        print("| Record | Order + drifts | Test fit | Without drifts | SIPPY | Converged | Time |")
        print("|---|---|---|---|---|---|---|")
        rows = []
        for name, (_, _, theirs) in SETS.items():
            began = time.perf_counter()
            fit, ours = score(folder, name, focus)
            took = f"{time.perf_counter() - began:.1f} s"
            rows.append(
                [ours, score(folder, name, focus, fit.order)[1] if fit.drifts else ours, theirs]
            )
            cells = " | ".join(f"{value:.1f}" for value in rows[-1])
            print(
                f"| {name} | {fit.order} + {fit.drifts} | {cells} | {fit.converged} | {took} |",
                flush=True,
            )
        print(
            "| mean | | " + " | ".join(f"{value:.1f}" for value in np.mean(rows, axis=0)) + " | | |"
        )


if __name__ == "__main__":
    main()
